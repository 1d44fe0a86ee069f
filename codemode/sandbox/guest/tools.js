// `tools` and `ALL_TOOLS`. The catalog stays in the host, so a cell pays only for what it touches.

const { decode, encode, ARGUMENT } = require("./values.js");
const { clip, header } = require("./wire.js");

const { parse } = JSON;
const { defineProperty, prototype: plainObject } = Object;
const NativePromise = Promise;
const MAX_NAME_LENGTH = 512;

class ToolError extends Error {}
defineProperty(ToolError.prototype, "name", { value: "ToolError", writable: true, configurable: true });

const failedCalls = new WeakMap();

/** The number of the call that failed with this value, or 0. */
const callOf = (thrown) => failedCalls.get(thrown) ?? 0;

let inFlight, lastCall, functions, testsForTools;
// What the host last said of its catalog. Any call may change it.
let listing, known;

function reset(cellTestsForTools) {
  inFlight = { __proto__: null };
  functions = { __proto__: null };
  lastCall = 0;
  testsForTools = cellTestsForTools;
  listing = known = undefined;
}

function call(tool, input = {}) {
  const error = new ToolError(); // Made now, so that it points at the line of the call.
  return new NativePromise((resolve, reject) => {
    let encoded;
    try {
      encoded = encode(input, ARGUMENT);
    } catch (cause) {
      if (!(cause instanceof TypeError)) throw cause;
      throw filled(error, tool, `Invalid arguments for ${tool}: ${cause.message}`);
    }
    inFlight[++lastCall] = { tool, error, resolve, reject };
    host.call(header("Call", lastCall, clip(tool, MAX_NAME_LENGTH)), encoded);
  });
}

function filled(error, tool, message, data) {
  error.message = message;
  error.tool = tool;
  error.data = data;
  return error;
}

function land(id) {
  const pending = inFlight[id];
  delete inFlight[id];
  listing = known = undefined;
  return pending;
}

function resolve(id, value, mayHaveTags) {
  land(id).resolve(decode(value, mayHaveTags));
}

function reject(id, message, data) {
  const { tool, error, reject } = land(id);
  failedCalls.set(error, id);
  reject(filled(error, tool, parse(message), decode(data)));
}

const list = () => (listing ??= decode(host.ask(header("ListTools"))));

function exists(name) {
  if (typeof name !== "string") return false;
  known ??= { __proto__: null };
  return (known[name] ??= decode(host.ask(header("HasTool", clip(name, MAX_NAME_LENGTH)))));
}

/** Unless the cell could tell, any name is callable, and the host explains an unknown one. */
function lookUp(name) {
  if (typeof name !== "string") return undefined;
  if (name in functions) return functions[name];
  if ((testsForTools || name in plainObject) && !exists(name)) return undefined;
  return (functions[name] = defineProperty((input) => call(name, input), "name", { value: name }));
}

const tools = new Proxy(
  {},
  {
    get: (own, name) => (Object.hasOwn(own, name) ? own[name] : (lookUp(name) ?? own[name])),
    has: (own, name) => exists(name) || name in own,
    ownKeys: () => list().map(({ name }) => name),
    getOwnPropertyDescriptor: (own, name) =>
      exists(name)
        ? { value: lookUp(name), enumerable: true, configurable: true, writable: true }
        : Reflect.getOwnPropertyDescriptor(own, name),
    preventExtensions: () => false,
  },
);

const globals = {
  tools,
  ToolError,
  get ALL_TOOLS() {
    return list();
  },
  set ALL_TOOLS(value) {
    defineProperty(globalThis, "ALL_TOOLS", { value, writable: true, configurable: true });
  },
};

module.exports = { reset, resolve, reject, callOf, globals };
