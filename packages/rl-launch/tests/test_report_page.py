"""The report in a real browser, which is driven through its DevTools pipe."""

import base64
import io
import itertools
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from PIL import Image

from rl_launch.testing import TinyProject
from rl_launch.tools.report import write_report

PROGRAM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(PROGRAM is None, reason="neither chromium nor google-chrome is on PATH")

MARKUP = "</script><!--<img src=x onerror='window.ran=1'><script>window.ran=1</script> &amp; $data"
KEYS = {"Tab": 9, "Enter": 13, "End": 35, "Home": 36, "ArrowLeft": 37, "ArrowRight": 39, "ArrowDown": 40}


class Browser:
    def __init__(self, process):
        self._process, self._numbers, self._unread, self._session = process, itertools.count(1), b"", {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        request = {"id": next(self._numbers), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (answer := self._receive()).get("id") != request["id"]:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read(2**20)
            assert more, "the browser has ended"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, path, scheme="light", width=1400, height=900):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()
        self.value("new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")

    def value(self, expression):
        found = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")

    def each(self, selector, what="textContent"):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map((e) => e.{what})")

    def rows(self, selector):
        return self.each(f"{selector} tbody tr", "innerText.split(/\\s+/).join(' ').trim()")

    def press(self, *keys):
        for key, kind in itertools.product(keys, ("keyDown", "keyUp")):
            text = "\r" if key == "Enter" else ""
            self.call(
                "Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=KEYS[key], text=text
            )

    def tab_to(self, selector):
        for _ in range(60):
            self.press("Tab")
            if self.value(f"document.activeElement.matches({json.dumps(selector)})"):
                return
        pytest.fail(f"Tab does not reach {selector}")

    def screenshot(self):
        return Image.open(io.BytesIO(base64.b64decode(self.call("Page.captureScreenshot")["data"])))

    def faults(self):
        """Script errors, what the console holds, and requests for anything but the page and its own data."""
        urls = [request["request"]["url"] for request in self.seen("Network.requestWillBeSent")[1:]]
        fetched = [url for url in urls if not url.startswith("data:")]
        return self.seen("Runtime.exceptionThrown") + self.seen("Log.entryAdded") + fetched


@contextmanager
def started_browser(profile):
    flags = "--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update --disable-dev-shm-usage"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [PROGRAM, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={profile}"]
    piped = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", *command]
    with subprocess.Popen(piped, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with started_browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def show(session, tmp_path):
    def show(*runs, **options):
        write_report(runs, tmp_path / "report.html", 10**6)
        session.open(tmp_path / "report.html", **options)
        return session

    yield show
    assert session.faults() == []


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def made_run(folder, rewards=(0.25, 0.5, None, 0.75), response="four"):
    """Each step has a group with a picture whose rewards vary, and one with neither."""
    metrics = [{"step": 0, "eval/reward": 0.125}]
    for step, reward in enumerate(rewards, start=1):
        times = {"time/step": 10, "time/generate": 6, "time/update": 3}
        prompts = {"drawn": 4 * step, "trained": 2 * step, "pending": step, "dropped/too_long": step}
        metrics.append(
            {"step": step, "reward/mean": reward, **times, **{f"prompts/{k}": v for k, v in prompts.items()}}
        )
        common = {"prompt": "How many?", "finish_reason": "stop", "tokens": 3, "answer": "4"}
        pictured = {**common, "group": 2 * step, "media": ["ab12"]}
        samples = [
            {**pictured, "response": response, "reward": 1.5, "rewards": {"right": 1, "brief": 0.5}},
            {
                **pictured,
                "response": f"at{step}",
                "reward": 0,
                "rewards": {"right": 0},
                "finish_reason": "length",
            },
            {**common, "group": 2 * step + 1, "response": "plain", "reward": None, "failure": "timeout"},
        ]
        write_lines(folder / f"samples/step-{step:06}.jsonl", samples)
    write_lines(folder / "metrics.jsonl", metrics)
    (folder / "config.yaml").write_text(
        json.dumps({"run": {"steps": 9}, "trainer": {"lr": len(rewards), "eps": 1}})
    )
    (folder / "media").mkdir()
    Image.new("RGB", (30, 20), "red").save(folder / "media/ab12.jpg")
    return folder


def test_a_real_run_is_shown(train, project, show):
    run = train(f"data.eval={project.folder / 'test.jsonl'}", "algorithm.kl_coef=0.1")
    page = show(run.folder)
    keys = page.each(".chart select", "value")
    assert keys[:6] == [
        "reward/mean",
        "eval/reward",
        "response/tokens_mean",
        "rollout/entropy",
        "actor/kl",
        "rollout/logprob_gap",
    ]
    shown = [float(text) for text in page.each(".readout b")]
    assert shown == pytest.approx([run.series(key)[-1] for key in keys], rel=6e-3)
    assert page.each(".curve", "points.length") == [len(run.series(key)) for key in keys]
    assert "3 of 3 finished" in page.rows("#runs")[0]
    assert page.rows("#prompts")[:2] == ["drawn 12 100%", "trained 12 100%"]
    assert {"generate", "update", "reference"} < set(page.each("#time tbody th"))
    assert page.each("#detail thead th") == ["Response", "Reward", "lowercase", "Tokens", "End"]
    rewards = [sample["reward"] for sample in run.samples() if sample["group"] == 8]
    assert list(map(float, page.each("#detail tbody b"))) == pytest.approx(rewards, rel=6e-3)


def test_tables_pictures_and_a_gap_for_nan(show, tmp_path):
    page = show(made_run(tmp_path / "run"))
    assert "4 of 9 unfinished" in page.rows("#runs")[0]
    assert page.rows("#time") == ["generate 6 s 60%", "update 3 s 30%"]
    assert page.rows("#prompts") == [
        "drawn 16 100%",
        "trained 8 50%",
        "pending 4 25%",
        "dropped: too long 4 25%",
    ]
    assert page.rows("#detail") == ["four 1.5 1 0.5 3 stop", "at4 0 0 – 3 truncated"]  # noqa: RUF001
    assert page.each("#detail img", "naturalWidth") == [30]
    assert page.each(".chart:first-child .curve", "points.length") == [2, 1]
    assert len(page.each(".broken")) == 1
    heights = page.each(".chart:first-child .point", "cy.baseVal.value")
    assert (
        heights[0] - heights[1] == pytest.approx(heights[1] - heights[2], abs=0.01)
        and heights[0] > heights[1]
    )
    assert "it needs algorithm.kl_coef" in page.each(".plot")[4]


def test_unscored_responses_are_counted_and_raise_no_group_s_mean(show, tmp_path):
    run = made_run(tmp_path / "run")
    failures = {"scoring/timeouts": 1, "scoring/errors": 1, "eval/scoring_timeouts": 8}
    write_lines(run / "metrics.jsonl", [{"step": 5, "reward/mean": 0.5, "eval/reward": 0.8, **failures}])
    samples = [{"reward": 1}, {"reward": None, "failure": "timeout"}, {"reward": None, "failure": "error"}]
    write_lines(run / "samples/step-000005.jsonl", samples)
    page = show(run)
    assert page.each("#runs td .warn")[1:] == [" 2 unscored in all", " 8 unscored in all"]
    assert page.each("#list b") == ["0.5"]


def test_model_text_stays_text(show, tmp_path):
    run = made_run(tmp_path / "<b>run")
    write_lines(
        run / "samples/step-000005.jsonl",
        [
            {
                "group": MARKUP,
                "prompt": MARKUP,
                "response": MARKUP + "\u202e\ud800",
                "answer": MARKUP,
                "rewards": {MARKUP: 1, "__proto__": 2},
                "media": [MARKUP],
                "failure": MARKUP,
            }
        ],
    )
    write_lines(run / "metrics.jsonl", [{"step": 1, f"time/{MARKUP}": 1, "__proto__": 1}])
    page = show(run)
    assert page.each("#detail pre") == [MARKUP, MARKUP + r"\u202e\ud800"]
    assert page.each("#detail thead th")[2:4] == [MARKUP, "__proto__"]
    assert page.each("#time tbody th") == [MARKUP] and page.each("#title") == ["<b>run"]
    assert (page.value("window.ran"), len(page.each("script")), page.each("img")) == (None, 2, [])


def test_the_keyboard_alone_reads_curves_and_browses_groups(show, tmp_path):
    page = show(made_run(tmp_path / "run"))
    page.tab_to(".plot")
    page.press("Home", "ArrowRight")
    assert page.value("document.activeElement.ariaValueText") == "step 2: run 0.5"
    page.press("Enter")
    assert page.each("#step-shown") == ["2"] and page.each("#detail tbody pre") == ["four", "at2"]
    page.press("ArrowDown")
    assert (
        page.each("#detail tbody pre") == ["plain"] and "Scoring failed (timeout)" in page.rows("#detail")[0]
    )
    page.tab_to("#step")
    page.press("End")
    assert page.each("#detail tbody pre") == ["four", "at4"]
    page.tab_to("#filter")
    page.press("ArrowDown")
    assert page.each("#count") == ["1 of 2 groups"]
    page.tab_to("#search")
    page.call("Input.insertText", text="plain")
    assert page.each("#detail") == ["No group matches."]


def test_runs_stand_side_by_side_even_if_one_has_only_begun(show, tmp_path):
    (begun := tmp_path / "c/run").mkdir(parents=True)
    (begun / "run.json").write_text("{}")
    page = show(
        made_run(tmp_path / "a/run"), made_run(tmp_path / "b/run", [0.5] * 4 + [1], "five"), begun, width=400
    )
    assert page.each("#runs tbody th") == ["a/run", "b/run", "c/run"]
    assert page.each(".chart:first-child .readout b") == ["0.75", "1"]
    assert (
        len(set(page.each(".chart:first-child .curve", "computedStyleMap().get('stroke').toString()"))) == 2
    )
    assert "trainer.lr 4 5 –" in page.rows("#settings > table")  # noqa: RUF001
    assert page.value("document.documentElement.scrollWidth <= innerWidth")
    page.tab_to("#run")
    page.press("ArrowDown")
    assert page.each("#detail tbody pre") == ["five", "at5"]
    page.press("ArrowDown")
    assert page.each("#detail") == ["The page holds no such samples."]
    assert show(begun).each(".plot") == ["No step is logged yet."] * 8


def test_a_long_run_says_what_is_left_out_and_what_is_wrong(show, tmp_path):
    run = made_run(tmp_path / "run")
    write_lines(
        run / "metrics.jsonl",
        ({"step": s, "reward/mean": s % 2, "rollout/entropy": 0} for s in range(1, 1201)),
    )
    page = show(run)
    assert "the mean of up to 2 steps" in page.each("#left-out li")[0]
    assert len(page.each(".chart:first-child .band")) == 1
    (finding,) = page.each("#findings p")
    assert finding.startswith("Step 10: entropy has collapsed")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_follows_the_systems_scheme_until_its_button_is_pressed(show, tmp_path, scheme):
    page = show(made_run(tmp_path / "run"), scheme=scheme, width=500, height=300)
    before = page.screenshot().convert("L").getpixel((2, 2))
    page.tab_to("#theme")
    page.press("Enter")
    after = page.screenshot().convert("L").getpixel((2, 2))
    light, dark = (before, after) if scheme == "light" else (after, before)
    assert light > 230 and dark < 30


def test_a_run_on_pairs_shows_its_loss_accuracy_and_rows(show, tmp_path):
    project = TinyProject(tmp_path / "project").on_dataset("offline_dpo")
    run = project.train(tmp_path / "run", f"data.eval={project.folder / 'test.jsonl'}", "run.epochs=1")
    page = show(run.folder)
    keys = page.each(".chart select", "value")
    assert keys[:4] == ["actor/loss", "eval/loss", "actor/accuracy", "actor/margin"]
    assert page.each(".curve", "points.length") == [len(run.series(key)) for key in keys]
    assert "offline_dpo 3 of 3 finished loss 0.693 →" in page.rows("#runs")[0]
    assert page.rows("#prompts")[:2] == ["drawn 12 100%", "trained 12 100%"]
    assert [row.split()[0] for row in page.rows("#detail")] == ["chosen", "rejected"]
