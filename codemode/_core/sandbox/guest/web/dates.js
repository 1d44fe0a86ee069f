// Reads dates as Node does. The standard fixes only the ISO form, and on others the engine guesses
// differently: it takes "Q2 2024" for the first of January, which Node refuses.

const { parse: nativeParse, UTC } = Date;

// The usual timestamp, which the engine reads as Node does, and several times faster than this file.
const TIMESTAMP = /^\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01])(?:T(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{3})?Z?)?$/;
const ISO_DAY = /^(\d{4}|(?!-0{6})[+-]\d{6})(?!\d)(?:-(0[1-9]|1[0-2])(?!\d)(?:-(0[1-9]|[12]\d|3[01])(?!\d))?)?/;
const ISO_TIME = /^T(\d\d):(\d\d)(?::(\d\d)(?:\.(\d+))?)?(?:Z|([+-])([01]\d|2[0-3]):?([0-5]\d))?$/i;
const TOKEN = /\d+|[^\0-@\s]+|\([^()]*(?:\([^()]*\)[^()]*)*\)?|[^]/g;
const WORD = /^[^\0-@\s]/;

const MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split(" ");
const ZONES = {
  __proto__: null,
  ...{ z: 0, ut: 0, utc: 0, gmt: 0 },
  ...{ edt: -4, est: -5, cdt: -5, cst: -6, mdt: -6, mst: -7, pdt: -7, pst: -8 },
};
const TIME_LIMITS = [24, 60, 60, 1000];
const CYCLE = { years: 400, milliseconds: 146097 * 86400000 };

const isNumber = (token) => /^\d/.test(token);
const isSign = (token) => token === "+" || token === "-";
const isDay = (number) => number >= 1 && number <= 31;
const milliseconds = (fraction) => +fraction.padEnd(3, "0").slice(0, 3);

function instant([year, month = 1, day = 1], time, offsetMinutes) {
  const isMidnight = time[0] === 24 && !time.slice(1).some(Boolean);
  if (!isMidnight && time.some((part, at) => part >= TIME_LIMITS[at])) return NaN;
  if (month < 1 || month > 12 || !isDay(day)) return NaN;
  const [hour = 0, minute = 0, ...rest] = time;
  const cycles = year >= 0 && year < 100 ? 1 : 0; // `UTC` would read such a year as 19xx.
  const moment = UTC(year + cycles * CYCLE.years, month - 1, day, hour, minute - offsetMinutes, ...rest);
  return moment - cycles * CYCLE.milliseconds;
}

function parseDate(text) {
  if (TIMESTAMP.test(text)) return nativeParse(text);
  const [iso = "", ...fields] = ISO_DAY.exec(text) ?? [];
  const day = fields.filter(Boolean).map(Number);
  const rest = text.slice(iso.length);
  if (iso && !rest) return instant(day, [], 0);
  if (!iso || !/^T(?![^\0-@\s])/i.test(rest)) {
    return new LooseDate(day, iso && day.length < 3 ? rest.replace(/^-/, "") : rest).read();
  }
  const time = ISO_TIME.exec(rest);
  if (!time) return NaN;
  const [, hour, minute, second = 0, fraction = "", sign, zoneHours, zoneMinutes] = time;
  const offset = sign ? `${sign}1` * (zoneHours * 60 + +zoneMinutes) : 0;
  return instant(day, [+hour, +minute, +second, milliseconds(fraction)], offset);
}

/** Sorts the tokens of a free-form date. Each `take` method says whether its token made sense. */
class LooseDate {
  time = [];
  month; // If it was named.
  halfDay; // 0 for AM, 12 for PM.
  zone = {};

  constructor(day, text) {
    this.day = day;
    this.hasNumber = day.length > 0;
    this.tokens = (text.toLowerCase().match(TOKEN) ?? []).reverse();
  }

  get next() {
    return this.tokens.at(-1) ?? "";
  }

  skip(token) {
    return this.next === token && this.tokens.pop();
  }

  read() {
    while (this.next) if (!this.take(this.tokens.pop())) return NaN;
    const { day, time, halfDay, zone } = this;
    if (day.length < 1 || day.length > 3 || time.length > 4) return NaN;
    if (halfDay !== undefined) {
      if (time[0] > 12) return NaN;
      time[0] = (time[0] % 12) + halfDay;
    }
    return instant(this.calendarDay(), time, (zone.sign ?? 0) * ((zone.hours ?? 0) * 60 + (zone.minutes ?? 0)));
  }

  calendarDay() {
    const [a, b = 1, c = 1] = this.day;
    const orders = this.month ? [[b, this.month, a], [a, this.month, b]] : [[c, a, b], [a, b, c]];
    const [year, month, day] = orders[isDay(a) ? 0 : 1];
    return [year < 0 || year > 99 ? year : year + (year < 50 ? 2000 : 1900), month, day];
  }

  take(token) {
    if (isNumber(token)) return this.takeNumber(+token);
    if (WORD.test(token)) return this.takeWord(token);
    const atUtc = this.zone.hours === 0 && this.zone.minutes === 0;
    if (isSign(token) && (atUtc || this.time.length)) return this.takeOffset(token);
    return !(this.hasNumber && (isSign(token) || token === ")"));
  }

  takeNumber(number) {
    const { time, zone } = this;
    const continuesTime = time.length > 0 && number < TIME_LIMITS[time.length];
    this.hasNumber = true;
    if (this.skip(":")) {
      time.push(number);
      if (this.skip(":")) return time.push(0) === 2;
      this.skip(".");
    } else if (this.skip(".") && continuesTime) {
      if (!isNumber(this.next)) return false;
      this.endTime(number, milliseconds(this.tokens.pop()));
    } else if (zone.hours !== undefined && zone.minutes === undefined && number < 60) {
      zone.minutes = number;
    } else if (continuesTime) {
      this.endTime(number);
      return /^[\sz+-]?$/.test(this.next);
    } else {
      this.day.push(number);
      this.skip("-");
    }
    return true;
  }

  endTime(...parts) {
    this.time = [...this.time, ...parts, 0, 0].slice(0, 4);
  }

  takeWord(word) {
    const month = MONTHS.indexOf(word.slice(0, 3)) + 1;
    if ((word === "am" || word === "pm") && this.time.length) {
      this.halfDay = word === "pm" ? 12 : 0;
    } else if (month) {
      this.month = month;
      this.skip("-");
    } else if (word in ZONES && this.hasNumber) {
      this.zone = { sign: -1, hours: Math.abs(ZONES[word]), minutes: 0 };
    } else {
      return !this.hasNumber && !isNumber(this.next); // Such as a weekday, before the date.
    }
    return true;
  }

  takeOffset(sign) {
    const digits = isNumber(this.next) ? this.tokens.pop() : "";
    this.hasNumber = true;
    this.zone = { sign: +`${sign}1`, hours: +digits };
    if (this.next === ":") return true;
    if (digits.length > 2) this.zone.hours = +digits.slice(0, -2);
    this.zone.minutes = digits.length > 2 ? +digits.slice(-2) : 0;
    return digits.length >= 1 && digits.length <= 4;
  }
}

module.exports = { parseDate };
