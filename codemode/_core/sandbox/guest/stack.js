// Stack traces that show the cell's lines and none of ours.
//
// The engine gives all code one file name. So a cell is compiled below a run of blank lines that is
// longer than any file here, and a frame's line number tells whose it is. Saved cells are compiled
// further down still, each below the last.

const BLANK_LINES = 1000;
const FRAME = /^ +at (?:(.*) \()?<input>:(\d+):(\d+)\)?$/gm;

const nativeStack = Object.getOwnPropertyDescriptor(Error.prototype, "stack");

const files = [];

/** The lines of a saved cell come after `skipped` lines of the cell and of other files. */
function addFile(name, source, skipped) {
  return (files[files.length] = { name, source, skipped });
}

function cellFrames(error) {
  const frames = [];
  for (const [, name, line, column] of String(nativeStack.get.call(error)).matchAll(FRAME)) {
    if (line <= BLANK_LINES) continue;
    const file = files.findLast(({ skipped }) => line > BLANK_LINES + skipped);
    frames.push({ name, file, line: line - BLANK_LINES - (file?.skipped ?? 0), column: +column });
  }
  return frames;
}

/** Where in the cell a thrown value was made, as `[line, column]`. Zeros if that is unknown. */
function origin(thrown) {
  const frame = Error.isError(thrown) ? cellFrames(thrown).find(({ file }) => !file) : undefined;
  return frame ? [frame.line, frame.column] : [0, 0];
}

/** The `{file, line, column}` at which a thrown value was made, if that was in a saved cell. */
function savedOrigin(thrown) {
  const frame = Error.isError(thrown) ? cellFrames(thrown)[0] : undefined;
  return frame?.file && frame;
}

Object.defineProperty(Error.prototype, "stack", {
  ...nativeStack,
  get() {
    const lines = cellFrames(this).map(({ name, file, line, column }) => {
      const place = `${file ? `${file.name}.js` : "cell"}:${line}:${column}`;
      return `\n    at ${!name || name === "__cell__" ? place : `${name} (${place})`}`;
    });
    return Error.prototype.toString.call(this) + lines.join("");
  },
});
Error.stackTraceLimit = 20;

module.exports = { padding: "\n".repeat(BLANK_LINES), addFile, origin, savedOrigin };
