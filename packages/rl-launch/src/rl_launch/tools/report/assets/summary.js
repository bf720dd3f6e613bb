// What is said of whole runs: progress, warnings, dips and marks, time, prompts, settings, and what is left out.

// The runs that get a column in the tables of time and prompts.
const tabulated = () => (runs.length <= COLOURS ? runs : drawnRows().map((row) => row.runs[0]));
const perRun = (first) => (runs.length > 1 ? [first, ...tabulated().map(named)] : null);
const meanOf = (curve) => (curve?.count ? curve.sum / curve.count : null);
const METRIC_WORDS = {
  "actor/loss": "loss ",
  "eval/loss": "loss ",
  "actor/reverse_kl": "reverse KL ",
  "eval/reverse_kl": "reverse KL ",
};

// Each text once, after the names of the runs that it is about.
function byText(textsOf) {
  const names = new Map();
  for (const run of runs) for (const text of textsOf(run)) names.set(text, [...(names.get(text) ?? []), run.name]);
  const who = (own) =>
    own.length === runs.length
      ? "All runs"
      : own.length > 3
        ? `${own[0]} and ${own.length - 1} others`
        : own.join(", ");
  return [...names].map(([text, own]) => [runs.length > 1 && html("b", {}, who(own), ". "), text]);
}

const change = (key, { first, last }) => [
  quiet(`${METRIC_WORDS[key] ?? ""}${figure(first)} → `),
  html("b", {}, figure(last)),
];

function unscored(run, prefix) {
  const count = sum(["errors", "timeouts"].map((kind) => run.curves.get(prefix + kind)?.sum ?? 0));
  return count > 0 && html("span", { class: "quiet warn" }, ` ${figure(count)} unscored in all`);
}

// A single step's value is noisy, so a run that is long enough is judged by the means at its two ends.
function training(run) {
  const { objective, trend } = run;
  if (!run.curves.has(objective)) return "–";
  if (!trend) return change(objective, run.curves.get(objective));
  const rises = trend.last > trend.first;
  const tone = !trend.clear ? "" : rises === lowerIsBetter(objective) ? "bad" : "good";
  const verdict = !trend.clear ? "no clear change" : rises ? "rising" : "falling";
  const title = `The means of the first and of the last ${trend.steps} steps`;
  return html("span", { title }, change(objective, trend), " ", html("span", { class: `quiet ${tone}` }, verdict));
}

function evaluation(run) {
  const key = ["eval/reward", "eval/reverse_kl", "eval/loss"].find((own) => run.curves.has(own));
  if (key) return change(key, run.curves.get(key));
  return run.step ? quiet("none: set data.eval") : "–";
}

function showRuns() {
  const row = (run) => [
    named(run),
    run.model?.split("/").slice(-2).join("/") ?? "–",
    run.algorithm ?? "–",
    [
      `${run.step} of ${run.planned ?? "?"} `,
      html("span", { class: `quiet ${run.finished ? "good" : "warn"}` }, run.finished ? "finished" : "unfinished"),
      run.restarts > 0 && quiet(`, ${counted(run.restarts, "restart")}`),
    ],
    [training(run), unscored(run, "scoring/")],
    [evaluation(run), unscored(run, "eval/scoring_")],
    figure(meanOf(run.curves.get("time/step"))),
  ];
  const objective = runs.every((run) => run.objective === "reward/mean") ? "Reward" : "Training";
  const heads = ["Run", "Model", "Algorithm", "Step", objective, "Evaluation", "Seconds a step"];
  redraw(byId("runs"), table(heads, runs.map(row), { class: "stacks" }));
  const findings = [...report.findings, ...byText((run) => run.findings)];
  redraw(
    byId("findings"),
    findings.map((words) => html("p", { class: "finding" }, words)),
  );
}

// What the rings and the flags on the curves stand for, each with a way to its samples.
function showEvents() {
  const events = drawnRuns().flatMap((run) => [
    ...run.marks.map((mark) => ({
      run,
      step: mark.step + 1,
      kind: "samples",
      symbol: mark.kind === "branch" ? "◆" : "▼",
      words: `${mark.step ? `After step ${mark.step}` : "At the start"}: ${mark.lines.join("; ")}`,
    })),
    ...run.dips.map((dip) => ({ run, step: dip.step, kind: kindOf(dip.key), symbol: "○", words: dipWords(dip) })),
  ]);
  // A branch has its parent's history, which is listed once.
  const shared = Map.groupBy(
    events.sort((a, b) => a.step - b.step),
    ({ step, words }) => `${step} ${words}`,
  );
  const item = ([name, own]) => {
    const { run, step, kind, symbol, words } = own[0];
    return html(
      "li",
      {},
      button(name, () => openStep(runNamed(run.name), kind, step), `Step ${step}`),
      html("span", { class: symbol === "○" ? "bad" : "", "aria-hidden": true }, symbol),
      html(
        "span",
        {},
        runs.length > 1 && [named(run), own.length > 1 && ` and ${counted(own.length - 1, "other")}`, ": "],
        words,
      ),
    );
  };
  byId("events").hidden = !events.length;
  redraw(byId("event-list"), [...shared].map(item));
}

