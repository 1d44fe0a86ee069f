// `recall()`. Each part of an earlier cell is fetched from the host when it is first read.

const { decode } = require("./values.js");
const { header } = require("./wire.js");

const { defineProperty } = Object;
const PLACE = Symbol.for("recall");

let ended; // The ids as they first were, so that a number means one cell throughout.
const recalled = new Map();

function ask(cell, part, call = 0) {
  const answer = decode(host.ask(header("Recall", cell, part, call)));
  if (answer.gone) throw new RangeError(answer.gone);
  return answer;
}

const faultOf = (part, missing) => missing[part] && `The ${part} is not kept, since ${missing[part]}.`;

// They close over no cell, so that a record can be kept in a variable.
const accessors = {};
for (const part of ["value", "output", "input", "result"]) {
  function set(value) {
    Reflect.defineProperty(this, part, { value, writable: true, enumerable: true });
    return value;
  }
  function get() {
    const { cell, call, missing } = this[PLACE];
    if (missing[part]) throw new RangeError(faultOf(part, missing));
    return set.call(this, ask(cell, part, call).found);
  }
  accessors[part] = { get, set };
}

/** A part that is missing throws when it is read, and is told of in `note` when all is printed. */
function definePart(target, part) {
  const fault = faultOf(part, target[PLACE].missing);
  if (fault) target.note = target.note ? `${target.note} ${fault}` : fault;
  defineProperty(target, part, { ...accessors[part], enumerable: !fault, configurable: true });
}

function recordOf(cell) {
  const { missing, calls } = ask(cell, "");
  const record = defineProperty({}, PLACE, { value: { cell, missing } });
  for (const part of ["value", "output"]) definePart(record, part);
  record.calls = calls.map(([at, name, status, missing]) => {
    const call = defineProperty({ name }, PLACE, { value: { cell, call: at, missing } });
    definePart(call, "input");
    call.status = status;
    definePart(call, "result");
    return call;
  });
  return record;
}

function recall(n = 1) {
  if (!Number.isInteger(n) || n < 1) {
    throw new TypeError("recall(n) counts back from 1: recall() is the last cell, recall(2) the one before");
  }
  ended ??= decode(host.ask(header("ListEnded")));
  if (n > ended.length) {
    const reach = ended.length ? `recall(${ended.length}) is the oldest` : "this session has none";
    throw new RangeError(`That cell never ran, or is no longer kept. Of the cells that are, ${reach}.`);
  }
  if (!recalled.has(n)) recalled.set(n, recordOf(ended[n - 1]));
  return recalled.get(n);
}

module.exports = { globals: { recall }, accessors };
