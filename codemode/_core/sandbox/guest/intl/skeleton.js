// Names a choice of date and time options, as the key of its pattern in a locale's table.

const SYMBOLS = {
  weekday: { short: "E", long: "EEEE", narrow: "EEEEE" },
  year: { numeric: "y", "2-digit": "yy" },
  month: { numeric: "M", "2-digit": "MM", short: "MMM", long: "MMMM", narrow: "MMMMM" },
  day: { numeric: "d", "2-digit": "dd" },
  hour: { numeric: "j", "2-digit": "jj" },
  minute: { numeric: "m", "2-digit": "mm" },
  second: { numeric: "s", "2-digit": "ss" },
  fractionalSecondDigits: { 1: "S", 2: "S", 3: "S" },
  timeZoneName: { short: "z", long: "zzzz", shortOffset: "O", longOffset: "OOOO" },
  dateStyle: { full: "D1", long: "D2", medium: "D3", short: "D4" },
  timeStyle: { full: "T1", long: "T2", medium: "T3", short: "T4" },
};
const DATE = ["weekday", "year", "month", "day", "dateStyle"];
const TIME = ["hour", "minute", "second", "fractionalSecondDigits", "timeZoneName", "timeStyle"];

// A key has a pattern for each of these values of `hour12 ?? hourCycle`, or one for them all.
const CLOCKS = [undefined, true, false, "h11", "h12", "h23", "h24"];

const skeleton = (names, options) => names.map((name) => SYMBOLS[name][options[name]]).join("");

module.exports = { SYMBOLS, DATE, TIME, CLOCKS, skeleton };
