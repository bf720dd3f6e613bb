// One group in full: its prompt, and each response with its reward. An episode is shown turn by turn, or as tokens.

const rewardsOf = (group) => group.samples.map((sample) => sample.reward).filter((reward) => reward != null);
const isScored = (group) => group.samples.some((sample) => sample.reward != null || sample.failure);
const KIND_NAMES = { samples: "training", evaluations: "evaluation" };
const ENDS = { length: "truncated", max_turns: "out of turns" };

function picture(run, name, description, otherwise = "") {
  const src = store().picture(run, name);
  if (!src) return otherwise;
  const node = html("img", { src, alt: description, loading: "lazy" });
  node.onerror = () => node.replaceWith(otherwise);
  return node;
}

// Why a sample's own tokens were not trained, or null if they were.
function whyUntrained(group, sample) {
  if (group.kind === "evaluations") return "this is an evaluation";
  if (group.dropped) return "its group was dropped";
  return sample.reward == null && sample.failure === "error" ? "its scoring failed" : null;
}

class GroupView {
  // What matches `pattern` is highlighted. With `asTokens`, episodes are shown as the trainer read them.
  constructor(run, group, { pattern, asTokens }) {
    Object.assign(this, { run, group, pattern, asTokens });
  }

  // The `controls` go beside the title.
  nodes(controls) {
    const { run, group } = this;
    const facts = [
      ["answer", group.answer],
      ["source", group.data_source],
      ["row", group.row],
      ["dropped", group.dropped],
    ];
    const about = facts.filter(([, value]) => value != null).map(([name, value]) => ` · ${name}: ${value}`);
    const title = html(
      "h3",
      {},
      `Step ${group.step}, group ${group.id}`,
      quiet(` · ${KIND_NAMES[group.kind]}${about.join("")}`),
    );
    const pictures = group.media.map((name, place) =>
      picture(run, name, `Medium ${place + 1} of the prompt`, quiet("The run kept no picture of this medium.", "p")),
    );
    return [
      html("div", { class: "heading" }, title, controls),
      html(
        "div",
        { class: "question" },
        pictures.length > 0 && html("div", { class: "pictures" }, pictures),
        this.text(group.prompt, "prompt"),
      ),
      group.more_media && quiet(`Media that are left out: ${group.more_media}.`, "p"),
      this.responses(),
      group.samples.some((sample) => this.showsTokens(sample)) &&
        quiet("Only underlined tokens are trained. The rest is context.", "p"),
      group.more_samples && quiet(`Responses that are left out: ${group.more_samples}.`, "p"),
    ];
  }

  marked(text) {
    if (!this.pattern) return text;
    const found = text.match(this.pattern) ?? [];
    return text
      .split(this.pattern)
      .map((piece, place) => [piece, place < found.length && html("mark", {}, found[place])]);
  }

  text(text, name = "") {
    return html("pre", { class: `text ${name}` }, this.marked(text));
  }

  responses() {
    const { samples } = this.group;
    const labels = distinct(samples.flatMap((sample) => sample.parts.map(([label]) => label)));
    const rewards = rewardsOf(this.group);
    const [low, high] = [lowest(rewards), highest(rewards)];
    const tone = (reward) => (low === high ? "" : reward === high ? "good" : reward === low ? "bad" : "");
    const end = ({ finish_reason: reason }) =>
      Object.hasOwn(ENDS, reason) ? html("span", { class: "warn" }, ENDS[reason]) : (reason ?? "–");
    const areGenerated = samples.some((sample) => sample.finish_reason);
    const columns = [
      ["Response", (sample) => this.response(sample)],
      isScored(this.group) && ["Reward", (sample) => html("b", { class: tone(sample.reward) }, figure(sample.reward))],
      ...labels.map((label) => [label, (sample) => figure(new Map(sample.parts).get(label))]),
      [areGenerated ? "Tokens" : "Trained tokens", (sample) => figure(sample.tokens)],
      areGenerated && ["End", end],
    ].filter(Boolean);
    const cells = (sample) => columns.map(([, cell]) => cell(sample));
    return table(
      columns.map(([name]) => name),
      samples.map(cells),
      { class: "stacks" },
    );
  }

  showsTokens(sample) {
    return sample.spans && (this.asTokens || !sample.turns);
  }

  body(sample) {
    if (this.showsTokens(sample)) return this.tokens(sample);
    if (sample.turns) return this.episode(sample);
    return sample.response ? this.text(sample.response) : quiet("(empty)");
  }

  response(sample) {
    return [
      sample.label && html("p", { class: `quiet ${sample.label === "chosen" ? "good" : "bad"}` }, sample.label),
      sample.prompt && this.text(sample.prompt, "prompt"),
      this.body(sample),
      sample.failure &&
        html("p", { class: "quiet bad" }, `Scoring failed (${sample.failure}): `, this.marked(sample.message ?? "")),
      sample.extras?.map(([name, value]) => quiet(`${name}: ${value}`, "p")),
      sample.more_parts && quiet(`Parts of the reward that are left out: ${sample.more_parts}.`, "p"),
    ];
  }

  episode(sample) {
    const why = whyUntrained(this.group, sample);
    const item = (turn) => {
      if (turn.left_out) return quiet(`[… ${counted(turn.left_out, "turn")} left out …]`, "li");
      const size = turn.tokens == null ? "" : `${counted(turn.tokens, "token")}, `;
      return html(
        "li",
        { class: turn.loss_mask ? `turn ${why ? "own" : "trained"}` : "turn" },
        html(
          "p",
          { class: "role" },
          html("b", {}, turn.role),
          turn.name && ` ${turn.name}`,
          turn.loss_mask && quiet(` ${size}${why ? "not trained" : "trained"}`),
        ),
        html(
          "div",
          {},
          turn.reasoning && this.text(turn.reasoning, "reasoning"),
          turn.text && this.text(turn.text),
          turn.calls && this.text(turn.calls, "calls"),
          !(turn.reasoning || turn.text || turn.calls) && quiet("(empty)"),
        ),
      );
    };
    const isUnclear = sample.spans && !sample.turns.some((turn) => turn.loss_mask);
    return [
      html("ol", { class: "turns" }, sample.turns.map(item)),
      isUnclear &&
        quiet("These messages are not the model's turns one for one. Choose “as tokens” to see what was trained.", "p"),
    ];
  }

  tokens(sample) {
    const why = whyUntrained(this.group, sample);
    const piece = (span) => {
      if (span.left_out) return quiet(` [… ${counted(span.left_out, "part")} left out …] `);
      const title = `${counted(span.tokens ?? 0, "token")}, ${span.loss_mask && !why ? "trained" : "not trained"}`;
      return [
        span.fork &&
          html(
            "span",
            { class: "fork quiet" },
            "Fork: earlier text changed, and the context goes on from there with this.",
          ),
        html("span", { class: span.loss_mask ? (why ? "own" : "trained") : "context", title }, this.marked(span.text)),
      ];
    };
    return [html("pre", { class: "text spans" }, sample.spans.map(piece)), why && quiet(`Not trained: ${why}.`, "p")];
  }
}
