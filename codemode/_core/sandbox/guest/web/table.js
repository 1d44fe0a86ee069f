// Draws the tables of `console.table`.

const { show } = require("../values.js");

const WIDE = /[\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\uff01-\uff60\p{Emoji_Presentation}]/gu;
const UNSEEN = /[\p{Mn}\p{Me}\p{Cf}]/gu;

const width = (text) => [...text.replace(UNSEEN, "").replace(WIDE, "  ")].length;
const isObject = (value) => typeof value === "object" && value !== null;

function entry(value) {
  if (typeof value !== "string") return show(value).replaceAll("\n", "\\n");
  const json = JSON.stringify(value);
  const quote = ["'", '"', "`"].find((mark) => !value.includes(mark));
  return quote ? quote + json.slice(1, -1).replaceAll('\\"', '"') + quote : json;
}

/** Gives the heading and then the rows, as lists of texts. */
function layOut(data, columns) {
  if (data instanceof Map) {
    const rows = [...data].map((pair, index) => [`${index}`, ...pair.map(entry)]);
    return [["(iteration index)", "Key", "Values"], ...rows];
  }
  if (data instanceof Set || data instanceof Iterator) {
    const rows = [...data].map((value, index) => [`${index}`, entry(value)]);
    return [["(iteration index)", "Values"], ...rows];
  }
  const items = Object.entries(data);
  const names = { __proto__: null };
  for (const [, item] of items) {
    for (const name of columns ?? (isObject(item) ? Object.keys(item) : [])) names[name] = true;
  }
  const fields = Object.keys(names);
  const hasValues = !columns && items.some(([, item]) => !isObject(item));
  const rows = items.map(([index, item]) => [
    index,
    ...fields.map((name) => (isObject(item) && Object.hasOwn(item, name) ? entry(item[name]) : "")),
    ...(hasValues ? [isObject(item) ? "" : entry(item)] : []),
  ]);
  return [["(index)", ...fields, ...(hasValues ? ["Values"] : [])], ...rows];
}

function drawTable(data, columns) {
  if (columns !== undefined && !Array.isArray(columns)) {
    throw new TypeError("The second argument of console.table is an array of column names");
  }
  if (!isObject(data) || data instanceof Promise) return show(data);
  const rows = layOut(data, columns);
  const widths = rows[0].map((_, at) => rows.reduce((most, row) => Math.max(most, width(row[at])), 0));
  const rule = ([left, middle, right]) => left + widths.map((n) => "─".repeat(n + 2)).join(middle) + right;
  const pad = (text, at) => text + " ".repeat(widths[at] - width(text));
  const [heading, ...lines] = rows.map((row) => `│ ${row.map(pad).join(" │ ")} │`);
  return [rule("┌┬┐"), heading, rule("├┼┤"), ...lines, rule("└┴┘")].join("\n");
}

module.exports = { drawTable };
