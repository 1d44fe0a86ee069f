// The outcomes of several promises, in the order in which they settle.

const NativePromise = Promise;

/** Every input is watched from now on, so one that rejects while the loop is busy is not lost. */
function watch(name, inputs) {
  if (typeof inputs?.[Symbol.iterator] !== "function" || typeof inputs === "string") {
    throw new TypeError(`${name} takes an array or another iterable of promises, or a Map of them`);
  }
  const entries = inputs instanceof Map ? [...inputs] : [...[...inputs].entries()];
  const turns = entries.map(() => NativePromise.withResolvers());
  let settled = 0;
  for (const [index, input] of entries) {
    NativePromise.resolve(input).then(
      (value) => turns[settled++].resolve({ index, status: "fulfilled", value }),
      (reason) => turns[settled++].resolve({ index, status: "rejected", reason }),
    );
  }
  return turns.map((turn) => turn.promise);
}

async function* inTurn(outcomes) {
  for (const outcome of outcomes) yield outcome;
}

const globals = {
  as_settled: (inputs) => inTurn(watch("as_settled", inputs)),
  async stream_settled(inputs, callback) {
    if (typeof callback !== "function") {
      throw new TypeError("The second argument of stream_settled is a function of each outcome");
    }
    for (const outcome of watch("stream_settled", inputs)) await callback(await outcome);
  },
};

module.exports = { globals };
