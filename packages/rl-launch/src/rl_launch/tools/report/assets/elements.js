"use strict";
// Building blocks. A string only ever becomes a text node or an attribute's value, never markup.

const report = JSON.parse(document.getElementById("data").textContent);
const runs = report.runs.map((run, place) => ({
  ...run,
  colour: `var(--run${place})`,
  curves: new Map(Object.entries(run.curves)),
  pictures: new Map(Object.entries(run.pictures)),
  settings: new Map(run.settings),
}));
const several = runs.length > 1;
const byId = (id) => document.getElementById(id);
const distinct = (items) => [...new Set(items)];
const metricKeys = distinct(runs.flatMap((run) => [...run.curves.keys()]));

function filled(node, { style = {}, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const quiet = (words, tag = "span") => html(tag, { class: "quiet" }, words);
const dot = (run) => html("span", { class: "dot", style: { "--colour": run.colour }, title: run.name });
const named = (run) => html("span", {}, dot(run), run.name);
const options = (names) => names.map((name) => html("option", { value: name }, name));

function table(heads, rows) {
  const row = ([first, ...rest]) =>
    html("tr", {}, html("th", { scope: "row" }, first), rest.map((cell) => html("td", {}, cell)));
  const head = heads && html("thead", {}, html("tr", {}, heads.map((h) => html("th", { scope: "col" }, h))));
  return html("table", {}, head, html("tbody", {}, rows.map(row)));
}

function figure(value, digits = 3) {
  if (value == null || !Number.isFinite(value)) return "–";
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-3)) return Number(value.toPrecision(digits)).toExponential();
  if (size >= 10 ** digits) return Math.round(value).toLocaleString("en");
  return String(Number(value.toPrecision(digits)));
}

// The index of the closest number in an ascending list.
function nearest(numbers, wanted) {
  const gap = (place) => Math.abs(numbers[place] - wanted);
  return numbers.reduce((best, _, place) => (gap(place) < gap(best) ? place : best), 0);
}

// The index that a navigation key selects among `count` items, or undefined for any other key.
function moved(event, place, count, [back, forth]) {
  if (event.altKey || event.ctrlKey || event.metaKey) return undefined;
  const moves = { [back]: place - 1, [forth]: place + 1, PageUp: place - 10, PageDown: place + 10 };
  const to = { ...moves, Home: 0, End: count - 1 }[event.key];
  if (to === undefined || !count) return undefined;
  event.preventDefault();
  return Math.max(0, Math.min(count - 1, to));
}
