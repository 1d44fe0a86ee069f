// `structuredClone`.

const ERRORS = { __proto__: null, EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError };
const BOXES = [Boolean, Number, String, BigInt];
const OPAQUE = [Promise, WeakMap, WeakSet, Symbol, Iterator];

function refuse(what) {
  throw new DOMException(`${what} could not be cloned.`, "DataCloneError");
}

function put(target, key, value, enumerable = true) {
  Object.defineProperty(target, key, { value, enumerable, writable: true, configurable: true });
}

function structuredClone(root, options) {
  const copies = new Map();
  const unfilled = []; // A queue in place of recursion, so that any depth can be copied.

  function clone(value) {
    if (typeof value === "function" || typeof value === "symbol") refuse(String(value));
    if (typeof value !== "object" || value === null) return value;
    if (!copies.has(value)) copies.set(value, copyWhole(value) ?? startCopy(value));
    return copies.get(value);
  }

  /** Copies what holds no other values. */
  function copyWhole(value) {
    if (Array.isArray(value) || Object.getPrototypeOf(value) === Object.prototype) return;
    if (value instanceof Date) return new Date(value.getTime());
    if (value instanceof RegExp) return new RegExp(value.source, value.flags);
    if (value instanceof ArrayBuffer) return value.slice(0);
    if (value instanceof DOMException) return new DOMException(value.message, value.name);
    if (BOXES.some((box) => value instanceof box)) return Object(value.valueOf());
    const kind = value[Symbol.toStringTag];
    if (ArrayBuffer.isView(value)) {
      const length = value.length ?? value.byteLength;
      return new globalThis[kind](clone(value.buffer), value.byteOffset, length);
    }
    if (OPAQUE.some((type) => value instanceof type) || kind === "URL" || kind === "URLSearchParams") {
      refuse(`#<${kind}>`);
    }
  }

  function startCopy(value) {
    unfilled.push(value);
    if (Array.isArray(value)) return new Array(value.length);
    if (value instanceof Map) return new Map();
    if (value instanceof Set) return new Set();
    return Error.isError(value) ? new (ERRORS[value.name] ?? Error)(value.message) : {};
  }

  function fill(copy, value) {
    if (copy instanceof Map) {
      for (const [key, item] of value) copy.set(clone(key), clone(item));
    } else if (copy instanceof Set) {
      for (const item of value) copy.add(clone(item));
    } else if (Error.isError(copy)) {
      put(copy, "stack", value.stack, false);
      if (Object.hasOwn(value, "cause")) put(copy, "cause", clone(value.cause), false);
    } else {
      for (const key of Object.keys(value)) {
        if (key === "__proto__") put(copy, key, clone(value[key]));
        else copy[key] = clone(value[key]);
      }
    }
  }

  const result = clone(root);
  for (const value of unfilled) fill(copies.get(value), value);
  for (const buffer of options?.transfer ?? []) buffer.transfer();
  return result;
}

module.exports = { globals: { structuredClone } };
