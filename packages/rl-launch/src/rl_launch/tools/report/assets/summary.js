// The tables: runs, time, prompts, settings, and what was left out.

const perRun = (first) => (several ? [first, ...runs.map(named)] : null);
const lastOf = (run, key) => run.curves.get(key)?.last;
const meanOf = (curve) => (curve?.count ? curve.sum / curve.count : null);

function meter(run, amount, share) {
  const known = Number.isFinite(share);
  const bar = html("div", { style: { width: `${known ? Math.max(0, Math.min(1, share)) * 100 : 0}%` } });
  const parts = [html("div", { class: "track" }, bar), html("span", {}, amount), quiet(known ? `${Math.round(share * 100)}%` : "")];
  return html("div", { class: "meter", style: { "--colour": run.colour } }, parts);
}

function showRuns() {
  const change = (curve) => (curve ? [quiet(`${figure(curve.first)} → `), html("b", {}, figure(curve.last))] : "–");
  const unscored = (run, prefix) => {
    const count = ["errors", "timeouts"].reduce((sum, kind) => sum + (run.curves.get(prefix + kind)?.sum ?? 0), 0);
    return count ? html("span", { class: "quiet warn" }, ` ${figure(count)} unscored in all`) : "";
  };
  const rewardOrLoss = (run, reward, prefix) => {
    const [name, loss] = run.curves.has(`${prefix}reverse_kl`) ? ["reverse KL ", `${prefix}reverse_kl`] : ["loss ", `${prefix}loss`];
    return run.curves.has(reward) || !run.curves.has(loss) ? change(run.curves.get(reward)) : [quiet(name), ...change(run.curves.get(loss))];
  };
  const row = (run) => [
    named(run),
    run.settings.get("model.path")?.split("/").slice(-2).join("/") ?? "–",
    run.settings.get("algorithm.name") ?? "–",
    [
      `${run.step} of ${run.settings.get("run.steps") ?? "?"} `,
      html("span", { class: `quiet ${run.finished ? "good" : "warn"}` }, run.finished ? "finished" : "unfinished"),
      run.restarts ? quiet(`, restarts: ${run.restarts}`) : "",
    ],
    [rewardOrLoss(run, "reward/mean", "actor/"), unscored(run, "scoring/")].flat(),
    [rewardOrLoss(run, "eval/reward", "eval/"), unscored(run, "eval/scoring_")].flat(),
    figure(meanOf(run.curves.get("time/step"))),
  ];
  byId("runs").append(table(["Run", "Model", "Algorithm", "Step", byLoss ? "Training" : "Reward", "Evaluation", "Seconds a step"], runs.map(row)));
  const finding = (run, words) => html("p", { class: "finding" }, several && html("b", {}, named(run), ". "), words);
  byId("findings").append(...runs.flatMap((run) => run.findings.map((words) => finding(run, words))));
}

function showTime() {
  const total = (key) => runs.reduce((sum, run) => sum + (run.curves.get(key)?.sum ?? 0), 0);
  const stages = metricKeys.filter((key) => /^time\/(?!step$|evaluate$)/.test(key)).sort((a, b) => total(b) - total(a));
  const seconds = (value) => (value == null ? "–" : `${value < 0.001 ? "<0.001" : figure(value, value < 0.1 ? 2 : 3)} s`);
  const cell = (run, key) => {
    const [stage, step] = [run.curves.get(key), run.curves.get("time/step")];
    if (!stage?.count) return meter(run, "–");
    return meter(run, seconds(stage.sum / (step?.count || stage.count)), stage.sum / step?.sum);
  };
  const rows = stages.map((key) => [key.slice("time/".length), ...runs.map((run) => cell(run, key))]);
  const evaluations = runs.map((run) => seconds(meanOf(run.curves.get("time/evaluate")))).join(", ");
  const apart = metricKeys.includes("time/evaluate") ? ` An evaluation takes ${evaluations} besides.` : "";
  byId("time").append(
    table(perRun("Stage"), rows),
    quiet(rows.length ? `Mean seconds and share of a step; stages may overlap.${apart}` : "Not logged yet.", "p"),
  );
}

function showPrompts() {
  const dropped = metricKeys.filter((key) => key.startsWith("prompts/dropped/"));
  const parts = ["prompts/trained", "prompts/pending", ...dropped];
  if (!metricKeys.includes("prompts/drawn")) return byId("prompts").append(quiet("Not logged yet.", "p"));
  const cell = (run, key) => meter(run, figure(lastOf(run, key)), (lastOf(run, key) ?? NaN) / lastOf(run, "prompts/drawn"));
  const label = (key) => key.slice("prompts/".length).replace("/", ": ").replaceAll("_", " ");
  const rows = ["prompts/drawn", ...parts].map((key) => [label(key), ...runs.map((run) => cell(run, key))]);
  const missing = (run) => parts.reduce((left, key) => left - (lastOf(run, key) ?? 0), lastOf(run, "prompts/drawn"));
  const faults = runs.filter(missing).map((run) => `${run.name}: the parts differ from the prompts drawn by ${Math.abs(missing(run))}.`);
  byId("prompts").append(
    table(perRun("Prompts"), rows),
    faults.length ? html("p", { class: "bad" }, faults.join(" ")) : quiet("Every prompt drawn is accounted for.", "p"),
  );
}

function showSettings() {
  const keys = distinct(runs.flatMap((run) => [...run.settings.keys()]));
  const values = (key) => runs.map((run) => run.settings.get(key) ?? "–");
  const listed = (some) => table(perRun("Key"), some.map((key) => [key, ...values(key)]));
  const differs = (key) => distinct(runs.map((run) => run.settings.get(key) ?? "null")).length > 1;
  const different = keys.filter((key) => key !== "run.dir" && differs(key));
  if (several) byId("settings").append(different.length ? listed(different) : quiet("The runs do not differ in them.", "p"));
  byId("settings").append(html("details", {}, html("summary", {}, `All ${keys.length} settings`), listed(keys)));
}

function showLeftOut() {
  const notes = runs.flatMap((run) => run.notes.map((note) => html("li", {}, several && html("b", {}, run.name, ". "), note)));
  if (notes.length) byId("left-out-link").append(` (${notes.length})`);
  const advice = "The run folder has everything, and --megabytes gives the page more room. A shortened text is marked in place.";
  byId("left-out").append(html("ul", {}, notes), quiet(notes.length ? advice : "No step or sample. A shortened text is marked in place.", "p"));
}
