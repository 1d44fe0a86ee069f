// A browser that runs scripts reads <noscript> as plain text, which costs it almost nothing.
// So a long page keeps each group's calls in one, and builds them when the group is opened.
const build = ({ target }) => {
  const calls = target.querySelector(":scope > noscript");
  if (calls) calls.outerHTML = calls.textContent;
};
document.addEventListener("toggle", build, { capture: true });
