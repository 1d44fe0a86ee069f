// What the files of this folder share.

const { define } = require("../globals.js");
const { header } = require("../wire.js");

const { parse } = JSON;

/** Calls a function of web.py. */
const python = (name, ...args) => parse(host[name](header(...args)));

/** An error with the `code` that Node gives it. */
const coded = (error, code) => Object.assign(error, { code });

/** Gives `target` methods that fail with `advice`, in place of a bare "not a function". */
function refuse(target, owner, names, advice) {
  for (const name of names.split(" ")) {
    define(target, {
      [name]() {
        throw new TypeError(`${owner}.${name} is not available in a cell. ${advice}`);
      },
    });
  }
}

function tag(target, value) {
  Object.defineProperty(target, Symbol.toStringTag, { value, configurable: true });
}

module.exports = { python, coded, refuse, tag };
