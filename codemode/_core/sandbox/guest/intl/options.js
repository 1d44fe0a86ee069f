// Reads locales, options and tables. What cannot be done exactly as Node does it is refused.

const { parse, stringify } = JSON;

const LOCALES = "en-US en-GB en-CA en-AU en-IN de-DE es-ES fr-FR ja-JP pt-BR sv-SE zh-CN".split(
  " ",
);

function refuse(what, advice) {
  throw new RangeError(`${what} is not supported here. ${advice}`);
}

/** Gives the tag as Node spells it, and the name of its tables, if it has any. */
function findLocale(tag) {
  if (typeof tag !== "string") throw new TypeError('A locale must be a string, such as "en-US".');
  const lower = tag.toLowerCase();
  if (lower === "default") return { tag: "en-US", name: "en-US" };
  const name = LOCALES.find((known) => `${known.toLowerCase()}-`.startsWith(`${lower}-`));
  return name && { tag: name.slice(0, tag.length), name };
}

function tagsIn(locales = []) {
  if (typeof locales === "string") return [locales];
  if (Array.isArray(locales)) return locales;
  return refuse("This kind of locale", 'Pass "en-US" or undefined first, and the options second.');
}

function readLocale(locales, names = LOCALES) {
  const [tag = "en-US"] = tagsIn(locales);
  const locale = findLocale(tag);
  if (names.includes(locale?.name)) return locale;
  return refuse(`The locale ${stringify(tag)}`, `Use one of ${names.join(", ")}.`);
}

const supportedLocales = (locales, names) => [
  ...new Set(tagsIn(locales).map((tag) => readLocale(tag, names).tag)),
];

/** Reads an option that is one of `allowed`. */
function choice(options, name, allowed, fallback) {
  const value = options[name];
  if (value === undefined) return fallback;
  if (allowed.includes(String(value))) return String(value);
  const advice = allowed.length
    ? `Use ${allowed.map((item) => `"${item}"`).join(", ")}.`
    : "Leave it out.";
  return refuse(`${name}: "${String(value)}"`, advice);
}

function integer(options, name, least, most, fallback) {
  if (options[name] === undefined) return fallback;
  const value = Number(options[name]);
  if (value >= least && value <= most) return Math.floor(value);
  throw new RangeError(`${name} value is out of range. Use ${least} to ${most}.`);
}

/** Remembers the results of `make` for up to `limit` keys. */
function cached(make, limit = 256) {
  const results = new Map();
  return (key, ...rest) => {
    let result = results.get(key);
    if (result === undefined) {
      if (results.size >= limit) results.clear();
      results.set(key, (result = make(key, ...rest)));
    }
    return result;
  };
}

const table = cached((name) => parse(host.intlTable(name)));

/** Splits "{hour numeric}:" into the field ["hour", "numeric"] and the field ["literal", ":"]. */
const fieldsOf = cached((pattern) =>
  pattern
    .match(/\{[^}]*\}|[^{]+/g)
    .map((text) => (text[0] === "{" ? text.slice(1, -1).split(" ") : ["literal", text])),
);

const joined = (parts) => parts.map((part) => part.value).join("");

const withoutUndefined = (object) =>
  Object.fromEntries(Object.entries(object).filter(([, value]) => value !== undefined));

module.exports = {
  ...{ refuse, readLocale, supportedLocales, choice, integer },
  ...{ cached, table, fieldsOf, joined, withoutUndefined },
};
