// Stops a cell that takes a promise for its value. source/awaits.py finds what cannot be seen here.

const { define } = require("./globals.js");

const { apply, get, has } = Reflect;
const NativePromise = Promise;
const AsyncFunction = (async () => {}).constructor;

const LABEL = "[object Promise]";
const AWAIT = "Await the call first: const r = await tools.name(args)";
const PROBED = ["cancel", "abort"]; // Code that takes any promise may ask for these.
const PREDICATES = ["filter", "find", "findIndex", "findLast", "findLastIndex", "some", "every"];

const sources = [];
let unprinted = []; // An error for each promise that became text, made at that place.
let converted;
let isOurs = false;

const stop = (error) => require("./cell.js").fail(error);

/** A cell may put a mark on a promise, as in `promise.isDone = true`, and look for it before. */
function lookedFor(key, plain) {
  if (typeof key !== "string" || key in plain || PROBED.includes(key)) return;
  const name = RegExp.escape(key);
  const isSet = RegExp(`(?:\\.${name}|["']${name}["']\\])\\s*[?|]*=(?!=)|(?:assign|defineProperty)\\([^;]{0,200}${name}`);
  if (sources.some((source) => isSet.test(source))) return;
  stop(new TypeError(`\`${key}\` was looked for in a promise, which has no such field. ${AWAIT}`));
}

/** Printing it harms nothing, so the cell is stopped only if the text goes anywhere else. */
function asText() {
  unprinted.push((converted = new TypeError(`A promise was turned into a string or JSON. ${AWAIT}`)));
  return LABEL;
}

function toPrimitive(hint) {
  if (hint === "number") stop(new TypeError(`A promise was used as a number. ${AWAIT}`));
  return asText();
}

// Only a field that a promise lacks is looked for this far up, so `await` and `then` cost no more.
const promises = Promise.prototype;
const watcher = new Proxy(
  {},
  {
    get(plain, key, receiver) {
      if (receiver !== promises) lookedFor(key, plain);
      return key === Symbol.toPrimitive ? toPrimitive : get(plain, key, receiver);
    },
    has(plain, key) {
      lookedFor(key, plain);
      return has(plain, key);
    },
  },
);
Object.setPrototypeOf(promises, watcher);
define(promises, {
  toJSON() {
    return isOurs ? this : asText();
  },
});

/** Runs our own serialiser, which has its own way with a promise. */
function unwatched(work, value, replacer) {
  const before = isOurs;
  isOurs = true;
  try {
    return work(value, replacer);
  } finally {
    isOurs = before;
  }
}

function notePrinted(line) {
  if (unprinted.length) unprinted = unprinted.slice(line.split(LABEL).length - 1);
}

/** Call it before an effect, with the JSON that the effect is given, and at the cell's end. */
function checkAwaits(json = "") {
  if (converted && (unprinted.length || json.includes(LABEL))) stop(unprinted[0] ?? converted);
}

let isWatchingPredicates = false;

/** A promise that a predicate makes counts as true. One that it only finds, as in a cache, may. */
function watchPredicates(countCalls) {
  if (isWatchingPredicates) return;
  isWatchingPredicates = true;
  for (const holder of [Array.prototype, Iterator.prototype]) {
    for (const name of PREDICATES.filter((each) => each in holder)) {
      const native = holder[name];
      const refuse = () => {
        const advice = "Await the answers first: const keep = await Promise.all(items.map(async ...))";
        stop(new TypeError(`The callback of ${name} gave a promise, which always counts as true. ${advice}`));
      };
      define(holder, {
        [name](predicate, self) {
          if (predicate instanceof AsyncFunction) refuse();
          if (typeof predicate !== "function") return apply(native, this, [predicate]);
          return apply(native, this, [
            (...args) => {
              const before = countCalls();
              const answer = apply(predicate, self, args);
              return answer instanceof NativePromise && countCalls() > before ? refuse() : answer;
            },
          ]);
        },
      });
    }
  }
}

module.exports = { sources, stop, unwatched, notePrinted, checkAwaits, watchPredicates };
