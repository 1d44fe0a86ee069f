// Values for later cells of the session. The host holds them.

const { decode, encode, STORED } = require("./values.js");
const { header } = require("./wire.js");

const MAX_KEY_LENGTH = 4096;

function checked(key) {
  if ((typeof key !== "string" && typeof key !== "number") || key.length > MAX_KEY_LENGTH) {
    throw new TypeError(`A key of store() and load() is a string of up to ${MAX_KEY_LENGTH} characters`);
  }
  return `${key}`;
}

const globals = {
  store: (key, value) => void host.send(header("Store", checked(key)), encode(value, STORED)),
  load: (key) => decode(host.ask(header("Load", checked(key)))),
};

module.exports = { globals };
