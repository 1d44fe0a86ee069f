// `TextEncoder` and `TextDecoder`, and the conversions behind them.

const { coded, python, tag } = require("./support.js");

const { atob, btoa, encodeURIComponent, unescape } = globalThis;

const LABELS = {
  "utf-8": /^(utf-?8|unicode-1-1-utf-8)$/,
  "utf-16le": /^(utf-16(le)?|ucs-2|unicode)$/,
  "utf-16be": /^utf-16be$/,
  "windows-1252": /^(windows-1252|(x-)?cp1252|latin1|l1|iso[-_]?8859-?1|(us-)?ascii)$/,
};
// Where Windows-1252 departs from Latin-1: the bytes from 0x80 to 0x9f.
const WINDOWS_1252 = "€\x81‚ƒ„…†‡ˆ‰Š‹Œ\x8dŽ\x8f\x90‘’“”•–—˜™š›œ\x9džŸ";

// Going by way of base64 keeps the loops in native code.
const encodeLatin1 = (text) => Uint8Array.fromBase64(btoa(text));
const decodeLatin1 = (bytes) => atob(bytes.toBase64());
const encodeUtf8 = (text) => encodeLatin1(unescape(encodeURIComponent(text.toWellFormed())));
const decodeUtf8 = (bytes) => decode(bytes, "utf-8", false, true)[0];

/** Gives `[text, bytes used]`, or null for a fatal fault. */
function decode(bytes, encoding, fatal, final) {
  if (encoding !== "windows-1252") {
    return python("decodeText", bytes.toBase64(), encoding, fatal, final);
  }
  const text = decodeLatin1(bytes);
  return [text.replace(/[\x80-\x9f]/g, (c) => WINDOWS_1252[c.charCodeAt(0) - 0x80]), bytes.length];
}

/** The longest start of UTF-8 `bytes` that fits in `room` without splitting a character. */
function wholeCharacters(bytes, room) {
  while (room > 0 && bytes[room] >> 6 === 0b10) room--;
  return bytes.subarray(0, room);
}

function viewBytes(source) {
  if (source instanceof ArrayBuffer) return new Uint8Array(source);
  if (ArrayBuffer.isView(source)) {
    return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  }
  throw new TypeError("Expected a Uint8Array or an ArrayBuffer. For an array, use Uint8Array.from(x)");
}

function joinBytes(parts) {
  const joined = new Uint8Array(parts.reduce((length, part) => length + part.length, 0));
  let offset = 0;
  for (const part of parts) {
    joined.set(part, offset);
    offset += part.length;
  }
  return joined;
}

class TextEncoder {
  get encoding() {
    return "utf-8";
  }

  encode(text = "") {
    return encodeUtf8(`${text}`);
  }

  encodeInto(text, target) {
    const bytes = wholeCharacters(encodeUtf8(text), target.length);
    target.set(bytes);
    return { read: decodeUtf8(bytes).length, written: bytes.length };
  }
}

class TextDecoder {
  #unfinished = []; // The bytes of a character that a later chunk will complete.
  #atStart = true;

  constructor(label = "utf-8", options) {
    const name = `${label}`.trim().toLowerCase();
    this.encoding = Object.keys(LABELS).find((encoding) => LABELS[encoding].test(name));
    if (!this.encoding) {
      const known = Object.keys(LABELS).join(", ");
      const message = `The "${label}" encoding is not supported in a cell. These are: ${known}`;
      throw coded(new RangeError(message), "ERR_ENCODING_NOT_SUPPORTED");
    }
    this.fatal = !!options?.fatal;
    this.ignoreBOM = !!options?.ignoreBOM;
  }

  decode(input = new Uint8Array(), options) {
    const bytes = joinBytes([this.#unfinished, viewBytes(input)]);
    const final = !options?.stream;
    const [text, used] = decode(bytes, this.encoding, this.fatal, final) ?? [];
    const dropsMark = this.#atStart && !this.ignoreBOM;
    this.#unfinished = bytes.slice(used ?? bytes.length);
    this.#atStart = final || (this.#atStart && !text);
    if (text === undefined) {
      const message = `The encoded data was not valid for encoding ${this.encoding}`;
      throw coded(new TypeError(message), "ERR_ENCODING_INVALID_ENCODED_DATA");
    }
    return dropsMark && text[0] === "\ufeff" ? text.slice(1) : text;
  }
}

tag(TextEncoder.prototype, "TextEncoder");
tag(TextDecoder.prototype, "TextDecoder");

module.exports = {
  globals: { TextEncoder, TextDecoder },
  encodeLatin1,
  decodeLatin1,
  encodeUtf8,
  decodeUtf8,
  wholeCharacters,
  viewBytes,
  joinBytes,
};
