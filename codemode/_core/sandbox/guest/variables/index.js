// Kept variables. cells/variables.py is the other half.
//
// A cell's own declarations stay the local variables that they are. Those of earlier cells are
// accessors of the global object, which fetch a value when it is first used. A function that is made
// again finds both through those accessors, and so it sees the latest declaration of each name.

const { BUILT_IN } = require("../cell.js");
const { describe } = require("../values.js");
const { clip, header } = require("../wire.js");
const { watchProxies } = require("./builtins.js");
const { evaluate, shadows } = require("./functions.js");
const { readAll, toText, tooLarge, Unkeepable, Writer } = require("./graph.js");

const { parse } = JSON;
const { defineProperty, getOwnPropertyDescriptor } = Object;

const MAX_NAME_LENGTH = 256;
const MAX_REASON_LENGTH = 200;
const NOT_KEPT = /^(?:__\w+__|eval|arguments)$/; // Those of the first kind are our own.
const STRICT = /^(?:\s|\/\/.*\n|\/\*[^]*?\*\/)*(["'])use strict\1/;
const NO_VALUE = Symbol();

for (const name of Object.getOwnPropertyNames(globalThis)) BUILT_IN.add(name);

const variables = new Map();
const fetched = []; // In order, so that those that did not change are written as they were read.
let listing;
let objectsRead = 0;

const isKept = (name) => name.length <= MAX_NAME_LENGTH && !NOT_KEPT.test(name);

class Variable {
  /** Where and how it was stored, if the cell has read it and not assigned to it. */
  origin;
  #value = NO_VALUE; // What it has apart from a declaration in this cell.
  #isStored;
  #wasConst;
  #local;
  #holder;
  #get = () => this.#read();

  constructor(name, isStored = false, wasConst = false) {
    this.name = name;
    this.#isStored = isStored;
    this.#wasConst = wasConst;
    this.#holder = BUILT_IN.has(name) || name in Object.prototype ? shadows : globalThis;
    const set = (value) => this.#assign(value);
    defineProperty(this.#holder, name, { get: this.#get, set, enumerable: true, configurable: true });
    variables.set(name, this);
  }

  /** `local` reads and writes this cell's variable of the same name. */
  declare(local) {
    if (this.#isStored && peek(local) === undefined) {
      // A `var` that is declared again keeps its value, and no accessor can come between.
      try {
        local.set(this.#read());
      } catch (error) {
        if (!host.is_assigned_first(header(this.name))) throw error;
        local.isLost = true;
      }
    } else {
      local.isNew = true;
    }
    this.#local = local;
  }

  receive(value, origin) {
    if (!this.#isStored || this.#value !== NO_VALUE) return;
    this.#value = value;
    this.origin = origin;
    fetched.push(this);
  }

  /** It was deleted, or a property of the same name has taken its place. */
  get isGone() {
    return getOwnPropertyDescriptor(this.#holder, this.name)?.get !== this.#get;
  }

  /** What to keep of it, or nothing if the cell has not touched it. */
  get state() {
    const value = peek(this.#local);
    if (value !== NO_VALUE && !(this.#local.isLost && value === undefined)) {
      return { value, isConst: isConstant(this.#local), origin: this.#local.isNew ? undefined : this.origin };
    }
    if (this.#value !== NO_VALUE) return { value: this.#value, isConst: this.#wasConst, origin: this.origin };
  }

  #read() {
    const value = peek(this.#local);
    if (value !== NO_VALUE) return value;
    if (this.#value === NO_VALUE && this.#isStored) fetch(this.name);
    if (this.#value !== NO_VALUE) return this.#value;
    throw new ReferenceError(`${this.name} is not ${this.#local ? "initialized" : "defined"}`);
  }

  #assign(value) {
    if (peek(this.#local) !== NO_VALUE) return this.#local.set(value);
    if (this.#wasConst) {
      throw new TypeError(`'${this.name}' is read-only: it is a const of an earlier cell. Declare it again.`);
    }
    this.#value = value;
    this.origin = undefined;
  }
}

function peek(local) {
  try {
    return local ? local.get() : NO_VALUE;
  } catch (error) {
    if (!(error instanceof ReferenceError)) throw error;
    return NO_VALUE; // Its declaration has not run.
  }
}

function isConstant(local) {
  try {
    local.set(local.get());
    return false;
  } catch {
    return true;
  }
}

/** Gives a variable its value, and so too those that share objects with it. */
function fetch(name) {
  const { lost, key, names, assignments, bundle } = parse(host.ask(header("LoadVariable", name)));
  if (lost) throw new ReferenceError(`${name} was not kept, since it held ${lost}. Declare it again.`);
  if (!bundle) return;
  const texts = bundle.map(toText);
  for (const [, , nodes] of bundle) objectsRead += nodes.length;
  const values = readAll(bundle);
  const current = new Set(names); // The others have been assigned since.
  bundle.forEach(([name], at) => {
    const origin = { key, text: texts[at], bundleSize: bundle.length, value: values[at], assignment: assignments?.[name] ?? "0" };
    if (current.has(name)) variables.get(name)?.receive(values[at], origin);
  });
}

/** The cell's first statement calls this, with a function that evaluates code in its scope. */
function enter(evaluateInCell) {
  const locals = new Map();
  for (const name of parse(host.maybe_declared()).filter(isKept)) {
    shadows[name] = shadows; // What the name gives unless the cell declares it.
    try {
      const local = evaluateInCell(`({ get: () => ${name}, set: (__value__) => { ${name} = __value__ } })`);
      if (peek(local) !== shadows) locals.set(name, local);
    } catch (error) {
      if (!(error instanceof SyntaxError)) throw error; // It is a reserved word.
    }
    delete shadows[name];
  }
  for (const [name, isConst] of listing) new Variable(name, true, isConst);
  for (const [name, local] of locals) (variables.get(name) ?? new Variable(name)).declare(local);
}

/** The state of each variable that the cell has touched. Those that it deleted are dropped. */
function touched() {
  const states = new Map();
  for (const variable of new Set([...fetched, ...variables.values()])) {
    if (variable.isGone) host.post(header("DropVariable", variable.name, ""));
    else states.set(variable.name, variable.state);
  }
  // As after `total = 0` or `globalThis.total = 0`, with no declaration.
  for (const name of Object.keys(globalThis)) {
    const found = getOwnPropertyDescriptor(globalThis, name);
    if ("value" in found && isKept(name) && !BUILT_IN.has(name)) {
      states.set(name, { value: found.value, isConst: false });
    }
  }
  return [...states].filter(([, state]) => state);
}

const drop = (name, reason) => host.post(header("DropVariable", name, clip(reason, MAX_REASON_LENGTH)));

/** Writes the variables, and gives them in bundles: those of a bundle share objects. */
function bundles(maxBytes) {
  const writer = new Writer(maxBytes, objectsRead);
  const written = new Map();
  for (const [name, { value, isConst, origin }] of touched()) {
    let text, uses;
    try {
      ({ text, uses } = writer.write(name, value));
    } catch (error) {
      drop(name, error instanceof Unkeepable ? error.message : `what could not be read (${describe(error)})`);
      continue;
    }
    const used = [...uses].map((other) => written.get(other));
    const isUnchanged = origin?.text === text && used.every((other) => other.origin);
    const readFrom = origin && Object.is(origin.value, value) ? origin.assignment : "";
    const entry = { name, text, isConst, readFrom, origin: isUnchanged ? origin : undefined, place: written.size };
    const joined = [entry, ...new Set(used.flatMap((other) => other.bundle))];
    for (const member of joined.sort((a, b) => a.place - b.place)) member.bundle = joined;
    written.set(name, entry);
  }
  return new Set(written.values().map((entry) => entry.bundle));
}

/** Tells the host of all that the cell has changed so far. */
function save(maxBytes) {
  for (const bundle of bundles(maxBytes)) {
    if (bundle.every(({ origin }) => origin?.bundleSize === bundle.length)) continue;
    const json = ["[", bundle.map(({ text }) => text).join(), "]"].join(""); // A flat string.
    const fits = host.offer(header("KeepBundle"), json);
    for (const { name, isConst, readFrom, origin } of bundle) {
      if (fits) host.post(header("KeepVariable", name, isConst, origin?.key ?? "", readFrom));
      else if (!origin) drop(name, tooLarge(maxBytes));
    }
  }
  host.post(header("KeptAll"));
}

/** Gives what guest/cell.js needs to run a cell among the variables of `listingJson`. */
function begin(listingJson) {
  listing = parse(listingJson);
  watchProxies();
  const prologue = (body) =>
    `${STRICT.test(body) ? '"use strict";' : ""} __cell__.enter((__code__) => eval(__code__));`;
  return { prologue, evaluate, enter };
}

module.exports = { begin, save };
