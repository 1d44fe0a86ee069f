// Functions and classes are kept as code, which source/scopes.py checks and writes.

const { evaluateWith } = require("../cell.js");
const { padding } = require("../stack.js");
const { header } = require("../wire.js");

const { parse } = JSON;
const { getOwnPropertyDescriptor, getOwnPropertyDescriptors, values } = Object;
const { apply } = Reflect;
const { sourceOf } = require("../amounts.js");
const lineGetter = getOwnPropertyDescriptor(Function.prototype, "lineNumber").get;

/** The variables that have the name of a global. They hide it from cells, but not from our code. */
const shadows = { __proto__: null };

const evaluate = (block) => evaluateWith(shadows, block);

const recipes = new WeakMap();
const byPlace = new Map();

/** Gives `{kind, code, has_private_members, tests_for_tools}`, or `{fault}`. */
function recipeOf(func) {
  if (!recipes.has(func)) {
    const line = (apply(lineGetter, func, []) ?? 0) - padding.length;
    const place = header(sourceOf(func), line);
    if (!byPlace.has(place)) byPlace.set(place, parse(host.recipe(place)));
    recipes.set(func, byPlace.get(place));
  }
  return recipes.get(func);
}

function remake(recipe, parent) {
  host.restored(header(recipe.code));
  let made = evaluate(`{ ${recipe.code} }`);
  if (recipe.kind === "class") made = made(parent);
  if (recipe.kind === "method") {
    const [member] = values(getOwnPropertyDescriptors(made));
    made = member.value ?? member.get ?? member.set;
  }
  recipes.set(made, recipe);
  return made;
}

/** The class whose instances inherit from this object, if there is one. */
function classOf(prototype) {
  const made = getOwnPropertyDescriptor(prototype, "constructor")?.value;
  const isItsOwn = typeof made === "function" && made.prototype === prototype;
  return isItsOwn && sourceOf(made).startsWith("class") ? made : undefined;
}

/** Whether a member of a class, or of its prototype, comes back when the class is made again. */
function isInborn(owner, key, member) {
  if (key === "prototype" || member.value === owner) return !member.enumerable;
  const methods = "value" in member ? [member.value] : [member.get, member.set].filter(Boolean);
  const isWrittenThere = (method) =>
    typeof method === "function" &&
    (typeof key === "symbol" || [key, `get ${key}`, `set ${key}`].includes(method.name)) &&
    sourceOf(owner).includes(sourceOf(method));
  return !member.enumerable && methods.every(isWrittenThere);
}

module.exports = { shadows, evaluate, recipeOf, remake, classOf, isInborn };
