// Starts the page.

function setUpTheme() {
  const [root, system] = [document.documentElement, matchMedia("(prefers-color-scheme: dark)")];
  const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : system.matches);
  const mark = () => byId("theme").setAttribute("aria-pressed", isDark());
  byId("theme").onclick = () => {
    root.dataset.theme = isDark() ? "light" : "dark";
    mark();
  };
  system.onchange = mark;
  mark();
}

// Everything but the sample browser.
function showRunsAndCurves() {
  redraw(byId("title"), report.title);
  document.title = `${report.title} · DockRL report`;
  for (const show of [
    showComparison,
    showRuns,
    showCurves,
    showEvents,
    showTime,
    showPrompts,
    showSettings,
    showLeftOut,
  ])
    show();
}

adopt(JSON.parse(byId("data").textContent));
for (const setUp of [setUpTheme, setUpComparison, setUpCurves, setUpGroups]) setUp();
showRunsAndCurves();
if (report.live) followRuns();
else
  redraw(
    byId("made"),
    `Written by rl-launch report, ${report.made}. Run it again for later steps, or follow the run with --serve.`,
  );
