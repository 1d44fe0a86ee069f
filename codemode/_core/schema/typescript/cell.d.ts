// The globals of a cell, beyond the language's own. `tools` is declared with the tools themselves.
// Compile with `--lib esnext`, and without the types of the DOM or of Node.

/// <reference lib="esnext" />

/** What a failed call rejects with. */
declare class ToolError extends Error {
  name: "ToolError";
  tool: string;
  data?: unknown;
}

/** Every tool, deferred ones too. `declaration` is its TypeScript, and is not enumerable. */
declare const ALL_TOOLS: { name: string; description: string; declaration: string }[];

/** Gives the outcomes in the order in which they settle. `index` is a position, or a Map's key. */
declare function as_settled<K, T>(inputs: Map<K, T>): AsyncGenerator<{ index: K } & PromiseSettledResult<Awaited<T>>>;
declare function as_settled<T>(inputs: Iterable<T>): AsyncGenerator<{ index: number } & PromiseSettledResult<Awaited<T>>>;
/** Awaits `callback` with each outcome that `as_settled` would give. */
declare function stream_settled<K, T>(
  inputs: Map<K, T>,
  callback: (outcome: { index: K } & PromiseSettledResult<Awaited<T>>) => unknown,
): Promise<void>;
declare function stream_settled<T>(
  inputs: Iterable<T>,
  callback: (outcome: { index: number } & PromiseSettledResult<Awaited<T>>) => unknown,
): Promise<void>;

/** Prints a line: a string as it is, anything else as JSON. */
declare function text(value: unknown, ...more: unknown[]): void;
/** Outputs an image: a base64 `data:` URL, an object that holds one, or an MCP block. */
declare function image(
  value:
    | string
    | { image_url: string | { url: string } }
    | { type: string; data: string | Uint8Array; mimeType: string },
  detail?: "auto" | "low" | "high" | "original",
): void;
/** Outputs audio, given in the same ways as an image. */
declare function audio(
  value:
    | string
    | { audio_url: string | { url: string } }
    | { type: string; data: string | Uint8Array; mimeType: string },
): void;
/** Outputs an image, and then its hint. */
declare function generatedImage(value: Parameters<typeof image>[0] & { output_hint?: string }): void;
/** Keeps a value for later cells of the session. */
declare function store(key: string | number, value: unknown): void;
/** Gives a stored value, or `undefined`. */
declare function load<T = any>(key: string | number): T | undefined;
/** Gives the session's nth last ended cell, uncut. A call that failed has its message as result. */
declare function recall(n?: number): {
  value: any;
  output: string;
  calls: { name: string; input: any; status: string; result: any }[];
};
/** Sends the host a message at once. */
declare function notify(value: unknown): void;
/** Hands over the output so far, and goes on. */
declare function yield_control(): void;
/** Ends the cell now, successfully. */
declare function exit(): never;

declare function setTimeout<A extends unknown[]>(callback: (...args: A) => void, ms?: number, ...args: A): number;
declare function setTimeout(callback: (value: void) => void, ms?: number): number;
declare function setInterval<A extends unknown[]>(callback: (...args: A) => void, ms?: number, ...args: A): number;
declare function setImmediate<A extends unknown[]>(callback: (...args: A) => void, ...args: A): number;
declare function setImmediate(callback: (value: void) => void): number;
declare function clearTimeout(timer: number | undefined): void;
declare function clearInterval(timer: number | undefined): void;
declare function clearImmediate(timer: number | undefined): void;
declare function queueMicrotask(callback: () => void): void;

declare function atob(base64: string): string;
declare function btoa(latin1: string): string;
declare function structuredClone<T>(value: T, options?: { transfer?: ArrayBuffer[] }): T;

declare const performance: {
  readonly timeOrigin: number;
  now(): number;
};

/** Random values from the cell's seed: good for ids, not for secrets. */
declare const crypto: {
  randomUUID(): string;
  getRandomValues<T extends ArrayBufferView>(array: T): T;
};

declare const console: {
  log(...values: unknown[]): void;
  info(...values: unknown[]): void;
  warn(...values: unknown[]): void;
  error(...values: unknown[]): void;
  debug(...values: unknown[]): void;
  trace(...values: unknown[]): void;
  dirxml(...values: unknown[]): void;
  dir(value: unknown, options?: object): void;
  table(data: unknown, columns?: readonly string[]): void;
  assert(holds: unknown, ...values: unknown[]): void;
  group(...label: unknown[]): void;
  groupCollapsed(...label: unknown[]): void;
  groupEnd(): void;
  count(label?: string): void;
  countReset(label?: string): void;
  time(label?: string): void;
  timeLog(label?: string, ...values: unknown[]): void;
  timeEnd(label?: string): void;
  clear(): void;
  profile(label?: string): void;
  profileEnd(label?: string): void;
  timeStamp(label?: string): void;
};

