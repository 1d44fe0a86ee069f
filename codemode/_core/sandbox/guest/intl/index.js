// `Intl`, and the locale methods of the built-in types.

const { define, defineGlobals } = require("../globals.js");
const { collator } = require("./collation.js");
const { dateTimeFormat } = require("./dates.js");
const { numberFormat } = require("./numbers.js");
const { refuse, readLocale, supportedLocales, withoutUndefined } = require("./options.js");
const { ENGLISH, pluralRules, listFormat, relativeTimeFormat } = require("./phrases.js");

const NO_OPTIONS = {};
const MAX_RECENT = 8;

const MISSING = {
  Segmenter: "Use [...text] for code points, or text.split(/\\s+/) for words.",
  DisplayNames: "Write the names that you need in an object.",
  Locale: 'Pass the locale as a string, such as "en-US".',
  getCanonicalLocales: 'Write the tag in its usual form, such as "en-US".',
  supportedValuesOf: "Try the value: one that is not supported throws a RangeError.",
};

const Intl = Object.defineProperty({}, Symbol.toStringTag, { value: "Intl" });

/** Adds a class whose methods are those that `make` gives. The rest of `methods` are refused. */
function defineService(name, make, methods, localeNames) {
  const instances = new WeakMap();
  function Service(locales, options) {
    const service = Object.create((new.target ?? Service).prototype);
    instances.set(service, make(locales, options));
    return service;
  }
  const advice = `Use ${methods[0]}().`;
  for (const method of methods) {
    Object.defineProperty(Service.prototype, method, {
      configurable: true,
      get() {
        return (
          instances.get(this)?.[method] ?? (() => refuse(`Intl.${name}'s ${method}()`, advice))
        );
      },
    });
  }
  Object.defineProperty(Service, "name", { value: name });
  Object.defineProperty(Service.prototype, Symbol.toStringTag, { value: `Intl.${name}` });
  define(Service, { supportedLocalesOf: (locales) => supportedLocales(locales, localeNames) });
  define(Intl, { [name]: Service });
}

const FORMATS = ["format", "formatToParts", "resolvedOptions"];
const RANGES = ["formatRange", "formatRangeToParts"];
defineService("NumberFormat", numberFormat, [...FORMATS, ...RANGES]);
defineService("DateTimeFormat", dateTimeFormat, [...FORMATS, ...RANGES]);
defineService("Collator", collator, ["compare", "resolvedOptions"]);
defineService("PluralRules", pluralRules, ["select", "selectRange", "resolvedOptions"], ENGLISH);
defineService("ListFormat", listFormat, FORMATS, ENGLISH);
defineService("RelativeTimeFormat", relativeTimeFormat, FORMATS, ENGLISH);
for (const [name, advice] of Object.entries(MISSING)) {
  define(Intl, {
    [name]: function () {
      refuse(`Intl.${name}`, advice);
    },
  });
}
defineGlobals({ Intl });

function hasSameValues(options, { values, count }) {
  for (const name in options) {
    const value = options[name];
    if (value !== values[name] || typeof value === "object") return false;
    if (value !== undefined) count--;
  }
  return count === 0;
}

/** Reuses what `make` gave, since a locale method gets the same options for each item of a list. */
function reusing(make) {
  const recent = [];
  return (locales, options = NO_OPTIONS) => {
    // Only the values of a plain object can all be listed.
    const isPlain = options === NO_OPTIONS || options?.__proto__ === Object.prototype;
    if (!isPlain) return make(locales, options);
    const first = Array.isArray(locales) ? locales[0] : locales; // No other is read.
    for (let index = 0; index < recent.length; index++) {
      const entry = recent[index];
      if (entry.first === first && hasSameValues(options, entry)) return entry.made;
    }
    const values = withoutUndefined(options);
    const made = make(locales, options);
    recent.unshift({ first, values, count: Object.keys(values).length, made });
    recent.splice(MAX_RECENT);
    return made;
  };
}

const numbers = reusing(numberFormat);
const collators = reusing(collator);

for (const { prototype } of [Number, BigInt]) {
  const { valueOf } = prototype;
  define(prototype, {
    toLocaleString(locales, options) {
      return numbers(locales, options).format(valueOf.call(this));
    },
  });
}

for (const [name, kinds] of [
  ["toLocaleString", ["date", "time"]],
  ["toLocaleDateString", ["date"]],
  ["toLocaleTimeString", ["time"]],
]) {
  const formats = reusing((locales, options) => dateTimeFormat(locales, options, kinds, kinds));
  define(Date.prototype, {
    [name](locales, options) {
      const time = this.getTime();
      return Number.isNaN(time) ? "Invalid Date" : formats(locales, options).format(time);
    },
  });
}

for (const { prototype } of [Array, Object.getPrototypeOf(Uint8Array)]) {
  define(prototype, {
    toLocaleString(locales, options) {
      return Array.from(this, (item) => item?.toLocaleString(locales, options)).join(",");
    },
  });
}

// No supported locale has case rules of its own.
define(String.prototype, {
  localeCompare(other, locales, options) {
    return collators(locales, options).compare(this, other);
  },
  toLocaleLowerCase(locales) {
    readLocale(locales);
    return `${this}`.toLowerCase();
  },
  toLocaleUpperCase(locales) {
    readLocale(locales);
    return `${this}`.toUpperCase();
  },
});
