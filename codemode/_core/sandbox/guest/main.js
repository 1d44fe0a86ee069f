// Sets up the globals of a cell, and exports what the worker calls.

const { defineGlobals } = require("./globals.js");
const cell = require("./cell.js");
const amounts = require("./amounts.js");
const awaits = require("./awaits.js");
const decimal = require("./decimal.js");
const documents = require("./documents.js");
const random = require("./random.js");
const recall = require("./recall.js");
const rejections = require("./rejections.js");
const saved = require("./saved.js");
const settled = require("./settled.js");
const store = require("./store.js");
const timers = require("./timers.js");
const tools = require("./tools.js");

defineGlobals(cell.globals);
defineGlobals(settled.globals);
defineGlobals(timers.globals);
defineGlobals(tools.globals);
defineGlobals(require("./output.js").globals);
defineGlobals(require("./media.js").globals);
defineGlobals(store.globals);
defineGlobals(recall.globals);
defineGlobals(documents.globals);
defineGlobals(decimal.globals);
require("./clock.js");
require("./web/index.js");
require("./intl/index.js");

// What these do depends on the collector or on threads, so it could not be replayed.
for (const name of ["WeakRef", "FinalizationRegistry", "SharedArrayBuffer", "Atomics"]) {
  delete globalThis[name];
}

const variables = require("./variables/index.js"); // Last, since it lists the globals.
store.useGraphs(require("./variables/graph.js"));

module.exports = {
  keepVariables: (listing) => cell.setScope(variables.begin(listing)),
  saveVariables: variables.save,
  compile: cell.compile,
  run(dialect, testsForTools) {
    if (dialect === 1) for (const name in { ...settled.globals, ...recall.globals, ...documents.globals }) delete globalThis[name];
    if (dialect < 3) delete globalThis.Decimal;
    random.reset(dialect);
    tools.reset(dialect, testsForTools);
    cell.run();
  },
  watchPredicates: () => awaits.watchPredicates(tools.countCalls),
  watchSorts: amounts.watchSorts,
  resolve: tools.resolve,
  fulfil: tools.fulfil,
  conclude: cell.conclude,
  reject: tools.reject,
  declareSaved: saved.declare,
  defineSaved: saved.define,
  enter: saved.enter,
  fire: timers.fire,
  onRejection: rejections.onRejection,
  reportRejections: rejections.report,
};
