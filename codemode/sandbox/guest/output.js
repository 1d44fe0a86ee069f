// Lines for the model, and messages for the host.

const { show } = require("./values.js");
const { clip, header } = require("./wire.js");

const { parse, stringify } = JSON;
const wellFormed = Function.prototype.call.bind(String.prototype.toWellFormed);

function print(line, deliver = host.send) {
  if (line.length > host.maxTextLength) line = parse(host.shorten(stringify(line))) ?? line;
  const kept = wellFormed(clip(line)); // The host would be slow to mend millions of halves.
  deliver(header("Print", kept, line.length - kept.length));
}

/** Whether these are what `items.forEach(text)` passes. */
function isFromForEach(value, [key, items, ...rest]) {
  if (rest.length || typeof items !== "object" || !items?.forEach) return false;
  const isKeyed = items instanceof Map || items instanceof Set;
  return isKeyed ? items.has(key) : Object.is(items[key], value);
}

function text(value, ...more) {
  const isAlone = !more.length || isFromForEach(value, more);
  print(isAlone ? show(value) : [value, ...more].map((each) => show(each)).join(" "));
}

const globals = {
  text,
  notify: (value) => void host.send(header("Notify", wellFormed(clip(show(value))))),
};

module.exports = { print, globals };
