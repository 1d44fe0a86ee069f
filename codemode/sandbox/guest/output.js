// Lines for the model, and messages for the host.

const { show } = require("./values.js");
const { clip, header } = require("./wire.js");

function print(line, deliver = host.send) {
  const kept = clip(line);
  deliver(header("Print", kept, line.length - kept.length));
}

function log(...values) {
  print(values.map(show).join(" "));
}

const globals = {
  text: (value) => print(show(value)),
  notify: (value) => void host.send(header("Notify", clip(show(value)))),
  console: { log, info: log, warn: log, error: log, debug: log },
};

module.exports = { print, globals };
