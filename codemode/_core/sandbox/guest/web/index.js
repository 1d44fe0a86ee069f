// The everyday globals of Node and the web.

const { defineGlobals } = require("../globals.js");

for (const name of ["buffer", "clone", "console", "crypto", "encoding", "url"]) {
  defineGlobals(require(`./${name}.js`).globals);
}
require("./regexp.js");
