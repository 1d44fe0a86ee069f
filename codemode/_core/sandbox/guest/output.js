// Lines for the model, and messages for the host.

const { notePrinted } = require("./awaits.js");
const { define } = require("./globals.js");
const { show } = require("./values.js");
const { clip, header } = require("./wire.js");

const { parse, stringify } = JSON;
const { apply } = Reflect;
const { maxTextLength } = host;
const wellFormed = Function.prototype.call.bind(String.prototype.toWellFormed);

function print(line, isUrgent = true) {
  notePrinted(line);
  const { length } = line;
  if (length > maxTextLength) line = clip(parse(host.shorten(stringify(line))) ?? line);
  // The host would be slow to mend millions of lone surrogates.
  host.print(stringify(wellFormed(line)), length - line.length, isUrgent);
}

/** Whether these are what `items.forEach(text)` passes. */
function isFromForEach(value, [key, items, ...rest]) {
  if (rest.length || typeof items !== "object" || !items?.forEach) return false;
  const isKeyed = items instanceof Map || items instanceof Set;
  return isKeyed ? items.has(key) : Object.is(items[key], value);
}

function text(value, ...more) {
  const isAlone = !more.length || isFromForEach(value, more);
  if (isAlone && typeof value === "string") print(value);
  else print(isAlone ? show(value) : [value, ...more].map((each) => show(each)).join(" "));
}

// These give a callback only an index too, which nothing tells from `text("count", 0)`.
for (const [holder, name, at] of [[Array, "from", 1], [Iterator.prototype, "forEach", 0]]) {
  const native = holder[name];
  define(holder, {
    [name](...args) {
      if (args[at] === text) args[at] = (value) => text(value);
      return apply(native, this, args);
    },
  });
}

const globals = {
  text,
  notify(value) {
    const message = show(value);
    notePrinted(message);
    host.send(header("Notify", wellFormed(clip(message))));
  },
};

module.exports = { print, globals };
