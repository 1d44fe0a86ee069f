// `Math.random`, from the seed that the host sent. The engine's own generator would repeat
// itself in every worker, since they are all forked from one process.

const { define } = require("./globals.js");
const { header } = require("./wire.js");

const { parse } = JSON;
const { imul } = Math;
const rotate = (word, bits) => (word << bits) | (word >>> (32 - bits));

let a, b, c, d;

/** The xoshiro128** generator of Blackman and Vigna. */
function nextWord() {
  if (a === undefined) [a, b, c, d] = host.seed().match(/.{8}/g).map((hex) => parseInt(hex, 16));
  const word = imul(rotate(imul(b, 5), 7), 9);
  const shifted = b << 9;
  c ^= a;
  d ^= b;
  b ^= c;
  a ^= d;
  c ^= shifted;
  d = rotate(d, 11);
  return word;
}

define(Math, { random: () => ((nextWord() >>> 5) * 2 ** 26 + (nextWord() >>> 6)) / 2 ** 53 });

const POOL_BYTES = 4096;
let pool = new Uint8Array(0);
let isFromSeed;

const reset = (dialect) => (isFromSeed = dialect < 3);

/** For `crypto`. They come from the host, so that `Math.random` gives none of them away. */
function randomise(bytes) {
  if (isFromSeed) return bytes.forEach((_, at) => (bytes[at] = nextWord() >>> 24));
  if (pool.length < bytes.length) {
    const wanted = Math.max(bytes.length, Math.min(POOL_BYTES, 4 * pool.buffer.byteLength));
    pool = Uint8Array.fromBase64(parse(host.ask(header("RandomBytes", wanted))));
  }
  bytes.set(pool.subarray(0, bytes.length));
  pool = pool.subarray(bytes.length);
}

module.exports = { reset, randomise };