/** The engine's error for exhausted memory. */
declare class InternalError extends Error {}

declare class DOMException extends Error {
  constructor(message?: string, name?: string);
  readonly code: number;
}

declare class URL {
  constructor(url: string | URL, base?: string | URL);
  static canParse(url: string | URL, base?: string | URL): boolean;
  static parse(url: string | URL, base?: string | URL): URL | null;
  href: string;
  protocol: string;
  username: string;
  password: string;
  host: string;
  hostname: string;
  port: string;
  pathname: string;
  search: string;
  hash: string;
  readonly origin: string;
  readonly searchParams: URLSearchParams;
  toString(): string;
  toJSON(): string;
}

declare class URLSearchParams {
  constructor(init?: string | Iterable<readonly unknown[]> | Record<string, unknown>);
  readonly size: number;
  get(name: string): string | null;
  getAll(name: string): string[];
  has(name: string, value?: string): boolean;
  append(name: string, value: string): void;
  set(name: string, value: string): void;
  delete(name: string, value?: string): void;
  sort(): void;
  entries(): IteratorObject<[string, string], undefined>;
  keys(): IteratorObject<string, undefined>;
  values(): IteratorObject<string, undefined>;
  forEach(callback: (value: string, name: string, params: this) => void, self?: unknown): void;
  toString(): string;
  [Symbol.iterator](): IteratorObject<[string, string], undefined>;
}

declare class TextEncoder {
  readonly encoding: "utf-8";
  encode(text?: string): Uint8Array<ArrayBuffer>;
  encodeInto(text: string, target: Uint8Array): { read: number; written: number };
}

declare class TextDecoder {
  /** Reads UTF-8, UTF-16 and Windows-1252 (Latin-1). */
  constructor(label?: string, options?: { fatal?: boolean; ignoreBOM?: boolean });
  readonly encoding: string;
  readonly fatal: boolean;
  readonly ignoreBOM: boolean;
  decode(bytes?: ArrayBuffer | ArrayBufferView, options?: { stream?: boolean }): string;
}

type BufferEncoding =
  | "utf8" | "utf-8" | "utf16le" | "utf-16le" | "ucs2" | "ucs-2"
  | "latin1" | "binary" | "ascii" | "hex" | "base64" | "base64url";

/** Names the methods for numbers, such as `readUInt16LE`. */
declare namespace Buffer {
  type Sign = "Int" | "UInt" | "Uint";
  type Order = "BE" | "LE";
  type Small = `${Sign}8` | `${`${Sign}${16 | 32}` | "Float" | "Double"}${Order}`;
  type Big = `Big${Sign}64${Order}`;
  type Access<Name extends string, T> = Record<`read${Name}`, (offset?: number) => T> &
    Record<`write${Name}`, (value: T, offset?: number) => number>;
}

interface Buffer
  extends Uint8Array<ArrayBuffer>, Buffer.Access<Buffer.Small, number>, Buffer.Access<Buffer.Big, bigint> {
  toString(encoding?: BufferEncoding, start?: number, end?: number): string;
  toJSON(): { type: "Buffer"; data: number[] };
  slice(start?: number, end?: number): Buffer;
  subarray(start?: number, end?: number): Buffer;
  equals(other: Uint8Array): boolean;
  compare(other: Uint8Array, otherStart?: number, otherEnd?: number, start?: number, end?: number): number;
  copy(target: Uint8Array, targetStart?: number, start?: number, end?: number): number;
  write(text: string, encoding?: BufferEncoding): number;
  write(text: string, offset: number, encoding?: BufferEncoding): number;
  write(text: string, offset: number, length: number, encoding?: BufferEncoding): number;
  fill(value: string | number | Uint8Array, start?: number, end?: number, encoding?: BufferEncoding): this;
  indexOf(value: string | number | Uint8Array, offset?: number, encoding?: BufferEncoding): number;
  lastIndexOf(value: string | number | Uint8Array, offset?: number, encoding?: BufferEncoding): number;
  includes(value: string | number | Uint8Array, offset?: number, encoding?: BufferEncoding): boolean;
}

