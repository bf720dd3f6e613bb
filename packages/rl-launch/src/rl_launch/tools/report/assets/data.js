// The report's runs, and its rows. A row is a set of runs that differ only in their seed, drawn as one line.

const COLOURS = 8; // more cannot be told apart

// A served page replaces these whenever a run has changed.
let report, runs, rows, metricKeys;
// Each drawn row's colour by its id, once the reader has chosen which rows to draw.
let chosenColours = null;

const runNamed = (name) => runs.find((run) => run.name === name);
const drawnRows = () => rows.filter((row) => row.slot != null);
const drawnRuns = () => drawnRows().flatMap((row) => row.runs);
const lastOf = (run, key) => run.curves.get(key)?.last;
const lowerIsBetter = (key) => /loss|kl$|^time\/|^memory\/|truncated|failed|error|timeout/.test(key);
const kindOf = (key) => (key.startsWith("eval/") ? "evaluations" : "samples");

function adopt(data) {
  report = { ...data, different: new Map(data.different) };
  runs = data.runs.map((run, place) => ({ ...run, place, curves: new Map(Object.entries(run.curves)) }));
  metricKeys = distinct(runs.flatMap((run) => [...run.curves.keys()])).sort();
  rows = data.rows.map((places) => {
    const own = places.map((place) => runs[place]);
    const values = data.columns.map((key) => report.different.get(key)[places[0]]);
    return { id: own[0].name, name: rowName(own, values), runs: own, values, merged: new Map() };
  });
}

function rowName(own, values) {
  if (own.length === 1) return own[0].name;
  const settings = values.map((value, place) => `${report.columns[place]}=${value}`).join(", ");
  const name = settings && settings.length <= 80 ? settings : `${own[0].name} and others`;
  return `${name} (${own.length} seeds)`;
}

// `ranked` are the rows with the best first. Until the reader chooses, as many are drawn as there are colours.
function colourRows(ranked) {
  const best = new Set(ranked.slice(0, COLOURS));
  const slots = chosenColours ?? new Map(rows.filter((row) => best.has(row)).map((row, slot) => [row.id, slot]));
  for (const row of rows) {
    row.slot = slots.get(row.id);
    row.colour = row.slot == null ? "var(--line)" : `var(--run${row.slot})`;
    for (const run of row.runs) run.colour = row.colour;
  }
}

function toggleRow(id) {
  chosenColours = new Map(drawnRows().map((row) => [row.id, row.slot]));
  const free = [...Array(COLOURS).keys()].find((slot) => ![...chosenColours.values()].includes(slot));
  if (!chosenColours.delete(id)) chosenColours.set(id, free);
}

// A row's curve of a metric, or undefined. Over several seeds it is their mean, between their lowest and highest.
function curveOf(row, key) {
  const curves = row.runs.map((run) => run.curves.get(key)).filter(Boolean);
  if (curves.length < 2) return curves[0];
  if (!row.merged.has(key)) row.merged.set(key, overSeeds(curves));
  return row.merged.get(key);
}

function overSeeds(curves) {
  const x = distinct(curves.flatMap((curve) => curve.x)).sort((a, b) => a - b);
  const reached = x.map((step) => curves.map((curve) => valueAt(curve, step)).filter((v) => v !== undefined));
  const of = (combine) => reached.map((values) => (values.includes(null) ? null : combine(values)));
  const broken = curves.flatMap((curve) => curve.broken.map((place) => placeOf(x, curve.x[place])));
  const [y, low, high] = [mean, lowest, highest].map(of);
  return { x, y, low, high, broken: distinct(broken), last: y.at(-1), seeds: reached.map((own) => own.length) };
}

// Undefined outside the curve, and null where it is not finite. Long runs may be thinned to different steps.
function valueAt(curve, step) {
  if (step < curve.x[0] || step > curve.x.at(-1)) return undefined;
  const place = placeOf(curve.x, step);
  if (curve.x[place] === step) return curve.y[place];
  const [before, after] = [curve.y[place - 1], curve.y[place]];
  if (before == null || after == null) return null;
  return before + ((after - before) * (step - curve.x[place - 1])) / (curve.x[place] - curve.x[place - 1]);
}
