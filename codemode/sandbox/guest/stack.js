// Stack traces that show the cell's lines and none of ours.
//
// The engine gives all code one file name. So a cell is compiled below a run of blank lines that is
// longer than any file here, and a frame's line number tells whose it is.

const BLANK_LINES = 1000;
const FRAME = /^ +at (?:(.*) \()?<input>:(\d+):(\d+)\)?$/gm;

const nativeStack = Object.getOwnPropertyDescriptor(Error.prototype, "stack");

function cellFrames(error) {
  const frames = [];
  for (const [, name, line, column] of String(nativeStack.get.call(error)).matchAll(FRAME)) {
    if (line > BLANK_LINES) frames.push({ name, line: line - BLANK_LINES, column: +column });
  }
  return frames;
}

/** Where in the cell a thrown value was made, as `[line, column]`. Zeros if that is unknown. */
function origin(thrown) {
  const frame = Error.isError(thrown) ? cellFrames(thrown)[0] : undefined;
  return frame ? [frame.line, frame.column] : [0, 0];
}

Object.defineProperty(Error.prototype, "stack", {
  ...nativeStack,
  get() {
    const lines = cellFrames(this).map(({ name, line, column }) => {
      const place = `cell:${line}:${column}`;
      return `\n    at ${!name || name === "__cell__" ? place : `${name} (${place})`}`;
    });
    return Error.prototype.toString.call(this) + lines.join("");
  },
});
Error.stackTraceLimit = 20;

module.exports = { padding: "\n".repeat(BLANK_LINES), origin };
