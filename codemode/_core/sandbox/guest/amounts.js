// Refuses to join or to order amounts as text. Exact ones come from tools as strings, so that
// `"10" + "5.50"` would pay 105.50. source/operators.py sends the operators here.

const { define } = require("./globals.js");

const { apply } = Reflect;
const exec = Function.prototype.call.bind(RegExp.prototype.exec);
const FIGURE = /^-?(?:0|[1-9]\d*)(?:\.\d+)?$/;

const isWritten = (value) => typeof value === "string" && value.length < 100 && exec(FIGURE, value) !== null;
const isFigure = (value) => typeof value === "number" || typeof value === "bigint" || isWritten(value);
const isAmount = (value) => typeof value === "string" && host.is_amount(`${exec(FIGURE, value)[0]}`);

function refuse(a, operator, b, fault, advice) {
  const [left, right] = [a, b].map((each) => (typeof each === "string" ? `"${each}"` : each));
  throw new TypeError(`${left} ${operator} ${right} would ${fault}, since an amount from a tool is a string. ${advice}`);
}

function checkSum(a, b) {
  if (!isFigure(a) || !isFigure(b)) return;
  const isDigit = typeof a === "string" && b.length === 1; // A parser builds a number so.
  if (isDigit ? isAmount(a) && isAmount(b) : isAmount(a) || isAmount(b)) {
    refuse(a, "+", b, `join them as "${a}${b}"`, "Write Decimal.sum(a, b), or `${a}${b}` for text.");
  }
}

/** It objects only where the order of the texts is not that of the numbers. */
function checkOrder(a, operator, b) {
  if (!isWritten(a) || !isWritten(b) || (a < b === +a < +b && a > b === +a > +b)) return;
  if (+a === +b && Decimal(a).cmp(b) === (a < b ? -1 : 1)) return; // A float cannot tell them apart.
  if (isAmount(a) || isAmount(b)) {
    refuse(a, operator, b, "compare them as text", "Write Decimal(a).lt(b), or sort by (a, b) => Decimal(a).cmp(b).");
  }
}

const operators = Object.freeze({
  "+": (a, b) => ((typeof a === "string" || typeof b === "string") && checkSum(a, b), a + b),
  "<": (a, b) => (typeof a === "string" && checkOrder(a, "<", b), a < b),
  ">": (a, b) => (typeof a === "string" && checkOrder(a, ">", b), a > b),
  "<=": (a, b) => (typeof a === "string" && checkOrder(a, "<=", b), a <= b),
  ">=": (a, b) => (typeof a === "string" && checkOrder(a, ">=", b), a >= b),
});

define(String.prototype, { __checked__: operators }); // A cell could hide a global.

for (const name of ["sort", "toSorted"]) {
  const native = Array.prototype[name];
  define(Array.prototype, {
    [name](compare) {
      const sorted = apply(native, this, [compare]);
      if (compare === undefined && isWritten(sorted[0]) && isWritten(sorted[sorted.length - 1])) {
        for (let at = 1; at < sorted.length; at++) checkOrder(sorted[at - 1], "before", sorted[at]);
      }
      return sorted;
    },
  });
}
