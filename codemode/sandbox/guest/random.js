// `Math.random`, from the seed that the host sent. The engine's own generator would repeat
// itself in every worker, since they are all forked from one process.

const { define } = require("./globals.js");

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

module.exports = { nextWord };
