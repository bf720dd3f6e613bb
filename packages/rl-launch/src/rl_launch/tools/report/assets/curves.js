// The charts. They share one axis of steps and one cursor.

// Runs without rewards are judged by their loss.
const byLoss = metricKeys.includes("actor/loss") && !metricKeys.includes("reward/mean");
const DATASET_PANELS = [
  ["Loss", "actor/loss", /^actor\/.*loss$/],
  ["Evaluation", "eval/loss", /^eval\//, "Not logged: it needs data.eval."],
  ...(metricKeys.includes("actor/accuracy")
    ? [
        ["Accuracy", "actor/accuracy", /accuracy$/],
        ["Margin", "actor/margin", /(margin|_reward)$/],
      ]
    : []),
  ["Gradient", "actor/grad_norm", /^actor\//],
  ["Any metric", "time/step", /^/],
];
const distills = metricKeys.includes("actor/reverse_kl");
const heldOutLoss = distills ? "eval/reverse_kl" : "eval/loss";
const PANELS = [
  ...(byLoss ? [] : [["Reward", "reward/mean", /^reward\//]]),
  ...(distills ? [["Reverse KL", "actor/reverse_kl", /reverse_kl$/]] : byLoss ? [DATASET_PANELS[0]] : []),
  ["Evaluation", byLoss ? heldOutLoss : "eval/reward", /^eval\//, "Not logged: it needs data.eval."],
  ["Length", "response/tokens_mean", /^response\//],
  ["Entropy", "rollout/entropy", /entropy$/],
  ["KL", "actor/kl", /^actor\/kl/, "Not logged: it needs algorithm.kl_coef above 0."],
  ["Log-prob gap", "rollout/logprob_gap", /logprob_gap$/],
  ["Gradient", "actor/grad_norm", /^(actor|critic)\//],
  ["Any metric", "time/step", /^/],
];
const MARGIN = { left: 42, right: 8, top: 6, bottom: 18 };
const lastStep = Math.max(1, ...runs.map((run) => run.step));
const charts = [];

// Round numbers, the first and last of which enclose the range.
function ticks(low, high, wanted, least = 0) {
  const rough = Math.max(least, (high - low) / wanted);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / gap + 1e-9);
  const count = Math.max(2, Math.ceil(high / gap - 1e-9) - first + 1);
  return Array.from({ length: count }, (_, place) => (first + place) * gap);
}

function valueTicks(values) {
  let [low, high] = values.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);
  if (!(high - low > 1e-290)) {
    const margin = values.length && Math.abs(low) > 1e-290 ? Math.abs(low) / 10 : 0;
    [low, high] = margin ? [low - margin, high + margin] : [0, 1];
  }
  return ticks(low, high, 4);
}

function tickLabel(value) {
  const large = Math.abs(value) >= 1e3 && Math.abs(value) < 1e15;
  return large ? value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 5 }) : figure(value, 5);
}

// The indices of a curve's values, split into segments at each NaN.
function stretches(curve) {
  const found = [[]];
  curve.y.forEach((value, place) => (value == null ? found.push([]) : found.at(-1).push(place)));
  return found.filter((stretch) => stretch.length);
}

class Chart {
  constructor([title, main, family, absent = "Not logged."]) {
    const keys = distinct([main, ...metricKeys.filter((key) => family.test(key)).sort()]);
    this.absent = absent;
    this.choice = html("select", { "aria-label": `Metric for ${title}` }, options(keys));
    this.choice.value = keys.find((key) => metricKeys.includes(key)) ?? main;
    this.readout = html("div", { class: "readout" });
    this.plot = html("div", { class: "plot", role: "slider", "aria-label": title, "aria-describedby": "curves-help" });
    const caption = html("figcaption", {}, html("h3", {}, title), this.choice);
    this.node = html("figure", { class: "card chart" }, caption, this.readout, this.plot);
    this.choice.onchange = () => this.draw();
    this.plot.onpointermove = (event) => this.steps.length && pointAt(this.stepUnder(event));
    this.plot.onpointerleave = this.plot.onblur = () => pointAt(null);
    this.plot.onclick = (event) => this.steps.length && this.open(this.stepUnder(event));
    this.plot.onkeydown = (event) => {
      const place = nearest(this.steps, this.step ?? lastStep);
      const to = moved(event, place, this.steps.length, ["ArrowLeft", "ArrowRight"]);
      if (to !== undefined) pointAt(this.steps[to]);
      if (event.key === "Enter") this.open(this.steps[place]);
    };
    new ResizeObserver(() => this.draw()).observe(this.plot);
  }

  open(step) {
    openGroups(this.choice.value.startsWith("eval/") ? "evaluations" : "samples", step);
  }

  stepUnder(event) {
    const box = this.plot.getBoundingClientRect();
    const share = (event.clientX - box.left - this.x(0)) / (this.x(lastStep) - this.x(0));
    return this.steps[nearest(this.steps, share * lastStep)];
  }

  draw() {
    const key = this.choice.value;
    this.lines = runs.filter((run) => run.curves.has(key)).map((run) => [run, run.curves.get(key)]);
    this.steps = distinct(this.lines.flatMap(([, curve]) => curve.x)).sort((a, b) => a - b);
    if (!this.lines.length) {
      this.plot.removeAttribute("role");
      this.plot.replaceChildren(quiet(runs.some((run) => run.step) ? this.absent : "No step is logged yet."));
      return;
    }
    const values = this.lines.flatMap(([, c]) => [...(c.low ?? c.y), ...(c.high ?? [])]).filter((v) => v != null);
    const levels = valueTicks(values);
    const left = Math.max(MARGIN.left, ...levels.map((level) => 8 + 6.2 * tickLabel(level).length));
    const [right, bottom] = [this.plot.clientWidth - MARGIN.right, this.plot.clientHeight - MARGIN.bottom];
    const x = (this.x = (step) => left + ((right - left) * step) / lastStep);
    const y = (value) => bottom - (bottom - MARGIN.top) * ((value - levels[0]) / (levels.at(-1) - levels[0]));
    const axes = [
      ...levels.flatMap((level) => [
        svg("line", { class: "grid", x1: left, x2: right, y1: y(level), y2: y(level) }),
        svg("text", { x: left - 6, y: y(level) + 3.5, "text-anchor": "end" }, tickLabel(level)),
      ]),
      ...ticks(0, lastStep, 5, 1)
        .filter((step) => step <= lastStep)
        .map((step) => svg("text", { x: x(step), y: bottom + 14, "text-anchor": "middle" }, tickLabel(step))),
    ];
    this.cursor = svg("line", { class: "cursor", y1: MARGIN.top, y2: bottom });
    const drawn = this.lines.map(([run, curve]) => svg("g", { style: { "--colour": run.colour } }, marks(curve, x, y)));
    this.plot.replaceChildren(svg("svg", { "aria-hidden": true }, axes, this.cursor, drawn));
    filled(this.plot, { tabindex: 0, "aria-valuemin": this.steps[0], "aria-valuemax": this.steps.at(-1) }, []);
    this.show(null);
  }

  // Each run's value at the point nearest to a step, or its last one.
  show(step) {
    this.step = step;
    if (!this.lines?.length) return;
    const at = step === null ? this.steps.at(-1) : this.steps[nearest(this.steps, step)];
    const read = this.lines.map(([run, curve]) => {
      const place = nearest(curve.x, at);
      const value = step === null ? curve.last : curve.y[place];
      const own = step === null ? curve.x.at(-1) : curve.x[place];
      return { run, value: value == null ? "NaN" : figure(value), own: own === at ? "" : ` at ${own}` };
    });
    const broken = this.lines.some(([, curve]) => curve.broken.length);
    this.readout.replaceChildren(
      ...read.map(({ run, value, own }) => html("span", {}, several && dot(run), html("b", {}, value), quiet(own))),
      quiet(`step ${at}`),
      broken ? html("span", { class: "quiet bad" }, "× not finite") : "",
    );
    const spoken = read.map(({ run, value, own }) => `${run.name} ${value}${own}`).join(", ");
    filled(this.plot, { "aria-valuenow": at, "aria-valuetext": `step ${at}: ${spoken}` }, []);
    filled(this.cursor, { x1: this.x(at), x2: this.x(at), visibility: step === null ? "hidden" : "visible" }, []);
  }
}

function marks(curve, x, y) {
  const through = (places, values) => places.map((p) => `${x(curve.x[p]).toFixed(1)},${y(values[p]).toFixed(1)}`);
  const lines = stretches(curve).flatMap((places) => [
    curve.low &&
      svg("polygon", { class: "band", points: [...through(places, curve.low), ...through(places, curve.high).reverse()].join(" ") }),
    svg("polyline", { class: "curve", points: through(places, curve.y).join(" ") }),
    ...(places.length === 1 || curve.x.length <= 12 ? places : []).map((p) =>
      svg("circle", { class: "point", cx: x(curve.x[p]), cy: y(curve.y[p]), r: 2.8 }),
    ),
  ]);
  const cross = (p) => svg("path", { class: "broken", d: `M${x(curve.x[p]) - 3},${MARGIN.top - 3}l6,6m0,-6l-6,6` });
  return [...lines, ...curve.broken.map(cross)];
}

function pointAt(step) {
  for (const chart of charts) chart.show(step);
}

function showCurves() {
  const panels = byLoss && !metricKeys.includes("response/tokens_mean") ? DATASET_PANELS : PANELS;
  charts.push(...panels.map((panel) => new Chart(panel)));
  byId("charts").append(...charts.map((chart) => chart.node));
  for (const chart of charts) chart.draw();
}
