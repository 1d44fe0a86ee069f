// Routes every read of the clock through the worker, where it can be recorded or replaced. Dates
// are also read and written here as in Node.

const { define, defineGlobals } = require("./globals.js");
const { parseDate } = require("./web/dates.js");

const { construct } = Reflect;
const { floor } = Math;
const NativeDate = Date;

const now = () => floor(host.now());

function routed(args) {
  if (args.length === 0) return [now()];
  return args.length === 1 && typeof args[0] === "string" ? [parseDate(args[0])] : args;
}

const RoutedDate = new Proxy(NativeDate, {
  construct: (_, args, target) => construct(NativeDate, routed(args), target),
  apply: () => new NativeDate(now()).toString(),
});
define(NativeDate, { now, parse: (text) => parseDate(`${text}`) });
define(NativeDate.prototype, { constructor: RoutedDate });

for (const name of ["toString", "toTimeString"]) {
  const withoutZoneName = NativeDate.prototype[name];
  define(NativeDate.prototype, {
    [name]() {
      return withoutZoneName.call(this).replace("GMT+0000", "$& (Coordinated Universal Time)");
    },
  });
}

let origin;
const performance = {
  get timeOrigin() {
    return (origin ??= host.now());
  },
  now: () => -performance.timeOrigin + host.now(),
};

defineGlobals({ Date: RoutedDate, performance });
