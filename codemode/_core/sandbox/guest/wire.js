// The header of a frame. The messages and their fields are listed in protocol.py.

const { stringify } = JSON;
const { setPrototypeOf } = Object;

// With no prototype, a `toJSON` that the cell put on arrays is not found.
const header = (...nameAndFields) => stringify(setPrototypeOf(nameAndFields, null));

/** Cuts the middle out of a text that is longer than `length`. */
function clip(text, length = host.maxTextLength) {
  if (text.length <= length) return text;
  const half = Math.floor(length / 2) - 32;
  const notice = `…${text.length - 2 * half} characters truncated…`;
  return text.slice(0, half) + notice + text.slice(-half);
}

module.exports = { header, clip };
