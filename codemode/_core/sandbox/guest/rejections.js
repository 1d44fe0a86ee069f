// Errors that nobody handled. They don't fail the cell, but the model must hear of them.

const { origin } = require("./stack.js");
const { callOf } = require("./tools.js");
const { describe } = require("./values.js");
const { clip, header } = require("./wire.js");

const MAX_REPORTED = 5;
const MAX_MESSAGE_LENGTH = 500;

const unhandled = new Map();
const { set, delete: remove } = Map.prototype;
let reported = 0;

/** The engine calls this, in mid-operation, so it must run none of the cell's code. */
function onRejection(promise, reason, isHandled) {
  if (isHandled) remove.call(unhandled, promise);
  else set.call(unhandled, promise, reason);
}

/** Replaces the last report, since a promise may get its handler late. */
function report() {
  if (!reported && !unhandled.size) return;
  reported = unhandled.size;
  host.post(header("Unhandled", reported));
  for (const reason of unhandled.values().take(MAX_REPORTED)) {
    const message = clip(describe(reason), MAX_MESSAGE_LENGTH);
    host.post(header("UnhandledError", message, origin(reason)[0], callOf(reason)));
  }
}

module.exports = { onRejection, report };
