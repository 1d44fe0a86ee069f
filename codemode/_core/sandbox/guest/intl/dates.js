// Intl.DateTimeFormat.

const {
  refuse,
  readLocale,
  choice,
  table,
  fieldsOf,
  joined,
  withoutUndefined,
} = require("./options.js");
const { SYMBOLS, DATE, TIME, CLOCKS, skeleton } = require("./skeleton.js");
const { zoneId, offsetAt, zoneName } = require("./zones.js");

const DEFAULTS = { date: ["year", "month", "day"], time: ["hour", "minute", "second"] };
const REQUIRED = {
  date: ["weekday", ...DEFAULTS.date],
  time: [...DEFAULTS.time, "fractionalSecondDigits"],
};
const HOURS = {
  h11: (hour) => hour % 12,
  h12: (hour) => hour % 12 || 12,
  h23: (hour) => hour,
  h24: (hour) => hour || 24,
};
// Node takes these letters for fields even in a pattern's plain text, such as the "d" of "de".
const LETTERS = {
  weekday: /[Ec]/,
  era: /G/,
  year: /y/,
  month: /[ML]/,
  day: /d/,
  dayPeriod: /b/i,
  minute: /m/,
  second: /s/,
};

function isMisread(fields) {
  const text = fields.flatMap(([type, value]) => (type === "literal" ? value : [])).join("");
  const has = (name) => name !== "dayPeriod" && fields.some(([type]) => type === name);
  return (
    /[hkHKSzOv]/.test(text) ||
    Object.entries(LETTERS).some(([name, letter]) => !has(name) && letter.test(text))
  );
}

/** Reads the parts to show. With none of the `required` kinds, it shows those of `defaults`. */
function readParts(options, required, defaults) {
  for (const name of ["era", "dayPeriod"]) choice(options, name, []);
  const parts = withoutUndefined(
    Object.fromEntries(
      Object.entries(SYMBOLS).map(([name, values]) => [
        name,
        choice(options, name, Object.keys(values)),
      ]),
    ),
  );
  const styles = ["date", "time"].filter((kind) => parts[`${kind}Style`]);
  if (styles.length && styles.length < Object.keys(parts).length) {
    throw new TypeError(
      "dateStyle and timeStyle cannot be mixed with options for single parts. Use one kind.",
    );
  }
  const misplaced = styles.find((kind) => !required.includes(kind));
  if (misplaced) throw new TypeError(`Invalid option : ${misplaced}Style. Use toLocaleString.`);
  if (!styles.length && !required.some((kind) => REQUIRED[kind].some((name) => parts[name]))) {
    for (const name of defaults.flatMap((kind) => DEFAULTS[kind])) parts[name] = "numeric";
  }
  return parts;
}

function findPattern({ patterns, alone, withTime }, parts, clock) {
  const find = (key) => patterns[alone[key]?.[CLOCKS.indexOf(clock)] ?? alone[key]?.[0]];
  const [date, time] = [skeleton(DATE, parts), skeleton(TIME, parts)];
  return (
    find(date + time) ??
    (find(time) && patterns[withTime[date]]?.replace("{time}", find(time))) ??
    refuse(
      `The combination of ${Object.keys(parts).join(", ")}`,
      "Format the date and the time apart, or add the missing parts.",
    )
  );
}

function dateTimeFormat(locales, options = {}, required = ["date", "time"], defaults = ["date"]) {
  const { tag, name } = readLocale(locales);
  const data = table(`dates.${name}`);
  const calendar = choice(options, "calendar", ["gregory"], "gregory");
  const numberingSystem = choice(options, "numberingSystem", ["latn"], "latn");
  const zone = options.timeZone === undefined ? "UTC" : String(options.timeZone);
  const timeZone = zoneId(zone);
  const cycle = choice(options, "hourCycle", Object.keys(HOURS));
  const parts = readParts(options, required, defaults);
  const fields = fieldsOf(
    findPattern(data, parts, options.hour12 === undefined ? cycle : Boolean(options.hour12)),
  );
  const zoneStyle = parts.timeZoneName ?? (parts.timeStyle === "full" ? "long" : "short");

  function formatToParts(value = Date.now()) {
    const date = new Date(Number(value));
    if (Number.isNaN(date.getTime()))
      throw new RangeError("Invalid time value. Pass a valid Date, or milliseconds.");
    const local = new Date(date.getTime() + offsetAt(timeZone, date) * 1000);
    const [year, hour] = [local.getUTCFullYear(), local.getUTCHours()];
    const values = {
      ...{
        year: year > 0 ? year : 1 - year,
        month: local.getUTCMonth() + 1,
        day: local.getUTCDate(),
      },
      ...{ weekday: local.getUTCDay() + 1, dayPeriod: hour < 12 ? 1 : 2 },
      ...{ minute: local.getUTCMinutes(), second: local.getUTCSeconds() },
    };
    function show(type, form, detail) {
      if (type === "literal") return form;
      if (type === "timeZoneName") return zoneName(zone, date, name, zoneStyle);
      if (type === "fractionalSecond")
        return String(1000 + local.getUTCMilliseconds()).slice(
          1,
          1 + Number(parts.fractionalSecondDigits),
        );
      if (detail && type !== "hour") return data.names[detail][values[type] - 1];
      const number = type === "hour" ? HOURS[detail](hour) : values[type];
      return form === "2-digit" ? String(100 + (number % 100)).slice(1) : String(number);
    }
    return fields.map(([type, form, detail]) => ({ type, value: show(type, form, detail) }));
  }

  function resolvedOptions() {
    const field = (type) => fields.find((candidate) => candidate[0] === type);
    const hourCycle = field("hour")?.[2];
    const { dateStyle, timeStyle, fractionalSecondDigits: digits, timeZoneName } = parts;
    if (!dateStyle && !timeStyle && isMisread(fields))
      refuse("resolvedOptions() for this format", "Use formatToParts().");
    const forms = [...REQUIRED.date, ...DEFAULTS.time].map((type) => [type, field(type)?.[1]]);
    return withoutUndefined({
      ...{
        locale: tag,
        calendar,
        numberingSystem,
        timeZone,
        hourCycle,
        hour12: hourCycle && hourCycle < "h23",
      },
      ...(dateStyle || timeStyle ? { dateStyle, timeStyle } : Object.fromEntries(forms)),
      ...{ fractionalSecondDigits: digits && Number(digits), timeZoneName },
    });
  }

  // Node keeps the narrow space before "PM" in the parts, but not in the text.
  return {
    format: (value) => joined(formatToParts(value)).replaceAll("\u202f", " "),
    formatToParts,
    resolvedOptions,
  };
}

module.exports = { dateTimeFormat };
