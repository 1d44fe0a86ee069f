// Stops a cell that would join or order amounts as text. Exact ones are strings, so `"10" + "5.50"`
// would pay 105.50. source/operators.py sends the operators here.
//
// A string of digits is an amount if it has a fraction, or if a tool gave it as a `Decimal`.

const { stop } = require("./awaits.js");
const { spelt } = require("./decimal.js");
const { define } = require("./globals.js");
const { countResults } = require("./tools.js");
const { header } = require("./wire.js");

const { apply } = Reflect;
const { parse } = JSON;
const matches = Function.prototype.call.bind(RegExp.prototype.test);
const sourceOf = Function.prototype.call.bind(Function.prototype.toString);
const FIGURE = /^-?\d+(?:\.\d+)?(?:E[+-]\d+)?$/;
const REWRITE = / ""\.__checked__\["[^"]+"\]\(|,\/\*([^_]+)__checked__\*\/|\/\*__checked__\*\/\)/g;

const wholeDecimals = new Set();
let askedAt = -1;
let addend;

const isWritten = (value) => typeof value === "string" && value.length < 100 && value < ":" && matches(FIGURE, value);
const isFigure = (value) => typeof value === "number" || typeof value === "bigint" || isWritten(value);
const hasFraction = (value) => typeof value === "string" && matches(/[.E]/, value);

/** A number counts too. The host is asked at most once for each result. */
function isWholeDecimal(value) {
  if (typeof value !== "string") return true;
  if (askedAt !== countResults()) {
    askedAt = countResults();
    for (const each of parse(host.ask(header("WholeDecimals")))) wholeDecimals.add(each);
  }
  return wholeDecimals.has(value);
}

const areAmounts = (a, b) => hasFraction(a) || hasFraction(b) || (isWholeDecimal(a) && isWholeDecimal(b));

const refuse = (what, advice) => stop(new TypeError(`${what}, since an exact amount is a string. Write ${advice}.`));

function checkSum(a, b) {
  if (!isFigure(a) || !isFigure(b)) return;
  const isDigit = typeof a === "string" && b.length === 1; // A parser builds a number so.
  const beginsTotal = a === 0 && b.length > 1;
  if (isDigit ? isWholeDecimal(b) && areAmounts(a, b) : beginsTotal || areAmounts(a, b)) {
    refuse(`Adding ${b} to ${a} would join them as "${a}${b}"`, "Decimal.sum(a, b), or `${a}${b}` for text");
  }
}

/** It objects only where the order of the texts is not that of the numbers. */
function checkOrder(a, b, isDecimal) {
  if (!isWritten(a) || !isWritten(b) || (a < b === +a < +b && a > b === +a > +b)) return;
  const isRight = +a === +b && a.length === b.length; // A float cannot tell them apart.
  if (!isRight && (isDecimal || areAmounts(a, b))) {
    refuse(`"${a}" and "${b}" would be compared as text`, "Decimal(a).lt(b), or sort by (a, b) => Decimal(a).cmp(b)");
  }
}

const operators = Object.freeze({
  "+": (a, b) => ((typeof a === "string" || typeof b === "string") && checkSum(a, b), a + b),
  "<": (a, b) => (typeof a === "string" && checkOrder(a, b), a < b),
  ">": (a, b) => (typeof a === "string" && checkOrder(a, b), a > b),
  "<=": (a, b) => (typeof a === "string" && checkOrder(a, b), a <= b),
  ">=": (a, b) => (typeof a === "string" && checkOrder(a, b), a >= b),
  spelt,
  addend: (b) => (addend = b),
  "+="(sum) {
    if (typeof sum !== "string" || sum.length > 200 || !isFigure(addend)) return sum;
    const a = sum.slice(0, -`${addend}`.length);
    const mayBeTotal = a === "0" || (addend.length > 1 && isWritten(a)); // Then it was a number.
    checkSum(mayBeTotal && typeof addend === "string" ? +a : a, addend);
    return sum;
  },
});

define(String.prototype, { __checked__: operators }); // A cell could hide a global.
define(Function.prototype, {
  toString() {
    return sourceOf(this).replace(REWRITE, "$1");
  },
});

let isWatchingSorts = false;

function watchSorts() {
  if (isWatchingSorts) return;
  isWatchingSorts = true;
  for (const name of ["sort", "toSorted"]) {
    const native = Array.prototype[name];
    define(Array.prototype, {
      [name](compare) {
        const sorted = apply(native, this, [compare]);
        for (let at = 1; compare === undefined && at < sorted.length; at++) {
          checkOrder(spelt(sorted[at - 1]), spelt(sorted[at]), spelt(sorted[at]) !== sorted[at]);
        }
        return sorted;
      },
    });
  }
  const collate = String.prototype.localeCompare;
  define(String.prototype, {
    localeCompare(other, locales, options) {
      if (this < ":" && !options && !locales) checkOrder(this, other);
      return apply(collate, this, [other, locales, options]);
    },
  });
}

module.exports = { sourceOf, watchSorts };
