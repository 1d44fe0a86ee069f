// Writes variables as JSON and reads them back, with their cycles and all that they share.
//
// This is a stored format: see `VERSION` in cells/variables.py. A variable is
// `[name, value, nodes]`, with a node for each object that it was the first to reach. A value is a
// JSON primitive; `[]` for undefined; `[n]` for a node; `[n, name]` for another variable's node; or
// `[word, text]`, as in LEAVES. A node is a plain object of values, or
// `[kind, content, prototype, properties, lock]`, as in KINDS, where the last three may be left out.

const { expectTests, isTool, globals } = require("../tools.js");
const { owners } = require("../web/url.js");
const { builtins, paths, proxies } = require("./builtins.js");
const { classOf, isInborn, recipeOf, remake } = require("./functions.js");

const { isArray } = Array;
const { isError } = Error;
const { isRawJSON, stringify } = JSON;
const { defineProperty, getOwnPropertyDescriptor, getPrototypeOf, setPrototypeOf } = Object;
const { isExtensible, isFrozen, isSealed, prototype: plainObject } = Object;
const { ownKeys } = Reflect;

const MAX_OBJECTS = 500_000; // For all the variables of a cell, since each takes CPU time.
const FEW_OBJECTS = 100; // A variable gets so many even after that.
const LOCKS = [undefined, Object.preventExtensions, Object.seal, Object.freeze];
const [WRITABLE, ENUMERABLE, CONFIGURABLE, ACCESSOR] = [1, 2, 4, 8];
const HOLE = ["hole"];

/** Its message names a kind of value, such as "a Promise". */
class Unkeepable extends Error {}

function refuse(what) {
  throw new Unkeepable(what);
}

function builtin(path) {
  if (path === "tools") expectTests();
  if (!builtins.has(path)) throw new ReferenceError(`${path} is not defined`);
  return builtins.get(path);
}

const LEAVES = { number: Number, bigint: BigInt, symbol: Symbol.for, builtin };

const call = (type, method, value) => type.prototype[method].call(value);
const viaText = (type) => ({ save: (value) => call(type, "toString", value), create: (text) => new type(text) });
const boxed = (type) => ({
  save: (value, writer) => writer.value(call(type, "valueOf", value)),
  create: (content, read) => Object(read(content)),
});

// `save` gives the content of a node, from which `create` makes an object. What may lead back to
// that object is left for `fill`.
const KINDS = {
  __proto__: null,
  Object: {
    save: (value, writer) => writer.fields(value),
    create: (fields) => fields ?? {},
    fill(target, fields, read) {
      for (const key of Object.keys(fields ?? {})) {
        if (typeof fields[key] === "object") target[key] = read(fields[key]);
      }
    },
  },
  Array: {
    save(array, writer) {
      writer.spend(array.length);
      const items = [];
      for (let at = 0; at < array.length; at++) items.push(at in array ? writer.value(array[at]) : HOLE);
      return items;
    },
    create: (items) => items,
    fill(items, _, read) {
      for (let at = 0; at < items.length; at++) {
        if (typeof items[at] !== "object") continue;
        if (items[at]?.[0] === "hole") delete items[at];
        else items[at] = read(items[at]);
      }
    },
  },
  Map: {
    save(map, writer) {
      const items = [];
      Map.prototype.forEach.call(map, (item, key) => items.push(writer.value(key), writer.value(item)));
      return items;
    },
    create: () => new Map(),
    fill(map, items, read) {
      for (let at = 0; at < items.length; at += 2) map.set(read(items[at]), read(items[at + 1]));
    },
  },
  Set: {
    save: (set, writer) => Array.from(call(Set, "values", set), (item) => writer.value(item)),
    create: () => new Set(),
    fill: (set, items, read) => items.forEach((item) => set.add(read(item))),
  },
  Date: {
    save: (date, writer) => writer.value(call(Date, "getTime", date)),
    create: (time, read) => new Date(read(time)),
  },
  RegExp: { save: ({ source, flags }) => [source, flags], create: (parts) => new RegExp(...parts) },
  Error: { save: () => null, create: () => new Error() },
  ArrayBuffer: {
    save(buffer, writer) {
      if (buffer.resizable || buffer.detached) refuse("an ArrayBuffer that is resizable or detached");
      writer.spend(buffer.byteLength);
      return new Uint8Array(buffer).toBase64();
    },
    create: (text) => Uint8Array.fromBase64(text).buffer,
  },
  View: {
    save: (view, writer) => [
      ...[view[Symbol.toStringTag], writer.value(view.buffer)],
      ...[view.byteOffset, view.length ?? view.byteLength],
    ],
    create: ([type, buffer, offset, length], read) => new (builtin(type))(read(buffer), offset, length),
  },
  Number: boxed(Number),
  String: boxed(String),
  Boolean: boxed(Boolean),
  URL: viaText(URL),
  URLSearchParams: {
    save: (params, writer) => (owners.has(params) ? writer.value(owners.get(params)) : `${params}`),
    create: (content, read) => (isArray(content) ? read(content).searchParams : new URLSearchParams(content)),
  },
  Decimal: viaText(Decimal),
  TextEncoder: { save: () => null, create: () => new TextEncoder() },
  // These are not told by their prototypes.
  symbol: { save: (symbol) => symbol.description ?? null, create: (text) => Symbol(text ?? undefined) },
  tool: {
    save: (tool) => tool.name,
    create(name) {
      const tool = globals.tools[name];
      expectTests();
      return tool ?? refuse(`tools.${name}, which is gone`);
    },
  },
  function: {
    save(func, writer) {
      const recipe = recipeOf(func);
      if (recipe.fault) refuse(recipe.fault);
      writer.spend(recipe.code.length);
      if (recipe.kind !== "class") return [recipe];
      return [recipe, writer.value(getPrototypeOf(func)), writer.value(func.prototype)];
    },
    create([recipe, parent], read) {
      if (recipe.tests_for_tools) expectTests();
      return remake(recipe, parent && read(parent));
    },
  },
  prototype: {
    save: (prototype, writer) => writer.value(classOf(prototype)),
    create: (owner, read) => read(owner).prototype,
  },
};
const USUAL_PROTOTYPES = new Map(Object.keys(KINDS).map((kind) => [kind, builtins.get(`${kind}.prototype`)]));

