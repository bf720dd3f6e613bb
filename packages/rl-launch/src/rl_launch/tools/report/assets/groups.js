// The sample browser. Its list has the groups of one step, or what a search found in all steps.

const MAX_MATCHES = 500;
const TYPING_MILLISECONDS = 250;
const SOURCE_FILTER = "source: ";
const FILTERS = {
  "all groups": () => true,
  "rewards vary": (group) => distinct(rewardsOf(group)).length > 1,
  "equal rewards": (group) => distinct(rewardsOf(group)).length === 1,
  truncated: (group) => group.samples.some((sample) => sample.finish_reason === "length"),
  "scoring failed": (group) => group.samples.some((sample) => sample.failure),
  dropped: (group) => group.dropped,
};

const view = {
  step: null, // the one that the reader asked for, or the first one shown
  shownStep: null,
  prompt: null, // the key and the title of the prompt that is being followed
  groups: [],
  chosen: null,
  chosenWith: null, // the query at that time, since the list scrolls to the choice only if either is new
  asTokens: false,
  listings: 0, // these two count requests, so that a slow answer cannot replace a later one
  choices: 0,
  listed: Promise.resolve(),
};

const browsedRun = () => runNamed(byId("run").value);
const heldSteps = () => store().steps(browsedRun(), byId("kind").value);
const query = () => view.prompt ?? (byId("search").value.trim() ? { text: byId("search").value } : null);
const isSameGroup = (a, b) => a.kind === b?.kind && a.step === b.step && a.id === b.id;
const sourceNames = () =>
  distinct(metricKeys.flatMap((key) => key.match(/^(?:source\/share|eval\/source)\/(.*)/)?.[1] ?? []));

function isWanted(group) {
  const filter = byId("filter").value;
  if (!filter.startsWith(SOURCE_FILTER)) return FILTERS[filter](group);
  const source = filter.slice(SOURCE_FILTER.length);
  return source === "(other)" ? !sourceNames().includes(group.data_source) : group.data_source === source;
}

function showControls() {
  offer(
    byId("run"),
    runs.map((run) => run.name),
  );
  byId("run-label").hidden = runs.length < 2;
  offer(byId("kind"), Object.entries(KIND_NAMES));
  offer(byId("filter"), [...Object.keys(FILTERS), ...sourceNames().map((name) => SOURCE_FILTER + name)]);
}

// `isUpdate` says that the run has changed, and not what the reader asks for.
function listGroups({ isUpdate = false } = {}) {
  const listing = ++view.listings;
  const isCurrent = () => listing === view.listings;
  const wanted = query();
  byId("step-controls").hidden = Boolean(wanted);
  byId("back").hidden = !wanted;
  view.listed = (wanted ? listMatches(wanted, isCurrent, isUpdate) : listStep(isCurrent, isUpdate)).catch((error) => {
    if (isCurrent()) redraw(byId("count"), error.message);
  });
  return view.listed;
}

async function listStep(isCurrent, isUpdate) {
  const [run, kind, steps] = [browsedRun(), byId("kind").value, heldSteps()];
  if (view.step === null || byId("newest").checked) view.step = steps.at(-1) ?? null;
  const stays = isUpdate && view.shownStep !== null && !steps.includes(view.step);
  if (stays && !steps.includes(view.shownStep) && !byId("newest").checked) {
    return redraw(
      byId("count"),
      `The run has gone back to do step ${view.shownStep} again. These groups are from before.`,
    );
  }
  const place = nearest(steps, stays ? view.shownStep : view.step);
  const step = (view.shownStep = steps[place] ?? null);
  Object.assign(byId("step"), { max: Math.max(0, steps.length - 1), value: place, disabled: steps.length < 2 });
  byId("step").setAttribute("aria-valuetext", step ?? "none");
  if (!(isUpdate && document.activeElement === byId("step-number"))) byId("step-number").value = step ?? "";
  if (step === null) {
    redraw(byId("count"));
    return showList([], report.live ? "The run has no such samples yet." : "The page holds no such samples.");
  }
  const { groups, logged, damaged } = await store().step(run, kind, step);
  if (!isCurrent()) return;
  const shown = groups.filter(isWanted);
  const held = sum(groups.map((group) => group.samples.length));
  redraw(
    byId("count"),
    step !== view.step &&
      html(
        "span",
        { class: "warn" },
        `Step ${view.step} has no such samples ${report.live ? "yet" : "in this page"}, so this is the nearest step. `,
      ),
    `${shown.length} of ${counted(groups.length, "group")}.`,
    logged > held && ` The page holds ${figure(held)} of the step's ${figure(logged)} samples.`,
    damaged > 0 && ` Damaged lines: ${damaged}.`,
  );
  await showList(shown, "No group matches.");
}

