// Defines properties as the built-in ones are: replaceable, and left out of enumeration.

function define(target, members) {
  for (const name of Reflect.ownKeys(members)) {
    Object.defineProperty(target, name, { ...Object.getOwnPropertyDescriptor(members, name), enumerable: false });
  }
}

module.exports = { define, defineGlobals: (members) => define(globalThis, members) };