function kindOf(value) {
  if (typeof value === "symbol") return "symbol";
  if (proxies.has(value)) refuse("a Proxy");
  if (typeof value === "function") return isTool(value) ? "tool" : "function";
  if (isRawJSON(value)) refuse("raw JSON");
  if (classOf(value)) return "prototype";
  let base = getPrototypeOf(value);
  for (; base !== null && !paths.has(base); base = getPrototypeOf(base)) {
    if (proxies.has(base)) refuse("a Proxy");
    const owner = classOf(base);
    if (owner && recipeOf(owner).has_private_members) refuse("an object with private (#) members");
  }
  if (isArray(value)) return "Array";
  if (ArrayBuffer.isView(value)) return "View";
  const type = base === null ? "Object" : paths.get(base).replace(/\.prototype$/, "");
  if (type.endsWith("Error")) return isError(value) ? "Error" : "Object";
  return type in KINDS && type !== "Array" ? type : refuse(`${/^[AEIO]/.test(type) ? "an" : "a"} ${type}`);
}

/** The keys of the properties that the content of its node leaves out. */
function otherKeys(value, kind, content) {
  // The keys of a typed array would take far more room than its bytes.
  if (kind === "View" || kind === "tool" || (kind === "Object" && content)) return [];
  const keys = ownKeys(value);
  if (kind === "Array") return keys.slice(keys.lastIndexOf("length") + 1);
  const owner = kind === "prototype" ? classOf(value) : content?.[0]?.kind === "class" && value;
  if (owner) return keys.filter((key) => !isInborn(owner, key, getOwnPropertyDescriptor(value, key)));
  const isGenerator = kind === "function" && /Generator/.test(value[Symbol.toStringTag]);
  return isGenerator ? keys.filter((key) => key !== "prototype") : keys;
}

/** Writes the variables of one cell, one after another. */
class Writer {
  #numbers = new Map();
  #owners = []; // For each number, the variable that has that node.
  #objectsLeft;
  #maxBytes;
  #variable;

  /** The objects that the cell has read are on top of its own. */
  constructor(maxBytes, objectsRead = 0) {
    this.#objectsLeft = MAX_OBJECTS + objectsRead;
    this.#maxBytes = maxBytes;
  }