async function listMatches(wanted, isCurrent, isUpdate) {
  const run = browsedRun();
  const what = wanted.key ? `“${wanted.title}” came up in` : "Found in";
  let found = [];
  if (!isUpdate) redraw(byId("count"), "Searching…");
  for await (const groups of store().search(run, wanted)) {
    if (!isCurrent()) return;
    found = found.concat(groups.filter(isWanted));
    if (found.length > MAX_MATCHES) break;
    if (!isUpdate && groups.length) await showList(found, "");
  }
  if (!isCurrent()) return;
  const shown = found.slice(0, MAX_MATCHES);
  redraw(
    byId("count"),
    found.length > MAX_MATCHES
      ? `${what} over ${MAX_MATCHES} groups. These are the newest.`
      : `${what} ${counted(shown.length, "group")} of ${counted(distinct(shown.map((group) => group.step)).length, "step")}, newest first.`,
    run.lacks_samples && " Only what the page holds is searched; report --serve searches the whole run.",
  );
  await showList(shown, "No group matches.");
}

// The chosen group stays so, or else one with its prompt, so that steps and runs can be compared on a prompt.
function showList(groups, ifEmpty) {
  view.groups = groups;
  const rewards = groups.flatMap(rewardsOf);
  const range = [Math.min(0, lowest(rewards)), Math.max(0, highest(rewards))];
  byId("list").hidden = !groups.length;
  redraw(
    byId("list"),
    groups.map((group, place) => listEntry(group, place, range)),
  );
  if (!groups.length) {
    view.choices++;
    return redraw(byId("detail"), quiet(ifEmpty, "p"));
  }
  const same = groups.findIndex((group) => isSameGroup(group, view.chosen) && group.key === view.chosen.key);
  return choose(
    same >= 0
      ? same
      : Math.max(
          0,
          groups.findIndex((group) => group.key === view.chosen?.key),
        ),
  );
}

function listEntry(group, place, [low, high]) {
  const mark = ({ reward }) =>
    html(
      "i",
      reward == null ? { class: "bad" } : { style: { "--share": `${(100 * (reward - low)) / (high - low || 1)}%` } },
    );
  // As in the metrics, an unscored response counts as the lowest reward, but training leaves out an error.
  const counts = (sample) => sample.reward != null || sample.failure === "timeout" || group.kind === "evaluations";
  const rewards = group.samples.filter(counts).map(({ reward }) => reward ?? low);
  const remarks = [
    query() && `step ${group.step}`,
    query() && group.kind === "evaluations" && "evaluation",
    group.dropped && "dropped",
  ];
  const words = view.prompt ? group.samples[0].response.slice(0, 100) : group.title;
  return html(
    "div",
    { role: "option", id: `group-${place}` },
    group.media.length > 0 && picture(browsedRun(), group.media[0], ""),
    html(
      "div",
      {},
      html("p", {}, words.trim() || quiet("(empty)")),
      html(
        "div",
        { class: "marks" },
        remarks.some(Boolean) && quiet(remarks.filter(Boolean).join(", ")),
        isScored(group) && group.samples.slice(0, 32).map(mark),
      ),
    ),
    isScored(group) && html("b", { title: "Mean reward" }, figure(mean(rewards), 2)),
  );
}

