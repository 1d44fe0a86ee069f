// Turns values into JSON text and back, for the host and for the model.
//
// For the host, what JSON lacks travels as a string that starts with NUL and a letter: `n` and hex
// digits for a BigInt, `b` and base64 for bytes, `f` and the name of NaN or an infinity, `s` before
// a real string that starts with NUL, `p` and a call's number for a placeholder.
// values.py is the other half.

const { unwatched } = require("./awaits.js");
const { define } = require("./globals.js");
const { placeholder } = require("./placeholder.js");

const { parse, rawJSON, isRawJSON, stringify } = JSON;
const { isArray } = Array;
const { isNaN, isSafeInteger } = Number;
const { getPrototypeOf, prototype: plainObject } = Object;
const { isError } = Error;
const errorText = Function.prototype.call.bind(Error.prototype.toString);

const MAX_DEPTH = 200;
const SHOW = Symbol.for("codemode.show");
const PROMISE = "[Promise: await it first]";

// What to do with a value that JSON has no form for. Each gets a label and the key that held it.
const refuse = (what, key) => {
  throw new TypeError(`${what}${key === "" ? "" : ` (at "${key}")`} cannot be serialised`);
};
const ARGUMENT = { tagged: true, notFinite: refuse, notData: refuse, promise: refuse, cycle: refuse };
const STORED = { ...ARGUMENT, notFinite: (text) => `\0f${text}` };
const RESULT = {
  ...STORED,
  notData: (what, key) => (key === "" ? refuse(what, key) : what),
  promise: (what) => what,
};
const SHOWN = { ...RESULT, tagged: false, notData: (what) => what, cycle: (what) => what };

let sawNotFinite = false;
SHOWN.notFinite = (text) => ((sawNotFinite = true), STORED.notFinite(text));

/** `substitute` may give a stand-in for a plain object. */
function serialise(root, policy, substitute) {
  const holders = []; // What `stringify` is inside of now,
  const originals = []; // and the values that those were made from.
  const { watch, tagged } = policy;
  let depth = 0;

  return unwatched(stringify, root, replace);

  function replace(key, value) {
    if (watch) watch(this[key]);
    // The usual kinds come first, in the forms that the engine runs fastest.
    if (typeof value === "number") return value - value === 0 ? value : policy.notFinite(`${value}`, key);
    if (typeof value === "string") return value < "\x01" && value && tagged ? `\0s${value}` : value;
    if (value === true || value === false) return value;
    if (typeof value !== "object") return scalar(value, key, policy);

    const original = this[key]; // Before any `toJSON`.
    if (value === null) return original instanceof Date ? policy.notData("[Invalid Date]", key) : null;
    if (typeof original === "bigint") return tagged ? tagBigInt(original) : value;
    while (depth > 0 && holders[depth - 1] !== this) depth--;
    for (let level = 0; level < depth; level++) {
      if (originals[level] === original) return policy.cycle("[Circular]", key);
    }
    if (depth >= MAX_DEPTH) return policy.cycle(`[Nested over ${MAX_DEPTH} deep]`, key);

    if (original !== value && original instanceof Uint8Array) value = original;
    const isPlain = getPrototypeOf(value) === plainObject || isArray(value) || isRawJSON(value);
    originals[depth] = original;
    if (!isPlain) value = asData(value, key, policy);
    else if (substitute) value = substitute(value) ?? value;
    return (holders[depth++] = value);
  }
}

function scalar(value, key, policy) {
  if (typeof value === "bigint") return policy.tagged ? tagBigInt(value) : rawJSON(`${value}`);
  if (typeof value === "function") return policy.notData(`[Function: ${value.name || "anonymous"}]`, key);
  return typeof value === "symbol" ? policy.notData(value.toString(), key) : value;
}

function asData(value, key, policy) {
  if (value instanceof Map) return mapAsObject(value, key, policy);
  if (value instanceof Set) return [...value];
  if (value instanceof ArrayBuffer) value = new Uint8Array(value);
  if (value instanceof Uint8Array && policy.tagged) return `\0b${value.toBase64()}`;
  if (ArrayBuffer.isView(value) && "length" in value) return Array.from(value);
  if (value instanceof Promise) return policy.promise(PROMISE, key);
  if (isError(value) || value instanceof Error) return errorText(value);
  if (value instanceof RegExp) return String(value);
  if (typeof value[SHOW] === "function") return value[SHOW]();
  const tag = value[Symbol.toStringTag];
  if (value instanceof Iterator) return policy.notData(`[${tag}: spread it with [...x]]`, key);
  return tag && !Object.keys(value).length ? policy.notData(`[${tag}]`, key) : value;
}

