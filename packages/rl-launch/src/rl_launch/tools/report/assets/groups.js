// The sample browser: a list of one step's groups, and the selected group in full.

const KINDS = { samples: "training", evaluations: "evaluation" };
const rewardsOf = (group) => group.samples.map((sample) => sample.reward).filter((reward) => reward != null);
const isScored = (group) => group.samples.some((sample) => sample.reward != null || sample.failure);
const FILTERS = {
  "all groups": () => true,
  "rewards vary": (group) => distinct(rewardsOf(group)).length > 1,
  "one reward": (group) => distinct(rewardsOf(group)).length < 2,
  truncated: (group) => group.samples.some((sample) => sample.finish_reason === "length"),
  "scoring failed": (group) => group.samples.some((sample) => sample.failure),
  dropped: (group) => group.dropped,
};
// The selected step and group persist when the run changes, so that runs can be compared on one prompt.
const view = { step: Infinity, id: null, run: runs[0], sheets: [], groups: [], place: 0, range: [0, 1] };

function picture(name, description) {
  const data = view.run.pictures.get(name);
  return data ? html("img", { src: `data:image/jpeg;base64,${data}`, alt: description }) : null;
}

function listGroups() {
  view.run = runs[byId("run").selectedIndex];
  view.sheets = view.run.sheets.filter((sheet) => sheet.kind === byId("kind").value);
  const steps = view.sheets.map((sheet) => sheet.step);
  const place = nearest(steps, Math.min(view.step, steps.at(-1)));
  const sheet = view.sheets[place];
  Object.assign(byId("step"), { max: Math.max(0, steps.length - 1), value: place, disabled: steps.length < 2 });
  byId("step").setAttribute("aria-valuetext", (byId("step-shown").textContent = sheet?.step ?? "–"));

  const all = sheet?.groups ?? [];
  const wanted = byId("search").value.toLowerCase();
  const texts = (group) => [group.prompt, ...group.samples.map((sample) => sample.response)];
  view.groups = all.filter(FILTERS[byId("filter").value]).filter((g) => texts(g).some((t) => t.toLowerCase().includes(wanted)));
  const rewards = all.flatMap(rewardsOf);
  view.range = [Math.min(0, ...rewards), Math.max(0, ...rewards)];
  const held = all.reduce((sum, group) => sum + group.samples.length, 0);
  const lacking = sheet?.logged > held ? `; the page holds ${figure(held)} of the step's ${figure(sheet.logged)} samples` : "";
  byId("count").textContent = `${view.groups.length} of ${all.length} groups${lacking}`;
  byId("list").replaceChildren(...view.groups.map(entry));
  choose(Math.max(0, view.groups.findIndex((group) => group.id === view.id)));
}

function entry(group, place) {
  const [low, high] = view.range;
  const mark = ({ reward }) =>
    html("i", reward == null ? { class: "bad" } : { style: { "--share": `${(100 * (reward - low)) / (high - low || 1)}%` } });
  // As in the metrics, an unscored response counts as the lowest reward, but training leaves out an error.
  const counts = (sample) => sample.reward != null || sample.failure === "timeout" || byId("kind").value === "evaluations";
  const rewards = group.samples.filter(counts).map(({ reward }) => reward ?? low);
  const about = group.dropped ? `· dropped: ${group.dropped}` : group.answer != null ? `· answer: ${group.answer}` : "";
  const node = html(
    "div",
    { role: "option", id: `group-${place}` },
    picture(group.media[0], ""),
    html("div", {}, html("p", {}, `Group ${group.id} `, quiet(about)), isScored(group) && html("div", { class: "marks" }, group.samples.map(mark))),
    isScored(group) && html("b", { title: "Mean reward" }, figure(rewards.reduce((a, b) => a + b, 0) / rewards.length, 2)),
  );
  node.onclick = () => choose(place);
  return node;
}

