// Values for later cells of the session. The host holds them.

const { note } = require("./habits.js");
const { decode, encode, STORED } = require("./values.js");
const { header } = require("./wire.js");

const { isArray } = Array;
const { isFinite } = Number;
const { getPrototypeOf, prototype: plainObject } = Object;
const MAX_KEY_LENGTH = 4096;

function checked(key) {
  if ((typeof key !== "string" && typeof key !== "number") || key.length > MAX_KEY_LENGTH) {
    throw new TypeError(`A key of store() and load() is a string of up to ${MAX_KEY_LENGTH} characters`);
  }
  return `${key}`;
}

/** What `load` gives for a value that does not come back as it was. */
function comesBackAs(value) {
  if (typeof value === "number") return isFinite(value) ? "" : `null for ${value}`;
  if (typeof value !== "object" || value === null || isArray(value)) return "";
  const prototype = getPrototypeOf(value);
  if (prototype === plainObject || prototype === null || prototype === Uint8Array.prototype) return "";
  if (value instanceof Map) return "an object for a Map. Restore it with new Map(Object.entries(v))";
  if (value instanceof Set) return "an array for a Set. Restore it with new Set(v)";
  if (value instanceof Date) return "a string for a Date. Restore it with new Date(v)";
  return value instanceof Promise ? "" : `no ${value.constructor?.name || "class"}, only its data`;
}

const POLICY = {
  ...STORED,
  watch(value) {
    const change = comesBackAs(value);
    if (change) note("stored_as", change);
  },
  notData(what, key) {
    if (!what.startsWith("[Function")) return STORED.notData(what, key);
    throw new TypeError(
      `${what}${key === "" ? "" : ` (at "${key}")`} cannot be serialised. If it uses no outer ` +
        "variables, keep its text with store(key, String(f)), and get it back with eval(`(${load(key)})`)",
    );
  },
};

const globals = {
  store: (key, value) => void host.send(header("Store", checked(key)), encode(value, POLICY)),
  load: (key) => decode(host.ask(header("Load", checked(key)))),
};

module.exports = { globals };
