// Runs saved cells. The host answers a call to one with its source, and is told how it ended.

const cell = require("./cell.js");
const { addFile, savedOrigin } = require("./stack.js");
const tools = require("./tools.js");
const { decode, describe, encode, RESULT, STORED } = require("./values.js");
const { clip, header } = require("./wire.js");

const { parse, stringify } = JSON;
const { assign } = Object;
const { ToolError } = tools.globals;
const MAX_MESSAGE_LENGTH = 20000;
const MAX_EXCERPT_LENGTH = 120;

const latest = { __proto__: null }; // By name: the file, and its body or its syntax error.

/** Comes before `compile`, so that a syntax error has the file's own line. */
function declare(fields) {
  const [name, source, skipped] = parse(fields);
  latest[name] = { file: addFile(name, source, skipped) };
}

/** Takes what `compile` has just made. `fault` is `[message, line]`, if it made nothing. */
function define(fields) {
  const [name, testsForTools, fault] = parse(fields);
  const body = fault ? null : assign(cell.takeCompiled(), { refuseParameters });
  latest[name] = { file: latest[name].file, fault, body };
  if (testsForTools) tools.expectTests();
}

function refuseParameters() {
  throw new TypeError("A saved cell's function is given one object. Write its parameters as ({ a, b })");
}

function located(message, file, line) {
  const text = file.source.split("\n", line)[line - 1]?.trim().slice(0, MAX_EXCERPT_LENGTH);
  return `${clip(message, MAX_MESSAGE_LENGTH)}\n  ${file.name}.js${text ? `, line ${line}: ${text}` : ""}`;
}

function fail(id, message, data = "") {
  host.post(header("SavedEnded", id, message), data);
  tools.reject(id, stringify(message), data);
}

function dataOf(thrown) {
  try {
    return encode(thrown?.data, RESULT);
  } catch {
    return "";
  }
}

/** Arguments and results cross as they do for any tool: as copies, of plain data. */
async function enter(id, name, args) {
  const { file, fault, body } = latest[parse(name)];
  if (fault) return fail(id, located(fault[0], file, fault[1]));
  let value;
  host.background(1); // Like a call in flight, its timers make the cell linger.
  try {
    value = cell.encodeValueOf(body, await body(decode(args)), STORED);
  } catch (thrown) {
    const message = thrown instanceof ToolError ? `${thrown.message}` : describe(thrown);
    return fail(id, located(message, file, savedOrigin(thrown)?.line ?? 0), dataOf(thrown));
  } finally {
    host.background(-1);
  }
  host.post(header("SavedEnded", id, ""), value);
  tools.resolve(id, value);
}

module.exports = { declare, define, enter };
