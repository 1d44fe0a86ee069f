// Rounds as ICU does: on the shortest decimal digits of a number, not on its binary value.
// A decimal is 0.`digits` × 10^`point`, with no zero at either end of `digits`.

const { choice, integer } = require("./options.js");

const ROUNDING_MODES =
  "ceil floor expand trunc halfCeil halfFloor halfExpand halfTrunc halfEven".split(" ");

/** Reads a finite number, a BigInt or decimal text. */
function toDecimal(value) {
  const text = Object.is(value, -0) ? "-0" : String(value).trim();
  const [, sign, whole, fraction = "", exponent = 0] = /^([-+]?)(\d*)(?:\.(\d*))?(?:e(.+))?$/i.exec(
    text,
  );
  const digits = (whole + fraction).replace(/^0+/, "");
  return trimmed(sign === "-", digits, digits.length - fraction.length + Number(exponent));
}

function trimmed(negative, digits, point) {
  let end = digits.length;
  while (digits[end - 1] === "0") end--;
  return { negative, digits: digits.slice(0, end), point: end ? point : 1 };
}

const shifted = (decimal, places) =>
  decimal.digits ? { ...decimal, point: decimal.point + places } : decimal;

function roundsAway({ negative, digits }, kept, mode) {
  if (mode.startsWith("half")) {
    const rest = kept < 0 ? "0" : digits.slice(kept);
    if (rest !== "5") return rest > "5";
    if (mode === "halfEven") return digits[kept - 1] % 2 === 1;
  }
  const direction = mode.replace("half", "").toLowerCase();
  return direction === "expand" || direction === (negative ? "floor" : "ceil");
}

function round(decimal, rule) {
  const { negative, digits, point } = decimal;
  // Where both limits are set, as they are in compact notation, the more precise one wins.
  const kept = Math.max(
    rule.maximumSignificantDigits ?? -Infinity,
    point + (rule.maximumFractionDigits ?? -Infinity),
  );
  if (!digits || kept >= digits.length) return decimal;
  const head = digits.slice(0, Math.max(kept, 0));
  if (!roundsAway(decimal, kept, rule.roundingMode)) return trimmed(negative, head, point);
  const raised = String(BigInt(head) + 1n);
  return trimmed(negative, raised, point - kept + raised.length);
}

/** Gives the digits before and after the point, padded as the rule asks. */
function spell({ digits, point }, rule) {
  const whole = point > 0 ? digits.slice(0, point).padEnd(point, "0") : "";
  const fraction = point > 0 ? digits.slice(point) : "0".repeat(-point) + digits;
  const width = rule.minimumFractionDigits ?? rule.minimumSignificantDigits - point;
  const isBare = !fraction && rule.trailingZeroDisplay === "stripIfInteger";
  return [
    whole.padStart(rule.minimumIntegerDigits, "0"),
    isBare ? "" : fraction.padEnd(width, "0"),
  ];
}

function readPrecision(options, least, most, isCompact) {
  const fewest = integer(options, "minimumSignificantDigits", 1, 21);
  const significant = integer(options, "maximumSignificantDigits", fewest ?? 1, 21);
  if (fewest || significant)
    return { minimumSignificantDigits: fewest ?? 1, maximumSignificantDigits: significant ?? 21 };
  const minimum = integer(options, "minimumFractionDigits", 0, 20);
  const maximum = integer(options, "maximumFractionDigits", minimum ?? 0, 20);
  if (isCompact && (minimum ?? maximum) === undefined) {
    return {
      minimumSignificantDigits: 1,
      maximumSignificantDigits: 2,
      minimumFractionDigits: 0,
      maximumFractionDigits: 0,
    };
  }
  return {
    minimumFractionDigits: minimum ?? Math.min(least, maximum ?? least),
    maximumFractionDigits: maximum ?? Math.max(most, minimum ?? most),
  };
}

/** Reads the options on digits. `least` and `most` are the default numbers of fraction digits. */
function readRule(options, least, most, isCompact) {
  const digits = {
    minimumIntegerDigits: integer(options, "minimumIntegerDigits", 1, 21, 1),
    ...readPrecision(options, least, most, isCompact),
  };
  choice(options, "roundingPriority", ["auto"]);
  const hasBothLimits = "maximumSignificantDigits" in digits && "maximumFractionDigits" in digits;
  const trailingZeroDisplay = choice(
    options,
    "trailingZeroDisplay",
    ["auto", "stripIfInteger"],
    "auto",
  );
  const rounding = {
    roundingMode: choice(options, "roundingMode", ROUNDING_MODES, "halfExpand"),
    roundingIncrement: Number(choice(options, "roundingIncrement", ["1"], 1)),
    trailingZeroDisplay,
    roundingPriority: hasBothLimits && trailingZeroDisplay === "auto" ? "morePrecision" : "auto",
  };
  return { digits, rounding, rule: { ...digits, ...rounding } };
}

module.exports = { toDecimal, shifted, round, spell, readRule };
