// `setTimeout` and its kin. The worker keeps the time, and calls `fire`.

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

function start(name, callback, milliseconds, args, repeats = false) {
  if (typeof callback !== "function") {
    throw new TypeError(`The first argument of ${name} must be a function`);
  }
  const id = ++lastTimer;
  const schedule = () => {
    callbacks[id] = ring;
    host.schedule(id, milliseconds);
  };
  const ring = () => {
    if (repeats) schedule(); // First, so that the callback can clear it.
    callback(...args);
  };
  schedule();
  return id;
}

function clear(id) {
  if (id in callbacks) {
    delete callbacks[id];
    host.unschedule(+id);
  }
}

const clamp = (delay) => (delay >= 1 && delay <= MAX_DELAY ? +delay : 1);

const globals = {
  setTimeout: (callback, delay, ...args) => start("setTimeout", callback, clamp(delay), args),
  setInterval: (callback, delay, ...args) => start("setInterval", callback, clamp(delay), args, true),
  setImmediate: (callback, ...args) => start("setImmediate", callback, 0, args),
  clearTimeout: clear,
  clearInterval: clear,
  clearImmediate: clear,
};

module.exports = { fire, globals };