function choose(place) {
  const [list, group] = [byId("list"), view.groups[place]];
  view.place = place;
  list.hidden = !group;
  if (!group) return byId("detail").replaceChildren(quiet(view.sheets.length ? "No group matches." : "The page holds no such samples.", "p"));
  view.id = group.id;
  [...list.children].forEach((node, own) => node.setAttribute("aria-selected", own === place));
  list.setAttribute("aria-activedescendant", `group-${place}`);
  const { offsetTop, offsetHeight } = list.children[place];
  list.scrollTop = Math.min(offsetTop, Math.max(list.scrollTop, offsetTop + offsetHeight - list.clientHeight));

  const pictures = group.media.map((name, n) => picture(name, `Medium ${n + 1} of the prompt`) ?? quiet("The run kept no picture of this medium.", "p"));
  if (group.more_media) pictures.push(quiet(`${group.more_media} more are left out.`, "p"));
  const facts = [["answer", group.answer], ["source", group.data_source], ["row", group.row], ["dropped", group.dropped]].filter(([, v]) => v != null);
  const title = html("h3", {}, `Group ${group.id}`, quiet(facts.map(([name, value]) => ` · ${name}: ${value}`).join("")));
  byId("detail").replaceChildren(
    pictures.length ? html("div", { class: "pictures" }, pictures) : "",
    html("div", { class: "scrolls" }, title, html("pre", { class: "text prompt" }, group.prompt), samplesOf(group)),
  );
}

function samplesOf(group) {
  if (!isScored(group)) {
    const own = (sample) => [sample.label && quiet(sample.label, "p"), html("pre", { class: "text" }, sample.response)];
    return table(["Response", "Tokens"], group.samples.map((sample) => [own(sample), figure(sample.tokens)]));
  }
  const labels = distinct(group.samples.flatMap((sample) => sample.parts.map(([label]) => label)));
  const rewards = rewardsOf(group);
  const [low, high] = [Math.min(...rewards), Math.max(...rewards)];
  const tone = (reward) => (low === high ? "" : reward === high ? "good" : reward === low ? "bad" : "");
  const row = (sample) => [
    [
      sample.response ? html("pre", { class: "text" }, sample.response) : quiet("(empty)"),
      sample.failure && html("p", { class: "quiet bad" }, `Scoring failed (${sample.failure}): ${sample.message ?? ""}`),
      sample.more_parts > 0 && quiet(`${sample.more_parts} more parts of the reward are left out.`, "p"),
    ],
    html("b", { class: tone(sample.reward) }, figure(sample.reward)),
    ...labels.map((label) => figure(new Map(sample.parts).get(label))),
    figure(sample.tokens),
    sample.finish_reason === "length" ? html("span", { class: "warn" }, "truncated") : (sample.finish_reason ?? "–"),
  ];
  return table(["Response", "Reward", ...labels, "Tokens", "End"], group.samples.map(row));
}

function openGroups(kind, step) {
  view.step = step;
  byId("kind").value = kind;
  listGroups();
  byId("groups").scrollIntoView({ block: "nearest" });
  byId("list").focus({ preventScroll: true });
}

function showGroups() {
  byId("run").append(...options(runs.map((run) => run.name)));
  byId("run-label").hidden = !several;
  byId("kind").append(...Object.entries(KINDS).map(([value, name]) => html("option", { value }, name)));
  byId("kind").value = Object.keys(KINDS).find((kind) => runs[0].sheets.some((sheet) => sheet.kind === kind)) ?? "samples";
  byId("filter").append(...options(Object.keys(FILTERS)));
  for (const id of ["run", "kind", "filter", "search"]) byId(id).oninput = listGroups;
  byId("step").oninput = () => {
    view.step = view.sheets[byId("step").value].step;
    listGroups();
  };
  byId("list").onkeydown = (event) => {
    const to = moved(event, view.place, view.groups.length, ["ArrowUp", "ArrowDown"]);
    if (to !== undefined) choose(to);
  };
  listGroups();
}
