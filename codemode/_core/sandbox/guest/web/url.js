// `URL`, parsed by ada as in Node, and `URLSearchParams`.

const { define } = require("../globals.js");
const { decodeUtf8 } = require("./encoding.js");
const { coded, python, refuse, tag } = require("./support.js");

const { decodeURIComponent, encodeURIComponent } = globalThis;
const SETTABLE_PARTS = "protocol username password host hostname port pathname search hash";

const wellFormed = (value) => `${value}`.toWellFormed();

function formEncode(text) {
  return encodeURIComponent(text).replace(/[!'()~]|%20/g, (found) =>
    found === "%20" ? "+" : `%${found.charCodeAt(0).toString(16).toUpperCase()}`,
  );
}

function formDecode(text) {
  const spaced = text.replaceAll("+", " ");
  try {
    return decodeURIComponent(spaced);
  } catch {
    // A stray % stays, and bytes that are not UTF-8 are replaced.
    const decodeRun = (run) => decodeUtf8(Uint8Array.fromHex(run.replaceAll("%", "")));
    return spaced.replace(/(?:%[0-9a-f]{2})+/gi, decodeRun);
  }
}

function parseQuery(query) {
  const fields = query.replace(/^\?/, "").split("&").filter(Boolean);
  return fields.map((field) => {
    const [name] = field.split("=", 1);
    return [formDecode(name), formDecode(field.slice(name.length + 1))];
  });
}

function toPair(entry) {
  const pair = typeof entry === "object" && entry?.[Symbol.iterator] ? [...entry] : [];
  if (pair.length !== 2) throw new TypeError("Each query pair must be an iterable [name, value] tuple");
  return pair.map(wellFormed);
}

/** Tests for pairs of this name, and of this value if one is given. */
function matching(name, value) {
  name = wellFormed(name);
  if (value !== undefined) value = wellFormed(value);
  return (pair) => pair[0] === name && (value === undefined || pair[1] === value);
}

const owners = new WeakMap(); // The URL that gave each `searchParams`.
let link; // Refills the parameters from a URL's query, and has them report their changes.

class URLSearchParams {
  #pairs;
  #onChange;

  static {
    link = (params, query, onChange) => {
      params.#pairs = parseQuery(query);
      params.#onChange = onChange;
    };
  }

  constructor(init = "") {
    if (Object(init) !== init) this.#pairs = parseQuery(wellFormed(init ?? ""));
    else this.#pairs = Array.from(init[Symbol.iterator] ? init : Object.entries(init), toPair);
  }

  get size() {
    return this.#pairs.length;
  }

  get(name) {
    return this.#pairs.find(matching(name))?.[1] ?? null;
  }

  getAll(name) {
    return this.#pairs.filter(matching(name)).map((pair) => pair[1]);
  }

  has(name, value) {
    return this.#pairs.some(matching(name, value));
  }

  append(...nameAndValue) {
    this.#pairs.push(toPair(nameAndValue.slice(0, 2)));
    this.#onChange?.();
  }

  set(...nameAndValue) {
    const [name, value] = toPair(nameAndValue.slice(0, 2));
    const first = this.#pairs.find(matching(name));
    if (!first) return this.append(name, value);
    first[1] = value;
    this.#keep((pair) => pair === first || pair[0] !== name);
  }

  delete(name, value) {
    const matches = matching(name, value);
    this.#keep((pair) => !matches(pair));
  }

  #keep(test) {
    this.#pairs = this.#pairs.filter(test);
    this.#onChange?.();
  }

  sort() {
    this.#pairs.sort(([a], [b]) => (a > b) - (a < b));
    this.#onChange?.();
  }

  *entries() {
    for (let index = 0; index < this.#pairs.length; index++) yield [...this.#pairs[index]];
  }

  keys() {
    return this.entries().map((pair) => pair[0]);
  }

  values() {
    return this.entries().map((pair) => pair[1]);
  }

  forEach(callback, self) {
    for (const [name, value] of this) callback.call(self, value, name, this);
  }

  toString() {
    return this.#pairs.map((pair) => pair.map(formEncode).join("=")).join("&");
  }

  [Symbol.iterator]() {
    return this.entries();
  }

  [Symbol.for("codemode.show")]() {
    return this.toString();
  }
}

const parse = (text, base) =>
  python("parseUrl", wellFormed(text), base === undefined ? null : wellFormed(base));

function parseOrThrow(text, base) {
  const parts = parse(text, base);
  if (parts) return parts;
  throw Object.assign(coded(new TypeError("Invalid URL"), "ERR_INVALID_URL"), { input: `${text}` });
}

class URL {
  #parts;
  #params;
  #queryIsStale = false; // Rewritten only when read, so that many appends take linear time.

  static {
    for (const part of SETTABLE_PARTS.split(" ")) {
      define(this.prototype, {
        get [part]() {
          return this.#current()[part];
        },
        set [part](value) {
          this.#parts = python("changeUrl", this.href, part, wellFormed(value));
          if (part === "search") this.#linkParams();
        },
      });
    }
  }

  static canParse(text, base) {
    return parse(text, base) !== null;
  }

  static parse(text, base) {
    return URL.canParse(text, base) ? new URL(text, base) : null;
  }

  constructor(text, base) {
    this.#parts = parseOrThrow(text, base);
  }

  #current() {
    if (this.#queryIsStale) {
      this.#parts = python("changeUrl", this.#parts.href, "search", this.#params.toString());
      this.#queryIsStale = false;
    }
    return this.#parts;
  }

  #linkParams() {
    this.#queryIsStale = false;
    if (this.#params) link(this.#params, this.#parts.search, () => void (this.#queryIsStale = true));
  }

  get href() {
    return this.#current().href;
  }

  set href(text) {
    this.#parts = parseOrThrow(text);
    this.#linkParams();
  }

  get origin() {
    return this.#parts.origin;
  }

  get searchParams() {
    if (!this.#params) {
      this.#params = new URLSearchParams();
      owners.set(this.#params, this);
      this.#linkParams();
    }
    return this.#params;
  }

  toString() {
    return this.href;
  }

  toJSON() {
    return this.href;
  }
}

refuse(URL, "URL", "createObjectURL revokeObjectURL", "Build a data: URL.");
tag(URL.prototype, "URL");
tag(URLSearchParams.prototype, "URLSearchParams");

module.exports = { owners, globals: { URL, URLSearchParams } };
