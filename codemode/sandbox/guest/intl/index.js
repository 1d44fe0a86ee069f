// `Intl`, and the locale methods of the built-in types.

const { define, defineGlobals } = require("../globals.js");
const { collator } = require("./collation.js");
const { dateTimeFormat } = require("./dates.js");
const { numberFormat } = require("./numbers.js");
const { refuse, readLocale, supportedLocales, cached } = require("./options.js");
const { ENGLISH, pluralRules, listFormat, relativeTimeFormat } = require("./phrases.js");

const { stringify } = JSON;

const MISSING = {
  Segmenter: 'Use [...text] for code points, or text.split(/\\s+/) for words.',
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
        return instances.get(this)?.[method] ?? (() => refuse(`Intl.${name}'s ${method}()`, advice));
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

/** Reuses what `make` gives, since a locale method gets the same options for each item of a list. */
function reusing(make) {
  const find = cached((_, locales, options) => make(locales, options), 16);
  return (locales, options) => {
    if (typeof locales === "object") return make(locales, options);
    if (options === undefined) return find(locales, locales);
    // JSON tells options apart only if they are all plain values of a plain object.
    if (options?.__proto__ !== Object.prototype) return make(locales, options);
    for (const name in options) {
      const value = options[name];
      if (typeof value === "object" || value !== value) return make(locales, options);
    }
    return find(`${locales} ${stringify(options)}`, locales, options);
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
