// Things that JavaScript allows in silence, and that a model seldom means. It is told of them.

const { origin } = require("./stack.js");
const { clip, header } = require("./wire.js");

const { get, has } = Reflect;
const NativeError = Error;
const MAX_NOTES = 8;
const MAX_DETAIL_LENGTH = 100;

const told = { __proto__: null };
let notes = 0;

/** Each is sent once. report/habits.py has the words. */
function note(kind, detail) {
  const key = `${kind} ${detail}`;
  if (notes === MAX_NOTES || key in told) return;
  told[key] = ++notes;
  host.post(header("Habit", kind, clip(detail, MAX_DETAIL_LENGTH), origin(new NativeError())[0]));
}

// Only a field that a promise lacks is looked for this far up, so `await` and `then` cost no more.
const promises = Promise.prototype;
const watcher = new Proxy(
  {},
  {
    get(plain, key, receiver) {
      if (typeof key === "string" && receiver !== promises && !(key in plain)) note("promise_field", key);
      if (key === Symbol.toPrimitive) note("promise_value", "");
      return get(plain, key, receiver);
    },
    has(plain, key) {
      if (typeof key === "string" && !(key in plain)) note("promise_field", key);
      return has(plain, key);
    },
  },
);
Object.setPrototypeOf(promises, watcher);

module.exports = { note };
