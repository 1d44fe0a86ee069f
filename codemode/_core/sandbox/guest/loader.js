// Loads the other files as CommonJS modules, each with `host` in scope, and gives the worker a
// way to fetch the exports of main.js. Nothing of this is left where a cell could reach it.
(function (settings) {
  "use strict";

  const host = JSON.parse(settings);
  for (const name of Object.getOwnPropertyNames(globalThis)) {
    if (name.startsWith("host_")) {
      host[name.slice("host_".length)] = globalThis[name];
      delete globalThis[name];
    }
  }

  const modules = new Map();

  function load(path) {
    if (!modules.has(path)) {
      const module = { exports: {} };
      modules.set(path, module);
      const folder = path.slice(0, path.lastIndexOf("/") + 1);
      const require = (relative) => load((folder + relative).replace(/[^/]+\/\.\.\/|\.\//g, ""));
      const body = `(function (host, require, module) { "use strict"; ${host.source(path)}\n})`;
      (0, eval)(body)(host, require, module);
    }
    return modules.get(path).exports;
  }

  const main = load("main.js");
  return (name) => main[name];
});
