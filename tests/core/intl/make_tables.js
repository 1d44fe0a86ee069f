// Writes the tables of guest/intl from what Node answers. Run: node tests/core/intl/make_tables.js

const fs = require("node:fs");
const { execFileSync } = require("node:child_process");
const {
  SYMBOLS,
  DATE,
  TIME,
  CLOCKS,
  skeleton,
} = require("../../../codemode/_core/sandbox/guest/intl/skeleton.js");

const ROOT = `${__dirname}/../../..`;
const LOCALES = "en-US en-GB en-CA en-AU en-IN de-DE es-ES fr-FR ja-JP pt-BR sv-SE zh-CN".split(
  " ",
);
const SAMPLE = Date.UTC(2003, 3, 5, 6, 7, 8, 123);
const HOUR = 3600e3;

const count = (length, make) => Array.from({ length }, (_, index) => make(index));
const partOf = (parts, type) => parts.find((part) => part.type === type)?.value;

/** Gives the index of `value` in `list`, adding it if it is new. */
function intern(list, value) {
  const index = list.findIndex((item) => String(item) === String(value));
  return index < 0 ? list.push(value) - 1 : index;
}

function choices(names) {
  const extend = (all, name) =>
    all.flatMap((options) => [
      options,
      ...Object.keys(SYMBOLS[name]).map((value) => ({ ...options, [name]: value })),
    ]);
  return names.reduce(extend, [{}]);
}

// Dates. A field is {type resolvedOption}, then the index of its list of names if it has one.

const NAMED = {
  month: count(12, (month) => Date.UTC(2003, month, 5)),
  weekday: count(7, (day) => Date.UTC(2003, 5, 1 + day)),
  dayPeriod: [6 * HOUR, 18 * HOUR],
};

function datePattern(locale, options, names) {
  const format = new Intl.DateTimeFormat(locale, { ...options, timeZone: "UTC" });
  const resolved = format.resolvedOptions();
  const at = (time, type) => partOf(format.formatToParts(time), type);
  const field = ({ type, value }) => {
    if (type === "literal") return value;
    if (type === "fractionalSecond" || type === "timeZoneName") return `{${type}}`;
    if (!/^\d+$/.test(value) || (type === "month" && /^[a-z]{4,6}$/.test(resolved.month ?? ""))) {
      const list = NAMED[type].map((time) => at(time, type));
      return `{${type} ${resolved[type] ?? "-"} ${intern(names, list)}}`;
    }
    const width = value.length === 2 ? "2-digit" : "numeric";
    if (type !== "hour") return `{${type} ${width}}`;
    const [midnight, noon] = [+at(0, type), +at(12 * HOUR, type)];
    return `{hour ${width} ${{ 12: "h12", 24: "h24" }[midnight] ?? (noon ? "h23" : "h11")}}`;
  };
  return format.formatToParts(SAMPLE).map(field).join("");
}

function dateTable(locale) {
  const table = { names: [], patterns: [], alone: {}, withTime: {} };
  const pattern = (options) => datePattern(locale, options, table.names);
  const add = (options) => {
    const clocks = options.hour || options.timeStyle ? CLOCKS : [undefined];
    const key = skeleton(DATE, options) + skeleton(TIME, options);
    table.alone[key] = clocks.map((clock) => {
      const choice = { [typeof clock === "string" ? "hourCycle" : "hour12"]: clock };
      return intern(table.patterns, pattern({ ...options, ...choice }));
    });
  };
  const times = choices(TIME.slice(0, -1)).filter(
    ({ hour, minute, second, fractionalSecondDigits: digits, timeZoneName }) =>
      (hour ? minute || !second : (minute || second) && !timeZoneName) &&
      (!digits || (second && digits === "3")),
  );
  times.forEach(add);
  choices(["dateStyle", "timeStyle"]).slice(1).forEach(add);
  const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit" };
  for (const date of choices(DATE.slice(0, -1)).slice(1)) {
    add(date);
    if (date.year || date.month || date.day) {
      const joined = pattern({ ...date, ...clock }).replace(pattern(clock), "{time}");
      if (joined.includes("{time}"))
        table.withTime[skeleton(DATE, date)] = intern(table.patterns, joined);
      if (date.month && date.day)
        for (const timeZoneName of ["short", "long"]) add({ ...date, timeZoneName });
    } else if (date.weekday !== "narrow") {
      // A weekday alone has patterns of its own with a time.
      const isCommon = (time) =>
        time.hour && !time.fractionalSecondDigits && (time.timeZoneName ?? "short") === "short";
      for (const time of times.filter(isCommon)) add({ ...date, ...time });
    }
  }
  return table;
}

