// `setTimeout`. The worker keeps the time, and calls `fire`.

const { fail } = require("./cell.js");

const MAX_DELAY = 2 ** 31 - 1;

const callbacks = { __proto__: null };
let lastTimer = 0;

function fire(id) {
  const callback = callbacks[id];
  delete callbacks[id];
  try {
    callback();
  } catch (thrown) {
    fail(thrown);
  }
}

const globals = {
  setTimeout(callback, delay, ...args) {
    if (typeof callback !== "function") {
      throw new TypeError("setTimeout takes a function, then milliseconds");
    }
    callbacks[++lastTimer] = () => callback(...args);
    host.schedule(lastTimer, delay >= 1 && delay <= MAX_DELAY ? +delay : 1);
    return lastTimer;
  },
  clearTimeout(id) {
    if (id in callbacks) {
      delete callbacks[id];
      host.unschedule(+id);
    }
  },
};

module.exports = { fire, globals };
