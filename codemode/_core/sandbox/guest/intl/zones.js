// Time zones: their offsets and names, which the host gives for a zone and a year at a time.

const { header } = require("../wire.js");
const { refuse, cached } = require("./options.js");

const { parse } = JSON;
const MAX_NAME_LENGTH = 64;

const ask = cached((name) => parse(host.ask(header("TimeZone", name))), 4096);

/** Gives the name that Node reports for a zone. */
function zoneId(name) {
  if (name === "UTC") return name;
  const zone = name.length <= MAX_NAME_LENGTH && !name.includes("@") && ask(name);
  if (zone) return zone.id;
  throw new RangeError(
    `Invalid time zone specified: ${name.slice(0, MAX_NAME_LENGTH)}. Use an IANA name, such as "America/New_York" or "UTC".`,
  );
}

/** Gives the seconds by which the zone is ahead of UTC at `date`. */
function offsetAt(zone, date) {
  if (zone === "UTC") return 0;
  const year = date.getUTCFullYear();
  const offsets =
    ask(`${zone}@${year}`) ?? refuse(`The year ${year} in ${zone}`, 'Use timeZone: "UTC".');
  return offsets.findLast(([start]) => start * 1000 <= date.getTime())[1];
}

function offsetName(offset, locale, isLong) {
  const size = Math.abs(offset);
  const fields = [size / 3600, (size / 60) % 60, size % 60].map((field) =>
    String(Math.floor(field)).padStart(2, "0"),
  );
  const shown = fields.slice(0, size % 60 ? 3 : size % 3600 || isLong ? 2 : 1).join(":");
  const minus = locale === "fr-FR" || locale === "sv-SE" ? "−" : "-";
  return (
    (locale === "fr-FR" ? "UTC" : "GMT") +
    (offset < 0 ? minus : "+") +
    (isLong ? shown : shown.replace(/^0/, ""))
  );
}

function zoneName(zone, date, locale, style) {
  const offset = offsetAt(zoneId(zone), date);
  const isLong = style.startsWith("long");
  if (style.endsWith("Offset")) return offsetName(offset, locale, isLong);
  // Short names come first, then the long ones of the English locales.
  const { since, locales, names } = ask(zone);
  const name = names[offset / 60]?.[locales.indexOf(locale) + (isLong ? locales.length : 0)];
  if (name === undefined || (zone !== "UTC" && date.getUTCFullYear() < since)) {
    refuse(
      `The ${style} name of ${zone} in ${locale} for ${date.getUTCFullYear()}`,
      'Use timeZoneName: "shortOffset".',
    );
  }
  return name || offsetName(offset, locale, isLong);
}

module.exports = { zoneId, offsetAt, zoneName };
