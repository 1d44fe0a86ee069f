// The common part of Node's `Buffer`.

const { define } = require("../globals.js");
const { codec, isEncoding, utf8, utf16le } = require("./codecs.js");
const { decodeLatin1, joinBytes, viewBytes, wholeCharacters } = require("./encoding.js");
const { coded, refuse } = require("./support.js");

const { max, min } = Math;

const wrap = (bytes) => new Buffer(bytes.buffer, bytes.byteOffset, bytes.length);
const invalid = (message) => coded(new TypeError(message), "ERR_INVALID_ARG_TYPE");

/** The codec for text that goes in. Node ignores what is no string, as from `map(Buffer.from)`. */
const writer = (encoding) => codec((typeof encoding === "string" && encoding) || undefined);

function inRange(name, value, low, high) {
  if (value >= low && value <= high) return value;
  const message = `The value of "${name}" is out of range. It must be >= ${low} and <= ${high}.`;
  throw coded(new RangeError(`${message} Received ${value}`), "ERR_OUT_OF_RANGE");
}

function onlyBytes(value) {
  if (value instanceof Uint8Array) return value;
  throw invalid("Expected a Buffer or a Uint8Array. Convert it with Buffer.from(x)");
}

/** The bytes of something to search for or to fill with. */
function pattern(value, encoding) {
  if (typeof value === "string") return writer(encoding).encode(value);
  return typeof value === "number" ? Uint8Array.of(value) : onlyBytes(value);
}

function search(buffer, method, value, offset, encoding) {
  if (typeof offset === "string") [offset, encoding] = [undefined, offset];
  if (offset < 0) offset += buffer.length;
  if (offset < 0 && method === "lastIndexOf") return -1;
  const needle = pattern(value, encoding);
  if (needle.length === 0) return decodeLatin1(buffer)[method]("", offset);

  // Finding the first byte is native, and stops early in a loop over the lines of a large buffer.
  const step = method === "indexOf" ? 1 : -1;
  let at = max(0, offset ?? (step > 0 ? 0 : buffer.length));
  for (; at >= 0 && (at = Uint8Array.prototype[method].call(buffer, needle[0], at)) >= 0; at += step) {
    if (needle.every((byte, index) => buffer[at + index] === byte)) return at;
  }
  return -1;
}

class Buffer extends Uint8Array {
  constructor(source, ...rest) {
    if (typeof source === "string") return Buffer.from(source, rest[0]);
    super(source, ...rest);
  }

  static from(source, encodingOrOffset, length) {
    if (typeof source === "string" || source instanceof String) {
      return wrap(writer(encodingOrOffset).encode(`${source}`));
    }
    if (source instanceof ArrayBuffer) return new Buffer(source, encodingOrOffset, length);
    if (source?.type === "Buffer") source = source.data;
    if (typeof source === "object" && source?.length !== undefined) return new Buffer(source);
    throw invalid("Buffer.from takes a string, bytes or an array. For an object, pass JSON.stringify(x)");
  }

  static alloc(size, fill = 0, encoding) {
    if (typeof size !== "number") throw invalid("The size of a Buffer must be a number");
    return new Buffer(size).fill(fill, 0, size, encoding);
  }

  static allocUnsafe(size) {
    return Buffer.alloc(size);
  }

  static concat(list, length) {
    const joined = joinBytes(list.map(onlyBytes));
    if (length === undefined || list.length === 0) return wrap(joined);
    const sized = new Buffer(length);
    sized.set(joined.subarray(0, length));
    return sized;
  }

  static byteLength(source, encoding) {
    if (typeof source !== "string") return viewBytes(source).length;
    if (/^hex$/i.test(encoding)) return source.length >> 1;
    if (/^base64(url)?$/i.test(encoding)) return (source.replace(/==?$/, "").length * 3) >>> 2;
    return (isEncoding(encoding) ? codec(encoding) : utf8).encode(source).length;
  }

  static compare(a, b) {
    const shared = min(onlyBytes(a).length, onlyBytes(b).length);
    let at = 0;
    while (at < shared && a[at] === b[at]) at++;
    return Math.sign(at < shared ? a[at] - b[at] : a.length - b.length);
  }

  static isBuffer(value) {
    return value instanceof Buffer;
  }

  static isEncoding(name) {
    return isEncoding(name);
  }

  toString(encoding, start = 0, end = this.length) {
    return codec(encoding).decode(this.subarray(max(start, 0), max(end, 0)));
  }

