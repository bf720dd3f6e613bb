// The table that says which settings did best. Its rows can be sorted, and chosen for the curves.

const USUAL_METRICS = ["eval/reward", "eval/loss", "eval/reverse_kl", "reward/mean", "actor/reverse_kl", "actor/loss"];
const MAX_SETTING_COLUMNS = 6;

// Without a column, the best row comes first.
let sorting = null;

// As in the table of `rl-launch sweep`, a run counts with its last value, and only if it has finished.
// A row without a finished run shows how far its runs have come.
function outcome(row, key) {
  const finished = row.runs.filter((run) => run.finished);
  const counting = (finished.length ? finished : row.runs).filter((run) => lastOf(run, key) != null);
  const values = counting.map((run) => lastOf(run, key));
  const average = mean(values);
  return {
    mean: average,
    std: values.length > 1 ? Math.sqrt(sum(values.map((value) => (value - average) ** 2)) / (values.length - 1)) : null,
    min: values.length ? lowest(values) : null,
    max: values.length ? highest(values) : null,
    count: values.length,
    steps: distinct(counting.map((run) => run.curves.get(key).x.at(-1))).sort((a, b) => a - b),
    isFinal: finished.length > 0,
  };
}

// Numbers by their value, as 1e-05 before 0.001, and what is missing last in either direction.
function compared(a, b, descending) {
  if (a == null || b == null) return (a == null) - (b == null);
  const order = Number.isNaN(a - b) ? String(a).localeCompare(String(b), "en", { numeric: true }) : a - b;
  return descending ? -order : order;
}

// Each has a name, what it is sorted by, and what it shows if that is something else.
function comparisonColumns() {
  const number = (name, key) => ({ name, value: (line) => line[key], cell: (line) => figure(line[key], 4) });
  const keys = report.columns.length <= MAX_SETTING_COLUMNS ? report.columns : [];
  const hasSeeds = rows.some((row) => row.runs.length > 1);
  const steps = ({ steps, isFinal }) => [
    steps.length > 1 ? `${steps[0]} to ${steps.at(-1)}` : (steps[0] ?? "–"),
    !isFinal && html("span", { class: "quiet warn" }, " unfinished"),
  ];
  return [
    {
      name: hasSeeds ? "Runs" : "Run",
      value: (line) => line.row.name,
      cell: (line) => rowChoice(line.row, keys.length > 0),
    },
    ...keys.map((name, place) => ({ name, value: (line) => line.row.values[place] })),
    {
      ...number(hasSeeds ? "Mean" : "Value", "mean"),
      cell: (line) => html("b", {}, figure(line.mean, 4)),
      isScore: true,
    },
    ...(hasSeeds ? [number("Std", "std"), number("Min", "min"), number("Max", "max")] : []),
    ...(hasSeeds
      ? [{ name: "Counted", value: (line) => line.count, cell: (line) => `${line.count} of ${line.row.runs.length}` }]
      : []),
    { name: "Last step", value: (line) => line.steps.at(-1), cell: steps },
  ];
}

function rowChoice(row, showsSettings) {
  const isDrawn = row.slot != null;
  const box = html("input", {
    type: "checkbox",
    "data-name": `draw ${row.id}`,
    "aria-label": `Draw ${row.name}`,
    checked: isDrawn ? "" : null,
    disabled: !isDrawn && drawnRows().length >= COLOURS ? "" : null,
  });
  box.onchange = () => {
    toggleRow(row.id);
    showRunsAndCurves();
  };
  const name = showsSettings && row.runs.length > 1 ? counted(row.runs.length, "seed") : row.name;
  return html("label", { title: row.runs.map((run) => run.name).join("\n") }, box, named({ colour: row.colour, name }));
}

// This also gives the rows their colours, since the best ones are drawn.
function showComparison() {
  const menu = byId("compared-metric");
  offer(menu, distinct([report.metric, ...USUAL_METRICS, ...metricKeys]).filter(isLogged));
  const descending = !lowerIsBetter(menu.value);
  const lines = rows
    .map((row) => ({ row, ...outcome(row, menu.value) }))
    .sort((a, b) => compared(a.mean, b.mean, descending));
  colourRows(lines.map((line) => line.row));
  byId("comparison").hidden = byId("comparison-link").hidden = runs.length < 2;

  const columns = comparisonColumns();
  const sorted = columns.find((column) => column.name === sorting?.name) ?? columns.find((column) => column.isScore);
  const isDescending = sorting?.descending ?? descending;
  lines.sort((a, b) => compared(sorted.value(a), sorted.value(b), isDescending));
  const heads = columns.map(({ name }) => button(`sort ${name}`, () => sortBy(name), name));
  const cells = (line) => columns.map(({ value, cell = value }) => cell(line));
  const node = table(heads, lines.map(cells), { class: "stacks sortable" });
  heads[columns.indexOf(sorted)].parentNode.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
  redraw(byId("comparison-table"), node);
  redraw(
    byId("comparison-help"),
    "Each run counts with its last value.",
    rows.length < runs.length && " Runs that differ only in their seed share a row, and a band on the curves.",
    rows.length > COLOURS && ` Up to ${COLOURS} rows are drawn: clear one to choose another.`,
    report.columns.length > MAX_SETTING_COLUMNS &&
      ` The ${report.columns.length} settings that differ are listed under Settings.`,
  );
}

function sortBy(name) {
  sorting = { name, descending: byId("comparison-table").querySelector("[aria-sort=ascending]")?.textContent === name };
  showComparison();
}

function setUpComparison() {
  byId("compared-metric").onchange = () => {
    sorting = null;
    showRunsAndCurves();
  };
}
