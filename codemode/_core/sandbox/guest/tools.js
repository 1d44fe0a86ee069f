// `tools` and `ALL_TOOLS`. The catalog stays in the host, so a cell pays only for what it touches.

const { checkAwaits } = require("./awaits.js");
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

let inFlight, lastCall, landed, functions, dialect, testsForTools;
// What the host last said of its catalog. Any call may change it.
let listing, known;

function reset(cellDialect, cellTestsForTools) {
  inFlight = { __proto__: null };
  functions = { __proto__: null };
  lastCall = landed = 0;
  dialect = cellDialect;
  testsForTools = cellTestsForTools;
  listing = known = undefined;
}

const countCalls = () => lastCall;
const countResults = () => landed;
const expectTests = () => (testsForTools = true);

/** `pending` has the call's tool, its error and what settles its promise. It may throw. */
function send(pending, heading, input = {}, extra) {
  const { tool, error } = pending;
  if (extra.length && wouldBeLost(extra)) throw filled(error, tool, tooMany(tool, extra));
  let encoded;
  try {
    encoded = encode(input, ARGUMENT);
  } catch (cause) {
    if (!(cause instanceof TypeError)) throw cause;
    throw filled(error, tool, `Invalid arguments for ${tool}: ${cause.message}`);
  }
  checkAwaits(encoded);
  inFlight[++lastCall] = pending;
  host.call(heading, encoded);
}

/** Not so the index and the collection that `map`, `forEach` or `Array.from` gives a callback. */
function wouldBeLost(extra) {
  if (dialect === 1 || extra.every((argument) => argument === undefined)) return false;
  if (!testsForTools) return true; // The cell hands no tool on.
  const [index, items] = extra;
  if (extra.length === 1) return !Number.isInteger(index) || index < 0;
  return extra.length > 2 || typeof items !== "object" || !items?.[Symbol.iterator];
}

function tooMany(tool, extra) {
  const signature = declarationOf(tool, true);
  const fault = `${tool} takes one argument and was given ${extra.length + 1}, so it was not called.`;
  return signature ? `${fault} Signature: ${signature}` : fault;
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
  landed++;
  listing = known = undefined;
  return pending;
}

function resolve(id, value, mayHaveTags) {
  let result = decode(value, mayHaveTags);
  // Blocks beside an MCP result are there for whoever asks, and leave its declared shape alone.
  if (dialect > 1 && result?.mcpContent) {
    const blocks = { value: result.mcpContent, enumerable: false };
    if (result.mcpResult != null) result = result.mcpResult; // It is no object, so it came in one.
    if (typeof result === "object") Reflect.defineProperty(result, "mcpContent", blocks);
  }
  land(id).resolve(result);
}

const fulfil = (id, result) => land(id).resolve(result);

function reject(id, message, data) {
  const { tool, error, reject } = land(id);
  failedCalls.set(error, id);
  reject(filled(error, tool, parse(message), decode(data)));
}

const declarationOf = (name, isBrief) =>
  decode(host.ask(header("Declaration", clip(`${name}`, MAX_NAME_LENGTH), isBrief)));

const setDeclaration = (entry, value, enumerable) =>
  Reflect.defineProperty(entry, "declaration", { value, enumerable, writable: true });

// Read on demand and not enumerable, so that printing `ALL_TOOLS` stays cheap.
const DECLARATION = {
  configurable: true,
  get() {
    const declaration = declarationOf(this.name, false);
    setDeclaration(this, declaration, false);
    return declaration;
  },
  set(value) {
    setDeclaration(this, value, true);
  },
};

function list() {
  if (listing) return listing;
  listing = decode(host.ask(header("ListTools")));
  if (dialect > 1) for (const entry of listing) defineProperty(entry, "declaration", DECLARATION);
  return listing;
}

function exists(name) {
  if (typeof name !== "string") return false;
  known ??= { __proto__: null };
  return (known[name] ??= decode(host.ask(header("HasTool", clip(name, MAX_NAME_LENGTH)))));
}

/** Unless the cell could tell, any name is callable, and the host explains an unknown one. */
function lookUp(name) {
  if (typeof name !== "string") return undefined;
  if ((testsForTools || name in plainObject) && !exists(name)) return undefined;
  const heading = header("Call", clip(name, MAX_NAME_LENGTH));
  const method = (input, ...extra) => {
    const error = new ToolError(); // Made now, so that it points at the line of the call.
    return new NativePromise((resolve, reject) => send({ tool: name, error, resolve, reject }, heading, input, extra));
  };
  return (functions[name] = defineProperty(method, "name", { value: name }));
}

const isTool = (func) => Object.values(functions).includes(func);

const tools = new Proxy(
  {},
  {
    get: (own, name) => (Object.hasOwn(own, name) ? own[name] : (functions[name] ?? lookUp(name) ?? own[name])),
    has: (own, name) => exists(name) || name in own,
    ownKeys: () => list().map(({ name }) => name),
    getOwnPropertyDescriptor: (own, name) =>
      exists(name)
        ? { value: functions[name] ?? lookUp(name), enumerable: true, configurable: true, writable: true }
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

module.exports = { reset, countCalls, countResults, expectTests, resolve, fulfil, reject, callOf, isTool, globals, DECLARATION };
