// The engine lacks `RegExp.$1` and its kin. Read as `undefined`, they would pass for a failed match.

const { define } = require("../globals.js");

const NAMES = "$1 $2 $3 $4 $5 $6 $7 $8 $9 $& lastMatch lastParen leftContext rightContext";

for (const name of NAMES.split(" ")) {
  define(RegExp, {
    get [name]() {
      throw new TypeError(`RegExp.${name} is not available in a cell. Use what text.match(regex) returns.`);
    },
  });
}
