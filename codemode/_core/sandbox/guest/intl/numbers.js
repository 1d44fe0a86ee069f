// Intl.NumberFormat.

const { spelt } = require("../decimal.js");
const { toDecimal, shifted, round, spell, readRule } = require("./decimal.js");
const { refuse, readLocale, choice, table, fieldsOf, joined } = require("./options.js");

const CURRENCY_DISPLAYS = ["symbol", "narrowSymbol", "code"];
const CURRENCY_SIGNS = ["standard", "accounting"];
const SIGN_DISPLAYS = ["auto", "never", "always", "exceptZero", "negative"];
const [UNSIGNED, MINUS, PLUS] = [0, 1, 2];
// Elsewhere a compact currency or percentage has patterns of its own.
const COMPACT_CURRENCY_LOCALES = ["en-US", "en-GB", "en-CA"];

function readStyle(options, data) {
  if (options.style === "unit") refuse('style: "unit"', "Format the number, then append the unit.");
  const style = choice(options, "style", ["decimal", "percent", "currency"], "decimal");
  if (style !== "currency") {
    return {
      resolved: { style },
      layout: data[style],
      least: 0,
      most: style === "percent" ? 0 : 3,
    };
  }
  if (options.currency === undefined)
    throw new TypeError("Currency code is required with currency style.");
  const currency = String(options.currency).toUpperCase();
  if (!Object.hasOwn(data.currencies, currency)) {
    refuse(
      `The currency "${currency}"`,
      "Format the number with minimumFractionDigits, then add the code.",
    );
  }
  const currencyDisplay = choice(options, "currencyDisplay", CURRENCY_DISPLAYS, "symbol");
  const sign = choice(options, "currencySign", CURRENCY_SIGNS, "standard");
  const currencySign = options.signDisplay === "never" ? "standard" : sign;
  const [places, ...displays] = data.currencies[currency];
  const [symbol, ...layouts] = displays[CURRENCY_DISPLAYS.indexOf(currencyDisplay)];
  const layout = layouts[CURRENCY_SIGNS.indexOf(currencySign)];
  return {
    resolved: { style, currency, currencyDisplay, currencySign },
    symbol,
    layout,
    least: places,
    most: places,
  };
}

function readGrouping(options, fallback) {
  const { useGrouping = fallback } = options;
  if (typeof useGrouping === "boolean" || !useGrouping) return useGrouping ? "always" : false;
  return choice(options, "useGrouping", ["auto", "always", "min2"], fallback);
}

function signOf(signDisplay, negative, isZero) {
  if (
    signDisplay === "never" ||
    (isZero && (signDisplay === "exceptZero" || signDisplay === "negative"))
  )
    return UNSIGNED;
  if (negative) return MINUS;
  return signDisplay === "always" || signDisplay === "exceptZero" ? PLUS : UNSIGNED;
}

function numberFormat(locales, options = {}) {
  const { tag, name } = readLocale(locales);
  const data = table(`numbers.${name}`);
  const numberingSystem = choice(options, "numberingSystem", ["latn"], "latn");
  const { resolved: style, symbol, layout, least, most } = readStyle(options, data);
  const notation = choice(options, "notation", ["standard", "compact"], "standard");
  const compactDisplay = choice(options, "compactDisplay", ["short", "long"], "short");
  const compact = notation === "compact" && data.compact[compactDisplay];
  const { digits, rounding, rule } = readRule(options, least, most, compact);
  const useGrouping = readGrouping(options, compact ? "min2" : "auto");
  const groupsFrom = { auto: data.groupsFrom, always: 4, min2: 5 }[useGrouping] ?? Infinity;
  const signDisplay = choice(options, "signDisplay", SIGN_DISPLAYS, "auto");
  if (compact && style.style !== "decimal") {
    const isPlain = style.currencySign === "standard" && compactDisplay === "short";
    if (!isPlain || !COMPACT_CURRENCY_LOCALES.includes(name)) {
      refuse(
        `Compact notation with these ${style.style} options in ${name}`,
        "Format a plain compact number, then add the symbol.",
      );
    }
  }
  if (style.currencySign === "accounting" && name === "en-IN") {
    refuse('currencySign: "accounting" in en-IN', "Leave it out, and add the brackets yourself.");
  }
  if (compactDisplay === "long" && compact && !name.startsWith("en")) {
    refuse(`compactDisplay: "long" in ${name}`, 'Use "short", or "en-US".');
  }

  function digitParts(decimal) {
    const [whole, fraction] = spell(decimal, rule);
    const parts = fraction
      ? [
          { type: "fraction", value: fraction },
          { type: "decimal", value: data.point },
        ]
      : [];
    let end = whole.length;
    for (
      let size = 3;
      whole.length >= groupsFrom && end > size;
      end -= size, size = data.laterGroups
    ) {
      parts.push(
        { type: "integer", value: whole.slice(end - size, end) },
        { type: "group", value: data.group },
      );
    }
    parts.push({ type: "integer", value: whole.slice(0, end) });
    return parts.reverse();
  }

  const fill = (pattern, number) =>
    fieldsOf(pattern).flatMap(([type, value = symbol]) =>
      type === "number" ? number : { type, value },
    );

  const scaleOf = (point) => compact[Math.min(Math.max(point, 1), compact.length) - 1];

  function compacted(decimal) {
    const [firstShift] = scaleOf(decimal.point);
    // Rounding may carry the number into the next scale: 999,999 is 1M.
    const [shift, pattern] = scaleOf(round(shifted(decimal, -firstShift), rule).point + firstShift);
    const rounded = round(shifted(decimal, -shift), rule);
    return [rounded, fill(pattern, digitParts(rounded))];
  }

  function formatToParts(given) {
    const input = spelt(given);
    const signed = (parts, negative, isZero) =>
      fill(data.layouts[layout][signOf(signDisplay, negative, isZero)], parts);
    const number = Number(input);
    if (typeof input !== "bigint" && !Number.isFinite(number)) {
      if (symbol && /\p{L}$/u.test(symbol))
        refuse(`Formatting ${number} as ${symbol}`, "Check the value with Number.isFinite first.");
      const part = Number.isNaN(number)
        ? { type: "nan", value: "NaN" }
        : { type: "infinity", value: "∞" };
      return signed([part], number < 0, Number.isNaN(number));
    }
    // Text and BigInts keep the digits that a double would lose.
    const isExact =
      typeof input === "bigint" || (typeof input === "string" && number && !/[box]/i.test(input));
    const decimal = shifted(toDecimal(isExact ? input : number), style.style === "percent" ? 2 : 0);
    if (compact) {
      const [rounded, parts] = compacted(decimal);
      return signed(parts, decimal.negative, !rounded.digits);
    }
    const rounded = round(decimal, rule);
    return signed(digitParts(rounded), decimal.negative, !rounded.digits);
  }

  return {
    format: (value) => joined(formatToParts(value)),
    formatToParts,
    resolvedOptions: () => ({
      ...{ locale: tag, numberingSystem, ...style, ...digits, useGrouping, notation },
      ...{ ...(compact && { compactDisplay }), signDisplay, ...rounding },
    }),
  };
}

module.exports = { numberFormat };
