// The encodings of a Buffer. Like Node's, they skip what they cannot read.

const { decodeLatin1, decodeUtf8, encodeLatin1, encodeUtf8 } = require("./encoding.js");
const { coded } = require("./support.js");

const lowBytes = (text) =>
  text.replace(/[^\0-\xff]/g, (unit) => String.fromCharCode(unit.charCodeAt(0) & 0xff));

function fromBase64(text) {
  const [unpadded] = lowBytes(text).split("=", 1);
  const digits = unpadded.replaceAll("-", "+").replaceAll("_", "/").replace(/[^A-Za-z0-9+/]+/g, "");
  return Uint8Array.fromBase64(digits.length % 4 === 1 ? digits.slice(0, -1) : digits);
}

function fromHex(text) {
  const [digits] = lowBytes(text).split(/[^0-9a-f]/i, 1);
  return Uint8Array.fromHex(digits.slice(0, digits.length & ~1));
}

function encodeUtf16(text) {
  const units = new Uint16Array(text.length).map((_, index) => text.charCodeAt(index));
  return new Uint8Array(units.buffer);
}

function decodeUtf16(bytes) {
  const units = new Uint16Array(new Uint8Array(bytes).buffer, 0, bytes.length >> 1);
  return Array.from(units, (unit) => String.fromCharCode(unit)).join("");
}

const utf8 = { encode: encodeUtf8, decode: decodeUtf8 };
const utf16le = { encode: encodeUtf16, decode: decodeUtf16 };
const latin1 = { encode: (text) => encodeLatin1(lowBytes(text)), decode: decodeLatin1 };

const CODECS = {
  __proto__: null,
  utf8,
  "utf-8": utf8,
  utf16le,
  "utf-16le": utf16le,
  ucs2: utf16le,
  "ucs-2": utf16le,
  latin1,
  binary: latin1,
  ascii: { encode: latin1.encode, decode: (bytes) => decodeLatin1(bytes.map((byte) => byte & 0x7f)) },
  hex: { encode: fromHex, decode: (bytes) => bytes.toHex() },
  base64: { encode: fromBase64, decode: (bytes) => bytes.toBase64() },
  base64url: {
    encode: fromBase64,
    decode: (bytes) => bytes.toBase64({ alphabet: "base64url", omitPadding: true }),
  },
};

const isEncoding = (name) => typeof name === "string" && name.toLowerCase() in CODECS;

function codec(name = "utf8") {
  if (isEncoding(name)) return CODECS[name.toLowerCase()];
  const message = `Unknown encoding: ${name}. A Buffer has ${Object.keys(CODECS).join(", ")}`;
  throw coded(new TypeError(message), "ERR_UNKNOWN_ENCODING");
}

module.exports = { codec, isEncoding, utf8, utf16le };
