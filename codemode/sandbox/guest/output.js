// Lines for the model, and messages for the host.

const { show } = require("./values.js");
const { clip, header } = require("./wire.js");

const { parse, stringify } = JSON;

function print(line, deliver = host.send) {
  if (line.length > host.maxTextLength) line = parse(host.shorten(stringify(line))) ?? line;
  const kept = clip(line);
  deliver(header("Print", kept, line.length - kept.length));
}

const globals = {
  text: (value) => print(show(value)),
  notify: (value) => void host.send(header("Notify", clip(show(value)))),
};

module.exports = { print, globals };
