// The objects that every cell starts with. They are kept by name, such as "Math.max", not by value.

const { accessors } = require("../recall.js");
const { DECLARATION, globals } = require("../tools.js");

const { tools } = globals;

const MAX_DEPTH = 3; // As far as `Intl.Collator.prototype` and `Array.prototype.map`.

const paths = new Map([[globalThis, "globalThis"]]);
const builtins = new Map([["globalThis", globalThis]]);

// With them go the accessors of what `recall()` and `ALL_TOOLS` give.
let level = [["", globalThis], ["#", { ...accessors, declaration: DECLARATION }]];
for (let depth = 0; depth < MAX_DEPTH; depth++) {
  const next = [];
  for (const [prefix, holder] of level) {
    for (const key of Object.getOwnPropertyNames(holder)) {
      const { value } = Object.getOwnPropertyDescriptor(holder, key);
      if ((Object(value) !== value && typeof value !== "symbol") || paths.has(value)) continue;
      paths.set(value, prefix + key);
      builtins.set(prefix + key, value);
      if (value !== tools && typeof value !== "symbol") next.push([`${prefix}${key}.`, value]);
    }
  }
  level = next;
}

// Nothing tells a proxy from its target, so those that the cell makes are noted.
const proxies = new WeakSet();

function watchProxies() {
  const NativeProxy = Proxy;
  const { revocable } = Proxy;
  NativeProxy.revocable = (target, handler) => {
    const made = revocable(target, handler);
    proxies.add(made.proxy);
    return made;
  };
  globalThis.Proxy = new NativeProxy(NativeProxy, {
    construct(_, [target, handler]) {
      const proxy = new NativeProxy(target, handler);
      proxies.add(proxy);
      return proxy;
    },
  });
}

module.exports = { paths, builtins, proxies, watchProxies };
