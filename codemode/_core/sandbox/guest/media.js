// Images and audio for the model. Only data is accepted: the host never fetches a URL.

const { print } = require("./output.js");
const { showWith } = require("./values.js");
const { header } = require("./wire.js");

const { stringify } = JSON;
const DATA_URL = /^data:([\w.+-]{1,64}\/[\w.+-]{1,64})(?:;[^;,]*)*?;base64,/i;
const DETAILS = ["auto", "low", "high", "original"];

function dataUrl(kind, value) {
  if (typeof value === "string") return value;
  const url = value?.[`${kind}_url`];
  if (url) return url.url ?? url;
  if (value?.type === kind && value.data) {
    const data = value.data instanceof Uint8Array ? value.data.toBase64() : String(value.data);
    return data.startsWith("data:") ? data : `data:${value.mimeType ?? value.mime_type};base64,${data}`;
  }
}

function emit(kind, value, detail) {
  const url = dataUrl(kind, value);
  const prefix = typeof url === "string" && DATA_URL.exec(url);
  if (!prefix) {
    const fault = /^https?:/i.test(url) ? "cannot load a remote URL. It takes" : "takes";
    const forms = `a base64 data: URL, {${kind}_url} with one, or {type: "${kind}", data, mimeType}`;
    throw new TypeError(`${kind}() ${fault} ${forms}`);
  }
  const data = url.slice(prefix[0].length).replaceAll("\n", "").replaceAll("\r", "");
  if (data === "" || /[^A-Za-z0-9+/=]/.test(data)) {
    throw new TypeError(`${kind}() was given data that is empty or not base64`);
  }
  host.send(header("Media", kind, prefix[1].toLowerCase(), detail), stringify(data));
}

function image(value, detail) {
  detail ??= value?.detail ?? value?.image_url?.detail;
  if (detail != null && !DETAILS.includes(detail)) {
    throw new TypeError(`The detail of an image is one of: ${DETAILS.join(", ")}`);
  }
  emit("image", value, detail ?? "");
}

const URL_FIELDS = ["image_url", "audio_url", "detail", "output_hint", "type"];

/** "image" or "audio" for an object that is nothing but one, such as an MCP block. */
function kindOf(value) {
  const kind = value.image_url ? "image" : value.audio_url ? "audio" : value.type;
  if (kind !== "image" && kind !== "audio") return undefined;
  const isBlock = value.data || Object.keys(value).every((key) => URL_FIELDS.includes(key));
  const url = isBlock && dataUrl(kind, value);
  const prefix = typeof url === "string" && DATA_URL.exec(url);
  return prefix && /^[A-Za-z0-9+/=\r\n]+$/.test(url.slice(prefix[0].length)) ? kind : undefined;
}

/** Prints a cell's value. Images and sounds in it reach the model as such, and not as base64. */
function printReturned(value) {
  const found = [];
  const line = showWith(value, (part) => {
    const kind = kindOf(part);
    if (kind) found.push([kind, part]);
    return kind && `[${kind} ${found.length}]`;
  });
  if (found[0]?.[1] !== value) print(line, false);
  for (const [kind, part] of found) {
    if (kind === "audio") emit(kind, part, "");
    else globals.generatedImage(part);
  }
}

const globals = {
  image,
  audio: (value) => emit("audio", value, ""),
  generatedImage(value) {
    image(value);
    if (value.output_hint) print(String(value.output_hint));
  },
};

module.exports = { printReturned, globals };
