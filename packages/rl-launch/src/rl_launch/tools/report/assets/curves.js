// The charts, of whole runs and of each data source. They share one axis of steps and one cursor.

const isObjective = (key) => runs.some((run) => run.objective === key);
const isLogged = (key) => metricKeys.includes(key);

// Each has its title, the metric that it begins with, those in its menu, and when it is shown.
const PANELS = [
  ["Reward", "reward/mean", /^reward\//, isObjective],
  ["Reverse KL", "actor/reverse_kl", /reverse_kl$/, isLogged],
  ["Loss", "actor/loss", /^actor\/.*loss$/, isObjective],
  ["Evaluation", "eval/reward", /^eval\//, isLogged],
  ["Held-out loss", "eval/loss", /^eval\//, isLogged],
  ["Held-out KL", "eval/reverse_kl", /^eval\//, isLogged],
  ["Accuracy", "actor/accuracy", /accuracy$/, isLogged],
  ["Margin", "actor/margin", /(margin|(chosen|rejected)_reward)$/, isLogged],
  ["Turns", "agent/turns_mean", /^(eval\/)?agent\//, isLogged],
  ["Failed calls", "agent/failed_call_share", /^(eval\/)?agent\/fail/, isLogged],
  ["Length", "response/tokens_mean", /^response\//, isLogged],
  ["Entropy", "rollout/entropy", /entropy$/, isLogged],
  ["Equal rewards", "reward/uniform_group_share", /^(reward\/uniform|scoring\/)/, isLogged],
  ["KL", "actor/kl", /^actor\/kl/, isLogged],
  ["Critic", "critic/loss", /^critic\//, isLogged],
  ["Log-prob gap", "rollout/logprob_gap", /logprob_gap$/, isLogged],
  ["Gradient", "actor/grad_norm", /^(actor|critic)\//, isLogged],
  ["Any metric", "time/step", /^/, () => metricKeys.length > 0],
];
// A source's metrics are these prefixes, followed by its name.
const SOURCE_METRICS = [
  ["source/reward/", "reward in training"],
  ["eval/source/", "reward in evaluation"],
  ["eval/source_loss/", "held-out loss"],
  ["source/tokens_mean/", "length"],
  ["source/share/", "share of a step"],
  ["source/epoch/", "passes over the data"],
];

const panelCharts = new Map();
const sourceCharts = new Map();

class Chart {
  // `menu` chooses its metric. The chart of a data source has none, and `source` is then its name.
  constructor(title, { menu, source }) {
    Object.assign(this, { menu, source, lines: [], step: null });
    this.readout = html("div", { class: "readout" });
    this.plot = html("div", {
      class: "plot",
      role: "slider",
      tabindex: 0,
      "aria-label": title,
      "aria-describedby": "curves-help",
    });
    const caption = html("figcaption", {}, html("h3", {}, title), menu);
    this.node = html("figure", { class: "card chart" }, caption, this.readout, this.plot);
    this.plot.onpointermove = (event) => this.lines.length && pointAt(this.pointed(event).step);
    this.plot.onpointerleave = this.plot.onblur = () => pointAt(null);
    this.plot.onclick = (event) => this.lines.length && this.open(this.pointed(event));
    this.plot.onkeydown = (event) => this.lines.length && this.press(event);
    new ResizeObserver(() => this.draw()).observe(this.plot);
  }

  // Without `levels`, its own values decide its scale.
  show(key, levels) {
    this.key = key;
    this.lines = linesOf(key);
    this.levels = levels ?? valueTicks(this.lines.map(({ curve }) => curve));
    this.steps = distinct(this.lines.flatMap(({ curve }) => curve.x)).sort((a, b) => a - b);
    this.draw();
  }

  draw() {
    if (!this.lines.length) {
      this.readout.replaceChildren();
      return redraw(this.plot, quiet("No run that is drawn has this metric."));
    }
    const axes = (this.axes = new Axes(this.plot, this.levels, Math.max(1, ...drawnRuns().map((run) => run.step))));
    const coloured = (row, ...children) => svg("g", { style: { "--colour": row.colour } }, children);
    const marks = ({ row }) =>
      coloured(
        row,
        row.runs.map((run) => run.marks.map((mark) => axes.mark(mark))),
      );
    const curves = ({ row, curve }) => coloured(row, axes.curve(curve, byId("smooth").checked));
    const dips = ({ row }) =>
      row.runs.map((run) => run.dips.filter((dip) => dip.key === this.key).map((dip) => axes.dip(dip, run)));
    this.cursor = svg("line", { class: "cursor", y1: MARGIN.top, y2: axes.bottom });
    // The first run is on top, so that a branch which is named after its parent is seen to leave it.
    const layers = [marks, curves, dips].map((layer) => this.lines.toReversed().map(layer));
    this.plot.replaceChildren(svg("svg", { "aria-hidden": true }, axes.grid(), this.cursor, layers));
    filled(this.plot, { "aria-valuemin": this.steps[0], "aria-valuemax": this.steps.at(-1) });
    this.read(this.step);
  }

  // Show each line's value at the point nearest to a step, or with null its last value.
  read(step) {
    // Values of other lengths may wrap otherwise, which must not move the chart from under the pointer.
    if (step === null) this.readout.style.height = "";
    else if (this.step === null) this.readout.style.height = `${this.readout.offsetHeight}px`;
    this.step = step;
    if (!this.lines.length) return;
    const at = step === null ? this.steps.at(-1) : this.steps[nearest(this.steps, step)];
    const values = this.lines.map(({ row, curve }) => {
      const place = step === null ? curve.x.length - 1 : nearest(curve.x, at);
      const value = step === null ? curve.last : curve.y[place];
      const seeds = curve.seeds?.[place] ?? 1;
      const remark =
        (curve.x[place] === at ? "" : ` at ${curve.x[place]}`) +
        (seeds < row.runs.length ? ` (${counted(seeds, "seed")})` : "");
      return { row, value: value == null ? "NaN" : figure(value), remark };
    });
    redraw(
      this.readout,
      values.map(({ row, value, remark }) =>
        html("span", { title: row.name }, rows.length > 1 && dot(row.colour), html("b", {}, value), quiet(remark)),
      ),
      quiet(`step ${at}`),
      this.lines.some(({ curve }) => curve.broken.length) && html("span", { class: "quiet bad" }, "× not finite"),
    );
    const spoken = values.map(({ row, value, remark }) => `${row.name} ${value}${remark}`).join(", ");
    filled(this.plot, { "aria-valuenow": at, "aria-valuetext": `step ${at}: ${spoken}` });
    filled(this.cursor, { x1: this.axes.x(at), x2: this.axes.x(at), visibility: step === null ? "hidden" : "visible" });
  }

  // What is under the pointer: the ring of a dip, or else a step and the line that is closest there.
  pointed(event) {
    const ring = event.target.dataset;
    if (ring.step) return { step: Number(ring.step), run: runNamed(ring.run) };
    const box = this.plot.getBoundingClientRect();
    const step = this.steps[nearest(this.steps, this.axes.stepAt(event.clientX - box.left))];
    const distance = ({ curve }) => {
      const place = nearest(curve.x, step);
      return Math.hypot(
        this.axes.x(curve.x[place]) - this.axes.x(step),
        this.axes.y(curve.y[place]) - event.clientY + box.top,
      );
    };
    return { step, line: this.lines.reduce((best, line) => (distance(line) < distance(best) ? line : best)) };
  }

  press(event) {
    const place = nearest(this.steps, this.step ?? this.steps.at(-1));
    const to = moved(event, place, this.steps.length, ["ArrowLeft", "ArrowRight"]);
    if (to !== undefined) pointAt(this.steps[to]);
    if (event.key === "Enter") {
      const line = this.lines.find(({ row }) => row.runs.includes(browsedRun())) ?? this.lines[0];
      this.open({ step: this.steps[place], line });
    }
  }

  open({ step, run, line }) {
    if (line) {
      const reached = line.row.runs.filter((own) => own.step >= step);
      run = reached.includes(browsedRun()) ? browsedRun() : (reached[0] ?? line.row.runs[0]);
      step = line.curve.opens?.[nearest(line.curve.x, step)] ?? step;
    }
    openStep(run, kindOf(this.key), step, this.source);
  }
}

const linesOf = (key) =>
  drawnRows()
    .map((row) => ({ row, curve: curveOf(row, key) }))
    .filter(({ curve }) => curve);

function pointAt(step) {
  for (const chart of [...panelCharts.values(), ...sourceCharts.values()]) chart.read(step);
}

// Charts last as long as the page, so that a live run's new steps disturb no menu and no focus.
function arrange(parent, charts) {
  const nodes = charts.map((chart) => chart.node);
  if (nodes.length !== parent.children.length || nodes.some((node, place) => node !== parent.children[place])) {
    parent.replaceChildren(...nodes);
  }
}

function panelChart([title, main, family]) {
  if (!panelCharts.has(title)) {
    const menu = html("select", { "aria-label": `Metric for ${title}` });
    menu.onchange = () => panelCharts.get(title).show(menu.value);
    panelCharts.set(title, new Chart(title, { menu }));
  }
  const chart = panelCharts.get(title);
  offer(chart.menu, distinct([main, ...metricKeys.filter((key) => family.test(key))]).filter(isLogged));
  return chart;
}

function showCurves() {
  const charts = PANELS.filter(([, main, , isShown]) => isShown(main) && (isLogged(main) || main === "time/step")).map(
    panelChart,
  );
  arrange(byId("charts"), charts);
  for (const chart of charts) chart.show(chart.menu.value);
  byId("no-curves").hidden = charts.length > 0;
  redraw(byId("legend"), runs.length > 1 && drawnRows().map(named));
  showSources();
}

// One chart for each source, all on one scale, so that they can be compared at a glance.
function showSources() {
  const keysWith = (prefix) => metricKeys.filter((key) => key.startsWith(prefix));
  const logged = SOURCE_METRICS.filter(([prefix]) => keysWith(prefix).length);
  byId("sources").hidden = byId("sources-link").hidden = !logged.length;
  offer(byId("source-metric"), logged);
  const prefix = byId("source-metric").value;
  const keys = logged.length ? keysWith(prefix) : [];
  const charts = keys.map((key) => {
    const source = key.slice(prefix.length);
    if (!sourceCharts.has(source)) sourceCharts.set(source, new Chart(source, { source }));
    return sourceCharts.get(source);
  });
  arrange(byId("source-charts"), charts);
  const levels = valueTicks(keys.flatMap(linesOf).map(({ curve }) => curve));
  charts.forEach((chart, place) => chart.show(keys[place], levels));
}

function setUpCurves() {
  byId("smooth").onchange = showCurves;
  byId("source-metric").onchange = showSources;
}
