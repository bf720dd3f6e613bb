// A served page asks for news every few seconds. The reader's place stays: the step, the group and the focus.

const POLL_MILLISECONDS = 2000;

function showStatus(words, tone) {
  redraw(byId("status"), html("span", { class: tone }, words));
}

// A new warning or dip makes the page longer. What the reader is working with must not move for that.
function keepingInPlace(update) {
  const focused = document.activeElement.closest("section")?.getBoundingClientRect();
  const isInSight = focused?.bottom > 0 && focused.top < innerHeight;
  const watched = isInSight ? document.activeElement : document.elementFromPoint(innerWidth / 2, innerHeight / 2);
  const section = scrollY > 0 ? watched?.closest("section") : null;
  const top = section?.getBoundingClientRect().top;
  update();
  if (section) scrollBy(0, section.getBoundingClientRect().top - top);
}

async function takeNews() {
  const news = await ask("overview", { known: report.version });
  if (!news) return;
  await view.listed; // a search that the reader is waiting for goes first
  const before = browsedRun();
  adopt({ ...news, live: true });
  keepingInPlace(() => {
    showControls();
    showRunsAndCurves();
  });
  if (browsedRun().version !== before.version) await listGroups({ isUpdate: true });
}

async function followRuns() {
  const start = performance.now();
  try {
    if (!document.hidden) await takeNews();
    showStatus("live", "good");
  } catch (error) {
    showStatus(`${error.message} Trying again.`, "warn");
  }
  // A large run takes long to read, and the machine may be busy training it.
  setTimeout(followRuns, Math.max(POLL_MILLISECONDS, 5 * (performance.now() - start)));
}
