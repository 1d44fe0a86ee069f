// Defines properties as the built-in ones are: replaceable, and left out of enumeration.

function define(target, members) {
  for (const [name, member] of Object.entries(Object.getOwnPropertyDescriptors(members))) {
    Object.defineProperty(target, name, { ...member, enumerable: false });
  }
}

module.exports = { define, defineGlobals: (members) => define(globalThis, members) };