/** An ordinary object would sort keys that are numbers, and so undo the cell's own order. */
function mapAsObject(map, place, policy) {
  const fields = { __proto__: null };
  const keys = new Set();
  for (const [key, value] of map) {
    let name = show(key);
    if (keys.has(name) && policy.tagged) refuse(`A Map with two keys that read ${name.slice(0, 100)}`, place);
    while (keys.has(name)) name += "'";
    keys.add(name);
    fields[name] = value;
  }
  return new Proxy(fields, { ownKeys: () => [...keys] });
}

const tagBigInt = (value) => `\0n${value.toString(16)}`;

function untag(key, value) {
  if (typeof value !== "string" || value[0] !== "\0") return value;
  const text = value.slice(2);
  if (value[1] === "b") return Uint8Array.fromBase64(text);
  if (value[1] === "p") return placeholder(+text);
  if (value[1] === "f") return Number(text);
  if (value[1] === "n") return text[0] === "-" ? -BigInt(`0x${text.slice(1)}`) : BigInt(`0x${text}`);
  return text;
}

/** The empty text stands for `undefined`, both ways. */
const encode = (value, policy) => serialise(value, policy) ?? "";

function decode(text, mayHaveTags = text.includes('"\\u0000')) {
  if (text === "") return undefined;
  return mayHaveTags ? parse(text, untag) : parse(text);
}

/** A value as the model reads it: a string as it is, and data as compact JSON. */
const show = (value) => showWith(value);

function showWith(value, substitute) {
  if (typeof value === "string") return value;
  if (typeof value !== "object" && typeof value !== "function") return String(value);
  let json = serialise(value, SHOWN, substitute) ?? "undefined";
  if (sawNotFinite) json = json.replace(/"\\u0000f(NaN|-?Infinity)"/g, "$1");
  sawNotFinite = false;
  // A label needs no quotes, but a date, being data, keeps them.
  return json[0] === '"' && !(value instanceof Date && !isNaN(+value)) ? parse(json) : json;
}

/** A thrown value, as the model reads it. */
function describe(thrown) {
  try {
    return isError(thrown) ? errorText(thrown) : `Uncaught ${show(thrown)}`;
  } catch {
    return "Uncaught exception, of a value that cannot be shown";
  }
}

define(BigInt.prototype, {
  toJSON() {
    return rawJSON(`${this}`);
  },
});

// The engine's own search is slow in a long text.
const mayHaveBigInteger = (text) =>
  text.length < 1000 ? /\d{16}/.test(text) : host.hasLongInteger([" ", text.toWellFormed()].join(""));

/** As in a tool's result, an integer past 2^53 is a BigInt. A round one is taken for a quantity. */
const withExactIntegers = (reviver) =>
  function (key, value, context) {
    const isRounded = typeof value === "number" && !isSafeInteger(value) && /^-?\d+$/.test(context.source);
    if (isRounded && !/^-?\d{1,13}0{6,}$/.test(context.source)) value = BigInt(context.source);
    return typeof reviver === "function" ? reviver.call(this, key, value, context) : value;
  };

// A replacer must still see the BigInt itself: turning it into a string is the usual idiom.
define(JSON, {
  parse(text, reviver) {
    return parse((text = `${text}`), mayHaveBigInteger(text) ? withExactIntegers(reviver) : reviver);
  },
  stringify(value, replacer, space) {
    if (typeof replacer !== "function") return stringify(value, replacer, space);
    function withBigInts(key, part) {
      if (isRawJSON(part) && typeof this[key] === "bigint") part = this[key];
      const replaced = replacer.call(this, key, part);
      return typeof replaced === "bigint" ? rawJSON(`${replaced}`) : replaced;
    }
    return stringify(value, withBigInts, space);
  },
});

module.exports = { encode, decode, show, showWith, describe, ARGUMENT, STORED, RESULT };
