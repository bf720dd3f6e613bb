"use strict";
// Building blocks. A string only ever becomes a text node or an attribute's value, never markup.

const byId = (id) => document.getElementById(id);
const distinct = (items) => [...new Set(items)];
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const mean = (numbers) => (numbers.length ? sum(numbers) / numbers.length : null);
const lowest = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// A child may be a list, and one that is null or false is skipped.
function filled(node, { style = {}, ...attributes }, children = []) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) node.setAttribute(name, value);
  }
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) node.append(child);
  }
  return node;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const quiet = (words, tag = "span") => html(tag, { class: "quiet" }, words);
const dot = (colour) => html("span", { class: "dot", style: { "--colour": colour } });
const named = ({ colour, name }) => html("span", { class: "name" }, dot(colour), name);

// `name` tells a control from its neighbours, so that it gets the focus back after a redraw.
function button(name, action, ...children) {
  return Object.assign(html("button", { type: "button", "data-name": name }, children), { onclick: action });
}

// Replace a node's children, unless nothing would change. The reader keeps focus, selection and scroll position.
function redraw(node, ...children) {
  const fresh = filled(node.cloneNode(), {}, children);
  if (fresh.isEqualNode(node)) return;
  const focused = node.contains(document.activeElement) && document.activeElement.dataset.name;
  const { scrollTop, scrollLeft } = node;
  node.replaceChildren(...fresh.childNodes);
  Object.assign(node, { scrollTop, scrollLeft });
  [...node.querySelectorAll("[data-name]")].find((own) => own.dataset.name === focused)?.focus({ preventScroll: true });
}

// Give a menu its choices, as values or as [value, label]. What is chosen stays so, if it is still there.
function offer(menu, choices) {
  const chosen = menu.value;
  const pairs = choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]));
  redraw(
    menu,
    pairs.map(([value, label]) => html("option", { value }, label)),
  );
  const place = Math.max(
    0,
    pairs.findIndex(([value]) => value === chosen),
  );
  if (menu.selectedIndex !== place) menu.selectedIndex = place;
}

// In a narrow window, a table of the class "stacks" shows each cell with the name of its column.
function table(heads, rows, attributes = {}) {
  const label = (place) => heads?.[place].textContent ?? heads?.[place];
  const cell = (content, place) =>
    place ? html("td", { "data-label": label(place) }, content) : html("th", { scope: "row" }, content);
  const head =
    heads &&
    html(
      "thead",
      {},
      html(
        "tr",
        {},
        heads.map((name) => html("th", { scope: "col" }, name)),
      ),
    );
  return html(
    "table",
    attributes,
    head,
    html(
      "tbody",
      {},
      rows.map((row) => html("tr", {}, row.map(cell))),
    ),
  );
}

function figure(value, digits = 3) {
  if (value == null || !Number.isFinite(value)) return "–";
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-3)) return Number(value.toPrecision(digits)).toExponential();
  if (size >= 10 ** digits) return Math.round(value).toLocaleString("en");
  return String(Number(value.toPrecision(digits)));
}

// In an ascending list, the index of the first number that is not below the wanted one, or else of the last.
function placeOf(numbers, wanted) {
  let [low, high] = [0, Math.max(0, numbers.length - 1)];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (numbers[middle] < wanted) low = middle + 1;
    else high = middle;
  }
  return low;
}

// In an ascending list, the index of the closest number.
function nearest(numbers, wanted) {
  const place = placeOf(numbers, wanted);
  return place && wanted - numbers[place - 1] <= numbers[place] - wanted ? place - 1 : place;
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