  toLocaleString(...args) {
    return this.toString(...args);
  }

  toJSON() {
    return { type: "Buffer", data: Array.from(this) };
  }

  /** Shares its memory, unlike the slice of a Uint8Array. */
  slice(start, end) {
    return this.subarray(start, end);
  }

  equals(other) {
    return Buffer.compare(this, other) === 0;
  }

  compare(other, otherStart, otherEnd, start, end) {
    return Buffer.compare(this.subarray(start, end), onlyBytes(other).subarray(otherStart, otherEnd));
  }

  copy(target, targetStart = 0, start = 0, end = this.length) {
    inRange("sourceStart", start, 0, this.length);
    inRange("sourceEnd", end, 0, Infinity);
    const room = target.length - inRange("targetStart", targetStart, 0, Infinity);
    if (room <= 0) return 0;
    const bytes = this.subarray(start, min(end, start + room));
    target.set(bytes, targetStart);
    return bytes.length;
  }

  write(text, ...rest) {
    if (typeof text !== "string") throw invalid("A Buffer's write takes a string");
    const format = writer(rest.find((argument) => typeof argument === "string"));
    const [offset = 0, length = this.length] = rest.filter((argument) => typeof argument !== "string");
    inRange("length", length, 0, this.length);
    const room = min(length, this.length - inRange("offset", offset, 0, this.length));
    let bytes = format.encode(text);
    if (format === utf8) bytes = wholeCharacters(bytes, room);
    else bytes = bytes.subarray(0, format === utf16le ? room & ~1 : room);
    this.set(bytes, offset);
    return bytes.length;
  }

  fill(value, ...rest) {
    const [start = 0, end = this.length] = rest.filter((argument) => typeof argument !== "string");
    inRange("offset", start, 0, Infinity);
    inRange("end", end, 0, this.length);
    const bytes = pattern(value || 0, rest.find((argument) => typeof argument === "string"));
    if (bytes.length === 0) throw invalid("The value to fill a Buffer with has no bytes");
    if (bytes.length === 1) return super.fill(bytes[0], start, end);
    for (let at = start; at < end; at++) this[at] = bytes[(at - start) % bytes.length];
    return this;
  }

  indexOf(value, offset, encoding) {
    return search(this, "indexOf", value, offset, encoding);
  }

  lastIndexOf(value, offset, encoding) {
    return search(this, "lastIndexOf", value, offset, encoding);
  }

  includes(value, offset, encoding) {
    return this.indexOf(value, offset, encoding) !== -1;
  }
}

/** Defines the likes of `readUInt16LE` and `writeUInt16LE`. `type` is a DataView's name for it. */
function defineNumber(name, type, bits, [low, high] = []) {
  const size = bits / 8;
  const view = (buffer, offset) => {
    if (!Number.isInteger(offset)) throw new RangeError("The offset must be an integer");
    inRange("offset", offset, 0, buffer.length - size);
    return new DataView(buffer.buffer, buffer.byteOffset + offset, size);
  };
  for (const order of size === 1 ? [""] : ["BE", "LE"]) {
    define(Buffer.prototype, {
      [`read${name}${order}`](offset = 0) {
        return view(this, offset)[`get${type}`](0, order === "LE");
      },
      [`write${name}${order}`](value, offset = 0) {
        if (value < low || value > high) inRange("value", value, low, high);
        view(this, offset)[`set${type}`](0, value, order === "LE");
        return offset + size;
      },
    });
  }
}

for (const bits of [8, 16, 32, 64]) {
  const big = bits === 64 ? "Big" : "";
  const half = 1n << BigInt(bits - 1);
  defineNumber(`${big}Int${bits}`, `${big}Int${bits}`, bits, [-half, half - 1n]);
  for (const unsigned of ["UInt", "Uint"]) {
    defineNumber(`${big}${unsigned}${bits}`, `${big}Uint${bits}`, bits, [0n, 2n * half - 1n]);
  }
}
defineNumber("Float", "Float32", 32);
defineNumber("Double", "Float64", 64);

refuse(
  Buffer.prototype,
  "buffer",
  "readIntBE readIntLE readUIntBE readUIntLE writeIntBE writeIntLE writeUIntBE writeUIntLE " +
    "swap16 swap32 swap64",
  "Use a method of fixed width, such as readUInt32BE, or index the bytes.",
);
refuse(Buffer, "Buffer", "allocUnsafeSlow copyBytesFrom", "Use Buffer.alloc or Buffer.from.");

module.exports = { globals: { Buffer } };
