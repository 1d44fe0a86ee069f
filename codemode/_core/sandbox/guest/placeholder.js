// Stands for the result of a call that a forecast did not run. cells/forecast.py is the other half.
//
// A part of a placeholder is a placeholder. Nothing shows `if (result.ok)`, so each part that is
// read counts as a guess until it goes somewhere that we can see: into text, JSON or another part.

const { header } = require("./wire.js");

const FAILURES = ["error", "errors", "isError"];
const placeholders = new WeakSet();
const isPlaceholder = (value) => placeholders.has(value);

function placeholder(call, isPart = false) {
  const guess = (change) => host.post(header("Guessed", call, change));
  let isGuess = isPart;
  if (isGuess) guess(1);

  function seen(result) {
    if (isGuess) guess(-1);
    isGuess = false;
    return result;
  }
  const guessed = (result) => (guess(1), result);
  const asText = () => seen(`unknown730518642901x${call}`);
  const part = () => seen(placeholder(call, true));

  const made = new Proxy(isPart ? () => {} : {}, {
    get(_, key) {
      if (key === "toJSON") return asText;
      if (key === Symbol.toPrimitive) return (hint) => (hint === "number" ? guessed(NaN) : asText());
      if (key === Symbol.iterator) return () => guessed([].values());
      if (FAILURES.includes(key)) return guessed(seen(undefined)); // A plan supposes success.
      return typeof key === "symbol" || key === "then" || key === "mcpContent" ? undefined : part();
    },
    apply: (_, self, given) => (given.some((each) => typeof each === "function") ? guessed(part()) : part()),
    has: () => guessed(true),
    ownKeys: () => guessed([]),
  });
  placeholders.add(made);
  return made;
}

module.exports = { placeholder, isPlaceholder };
