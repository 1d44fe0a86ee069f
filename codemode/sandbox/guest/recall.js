// `recall()`. Each part of an earlier cell is fetched from the host when it is first read.

const { decode } = require("./values.js");
const { header } = require("./wire.js");

const { defineProperty } = Object;

let ended; // The ids as they first were, so that a number means one cell throughout.
const recalled = new Map();

function ask(cell, part, call = 0) {
  const answer = decode(host.ask(header("Recall", cell, part, call)));
  if (answer.gone) throw new RangeError(answer.gone);
  return answer;
}

/** A part that is missing throws when it is read, and is told of in `note` when all is printed. */
function definePart(target, part, missing, fetch) {
  const settle = (value) => {
    Reflect.defineProperty(target, part, { value, writable: true, enumerable: true });
    return value;
  };
  const fault = missing[part] && `The ${part} is not kept, since ${missing[part]}.`;
  if (fault) target.note = target.note ? `${target.note} ${fault}` : fault;
  defineProperty(target, part, {
    get() {
      if (fault) throw new RangeError(fault);
      return settle(fetch().found);
    },
    set: settle,
    enumerable: !fault,
    configurable: true,
  });
}

function recordOf(cell) {
  const { missing, calls } = ask(cell, "");
  const record = {};
  for (const part of ["value", "output"]) definePart(record, part, missing, () => ask(cell, part));
  record.calls = calls.map(([at, name, status, missing]) => {
    const call = { name };
    definePart(call, "input", missing, () => ask(cell, "input", at));
    call.status = status;
    definePart(call, "result", missing, () => ask(cell, "result", at));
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

module.exports = { globals: { recall } };
