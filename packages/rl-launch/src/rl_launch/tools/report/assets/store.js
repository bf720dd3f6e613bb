// Where groups come from: the page itself, or the server. Both stores answer the same calls.
//
// `step` and `search` give groups for the list, of which the server sends only the first words.
// `whole` gives one of them in full. A query is a `text`, or the `key` and the `title` of one prompt.

const patternOf = (text) =>
  new RegExp(
    text
      .trim()
      .replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")
      .replace(/\s+/g, "\\s+"),
    "gi",
  );

// What a search reads. `_texts` in live.py does the same on the server.
function textsOf(group) {
  const ofPart = (part) => [part.text, part.reasoning, part.calls];
  const ofSample = (s) => [
    s.prompt,
    s.response,
    s.message,
    ...[...(s.turns ?? []), ...(s.spans ?? [])].flatMap(ofPart),
  ];
  return [group.prompt, group.answer, ...group.samples.flatMap(ofSample)].filter(Boolean);
}

const groupsOf = ({ kind, step, groups }) => groups.map((group) => ({ ...group, kind, step }));

const pageStore = {
  steps: (run, kind) => run.sheets.filter((sheet) => sheet.kind === kind).map((sheet) => sheet.step),

  async step(run, kind, step) {
    const sheet = run.sheets.find((own) => own.kind === kind && own.step === step);
    return { groups: groupsOf(sheet), logged: sheet.logged };
  },

  async *search(run, { text, key }) {
    const pattern = key ? null : patternOf(text);
    const matches = (group) => (key ? group.key === key : textsOf(group).some((own) => own.search(pattern) >= 0));
    const newestFirst = run.sheets.toSorted((a, b) => b.step - a.step || a.kind.localeCompare(b.kind));
    yield newestFirst.flatMap(groupsOf).filter(matches);
  },

  whole: async (run, group) => group,

  picture(run, name) {
    const data = Object.hasOwn(run.pictures, name) && run.pictures[name];
    return data ? `data:image/jpeg;base64,${data}` : null;
  },
};

const address = (path, query) => `${path}?${new URLSearchParams(query)}`;

async function ask(path, query) {
  const answer = await fetch(address(path, query)).catch(() => null);
  if (!answer?.ok) throw new Error(answer ? await answer.text() : "The server does not answer.");
  return answer.json();
}

const serverStore = {
  steps: (run, kind) => run.steps[kind],

  step: (run, kind, step) => ask("step", { run: run.name, kind, step }),

  async *search(run, { text, key, title }) {
    const query = { run: run.name, ...(key ? { key, text: title } : { text }) };
    do {
      const part = await ask("search", query);
      query.before = part.before;
      yield part.groups;
    } while (query.before != null);
  },

  whole: (run, { kind, step, id }) => ask("group", { run: run.name, kind, step, id }),

  picture: (run, name) => address("picture", { run: run.name, name }),
};

const store = () => (report.live ? serverStore : pageStore);
