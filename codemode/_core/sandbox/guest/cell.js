// Compiles a cell, runs it, and reports how its body ended.

const { sourceOf } = require("./amounts.js");
const { checkAwaits, sources } = require("./awaits.js");
const { printReturned } = require("./media.js");
const rejections = require("./rejections.js");
const { origin, padding, savedOrigin } = require("./stack.js");
const { decode, describe, encode, RESULT } = require("./values.js");
const { clip, header } = require("./wire.js");

const { parse } = JSON;
const { defineProperty } = Object;
const globalEval = eval;
const enqueue = queueMicrotask;
const MAX_MESSAGE_LENGTH = 20000;

const BUILT_IN = new Set(); // The names of the globals, once main.js has defined them all.

let compiled;
let scope = { prologue: () => "", evaluate: globalEval };

/** Has the cell run among kept variables. Call it before `compile`. */
function setScope(keptScope) {
  scope = keptScope;
}

/**
 * Gives the JSON of `[message, line, column]` for a syntax error, and nothing otherwise.
 * With lines to skip, it is a saved cell.
 */
function compile(bodyJson, skipped) {
  const body = parse(bodyJson);
  const above = (skipped ? "" : scope.prologue(body)) + padding + "\n".repeat(skipped);
  const declaration = `async function __cell__(${skipped ? "args" : ""}) {${above}${body}\n}`;
  try {
    // The hoisted function is thrown out before anything runs, whatever brackets the body closes.
    const block = `{ throw __cell__; ${declaration} }`;
    if (skipped) evaluateWith(ownGlobals(body), block);
    else scope.evaluate(block);
  } catch (thrown) {
    if (typeof thrown !== "function") return syntaxFault(thrown, body);
    compiled = thrown;
  }
  sources.push(body);
  const length = sourceOf(compiled).length;
  if (length < declaration.length) {
    const lines = declaration.slice(0, length).split("\n");
    return header("SyntaxError: unmatched '}'", lines.length - above.length, lines.at(-1).length);
  }
}

/** Runs a block in which the fields of `names` are in scope. */
function evaluateWith(names, block) {
  defineProperty(globalThis, "__scope__", { value: names, configurable: true });
  try {
    return globalEval(`with (__scope__) ${block}`);
  } finally {
    delete globalThis.__scope__;
  }
}

/** For a saved cell, so that a name that it does not declare never reaches its caller's. */
function ownGlobals(body) {
  const names = { __proto__: null };
  for (const name of new Set(body.match(/[\p{ID_Start}$_][\p{ID_Continue}$]*/gu))) {
    if (BUILT_IN.has(name) || name in Object.prototype) continue;
    defineProperty(names, name, {
      configurable: true,
      get() {
        if (!RegExp(`typeof[\\s(]+${RegExp.escape(name)}\\b`).test(body)) throw new ReferenceError(`${name} is not defined`);
      },
      set: (value) => defineProperty(names, name, { value, writable: true }),
    });
  }
  return names;
}

function syntaxFault(error, body) {
  const frame = savedOrigin(error);
  const [line, column] = frame ? [frame.line, frame.column] : origin(error);
  if (line <= body.split("\n").length) return header(describe(error), line, column);
  const message = "SyntaxError: unexpected end of input. A bracket is unmatched or a part missing.";
  return header(message, body.trimEnd().split("\n").length, 0);
}

/** Work such as a `main()` that nobody awaits. Like a call in flight, it makes the cell linger. */
async function lingerFor(work) {
  host.background(1);
  try {
    await work;
  } finally {
    host.background(-1);
  }
}

/** A body sets `isImplicit` when its value is only that of its last statement. */
const takeCompiled = () => defineProperty(compiled, "background", { set: lingerFor });

/** Nobody asked for an implicit value, so one that has no JSON form is no fault. */
function encodeValueOf(body, value, policy) {
  try {
    return encode(value, policy);
  } catch (error) {
    if (!(body.isImplicit && error instanceof TypeError)) throw error;
    return "";
  }
}

async function run() {
  try {
    compiled.enter = scope.enter;
    const body = takeCompiled();
    const value = await body();
    const encoded = encodeValueOf(body, value, RESULT);
    if (value !== undefined) printReturned(value);
    checkAwaits();
    host.returned(header("Returned"), encoded);
  } catch (thrown) {
    fail(thrown);
  }
}

/** A final tool's result is like a `return`: what awaits it stops, and other work runs its course. */
function conclude(result) {
  printReturned(decode(result));
  host.returned(header("Returned"), ""); // The host has the value already.
}

/** Ends the cell as failed. */
function fail(thrown) {
  let report = '["Uncaught null", 0, 0]'; // If there is no memory left to say more.
  try {
    const frame = savedOrigin(thrown); // In a timer, say, that a saved cell had set.
    const place = frame ? `\n  ${frame.file.name}.js, line ${frame.line}` : "";
    report = header(clip(describe(thrown), MAX_MESSAGE_LENGTH) + place, ...origin(thrown));
    rejections.report();
  } finally {
    host.fail(report);
  }
}

const globals = {
  queueMicrotask(callback) {
    if (typeof callback !== "function") throw new TypeError("queueMicrotask takes a function");
    enqueue(() => {
      try {
        callback();
      } catch (thrown) {
        fail(thrown);
      }
    });
  },
  exit() {
    const error = new TypeError("In a saved cell, write return: exit() would end its caller too");
    if (savedOrigin(error)) throw error;
    rejections.report();
    host.returned(header("Returned"), "");
    host.finish();
  },
  yield_control() {
    host.send(header("Yield"));
  },
};

module.exports = { BUILT_IN, setScope, evaluateWith, encodeValueOf, compile, takeCompiled, run, conclude, fail, globals };