// Numbers. A layout is the patterns for no sign, a minus and a plus.

function numberPattern(format, value) {
  const field = ({ type, value }) =>
    type === "literal" ? value : type === "currency" ? "{currency}" : `{${type} ${value}}`;
  const text = format.formatToParts(value).map(field).join("");
  return text.replace(/(\{(integer|group|decimal|fraction) [^}]*\})+/, "{number}");
}

function numberTable(locale) {
  const formatter = (options) => new Intl.NumberFormat(locale, options);
  const layouts = [];
  const layout = (options) => {
    const [plain, signed] = [formatter(options), formatter({ ...options, signDisplay: "always" })];
    return intern(layouts, [
      numberPattern(plain, 2),
      numberPattern(plain, -2),
      numberPattern(signed, 2),
    ]);
  };
  const currency = (currency) => {
    const options = { style: "currency", currency };
    const displays = ["symbol", "narrowSymbol", "code"].map((currencyDisplay) => [
      partOf(formatter({ ...options, currencyDisplay }).formatToParts(1), "currency"),
      ...["standard", "accounting"].map((currencySign) =>
        layout({ ...options, currencyDisplay, currencySign }),
      ),
    ]);
    return [formatter(options).resolvedOptions().maximumFractionDigits, ...displays];
  };
  const compact = (options) =>
    count(20, (magnitude) => {
      const format = formatter({ notation: "compact", useGrouping: false, ...options });
      const shift =
        magnitude + 1 - partOf(format.formatToParts(2 * 10 ** magnitude), "integer").length;
      const isOne = shift === magnitude;
      const [one, other] = [isOne ? 1 : 2, 2].map((lead) =>
        numberPattern(format, lead * 10 ** magnitude),
      );
      return one === other ? [shift, other] : [shift, other, one];
    });
  const parts = formatter().formatToParts(1234567.5);
  const currencies = `AED ARS AUD BDT BGN BHD BRL CAD CHF CLP CNY COP CZK DKK EGP EUR GBP HKD HUF IDR ILS INR ISK
    JPY KES KRW KWD MXN MYR NGN NOK NZD PEN PHP PKR PLN QAR RON RUB SAR SEK SGD THB TRY TWD UAH USD VND ZAR`;
  return {
    group: partOf(parts, "group"),
    point: partOf(parts, "decimal"),
    laterGroups: parts[2].value.length,
    groupsFrom: formatter().formatToParts(1000).length > 1 ? 4 : 5,
    decimal: layout({}),
    percent: layout({ style: "percent" }),
    currencies: Object.fromEntries(currencies.split(/\s+/).map((code) => [code, currency(code)])),
    compact: { short: compact({}), long: compact({ compactDisplay: "long" }) },
    layouts,
  };
}

// Sorting: base characters in order, accents in order, and what other characters sort as.

