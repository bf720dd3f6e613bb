function showTheme() {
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

byId("title").textContent = several ? `${runs.length} runs` : runs[0].name;
document.title = `${runs.map((run) => run.name).join(", ")} · DockRL report`;
byId("made").textContent = `Written by rl-launch report, ${report.made}. Run it again for later steps.`;
for (const show of [showTheme, showRuns, showCurves, showTime, showPrompts, showGroups, showSettings, showLeftOut]) show();
