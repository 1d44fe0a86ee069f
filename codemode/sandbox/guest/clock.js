// Routes every read of the clock through the worker, where it can be recorded or replaced.

const { define, defineGlobals } = require("./globals.js");

const { construct } = Reflect;
const { floor } = Math;
const NativeDate = Date;

const now = () => floor(host.now());

const RoutedDate = new Proxy(NativeDate, {
  construct: (_, args, target) => construct(NativeDate, args.length ? args : [now()], target),
  apply: () => new NativeDate(now()).toString(),
});
define(NativeDate, { now });
define(NativeDate.prototype, { constructor: RoutedDate });

let origin;
const performance = {
  get timeOrigin() {
    return (origin ??= host.now());
  },
  now: () => -performance.timeOrigin + host.now(),
};

defineGlobals({ Date: RoutedDate, performance });
