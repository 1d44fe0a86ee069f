// Compiles a cell, runs it, and reports how its body ended.

const { printReturned } = require("./media.js");
const rejections = require("./rejections.js");
const { origin, padding, savedOrigin } = require("./stack.js");
const { describe, encode, RESULT } = require("./values.js");
const { clip, header } = require("./wire.js");

const { parse } = JSON;
const { defineProperty } = Object;
const globalEval = eval;
const enqueue = queueMicrotask;
const MAX_MESSAGE_LENGTH = 20000;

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
    (skipped ? globalEval : scope.evaluate)(`{ throw __cell__; ${declaration} }`);
  } catch (thrown) {
    if (typeof thrown !== "function") return syntaxFault(thrown, body);
    compiled = thrown;
  }
  const length = compiled.toString().length;
  if (length < declaration.length) {
    const lines = declaration.slice(0, length).split("\n");
    return header("SyntaxError: unmatched '}'", lines.length - above.length, lines.at(-1).length);
  }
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

const takeCompiled = () => defineProperty(compiled, "background", { set: lingerFor });

async function run() {
  try {
    compiled.enter = scope.enter;
    const value = await takeCompiled()();
    const encoded = encode(value, RESULT);
    if (value !== undefined) printReturned(value);
    host.returned(header("Returned"), encoded);
  } catch (thrown) {
    fail(thrown);
  }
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

module.exports = { setScope, compile, takeCompiled, run, fail, globals };
