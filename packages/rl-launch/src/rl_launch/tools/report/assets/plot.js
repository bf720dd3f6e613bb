// Drawing one chart as SVG: its axes, its curves, and its marks.

const MARGIN = { left: 36, right: 10, top: 10, bottom: 18 };

// Round numbers, the first and last of which enclose the range.
function ticks(low, high, wanted, least = 0) {
  const rough = Math.max(least, (high - low) / wanted);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / gap + 1e-9);
  const count = Math.max(2, Math.ceil(high / gap - 1e-9) - first + 1);
  return Array.from({ length: count }, (_, place) => (first + place) * gap);
}

function valueTicks(curves) {
  const values = curves.flatMap((curve) => [...(curve.low ?? curve.y), ...(curve.high ?? [])]).filter((v) => v != null);
  let [low, high] = [lowest(values), highest(values)];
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

// The scales of a chart in `box`, for steps from 0 to `lastStep` and for values between the `levels`.
class Axes {
  constructor(box, levels, lastStep) {
    Object.assign(this, { levels, lastStep });
    this.left = Math.max(MARGIN.left, ...levels.map((level) => 8 + 6.2 * tickLabel(level).length));
    this.right = box.clientWidth - MARGIN.right;
    this.bottom = box.clientHeight - MARGIN.bottom;
  }

  x(step) {
    return this.left + ((this.right - this.left) * step) / this.lastStep;
  }

  y(value) {
    const [low, high] = [this.levels[0], this.levels.at(-1)];
    return this.bottom - (this.bottom - MARGIN.top) * ((value - low) / (high - low));
  }

  stepAt(x) {
    return ((x - this.left) / (this.right - this.left)) * this.lastStep;
  }

  grid() {
    const level = (value) => [
      svg("line", { class: "grid", x1: this.left, x2: this.right, y1: this.y(value), y2: this.y(value) }),
      svg("text", { x: this.left - 6, y: this.y(value) + 3.5, "text-anchor": "end" }, tickLabel(value)),
    ];
    const label = (step) =>
      svg("text", { x: this.x(step), y: this.bottom + 14, "text-anchor": "middle" }, tickLabel(step));
    return [
      this.levels.map(level),
      ticks(0, this.lastStep, 5, 1)
        .filter((step) => step <= this.lastStep)
        .map(label),
    ];
  }

  curve(curve, smooth) {
    const through = (places, values) =>
      places.map((p) => `${this.x(curve.x[p]).toFixed(1)},${this.y(values[p]).toFixed(1)}`).join(" ");
    const line = (name, places, values) => svg("polyline", { class: name, points: through(places, values) });
    const band = (places) =>
      svg("polygon", {
        class: "band",
        points: `${through(places, curve.low)} ${through(places.toReversed(), curve.high)}`,
      });
    const point = (p) => svg("circle", { class: "point", cx: this.x(curve.x[p]), cy: this.y(curve.y[p]), r: 2.8 });
    const cross = (p) =>
      svg("path", { class: "broken", d: `M${this.x(curve.x[p]) - 3},${MARGIN.top - 3}l6,6m0,-6l-6,6` });
    const isDense = curve.x.length > 12;
    const even = smooth && isDense ? movingMean(curve.y) : null;
    const stretch = (places) => [
      curve.low && band(places),
      even && line("unsmoothed", places, curve.y),
      line("curve", places, even ?? curve.y),
      (places.length === 1 || !isDense) && places.map(point),
    ];
    return [stretches(curve).map(stretch), curve.broken.map(cross)];
  }

  // A line at the step after which a setting changed, a branch began or the run restarted.
  mark({ step, kind, lines }) {
    const [x, top] = [this.x(step), MARGIN.top - 8];
    const flag = kind === "branch" ? `M${x},${top}l4,4l-4,4l-4,-4z` : `M${x - 4},${top}h8l-4,7z`;
    return svg(
      "g",
      { class: "mark" },
      svg("title", {}, `After step ${step}: ${lines.join("; ")}`),
      svg("line", { x1: x, x2: x, y1: MARGIN.top, y2: this.bottom }),
      svg("path", { d: flag }),
    );
  }

  // A ring, which is easy to hit even where a step is narrower than a pixel.
  dip({ step, value }, run) {
    const cy = value == null ? MARGIN.top : Math.max(MARGIN.top, Math.min(this.bottom, this.y(value)));
    return svg("circle", { class: "dip", cx: this.x(step), cy, r: 5.5, "data-step": step, "data-run": run.name });
  }
}

// The indices of a curve's values, split into segments at each NaN.
function stretches(curve) {
  const found = [[]];
  curve.y.forEach((value, place) => (value == null ? found.push([]) : found.at(-1).push(place)));
  return found.filter((stretch) => stretch.length);
}

// Centred, so that a turn of the curve stays at its step.
function movingMean(values) {
  const reach = Math.max(2, Math.round(values.length / 20));
  return values.map((_, place) =>
    mean(values.slice(Math.max(0, place - reach), place + reach + 1).filter((v) => v != null)),
  );
}
