// `console`, as in Node, but that every stream is the cell's output and that data prints as JSON.

const { print } = require("../output.js");
const { show } = require("../values.js");
const { drawTable } = require("./table.js");

const numeric = (convert) => (value) => {
  if (typeof value === "bigint") return show(value);
  return typeof value === "symbol" ? "NaN" : show(convert(value));
};
const quoted = (value) => (typeof value === "string" ? JSON.stringify(value) : show(value));

const SPECIFIERS = {
  s: (value) => (hasOwnText(value) ? String(value) : show(value)),
  d: numeric(Number),
  i: numeric(parseInt),
  f: numeric(parseFloat),
  j: quoted,
  o: quoted,
  O: quoted,
  c: () => "",
};

const counts = new Map();
const stopwatches = new Map();
let indent = "";

/** Whether a `toString` written in JavaScript says how to print it. */
function hasOwnText(value) {
  if (typeof value?.toString !== "function" || value instanceof Date) return false;
  return !`${value.toString}`.includes("[native code]");
}

function format(values) {
  if (values.length < 2 || typeof values[0] !== "string") return values.map((v) => show(v)).join(" ");
  let next = 1;
  const filled = values[0].replace(/%([sdifjoOc%])/g, (specifier, letter) => {
    if (letter === "%") return "%";
    return next < values.length ? SPECIFIERS[letter](values[next++]) : specifier;
  });
  return [filled, ...values.slice(next).map((value) => show(value))].join(" ");
}

function log(...values) {
  const text = format(values);
  print(indent ? indent + text.replaceAll("\n", `\n${indent}`) : text);
}

function group(...label) {
  if (label.length) log(...label);
  indent += "  ";
}

function logTime(method, label, values) {
  const start = stopwatches.get(`${label}`);
  if (start === undefined) return log(`Warning: No such label '${label}' for console.${method}()`);
  const elapsed = Date.now() - start;
  log("%s: %s", label, elapsed < 1000 ? `${elapsed}ms` : `${(elapsed / 1000).toFixed(3)}s`, ...values);
}

const ignore = () => {};

const console = {
  log,
  info: log,
  warn: log,
  error: log,
  debug: log,
  dirxml: log,
  dir: (value) => log(value),
  table: (data, columns) => log(drawTable(data, columns)),
  group,
  groupCollapsed: group,
  groupEnd() {
    indent = indent.slice(2);
  },
  assert(holds, ...values) {
    if (holds) return;
    if (typeof values[0] === "string") log(`Assertion failed: ${values[0]}`, ...values.slice(1));
    else log("Assertion failed", ...values);
  },
  trace(...values) {
    log(Object.assign(new Error(format(values)), { name: "Trace" }).stack);
  },
  count(label = "default") {
    const count = (counts.get(`${label}`) ?? 0) + 1;
    counts.set(`${label}`, count);
    log(`${label}: ${count}`);
  },
  countReset: (label = "default") => void counts.delete(`${label}`),
  time(label = "default") {
    if (!stopwatches.has(`${label}`)) stopwatches.set(`${label}`, Date.now());
  },
  timeLog: (label = "default", ...values) => logTime("timeLog", label, values),
  timeEnd(label = "default") {
    logTime("timeEnd", label, []);
    stopwatches.delete(`${label}`);
  },
  // These do nothing in Node either, without a terminal or an inspector.
  clear: ignore,
  profile: ignore,
  profileEnd: ignore,
  timeStamp: ignore,
};

module.exports = { globals: { console } };
