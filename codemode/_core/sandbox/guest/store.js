// Values for later cells of the session. The host holds them.
//
// This is a stored format. Plain data is stored as it crosses to a tool. Anything else is
// `[GRAPH, variable]`, in the form that variables/graph.js gives a kept variable.

const { checkAwaits } = require("./awaits.js");
const { isPlaceholder } = require("./placeholder.js");
const { decode, encode, STORED } = require("./values.js");
const { header } = require("./wire.js");

const { parse } = JSON;
const { getPrototypeOf, is, keys, prototype: plainObject } = Object;
const { ownKeys } = Reflect;
const MAX_KEY_LENGTH = 4096;
const GRAPH = '["\\u0000g1",'; // No plain value begins so. The digit is the version.
const NOT_PLAIN = Symbol();

let graphs;

/** variables/graph.js lists the globals as it loads, and so cannot be required from here. */
const useGraphs = (module) => (graphs = module);

function checked(key) {
  if ((typeof key !== "string" && typeof key !== "number") || key.length > MAX_KEY_LENGTH) {
    throw new TypeError(`A key of store() and load() is a string of up to ${MAX_KEY_LENGTH} characters`);
  }
  return `${key}`;
}

/** Whether JSON gives this one value back as it is, whatever it holds. */
function isPlain(value, seen) {
  if (typeof value === "string") return value.isWellFormed();
  if (typeof value !== "object") return typeof value === "number" ? !is(value, -0) : ["boolean", "bigint"].includes(typeof value);
  if (value === null) return true;
  if (seen.size === seen.add(value).size) return false;
  const prototype = getPrototypeOf(value);
  if (prototype === Uint8Array.prototype) return true;
  if (prototype === Array.prototype) return ownKeys(value).length === value.length + 1;
  return prototype === plainObject && !value.toJSON && ownKeys(value).length === keys(value).length;
}

function encodeStored(value) {
  const seen = new Set();
  const leave = () => {
    throw NOT_PLAIN;
  };
  try {
    return encode(value, { ...STORED, cycle: leave, watch: (part) => isPlaceholder(part) || isPlain(part, seen) || leave() });
  } catch (thrown) {
    if (thrown !== NOT_PLAIN) throw thrown;
  }
  try {
    return [GRAPH, new graphs.Writer(Infinity).write("", value).text, "]"].join(""); // A flat string.
  } catch (error) {
    throw error instanceof graphs.Unkeepable ? new TypeError(`store() cannot keep ${error.message}.`) : error;
  }
}

const globals = {
  store(key, value) {
    const encoded = value === undefined ? "" : encodeStored(value);
    checkAwaits(encoded);
    host.send(header("Store", checked(key)), encoded);
  },
  load(key) {
    const text = host.ask(header("Load", checked(key)));
    return text.startsWith(GRAPH) ? graphs.readAll([parse(text)[1]])[0] : decode(text);
  },
};

module.exports = { useGraphs, globals };
