// `Decimal`: exact arithmetic under decimal.js's names. worker/decimals.py computes.

const { define } = require("./globals.js");
const { show } = require("./values.js");
const { tag } = require("./web/support.js");
const { header } = require("./wire.js");

const ROUNDINGS = "UP DOWN CEIL FLOOR HALF_UP HALF_DOWN HALF_EVEN".split(" ");
const [DOWN, CEIL, FLOOR, HALF_UP] = [1, 2, 3, 4];
const NUMBER = /^[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,6})?$/i;
const COMPUTED = Symbol();

let digitsOf;

function textOf(value) {
  const digits = digitsOf(value);
  if (digits) return digits;
  const isWritten = typeof value === "string" || typeof value === "number" || typeof value === "bigint";
  if (isWritten && NUMBER.test(`${value}`.trim())) return `${value}`.trim();
  const given = typeof value === "string" ? JSON.stringify(value) : show(value);
  throw new TypeError(`Decimal takes digits such as "1234.50", not ${given.slice(0, 60)}.`);
}

function compute(operation, operands, rounding = HALF_UP) {
  if (!ROUNDINGS[rounding]) throw new RangeError(`Decimal rounds by ROUND_${ROUNDINGS.join(", ROUND_")}.`);
  const digits = host.decimal(header(operation, +rounding, ...operands.map(textOf)));
  if (digits[0] === "!") throw new RangeError(`Decimal: ${digits.slice(1)}.`);
  return digits;
}

const computed = (...request) => new Exact(compute(...request), COMPUTED);

class Exact {
  #digits;

  static {
    digitsOf = (value) => (Object(value) === value && #digits in value ? value.#digits : undefined);
  }

  constructor(value, mark) {
    this.#digits = mark === COMPUTED ? value : compute("plus", [value]);
  }
}

/** As in decimal.js, `new` may be left out. */
function Decimal(value) {
  return new Exact(value);
}
Decimal.prototype = Exact.prototype;

const operation = (name) => (self, other) => computed(name, [self, other]);
const compare = (self, other) => +compute("compare", [self, other]);
const rounded = (self, places, rounding) => computed("round", [self, places], rounding);

/** Other libraries take places here. `map` passes an index and the array. */
const toWhole = (rounding) => (self, places, more) => {
  if (places && typeof more !== "object") throw new TypeError(`For places, a Decimal has toDecimalPlaces(${places}).`);
  return rounded(self, 0, rounding);
};

function toFixed(self, places, rounding) {
  if (places === undefined) return textOf(self);
  const [whole, fraction = ""] = textOf(rounded(self, places, rounding)).split(".");
  return places > 0 ? `${whole}.${fraction.padEnd(places, "0")}` : whole;
}

// Each takes the number first, and is a method under all its names.
const METHODS = {
  "plus add": operation("add"),
  "minus sub": operation("subtract"),
  "times mul": operation("multiply"),
  "div dividedBy": operation("divide"),
  "divToInt dividedToIntegerBy": operation("divide_int"),
  "mod modulo": operation("remainder"),
  "pow toPower": operation("power"),
  "sqrt squareRoot": (self) => computed("sqrt", [self]),
  "abs absoluteValue": (self) => computed("abs", [self]),
  "neg negated": (self) => computed("minus", [self]),
  "cmp comparedTo": compare,
  "eq equals": (self, other) => compare(self, other) === 0,
  "gt greaterThan": (self, other) => compare(self, other) > 0,
  "gte greaterThanOrEqualTo": (self, other) => compare(self, other) >= 0,
  "lt lessThan": (self, other) => compare(self, other) < 0,
  "lte lessThanOrEqualTo": (self, other) => compare(self, other) <= 0,
  isZero: (self) => compare(self, 0) === 0,
  "isNeg isNegative": (self) => compare(self, 0) < 0,
  "isPos isPositive": (self) => compare(self, 0) >= 0,
  "isInt isInteger": (self) => !textOf(self).includes("."),
  isFinite: () => true,
  isNaN: () => false,
  "dp decimalPlaces": (self) => textOf(self).split(".")[1]?.length ?? 0,
  round: toWhole(HALF_UP),
  floor: toWhole(FLOOR),
  ceil: toWhole(CEIL),
  "trunc truncated": toWhole(DOWN),
  "toDecimalPlaces toDP": (self, places, rounding) => (places === undefined ? self : rounded(self, places, rounding)),
  "toSignificantDigits toSD": (self, digits, rounding) => computed("round_digits", [self, digits], rounding),
  toNearest: (self, unit, rounding) => rounded(self.div(unit), 0, rounding).times(unit),
  toFixed,
  toNumber: (self) => +textOf(self),
  "toString toJSON valueOf": textOf,
  toLocaleString: (self, locales, options) => new Intl.NumberFormat(locales, options).format(textOf(self)),
};
for (const [names, method] of Object.entries(METHODS)) {
  for (const name of names.split(" ")) {
    define(Exact.prototype, {
      [name](...args) {
        return method(this, ...args);
      },
    });
  }
}
for (const name of "add sub mul div mod pow sqrt abs round floor ceil trunc".split(" ")) {
  define(Decimal, { [name]: (first, ...rest) => Decimal(first)[name](...rest) });
}

const folded = (name) => (...values) => values.flat().map((value) => Decimal(value)).reduce((a, b) => computed(name, [a, b]));

define(Decimal, {
  sum: (...values) => folded("add")(0, ...values),
  max: folded("max"),
  min: folded("min"),
  isDecimal: (value) => digitsOf(value) !== undefined,
  set() {
    throw new TypeError("Decimal has no settings. It is exact, and toFixed and toDecimalPlaces take a rounding mode.");
  },
  ...Object.fromEntries(ROUNDINGS.map((name, mode) => [`ROUND_${name}`, mode])),
});
define(Exact.prototype, {
  constructor: Decimal,
  // `a + b` would join their digits, and `a * b` would round them.
  [Symbol.toPrimitive](hint) {
    if (hint === "string") return textOf(this);
    throw new TypeError("Operators would round a Decimal. Use plus, times, lt and so on, `${d}` for text, or toNumber().");
  },
});
tag(Exact.prototype, "Decimal");

/** A Decimal as its digits, and any other value as it is. */
const spelt = (value) => digitsOf(value) ?? value;

module.exports = { spelt, globals: { Decimal } };