async function choose(place) {
  const [list, group, choice] = [byId("list"), view.groups[place], ++view.choices];
  [...list.children].forEach((node, own) => node.setAttribute("aria-selected", own === place));
  list.setAttribute("aria-activedescendant", `group-${place}`);
  if (!isSameGroup(group, view.chosen) || view.chosenWith !== JSON.stringify(query())) {
    const { offsetTop, offsetHeight } = list.children[place];
    list.scrollTop = Math.min(offsetTop, Math.max(list.scrollTop, offsetTop + offsetHeight - list.clientHeight));
  }
  Object.assign(view, { chosen: group, chosenWith: JSON.stringify(query()) });
  try {
    const whole = await store().whole(browsedRun(), group);
    if (choice === view.choices) showGroup(whole);
  } catch (error) {
    if (choice === view.choices) showGroup(null, error.message);
  }
}

function showGroup(group, otherwise = "The run has gone back, and no longer has this group.") {
  if (!group) return redraw(byId("detail"), quiet(otherwise, "p"));
  const text = query()?.text;
  const follow = button("follow", () => followPrompt(group), "Follow this prompt");
  const form = html("select", { "aria-label": "How episodes are shown", "data-name": "form" });
  offer(form, ["turn by turn", "as tokens"]);
  form.selectedIndex = Number(view.asTokens);
  form.onchange = (event) => {
    view.asTokens = event.target.selectedIndex === 1;
    showGroup(group);
  };
  const controls = [group.samples.some((sample) => sample.turns && sample.spans) && form, !view.prompt && follow];
  redraw(
    byId("detail"),
    new GroupView(browsedRun(), group, { pattern: text && patternOf(text), asTokens: view.asTokens }).nodes(controls),
  );
}

function followPrompt({ key, title }) {
  view.prompt = { key, title };
  byId("search").value = "";
  byId("filter").selectedIndex = 0;
  listGroups().then(() => byId("list").focus({ preventScroll: true }));
}

function goToStep(step) {
  Object.assign(view, { step, prompt: null });
  byId("search").value = "";
  byId("newest").checked = false;
  return listGroups();
}

// From a curve, a dip or a mark. A held-out loss has no samples of its own, so it leads to those of training.
async function openStep(run, kind, step, source) {
  byId("run").value = run.name;
  byId("kind").value = store().steps(run, kind).length ? kind : "samples";
  byId("filter").value = sourceNames().includes(source) ? SOURCE_FILTER + source : "all groups";
  await goToStep(step);
  byId("groups").scrollIntoView();
  byId("list").focus({ preventScroll: true });
}

function setUpGroups() {
  showControls();
  byId("kind").value = Object.keys(KIND_NAMES).find((kind) => store().steps(runs[0], kind).length) ?? "samples";
  byId("newest-label").hidden = !report.live;
  for (const id of ["run", "kind", "filter", "newest"]) byId(id).oninput = () => listGroups();
  byId("step").oninput = () => goToStep(heldSteps()[byId("step").value]);
  byId("step-number").onchange = ({ target }) => {
    const [steps, typed] = [heldSteps(), target.valueAsNumber];
    // An arrow changes the number by one, which must lead on to the next step that is there.
    const next =
      Math.abs(typed - view.shownStep) === 1 ? steps[steps.indexOf(view.shownStep) + typed - view.shownStep] : null;
    goToStep(Number.isFinite(typed) ? (next ?? typed) : view.shownStep);
  };
  let typing;
  byId("search").oninput = () => {
    view.prompt = null;
    clearTimeout(typing);
    if (report.live) typing = setTimeout(listGroups, TYPING_MILLISECONDS);
    else listGroups();
  };
  byId("back").onclick = async () => {
    if (view.groups.length) byId("kind").value = view.chosen.kind;
    await goToStep(view.groups.length ? view.chosen.step : view.step);
    byId("list").focus({ preventScroll: true });
  };
  byId("list").onclick = ({ target }) => {
    const place = [...byId("list").children].indexOf(target.closest("[role=option]"));
    if (place >= 0) choose(place);
  };
  byId("list").onkeydown = (event) => {
    const to = moved(event, view.groups.indexOf(view.chosen), view.groups.length, ["ArrowUp", "ArrowDown"]);
    if (to !== undefined) choose(to);
  };
  listGroups();
}
