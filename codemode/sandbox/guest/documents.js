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
const DELIMITER = [(value) => typeof value === "string" && /^[^"\r\n]$/.test(value), "one character"];

// Other libraries' options for what happens here anyway.
const NEEDLESS = /^(skipEmptyLines|skip_empty_lines|columns|headers|bom)$/;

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

function csvField(value, delimiter) {
  const text = value instanceof Date ? (value.toJSON() ?? "") : show(value ?? "");
  const needsQuotes = text.includes(delimiter) || /["\r\n;\t|,]|^[\s#]|\s$/.test(text);
  return needsQuotes ? `"${text.replaceAll('"', '""')}"` : text;
}

const CSV = {
  parse(source, options) {
    const kinds = { delimiter: DELIMITER, header: HEADER, skipLines: COUNT, trim: FLAG };
    const { delimiter = null, header = true, skipLines = 0, trim = false } = checked("CSV.parse", options, kinds);
    return python("CSV.parse", [textOf("CSV.parse", source), delimiter, header, skipLines, trim]);
  },

  stringify(rows, options) {
    const kinds = { delimiter: DELIMITER, header: FLAG, columns: NAMES };
    let { delimiter = ",", header = true, columns } = checked("CSV.stringify", options, kinds);
    if (!isArray(rows) || !rows.every((row) => typeof row === "object" && row !== null)) {
      throw new TypeError("CSV.stringify takes an array of rows, each an object or an array.");
    }
    if (!columns) {
      const names = new Set();
      for (const row of rows) if (!isArray(row)) for (const name of Object.keys(row)) names.add(name);
      columns = [...names];
    }
    const fieldsOf = (row) => (isArray(row) ? row : columns.map((name) => (Object.hasOwn(row, name) ? row[name] : "")));
    const line = (row) => `${fieldsOf(row).map((value) => csvField(value, delimiter)).join(delimiter)}\n`;
    return (header && columns.length ? line(columns) : "") + rows.map(line).join("");
  },
};

function fromYaml(key, value) {
  if (typeof value !== "string" || value[0] !== "\0") return value;
  return { n: BigInt, f: Number, s: String }[value[1]](value.slice(2));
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
  stringify: (value) => python("YAML.stringify", [encode(value, FOR_YAML) || "null"]),
};

const XML = {
  parse(source, options) {
    const { arrays = [] } = checked("XML.parse", options, { arrays: NAMES });
    return python("XML.parse", [textOf("XML.parse", source), arrays]);
  },
};

const htmlOf = (name, source) => textOf(name, source?.attributes ? source.html : source);

const HTML = {
  text: (source) => python("HTML.text", [htmlOf("HTML.text", source)]),

  select(source, css) {
    if (typeof css !== "string") throw new TypeError('HTML.select takes a CSS selector: HTML.select(html, "a[href]")');
    return python("HTML.select", [htmlOf("HTML.select", source), css.toWellFormed()]).map(
      // The markup is not enumerable, so that a printed match stays short.
      ([text, attributes, html]) => Object.defineProperty({ text, attributes }, "html", { value: html }),
    );
  },
};

refuse(CSV, "CSV", "unparse format", "Use CSV.stringify(rows).");
refuse(YAML, "YAML", "load safeLoad loadAll parseDocument parseAllDocuments", "Use YAML.parse(text) or YAML.parseAll(text).");
refuse(YAML, "YAML", "dump safeDump", "Use YAML.stringify(value).");
refuse(XML, "XML", "stringify build", "Write it with a template literal, and escape &, < and quotes.");
refuse(XML, "XML", "select text", "XML.parse(text) gives plain objects.");
refuse(HTML, "HTML", "parse load querySelector querySelectorAll", "Use HTML.select(html, css) or HTML.text(html).");

const globals = { CSV, YAML, XML, HTML };
for (const [name, object] of Object.entries(globals)) tag(object, name);

module.exports = { globals };