function collationTable() {
  const [base, accent, full] = ["base", "accent", "variant"].map(
    (sensitivity) => new Intl.Collator("en", { sensitivity }).compare,
  );
  const span = ([first, last]) =>
    count(last - first + 1, (index) => String.fromCodePoint(first + index));
  const blocks = [
    [0, 0x2ff],
    [0x370, 0x52f],
    [0x5d0, 0x5ea],
    [0x627, 0x64a],
    [0x1100, 0x11ff],
    [0x1e00, 0x1eff],
    [0x2000, 0x2bff],
    [0x3000, 0x30ff],
    [0x4e00, 0x9fff],
    [0xfb00, 0xfb06],
    [0xfe0e, 0xfe0f],
    [0xfeff, 0xff5e],
    [0x1f1e6, 0x1faff],
  ];
  // A middle dot and the digits of other scripts sort by their neighbours.
  const usable = (char) =>
    !/[\p{Cn}·\u0387]|(?![0-9])\p{Nd}/u.test(char) &&
    (char.normalize("NFD") === char || /[йЙ]/.test(char));
  const chars = blocks.flatMap(span).filter(usable).sort(full);
  const marks = span([0x300, 0x33f])
    .sort(full)
    .filter((mark, index, all) => !index || accent(all[index - 1], mark));
  const letters = span([97, 122]);
  const pairs = letters.flatMap((first) => letters.map((second) => first + second));
  const table = { order: "", marks: marks.join(""), ignored: "", accented: {}, variants: {} };
  let last = "";
  for (const char of chars) {
    const lower = char.toLowerCase();
    if (!full(char, "")) table.ignored += char;
    else if (!base(char, "")) continue;
    else if (!last || base(char, `${last}\uffff`) > 0) table.order += last = char;
    else if (lower !== last || char !== last.toUpperCase()) {
      const accented = marks.map((mark) => last + mark).find((text) => !full(text, lower));
      const variant = [last, char.normalize("NFKD").toLowerCase(), ...pairs].find(
        (text) => !base(text, char),
      );
      if (accented) table.accented[char] = char === lower ? accented : accented.toUpperCase();
      else if (variant && [...variant].every((part) => part !== char))
        table.variants[char] = [variant, accent(variant, char) ? 1 : 2];
    }
  }
  return table;
}

// Zones: [Node's id, the first year that the names hold for, {offset in minutes: index of names}].

function zoneTable() {
  const list =
    "from importlib.resources import files; print((files('tzdata') / 'zones').read_text())";
  const all = execFileSync(`${ROOT}/.venv/bin/python`, ["-c", list], { encoding: "utf8" })
    .trim()
    .split("\n");
  const table = { locales: LOCALES, names: [], zones: {} };
  const described = new Map();
  const formatter = (locale, timeZone, timeZoneName) =>
    new Intl.DateTimeFormat(locale, { timeZone, timeZoneName, year: "numeric" });
  function describe(id) {
    const [long, offset] = ["long", "longOffset"].map((style) => formatter("en-US", id, style));
    const seen = new Map();
    let since = 1970;
    for (let month = 12 * 60; month >= 0 && since === 1970; month--) {
      const time = Date.UTC(1970, month, 15);
      const [, sign, hours = 0, minutes = 0] = /GMT(?:(.)(\d+):(\d+))?/.exec(offset.format(time));
      const [key, name] = [
        (sign === "-" ? -1 : 1) * (hours * 60 + +minutes),
        long.format(time).slice(6),
      ];
      if (!seen.has(key)) seen.set(key, { name, time });
      else if (seen.get(key).name !== name) since = 1971 + Math.floor((month + 1) / 12);
    }
    const formats = ["short", "long"].flatMap((style) =>
      LOCALES.filter((locale) => style === "short" || locale.startsWith("en")).map((locale) =>
        formatter(locale, id, style),
      ),
    );
    const names = (time) =>
      formats
        .map((format) =>
          partOf(format.formatToParts(time), "timeZoneName").replace(/^(GMT|UTC)[-+−].*/, ""),
        )
        .join("|");
    return [
      id,
      since,
      Object.fromEntries(
        [...seen].map(([key, { time }]) => [key, intern(table.names, names(time))]),
      ),
    ];
  }
  for (const zone of all.filter((zone) => zone !== "Factory").sort()) {
    const id = formatter("en", zone).resolvedOptions().timeZone;
    if (!described.has(id)) described.set(id, describe(id));
    // Some aliases of UTC, such as Etc/Greenwich, keep the name GMT.
    table.zones[zone] = id === "UTC" ? [id, ...describe(zone).slice(1)] : described.get(id);
  }
  return table;
}

const write = (path, table) =>
  fs.writeFileSync(`${ROOT}/codemode/_core/${path}.json`, `${JSON.stringify(table)}\n`);
const WRITERS = {
  dates: () =>
    LOCALES.forEach((locale) =>
      write(`sandbox/guest/intl/data/dates.${locale}`, dateTable(locale)),
    ),
  numbers: () =>
    LOCALES.forEach((locale) =>
      write(`sandbox/guest/intl/data/numbers.${locale}`, numberTable(locale)),
    ),
  collation: () => write("sandbox/guest/intl/data/collation", collationTable()),
  zones: () => write("cells/zone_names", zoneTable()),
};
for (const name of process.argv.length > 2 ? process.argv.slice(2) : Object.keys(WRITERS))
  WRITERS[name]();
