// Intl.Collator. A string is turned once into a key for each level: letters, accents, then case.

const { refuse, readLocale, choice, cached, table } = require("./options.js");

const { fromCharCode } = String;

const [LETTERS, ACCENTS, CASE] = [0, 1, 2];
const LEVELS = {
  base: [LETTERS],
  accent: [LETTERS, ACCENTS],
  case: [LETTERS, CASE],
  variant: [LETTERS, ACCENTS, CASE],
};
const [PLAIN, UPPER] = ["\x01", "\x02"];
// Stands where a weight is not known. It matters only if a comparison gets that far.
const UNKNOWN = "\uffff";
const MAX_KEYS = 50_000;
const MAX_DIGITS = 254; // ICU reads a longer run as several numbers.

// The characters that a locale sorts in its own way.
const TAILORED = {
  "es-ES": /\u0303/,
  "sv-SE": /[^\0-\x7f]/,
  "ja-JP": /[^\0-\x7f]|\\/,
  "zh-CN": /[^\0-\x7f]/,
};
// These sort as plain characters with an accent, of this rank, that comes after all the real ones.
const LOOKALIKES = {
  ß: ["ss", 0],
  æ: ["ae", 0],
  Æ: ["AE", 0],
  œ: ["oe", 0],
  Œ: ["OE", 0],
  "‘": ["'", 1],
  "’": ["'", 2],
};

const addWeights = (sum, weights) => sum.map((key, level) => key + weights[level]);
const weighAll = (text) => [...text].map((char) => weigh(char)).reduce(addWeights, ["", "", ""]);

const weigh = cached((char) => {
  const { order, marks, ignored, accented, variants } = table("collation");
  if (ignored.includes(char) && char.isWellFormed()) return ["", "", ""];
  if (marks.includes(char)) return ["", fromCharCode(2 + marks.indexOf(char)), PLAIN];
  const lower = char.toLowerCase();
  const isUpper = lower !== char && lower.toUpperCase() === char;
  const spelling = accented[char] ?? (/[йЙ]/.test(char) ? char : char.normalize("NFD"));
  if (spelling !== char) return weighAll(spelling);
  if (LOOKALIKES[char]) {
    const [[first, ...rest], rank] = LOOKALIKES[char];
    return [weigh(first), ["", fromCharCode(2 + marks.length + rank), ""], weighAll(rest)].reduce(
      addWeights,
    );
  }
  if (variants[char]) {
    const [text, level] = variants[char];
    return weighAll(text).fill(UNKNOWN, level);
  }
  const rank = char.isWellFormed() ? order.indexOf(isUpper ? lower : char) : -1;
  return rank < 0
    ? [UNKNOWN, UNKNOWN, UNKNOWN]
    : [fromCharCode(rank + 1), PLAIN, isUpper ? UPPER : PLAIN];
}, 4096);

function weighNumber(digits) {
  const value = digits.replace(/^0+/, "");
  return [
    digits.length > MAX_DIGITS
      ? UNKNOWN
      : weigh("0")[LETTERS] + fromCharCode(value.length + 1) + value,
    PLAIN,
    PLAIN,
  ];
}

function compareUncertain(left, right, a, b) {
  let at = 0;
  while (at < left.length && left[at] === right[at] && left[at] !== UNKNOWN) at++;
  if (left[at] !== UNKNOWN && right[at] !== UNKNOWN) return left < right ? -1 : 1;
  if (a.normalize() === b.normalize()) return 0;
  const [first, second] = [a, b].map((text) => JSON.stringify(text.slice(0, 40)));
  return refuse(
    `Ordering ${first} and ${second} in this locale`,
    "Compare code units: a < b ? -1 : a > b ? 1 : 0.",
  );
}

function collator(locales, options = {}) {
  const { tag, name } = readLocale(locales);
  const usage = choice(
    options,
    "usage",
    name.startsWith("en") ? ["sort", "search"] : ["sort"],
    "sort",
  );
  const sensitivity = choice(options, "sensitivity", Object.keys(LEVELS), "variant");
  const caseFirst = choice(options, "caseFirst", ["upper", "lower", "false"], "false");
  const collation = choice(options, "collation", ["default"], "default");
  const [numeric, ignorePunctuation] = [
    Boolean(options.numeric),
    Boolean(options.ignorePunctuation),
  ];
  const tailored = TAILORED[name];
  const units = numeric ? /[0-9]+|[^]/gu : /[^]/gu;
  const lastIgnored = ignorePunctuation && weigh("`")[LETTERS]; // The first of the symbols.

  const keyOf = cached((text) => {
    const keys = [[], [], []];
    let isSkipping = false;
    for (const unit of text.normalize().match(units) ?? []) {
      let weights = numeric && unit[0] >= "0" && unit[0] <= "9" ? weighNumber(unit) : weigh(unit);
      if (tailored?.test(unit.normalize("NFD"))) weights = [UNKNOWN, UNKNOWN, UNKNOWN];
      if (lastIgnored && weights[LETTERS]) isSkipping = weights[LETTERS] < lastIgnored;
      if (isSkipping) continue;
      keys[LETTERS].push(weights[LETTERS]);
      keys[ACCENTS].push(weights[ACCENTS]);
      keys[CASE].push(caseWeights(weights));
    }
    const key = LEVELS[sensitivity].map((level) => keys[level].join("")).join("\0");
    return { key, isCertain: !key.includes(UNKNOWN) };
  }, MAX_KEYS);

  function caseWeights([letters, , cases]) {
    // Where accents are ignored, they have no case either.
    const kept = sensitivity === "case" ? cases.slice(0, letters.length) : cases;
    return caseFirst === "upper"
      ? kept.replace(/[\x01\x02]/g, (weight) => (weight === UPPER ? PLAIN : UPPER))
      : kept;
  }

  function compare(first, second) {
    const a = `${first}`;
    const b = `${second}`;
    const left = keyOf(a);
    const right = keyOf(b);
    if (!left.isCertain || !right.isCertain) return compareUncertain(left.key, right.key, a, b);
    return left.key < right.key ? -1 : left.key === right.key ? 0 : 1;
  }

  return {
    compare,
    resolvedOptions: () => ({
      locale: tag,
      usage,
      sensitivity,
      ignorePunctuation,
      collation,
      numeric,
      caseFirst,
    }),
  };
}

module.exports = { collator };
