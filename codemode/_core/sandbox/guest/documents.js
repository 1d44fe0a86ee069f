// `CSV`, `YAML`, `XML` and `HTML`. The parsers are in worker/documents.

const { encode, show, STORED } = require("./values.js");
const { refuse, tag } = require("./web/support.js");
const { header } = require("./wire.js");

const { parse, rawJSON } = JSON;
const { isArray } = Array;
const BYTE_ORDER_MARKS = ["\ufeff", "\xef\xbb\xbf"]; // The second was read as Latin-1.

/** Calls a parser. Its complaint becomes a SyntaxError, as that of `JSON.parse` is. */
function python(name, args, reviver) {
  const reply = host.document(header(...name.toLowerCase().split("."), ...args));
  if (reply === "") throw new InternalError("out of memory");
  if (reply[0] === "!") throw new SyntaxError(`${name}: ${parse(reply.slice(1))}.`);
  return parse(reply, reviver && reply.includes('"\\u0000') ? reviver : undefined);
}

function kindOf(value) {
  if (value instanceof Promise) return "a promise: await it first";
  if (isArray(value)) return "an array";
  if (typeof value !== "object" || value === null) return show(value).slice(0, 40);
  return `an object with the keys ${Object.keys(value).slice(0, 12).join(", ")}`;
}

/** The line of an opening fence stays, empty, so that line numbers hold. */
function unfenced(text) {
  const fence = /^\s*```\w*(?=[\r\n])/.exec(text);
  return fence && text.trimEnd().endsWith("```") ? text.trimEnd().slice(fence[0].length, -3) : text;
}

function textOf(name, source) {
  if (source instanceof Uint8Array || source instanceof ArrayBuffer) {
    try {
      source = new TextDecoder("utf-8", { fatal: true }).decode(source);
    } catch {
      const advice = 'Decode them first: new TextDecoder("windows-1252").decode(bytes), or "utf-16le".';
      throw new TypeError(`${name}: the bytes are not UTF-8. ${advice}`);
    }
  }
  if (typeof source !== "string") throw new TypeError(`${name} takes text, not ${kindOf(source)}.`);
  const mark = BYTE_ORDER_MARKS.find((each) => source.startsWith(each)) ?? "";
  return unfenced(source.slice(mark.length)).toWellFormed();
}

