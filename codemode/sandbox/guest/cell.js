// Compiles a cell, runs it, and reports how its body ended.

const { print } = require("./output.js");
const { origin, padding } = require("./stack.js");
const { encode, show, RESULT } = require("./values.js");
const { clip, header } = require("./wire.js");

const { parse } = JSON;
const globalEval = eval;
const MAX_MESSAGE_LENGTH = 20000;

let compiled;

/** Gives the JSON of `[message, line, column]` for a syntax error, and nothing otherwise. */
function compile(bodyJson) {
  const body = parse(bodyJson);
  const declaration = `async function __cell__() {${padding}${body}\n}`;
  try {
    // The hoisted function is thrown out before anything runs, whatever brackets the body closes.
    globalEval(`{ throw __cell__; ${declaration} }`);
  } catch (thrown) {
    if (typeof thrown !== "function") return syntaxFault(thrown, body);
    compiled = thrown;
  }
  const length = compiled.toString().length;
  if (length < declaration.length) {
    const lines = declaration.slice(0, length).split("\n");
    return header("SyntaxError: unmatched '}'", lines.length - padding.length, lines.at(-1).length);
  }
}

function syntaxFault(error, body) {
  const [line, column] = origin(error);
  if (line <= body.split("\n").length) return header(describe(error), line, column);
  const message = "SyntaxError: unexpected end of input. A bracket is unmatched or a part missing.";
  return header(message, body.trimEnd().split("\n").length, 0);
}

async function run() {
  try {
    const value = await compiled();
    const encoded = encode(value, RESULT);
    if (value !== undefined) print(show(value), host.post);
    host.returned(header("Returned"), encoded);
  } catch (thrown) {
    fail(thrown);
  }
}

function describe(thrown) {
  return clip(Error.isError(thrown) ? show(thrown) : `Uncaught ${show(thrown)}`, MAX_MESSAGE_LENGTH);
}

/** Ends the cell as failed. */
function fail(thrown) {
  let report = '["Uncaught exception, of a value that cannot be shown", 0, 0]';
  try {
    report = header(describe(thrown), ...origin(thrown));
  } finally {
    host.fail(report);
  }
}

const globals = {
  exit() {
    host.returned(header("Returned"), "");
    host.finish();
  },
  yield_control() {
    host.send(header("Yield"));
  },
};

module.exports = { compile, run, fail, globals };