function dipWords({ key, value, usual }) {
  if (value == null) return `${key} is not finite, for the first time`;
  return `${key} ${value < usual ? "fell" : "rose"} to ${figure(value)}, from about ${figure(usual)}`;
}

function meter(run, amount, share) {
  const known = Number.isFinite(share);
  const bar = html("div", { style: { width: `${known ? Math.max(0, Math.min(1, share)) * 100 : 0}%` } });
  const parts = [
    html("div", { class: "track" }, bar),
    html("span", {}, amount),
    quiet(known ? `${Math.round(share * 100)}%` : ""),
  ];
  return html("div", { class: "meter", style: { "--colour": run.colour } }, parts);
}

function showTime() {
  const total = (key) => sum(tabulated().map((run) => run.curves.get(key)?.sum ?? 0));
  const stages = metricKeys.filter((key) => /^time\/(?!step$|evaluate$)/.test(key)).sort((a, b) => total(b) - total(a));
  const seconds = (value) =>
    value == null ? "–" : `${value < 0.001 ? "<0.001" : figure(value, value < 0.1 ? 2 : 3)} s`;
  const cell = (run, key) => {
    const [stage, step] = [run.curves.get(key), run.curves.get("time/step")];
    if (!stage?.count) return meter(run, "–");
    return meter(run, seconds(stage.sum / (step?.count || stage.count)), stage.sum / step?.sum);
  };
  const lines = stages.map((key) => [key.slice("time/".length), ...tabulated().map((run) => cell(run, key))]);
  const evaluations = tabulated()
    .map((run) => seconds(meanOf(run.curves.get("time/evaluate"))))
    .join(", ");
  const apart = isLogged("time/evaluate") ? ` An evaluation takes ${evaluations} besides.` : "";
  const note = lines.length ? `Mean seconds and share of a step; stages may overlap.${apart}` : "Not logged yet.";
  redraw(byId("time-table"), table(perRun("Stage"), lines), quiet(note, "p"));
}

function showPrompts() {
  if (!isLogged("prompts/drawn")) return redraw(byId("prompts-table"), quiet("Not logged yet.", "p"));
  const parts = [
    "prompts/trained",
    "prompts/pending",
    ...metricKeys.filter((key) => key.startsWith("prompts/dropped/")),
  ];
  const cell = (run, key) =>
    meter(run, figure(lastOf(run, key)), (lastOf(run, key) ?? NaN) / lastOf(run, "prompts/drawn"));
  const label = (key) => key.slice("prompts/".length).replace("/", ": ").replaceAll("_", " ");
  const lines = ["prompts/drawn", ...parts].map((key) => [label(key), ...tabulated().map((run) => cell(run, key))]);
  const missing = (run) => lastOf(run, "prompts/drawn") - sum(parts.map((key) => lastOf(run, key) ?? 0));
  const faults = runs
    .filter(missing)
    .map((run) => `${run.name}: the parts differ from the prompts drawn by ${Math.abs(missing(run))}.`);
  const verdict = faults.length
    ? html("p", { class: "bad" }, faults.join(" "))
    : quiet("Every prompt drawn is accounted for.", "p");
  redraw(byId("prompts-table"), table(perRun("Prompts"), lines), verdict);
}

function showSettings() {
  const columns = runs.length <= COLOURS ? runs.map((run) => ({ ...run, runs: [run] })) : drawnRows();
  const cell = (column, values) => distinct(column.runs.map((run) => values[run.place])).join(", ");
  const lines = [...report.different].map(([key, values]) => [key, ...columns.map((column) => cell(column, values))]);
  const areHidden = lines.some((line) => line.some((value) => value.startsWith("(hidden)")));
  redraw(
    byId("different"),
    lines.length > 0 && table(["Key", ...columns.map(named)], lines, { class: "stacks" }),
    areHidden &&
      quiet("Values that may be credentials are hidden. Where they differ from each other, they are numbered.", "p"),
    runs.length > 1 && !lines.length && !report.notes.length && quiet("The runs have the same settings.", "p"),
  );
  redraw(
    byId("same-title"),
    `${counted(report.same.length, "setting")} ${runs.length > 1 ? "that all runs share" : "of the run"}`,
  );
  redraw(byId("same"), table(null, report.same));
}

function showLeftOut() {
  const notes = [...report.notes, ...byText((run) => run.notes)];
  redraw(byId("left-out-link"), `Left out${notes.length ? ` (${notes.length})` : ""}`);
  const advice = report.live
    ? "Every step is loaded when you open it."
    : notes.length
      ? "rl-launch report --serve shows every step, and --megabytes gives this page more room."
      : "No step and no sample is left out.";
  redraw(
    byId("notes"),
    html(
      "ul",
      {},
      notes.map((note) => html("li", {}, note)),
    ),
    quiet(`${advice} A shortened text is marked in place.`, "p"),
  );
}