declare const Buffer: {
  new (size: number): Buffer;
  from(text: string, encoding?: BufferEncoding): Buffer;
  from(bytes: ArrayLike<number> | { type: "Buffer"; data: number[] }): Buffer;
  from(memory: ArrayBuffer, offset?: number, length?: number): Buffer;
  alloc(size: number, fill?: string | number | Uint8Array, encoding?: BufferEncoding): Buffer;
  allocUnsafe(size: number): Buffer;
  concat(list: readonly Uint8Array[], length?: number): Buffer;
  byteLength(source: string | ArrayBuffer | ArrayBufferView, encoding?: BufferEncoding): number;
  compare(a: Uint8Array, b: Uint8Array): number;
  isBuffer(value: unknown): value is Buffer;
  isEncoding(name: string): name is BufferEncoding;
};

declare namespace CSV {
  /** A document's text, or its bytes in UTF-8. */
  type Source = string | Uint8Array | ArrayBuffer;
  interface Options {
    /** By default, whichever of `,` `;` tab and `|` fits. */
    delimiter?: string;
    /** `false` if quotes are just text, as in much tab-separated output. */
    quote?: boolean;
    /** Lines to pass over at the top. The header is then the first row. */
    skipLines?: number;
    /** Rows that make up the header. Their names are joined. */
    headerRows?: number;
    /** `false` keeps the empty rows between others. */
    skipEmptyLines?: boolean;
    /** What to do with a row that adds up others. */
    totals?: "keep" | "drop";
    /** Take the spaces off both ends of each value. */
    trim?: boolean;
  }
}

declare const CSV: {
  /** An object for each row, keyed by the header or by the given names. Values are strings. */
  parse(text: CSV.Source, options?: CSV.Options & { header?: true | string[] }): Record<string, string>[];
  parse(text: CSV.Source, options: CSV.Options & { header: false }): string[][];
  /** Throws for text that a spreadsheet would run, unless `formulas` says what to do with it. */
  stringify(
    rows: readonly object[],
    options?: { delimiter?: string; header?: boolean; columns?: string[]; formulas?: "escape" | "keep" },
  ): string;
};

declare const YAML: {
  /** Reads one document, with the values of YAML 1.2: `no`, dates and `0440` are strings. */
  parse(text: CSV.Source): any;
  parseAll(text: CSV.Source): any[];
  /** A value that was parsed is written as it was spelt. */
  stringify(value: unknown): string;
};

declare const XML: {
  /**
   * `<a id="1"><b>x</b></a>` gives `{a: {"@id": "1", b: "x"}}`. Text beside attributes or children
   * is in "#text". An element that repeats, or is named in `arrays`, gives an array.
   */
  parse(text: CSV.Source, options?: { arrays?: string[] }): any;
};

declare namespace HTML {
  interface Match {
    text: string;
    attributes: Record<string, string>;
    /** The element's own markup. It is not printed. */
    readonly html: string;
  }
}

declare const HTML: {
  /** What a reader sees: a line for each block, and tabs between the cells of a row. */
  text(html: CSV.Source | HTML.Match): string;
  /** Each table as rows of objects, keyed by its header. A cell that spans fills each place. */
  tables(html: CSV.Source | HTML.Match): Record<string, string>[][];
  select(html: CSV.Source | HTML.Match, css: string): HTML.Match[];
};

/** Exact arithmetic, as in decimal.js. It reaches a tool as a string of its digits. */
interface Decimal {
  plus(other: Decimal.Value): Decimal;
  minus(other: Decimal.Value): Decimal;
  times(other: Decimal.Value): Decimal;
  /** A quotient that never ends is rounded to 40 digits. */
  div(other: Decimal.Value): Decimal;
  mod(other: Decimal.Value): Decimal;
  pow(other: Decimal.Value): Decimal;
  abs(): Decimal;
  neg(): Decimal;
  round(): Decimal;
  floor(): Decimal;
  ceil(): Decimal;
  cmp(other: Decimal.Value): number;
  eq(other: Decimal.Value): boolean;
  lt(other: Decimal.Value): boolean;
  lte(other: Decimal.Value): boolean;
  gt(other: Decimal.Value): boolean;
  gte(other: Decimal.Value): boolean;
  isZero(): boolean;
  isNeg(): boolean;
  /** It rounds half up, unless `rounding` says otherwise. */
  toDecimalPlaces(places: number, rounding?: number): Decimal;
  toFixed(places?: number, rounding?: number): string;
  toNumber(): number;
}

declare namespace Decimal {
  type Value = Decimal | string | number | bigint;
}

declare const Decimal: {
  new (value: Decimal.Value): Decimal;
  (value: Decimal.Value): Decimal;
  sum(...values: Decimal.Value[]): Decimal;
  min(...values: Decimal.Value[]): Decimal;
  max(...values: Decimal.Value[]): Decimal;
} & Record<`ROUND_${"UP" | "DOWN" | "CEIL" | "FLOOR" | "HALF_UP" | "HALF_DOWN" | "HALF_EVEN"}`, number>;
