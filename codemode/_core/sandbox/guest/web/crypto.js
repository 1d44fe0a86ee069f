// The random part of `crypto`.

const { randomise } = require("../random.js");
const { viewBytes } = require("./encoding.js");
const { refuse, tag } = require("./support.js");

const MAX_RANDOM_BYTES = 65536;

const crypto = {
  getRandomValues(array) {
    if (!ArrayBuffer.isView(array) || !/int/i.test(array[Symbol.toStringTag])) {
      throw new DOMException("getRandomValues takes a typed array of integers", "TypeMismatchError");
    }
    if (array.byteLength > MAX_RANDOM_BYTES) {
      throw new DOMException("getRandomValues fills at most 65,536 bytes", "QuotaExceededError");
    }
    randomise(viewBytes(array));
    return array;
  },

  randomUUID() {
    const bytes = new Uint8Array(16);
    randomise(bytes);
    bytes[6] = 0x40 | (bytes[6] & 0x0f); // The version,
    bytes[8] = 0x80 | (bytes[8] & 0x3f); // and the variant.
    return bytes.toHex().replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
  },

  subtle: {},
};

const NO_CRYPTOGRAPHY = "Hashing, signing and encryption need a tool.";
refuse(crypto, "crypto", "createHash createHmac", NO_CRYPTOGRAPHY);
refuse(crypto, "crypto", "randomBytes randomInt", "Use crypto.getRandomValues(new Uint8Array(n)).");
refuse(
  crypto.subtle,
  "crypto.subtle",
  "digest encrypt decrypt sign verify generateKey importKey exportKey deriveKey deriveBits " +
    "wrapKey unwrapKey",
  NO_CRYPTOGRAPHY,
);
tag(crypto, "Crypto");

module.exports = { globals: { crypto } };
