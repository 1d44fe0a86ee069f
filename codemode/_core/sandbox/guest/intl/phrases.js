// Intl.PluralRules, Intl.ListFormat and Intl.RelativeTimeFormat, in English.

const { toDecimal, round, spell, readRule } = require("./decimal.js");
const { numberFormat } = require("./numbers.js");
const { readLocale, choice } = require("./options.js");

const ENGLISH = ["en-US", "en-GB", "en-CA"];
const UNITS = ["second", "minute", "hour", "day", "week", "month", "quarter", "year"];

function pluralRules(locales, options = {}) {
  readLocale(locales, ENGLISH);
  const type = choice(options, "type", ["cardinal", "ordinal"], "cardinal");
  const { rule } = readRule(options, 0, 3, false);
  function select(value) {
    if (!Number.isFinite(+value)) return "other";
    const [whole, fraction] = spell(round(toDecimal(+value), rule), rule);
    if (type === "cardinal") return Number(whole) === 1 && !fraction ? "one" : "other";
    if (Number(fraction) || whole.at(-2) === "1") return "other";
    return { 1: "one", 2: "two", 3: "few" }[whole.at(-1)] ?? "other";
  }
  return { select };
}

function listFormat(locales, options = {}) {
  const { name } = readLocale(locales, ENGLISH);
  const type = choice(options, "type", ["conjunction", "disjunction"], "conjunction");
  choice(options, "style", ["long"]);
  function format(list = []) {
    const items = [...list];
    if (items.some((item) => typeof item !== "string"))
      throw new TypeError("A list must hold only strings. Use list.map(String).");
    if (items.length < 2) return items.join("");
    const comma = items.length > 2 && name === "en-US" ? "," : "";
    return `${items.slice(0, -1).join(", ")}${comma} ${type === "conjunction" ? "and" : "or"} ${items.at(-1)}`;
  }
  return { format };
}

function relativeTimeFormat(locales, options = {}) {
  const { name } = readLocale(locales, ENGLISH);
  const numeric = choice(options, "numeric", ["always", "auto"], "always");
  choice(options, "style", ["long"]);
  choice(options, "numberingSystem", ["latn"]);
  const number = numberFormat(name);
  function idiom(value, unit) {
    if (unit === "day") return ["yesterday", "today", "tomorrow"][value + 1];
    if (UNITS.indexOf(unit) > UNITS.indexOf("day"))
      return [`last ${unit}`, `this ${unit}`, `next ${unit}`][value + 1];
    return value ? undefined : unit === "second" ? "now" : `this ${unit}`;
  }
  function format(input, units) {
    const value = +input;
    if (!Number.isFinite(value)) throw new RangeError("A relative time must be a finite number.");
    const unit = choice({ unit: String(units).replace(/s$/, "") }, "unit", UNITS);
    const size = number.format(Math.abs(value));
    const span = `${size} ${unit}${size === "1" ? "" : "s"}`;
    // ICU takes a value within half a hundredth of a whole number for that number.
    const phrase =
      numeric === "auto" &&
      idiom((Math.sign(value) * Math.round(Math.abs(value) * 100)) / 100, unit);
    return phrase || (value < 0 || Object.is(value, -0) ? `${span} ago` : `in ${span}`);
  }
  return { format };
}

module.exports = { ENGLISH, pluralRules, listFormat, relativeTimeFormat };
