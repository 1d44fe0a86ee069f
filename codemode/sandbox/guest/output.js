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

const globals = {
  text: (value) => print(show(value)),
  notify: (value) => void host.send(header("Notify", wellFormed(clip(show(value))))),
};

module.exports = { print, globals };