  /** Gives the JSON, and the names of the earlier variables that it shares objects with. */
  write(name, root) {
    const [first, objects, nodes] = [this.#owners.length, [], []];
    const variable = (this.#variable = { name, first, objects, uses: new Set(), room: this.#maxBytes });
    try {
      const value = this.value(root);
      for (let at = 0; at < objects.length; at++) nodes.push(this.#node(objects[at]));
      return { text: toText([name, value, nodes]), uses: variable.uses };
    } catch (error) {
      for (const object of objects) this.#numbers.delete(object);
      this.#owners.length = first;
      throw error;
    }
  }

  /** Stops early on what is sure to be too large. */
  spend(bytes) {
    if ((this.#variable.room -= bytes) < 0) refuse(tooLarge(this.#maxBytes));
  }

  value(value) {
    switch (typeof value) {
      case "string":
        this.spend(value.length + 3);
        return value;
      case "number":
        if (value === 0 ? 1 / value > 0 : value - value === 0) return value;
        return ["number", value === 0 ? "-0" : `${value}`];
      case "boolean":
        return value;
      case "undefined":
        return [];
      case "bigint":
        return ["bigint", `${value}`];
      case "symbol":
        if (Symbol.keyFor(value) !== undefined) return ["symbol", Symbol.keyFor(value)];
    }
    if (value === null) return null;
    const variable = this.#variable;
    let number = this.#numbers.get(value);
    if (number === undefined) {
      if (paths.has(value)) return ["builtin", paths.get(value)];
      if (--this.#objectsLeft < 0 && variable.objects.length >= FEW_OBJECTS) {
        refuse(`too much data: a cell can keep ${MAX_OBJECTS / 1000},000 objects`);
      }
      this.#numbers.set(value, (number = this.#owners.push(variable) - 1));
      variable.objects.push(value);
    }
    const owner = this.#owners[number];
    if (owner === variable) return [number - owner.first];
    variable.uses.add(owner.name);
    return [number - owner.first, owner.name];
  }

  /** The object's properties as a plain object, or null if any is not an ordinary one. */
  fields(object) {
    const keys = ownKeys(object);
    for (let at = 0; at < keys.length; at++) {
      const { writable, enumerable, configurable } = getOwnPropertyDescriptor(object, keys[at]);
      if (!(writable && enumerable && configurable) || typeof keys[at] === "symbol") return null;
    }
    const fields = { ...object };
    for (let at = 0; at < keys.length; at++) fields[keys[at]] = this.value(fields[keys[at]]);
    this.spend(4 * keys.length);
    return fields;
  }

  #node(value) {
    if (typeof value === "object" && !proxies.has(value) && getPrototypeOf(value) === plainObject) {
      const fields = isExtensible(value) && !isArray(value) && this.fields(value);
      if (fields) return fields;
    }
    const kind = kindOf(value);
    const content = KINDS[kind].save(value, this);
    if (kind === "symbol") return [kind, content];
    const prototype = getPrototypeOf(value);
    const isUsual = typeof value === "function" || prototype === USUAL_PROTOTYPES.get(kind);
    const properties = otherKeys(value, kind, content).map((key) => this.#property(value, key));
    const lock = isExtensible(value) ? 0 : isFrozen(value) ? 3 : isSealed(value) ? 2 : 1;
    if (isUsual && !properties.length && !lock) return [kind, content];
    return [kind, content, isUsual ? 0 : this.value(prototype), properties, lock];
  }

  #property(object, key) {
    const found = getOwnPropertyDescriptor(object, key);
    const parts = "value" in found ? [found.value] : [found.get, found.set];
    const flags =
      (found.writable ? WRITABLE : 0) |
      (found.enumerable ? ENUMERABLE : 0) |
      (found.configurable ? CONFIGURABLE : 0) |
      ("value" in found ? 0 : ACCESSOR);
    return [flags, ...[key, ...parts].map((part) => this.value(part))];
  }
}

const tooLarge = (maxBytes) => `too much data: over max_value_bytes (${maxBytes}) as JSON`;

/** With any `toJSON` that the cell gave all objects or arrays out of the way. */
function toText(data) {
  const patched = [plainObject, Array.prototype].filter((each) => Object.hasOwn(each, "toJSON"));
  const methods = patched.map((each) => getOwnPropertyDescriptor(each, "toJSON"));
  for (const each of patched) delete each.toJSON;
  try {
    return stringify(data);
  } finally {
    patched.forEach((each, at) => defineProperty(each, "toJSON", methods[at]));
  }
}

/** Gives the values of variables that were written together. It uses up their parsed JSON. */
function readAll(variables) {
  const tables = new Map();
  for (const [name, , nodes] of variables) {
    const made = new Array(nodes.length).fill();
    const object = (at) => {
      const node = nodes[at];
      return (made[at] ??= isArray(node) ? KINDS[node[0]].create(node[1], read) : node);
    };
    const read = (value) => {
      if (typeof value !== "object" || value === null) return value;
      if (typeof value[0] !== "number") return value.length ? LEAVES[value[0]](value[1]) : undefined;
      return value.length === 1 ? object(value[0]) : tables.get(value[1]).object(value[0]);
    };
    tables.set(name, { object, read });
  }
  return variables.map(([name, value, nodes]) => {
    const { object, read } = tables.get(name);
    for (let at = 0; at < nodes.length; at++) {
      if (isArray(nodes[at])) complete(object(at), nodes[at], read);
      else KINDS.Object.fill(nodes[at], nodes[at], read);
    }
    return read(value);
  });
}

function complete(target, [kind, content, prototype = 0, properties = [], lock = 0], read) {
  KINDS[kind].fill?.(target, content, read);
  if (prototype !== 0) setPrototypeOf(target, read(prototype));
  for (const [flags, ...parts] of properties) {
    const [key, first, second] = parts.map(read);
    defineProperty(target, key, {
      ...(flags & ACCESSOR ? { get: first, set: second } : { value: first, writable: !!(flags & WRITABLE) }),
      enumerable: !!(flags & ENUMERABLE),
      configurable: !!(flags & CONFIGURABLE),
    });
  }
  LOCKS[lock]?.(target);
}

module.exports = { Writer, Unkeepable, readAll, toText, tooLarge };