const isNames = (value) => isArray(value) && value.every((name) => typeof name === "string");
const NAMES = [isNames, "an array of names"];
const FLAG = [(value) => typeof value === "boolean", "true or false"];
const COUNT = [(value) => Number.isSafeInteger(value) && value >= 0, "a number of lines"];
const HEADER = [(value) => FLAG[0](value) || isNames(value), "true, false or an array of names"];
const ROWS = [(value) => Number.isSafeInteger(value) && value > 0, "a number of rows, from 1"];
const either = (one, other) => [(value) => value === one || value === other, `"${one}" or "${other}"`];
const DELIMITER = [(value) => typeof value === "string" && /^[^"\r\n]$/.test(value), "one character"];

// Other libraries' options for what happens here anyway.
const NEEDLESS = /^(skip_empty_lines|columns|headers|bom)$/;

/** An option that was ignored would give a wrong result in silence. */
function checked(name, options, kinds) {
  if (typeof options === "string") throw new TypeError(`${name} takes its options in an object.`);
  for (const [key, value] of Object.entries(options ?? {})) {
    if (value === undefined || (value === true && NEEDLESS.test(key) && !kinds[key])) continue;
    if (!Object.hasOwn(kinds, key)) {
      const known = Object.keys(kinds).join(", ");
      const advice = /typ|cast|number/i.test(key) ? " Values are strings: convert them with Number()." : "";
      throw new TypeError(`${name} has no option ${key}. It has ${known}.${advice}`);
    }
    const [isValid, expected] = kinds[key];
    if (!isValid(value)) throw new TypeError(`${name}: ${key} must be ${expected}.`);
  }
  return options ?? {};
}

const FORMULA = /^\s*[-+=@＝＋－＠][^]*?[\w\xc0-\uffff]/;
const AMOUNT = /^[-+] ?[$€£¥]?[.,]?\d[\d.,' \xa0]*(?![\d.,' \xa0])(?:e[-+]?\d+)?[%$€£¥°a-z]*$/i;
const PHONE = /^\+[ (]*\d[-\d ()./\xa0]*(?:(?:x|ext\.?) ?\d+)?$/i;
const NEEDS_QUOTES = /["\r\n;\t|,]|^[\s\x1c-\x1f\x85#`]|[\s\x1c-\x1f\x85]$/;
// What worker/documents/csv_layout.py would ask about, were it not in quotes.
const TOTAL = /^(?:(?:grand |sub-?)?total|totaal|sum|gesamt|итого|合[计計])/i;
const FIGURE = /^\s*[-+($€£¥]{0,2}\d/;

function csvText(value, formulas) {
  if (typeof value === "number") return `${value}`;
  if (typeof value === "string" && !FORMULA.test(value)) return value;
  if (value instanceof Promise || typeof value === "function") {
    throw new TypeError(`CSV.stringify cannot write ${value instanceof Promise ? kindOf(value) : "a function"}.`);
  }
  const text = value instanceof Date ? (value.toJSON() ?? "") : show(value ?? "");
  if (formulas === "keep" || !FORMULA.test(text) || [AMOUNT, PHONE].some((kind) => kind.test(text.trim()))) return text;
  if (formulas === "escape") return `'${text}`;
  throw new TypeError(
    `CSV.stringify: a spreadsheet would run ${JSON.stringify(text.slice(0, 60))} as a formula. Pass ` +
      `{formulas: "escape"} for a spreadsheet, which puts ' before it, or {formulas: "keep"} for a program.`,
  );
}

function csvLines(table, hasHeader, delimiter) {
  const hasText = (text) => text.trim() !== "";
  const spansRows = (text) => text.includes("\n") && text.includes(delimiter);
  const announcesQuotes = "\t|".includes(delimiter) && table.some((row) => row.some(spansRows));
  const quoted = (text) => `"${text.replaceAll('"', '""')}"`;
  const field = (text) => (NEEDS_QUOTES.test(text) || text.includes(delimiter) ? quoted(text) : text);

  function couldBeName(text, line, column) {
    if (line === 0) return hasHeader && text === "";
    if (line > 1 && table[line - 1].some(hasText)) return false;
    return text && !FIGURE.test(text) && table.slice(line + 1, line + 101).some((row) => FIGURE.test(row[column]));
  }

  return table.map((row, line) => {
    const fields = row.map(line < 100 ? (text, n) => (couldBeName(text, line, n) ? quoted(text) : field(text)) : field);
    const label = row.findIndex(hasText);
    if (label < 0 || (line === 0 && announcesQuotes)) fields[0] = quoted(row[0] ?? "");
    else if (line > 0 && TOTAL.test(row[label])) fields[label] = quoted(row[label]);
    return `${fields.join(delimiter)}\n`;
  });
}

const CSV = {
  parse(source, options) {
    const kinds = {
      ...{ delimiter: DELIMITER, quote: FLAG, trim: FLAG, skipLines: COUNT, skipEmptyLines: FLAG },
      ...{ header: HEADER, headerRows: ROWS, totals: either("keep", "drop") },
    };
    return python("CSV.parse", [textOf("CSV.parse", source), { ...checked("CSV.parse", options, kinds) }]);
  },

  stringify(rows, options) {
    const kinds = { delimiter: DELIMITER, header: FLAG, columns: NAMES, formulas: either("escape", "keep") };
    let { delimiter = ",", header = true, columns, formulas } = checked("CSV.stringify", options, kinds);
    const isRow = (row) => isArray(row) || row instanceof Map || Object.prototype.toString.call(row) === "[object Object]";
    if (!isArray(rows) || !rows.every(isRow)) {
      throw new TypeError("CSV.stringify takes an array of rows, each an object, a Map or an array.");
    }
    const named = (map) => new Map([...map].map(([key, value]) => [show(key), value]));
    rows = rows.map((row) => (row instanceof Map ? named(row) : row));
    if (!columns) {
      const names = new Set();
      for (const row of rows) {
        if (!isArray(row)) for (const name of row instanceof Map ? row.keys() : Object.keys(row)) names.add(name);
      }
      columns = [...names];
    }
    const valueOf = (row, name) => (row instanceof Map ? row.get(name) : Object.hasOwn(row, name) ? row[name] : "");
    const textsOf = (row) =>
      isArray(row)
        ? Array.from(row, (value) => csvText(value, formulas))
        : columns.map((name) => csvText(valueOf(row, name), formulas));
    const hasHeader = header && columns.length > 0;
    if (hasHeader && !columns.some(Boolean)) throw new TypeError("CSV.stringify: no column has a name.");
    return csvLines((hasHeader ? [columns, ...rows] : rows).map(textsOf), hasHeader, delimiter).join("");
  },
};

// How a mapping's values were spelt. As a symbol it is left out of `Object.keys` and of JSON, and yet
// goes along in `{...mapping}` and in a kept variable.
const SPELLINGS = Symbol.for("codemode.spellings");
const SPELLINGS_FIELD = "\0spellings";

function fromYaml(key, value) {
  if (key === SPELLINGS_FIELD) return void (this[SPELLINGS] = value);
  if (typeof value !== "string" || value[0] !== "\0") return value;
  return { n: BigInt, f: Number, s: String }[value[1]](value.slice(2));
}

/** A copy in which the spellings are fields again. `encode` deals with all that is not plain data. */
function withSpellings(value, holders = []) {
  if (typeof value !== "object" || value === null || holders.includes(value)) return value;
  const inner = [...holders, value];
  if (isArray(value)) return value.map((item) => withSpellings(item, inner));
  if (Object.getPrototypeOf(value) !== Object.prototype) return value;
  const fields = Object.entries(value).map(([key, item]) => [key, withSpellings(item, inner)]);
  return Object.fromEntries(value[SPELLINGS] ? [...fields, [SPELLINGS_FIELD, value[SPELLINGS]]] : fields);
}

// Python reads a number that is too large as an infinity.
const FOR_YAML = {
  ...STORED,
  tagged: false,
  notFinite: (text) => (text === "NaN" ? null : rawJSON(text.replace("Infinity", "1e999"))),
};

const YAML = {
  parse: (source) => python("YAML.parse", [textOf("YAML.parse", source), false], fromYaml),
  parseAll: (source) => python("YAML.parse", [textOf("YAML.parseAll", source), true], fromYaml),
  stringify: (value) => python("YAML.stringify", [encode(withSpellings(value), FOR_YAML) || "null"]),
};

const XML = {
  parse(source, options) {
    const { arrays = [] } = checked("XML.parse", options, { arrays: NAMES });
    return python("XML.parse", [textOf("XML.parse", source), arrays]);
  },
};

const htmlOf = (name, source) => textOf(name, source?.attributes ? source.html : source);

const HTML = {
  text: (source) => (source?.attributes ? source.text : python("HTML.text", [htmlOf("HTML.text", source)])),
  tables: (source) => python("HTML.tables", [htmlOf("HTML.tables", source)]),

  select(source, css) {
    if (typeof css !== "string") throw new TypeError('HTML.select takes a CSS selector: HTML.select(html, "a[href]")');
    const [matches, texts, markup] = python("HTML.select", [htmlOf("HTML.select", source), css.toWellFormed()]);
    const slice = (wholes, [which, start, end]) => wholes[which].slice(start, end);
    // The markup is not enumerable, so that a printed match stays short.
    return matches.map(([attributes, text, html]) =>
      Object.defineProperty({ text: slice(texts, text), attributes }, "html", { value: slice(markup, html) }),
    );
  },
};

refuse(CSV, "CSV", "unparse format", "Use CSV.stringify(rows).");
refuse(YAML, "YAML", "load safeLoad loadAll parseDocument parseAllDocuments", "Use YAML.parse(text) or YAML.parseAll(text).");
refuse(YAML, "YAML", "dump safeDump", "Use YAML.stringify(value).");
refuse(XML, "XML", "stringify build", "Write it with a template literal, and escape &, < and quotes.");
refuse(XML, "XML", "select text", "XML.parse(text) gives plain objects.");
refuse(HTML, "HTML", "parse load querySelector querySelectorAll", "Use HTML.select(html, css), HTML.tables(html) or HTML.text(html).");

const globals = { CSV, YAML, XML, HTML };
for (const [name, object] of Object.entries(globals)) tag(object, name);

module.exports = { globals };
