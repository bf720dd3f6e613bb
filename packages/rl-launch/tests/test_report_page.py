"""The report in a real browser, which is driven through its DevTools pipe."""

import base64
import io
import itertools
import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import pytest
from PIL import Image

from rl_core.testing import tiny_model
from rl_launch import durable, launch, load_config
from rl_launch.testing import FinishedRun, TinyProject
from rl_launch.tools.report import open_server, write_report
from rl_launch.tools.sweep import runner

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

    def open(self, place, scheme="light", width=1400, height=900):
        """`place` is a file, or the address of a server."""
        self._url = place.as_uri() if isinstance(place, Path) else place
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )
        self.events.clear()
        self.call("Page.navigate", url=self._url)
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

    def wait_for(self, condition):
        """Until this JavaScript expression holds."""
        check = f"({condition}) ? done(true) : Date.now() > end ? done(false) : setTimeout(check, 20)"
        promise = (
            f"new Promise((done) => {{ const end = Date.now() + 60e3, check = () => {check}; check(); }})"
        )
        assert self.value(promise), condition

    def wait_for_text(self, selector, text):
        self.wait_for(
            f"document.querySelector({json.dumps(selector)})?.textContent.includes({json.dumps(text)})"
        )

    def click(self, selector):
        """With the mouse, in the middle of the first such element."""
        node = f"document.querySelector({json.dumps(selector)})"
        box = self.value(
            f"{node}.scrollIntoView({{block: 'center'}}), {node}.getBoundingClientRect().toJSON()"
        )
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, **place, button="left", clickCount=1)

    def choose(self, selector, value):
        node = f"document.querySelector({json.dumps(selector)})"
        events = "for (const kind of ['input', 'change']) node.dispatchEvent(new Event(kind))"
        self.value(f"{{ const node = {node}; node.value = {json.dumps(value)}; {events} }}")

    def fits(self):
        return self.value("document.documentElement.scrollWidth <= document.documentElement.clientWidth")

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
        fetched = [url for url in urls if not url.startswith(("data:", self._url))]
        return self.seen("Runtime.exceptionThrown") + self.seen("Log.entryAdded") + fetched


@contextmanager
def started_browser(profile):
    flags = "--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update --disable-dev-shm-usage"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [PROGRAM, *flags.split(), f"--user-data-dir={profile}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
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
    assert keys[:7] == [
        "reward/mean",
        "eval/reward",
        "response/tokens_mean",
        "rollout/entropy",
        "reward/uniform_group_share",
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
    assert page.each("#event-list li > :last-child") == ["reward/mean is not finite, for the first time"]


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
            },
            {
                "group": MARKUP,
                "prompt": MARKUP,
                "messages": [{"role": MARKUP, "content": "a" + MARKUP, "tool_calls": [{"name": MARKUP}]}],
                "extras": {MARKUP: MARKUP},
                "finish_reason": "constructor",
            },
            {"group": MARKUP, "prompt": MARKUP, "spans": [{"text": MARKUP}]},
        ],
    )
    metrics = {f"time/{MARKUP}": 1, "__proto__": 1, f"source/share/{MARKUP}": 1}
    write_lines(run / "metrics.jsonl", [{"step": 1, **metrics}])
    write_lines(run / "restarts.jsonl", [{"from_step": 1, "cause": MARKUP}])
    page = show(run)
    page.choose("#search", MARKUP)
    assert page.each("#detail pre") == [MARKUP, MARKUP + r"\u202e\ud800", "a" + MARKUP, MARKUP + "()", MARKUP]
    assert page.each("#detail mark") == [MARKUP] * 5 and page.each("#sources h3") == [MARKUP]
    assert page.each("#event-list li > :last-child") == [f"After step 1: restarted: {MARKUP}"]
    assert page.each("#detail thead th")[2:4] == [MARKUP, "__proto__"]
    assert page.each("#time tbody th") == [MARKUP] and page.each("#title") == ["<b>run"]
    assert (page.value("window.ran"), len(page.each("script")), page.each("img")) == (None, 2, [])


def test_the_keyboard_alone_reads_curves_and_browses_groups(show, tmp_path):
    page = show(made_run(tmp_path / "run"))
    page.tab_to(".plot")
    page.press("Home", "ArrowRight")
    assert page.value("document.activeElement.ariaValueText") == "step 2: run 0.5"
    page.press("Enter")
    assert page.each("#step-number", "value") == ["2"] and page.each("#detail tbody pre") == ["four", "at2"]
    page.press("ArrowDown")
    assert (
        page.each("#detail tbody pre") == ["plain"] and "Scoring failed (timeout)" in page.rows("#detail")[0]
    )
    page.tab_to("#step")
    page.press("End")
    assert page.each("#detail h3")[0].startswith("Step 4, group 9")  # which has the same prompt
    page.tab_to("#filter")
    page.press("ArrowDown")
    assert page.each("#count") == ["1 of 2 groups."]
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
    assert "trainer.lr 4 5 null" in page.rows("#different") and page.fits()
    page.tab_to("#run")
    page.press("ArrowDown")
    assert page.each("#detail tbody pre") == ["five", "at4"]
    page.press("ArrowDown")
    assert page.each("#detail") == ["The page holds no such samples."]
    assert show(begun).each("#no-curves", "hidden") == [False] and page.each(".plot") == []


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
    assert page.each("#detail thead th") == ["Response", "Trained tokens"]


def test_sft_shows_which_tokens_of_a_conversation_are_trained(show, tmp_path):
    run = TinyProject(tmp_path / "project").on_dataset("sft").train(tmp_path / "run")
    page = show(run.folder, width=375)
    assert page.each(".chart select", "value") == ["actor/loss", "actor/grad_norm", "time/step"]
    page.choose("#search", "say 7")
    assert page.each("#detail .trained") == ["what?\n", "it is 7.\n"]
    assert page.each("#detail .context") == ["u:say 7\na:"] and page.fits()


def test_distillation_is_judged_by_its_reverse_kl(train, project, show, tmp_path):
    teacher = tiny_model(tmp_path / "teacher", "llama", seed=1).folder
    held_out = f"data.eval={project.folder / 'test.jsonl'}"
    run = train("rewards=[]", "algorithm.name=distill", f"teacher.model.path={teacher}", held_out)
    page = show(run.folder)
    assert page.each(".chart select", "value")[:2] == ["actor/reverse_kl", "eval/reverse_kl"]
    assert page.rows("#runs")[0].count("reverse KL") == 2
    assert page.each("#detail thead th") == ["Response", "Tokens", "End"]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return TinyProject(tmp_path_factory.mktemp("agent")).with_agent()


def test_an_episode_is_shown_turn_by_turn_and_as_tokens(agent, show, tmp_path):
    run = agent.train(
        tmp_path / "run", "run={steps: 1, prompts_per_step: 1}", f"data.eval={agent.folder / 'test.jsonl'}"
    )
    page = show(run.folder, width=375)
    turns, calls = [], 0
    for message in (message for sample in run.samples() for message in sample["messages"][1:]):
        if message["role"] == "tool":
            turns.append(f"tool double {message['content']}")
        elif "tool_calls" in message:
            calls += 1
            arguments = json.dumps(message["tool_calls"][0]["function"]["arguments"])
            turns.append(f"assistant 4 tokens, trained double({arguments})")
        else:
            turns.append(f"assistant 3 tokens, trained {message['content']}")
    assert page.each(".turn", "innerText.split(/\\s+/).join(' ')") == turns and calls and page.fits()

    page.tab_to("#detail select")
    page.press("ArrowDown")
    assert sum(text.startswith("<tool_call>") for text in page.each(".spans .trained")) == calls
    assert {text[:5] for text in page.each(".spans .context")} == {"tool:"}
    assert page.value("document.activeElement.value") == "as tokens"
    page.choose("#kind", "evaluations")
    assert page.each(".trained") == [] and page.each(".own") != []


def test_an_episode_whose_program_rewrites_its_history_shows_the_fork(agent, show, tmp_path):
    (tmp_path / "program.py").write_text(
        "from openai import OpenAI\n"
        "def run(row, base_url, api_key):\n"
        "    client = OpenAI(base_url=base_url, api_key=api_key)\n"
        "    for text in ('one', 'two'):\n"
        "        messages = [{'role': 'user', 'content': text}]\n"
        "        client.chat.completions.create(model='m', messages=messages)\n"
        "    return 1.0\n"
    )
    program = f"agent={{tools: [], program: {{path: {tmp_path / 'program.py'}, function: run}}}}"
    run = agent.train(tmp_path / "run", program, "rewards=[]", "run={steps: 1, prompts_per_step: 1}")
    page = show(run.folder)
    assert page.each(".turn.trained") == [] and "as tokens" in page.rows("#detail")[0]
    page.choose("#detail select", "as tokens")
    kinds = page.each("#detail tbody tr:first-child .spans > span", "classList[0]")
    assert kinds == ["context", "trained", "fork", "context", "trained"]
    assert page.each(".fork + .context") == ["two</s>assistant:"] * 4


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A run on two sources whose rate was changed on a resume, and its branch with other `kwargs`."""
    project = TinyProject(tmp_path_factory.mktemp("family"))
    rows = [{"prompt": f"Q{n}", "answer": str(n), "data_source": ["even", "odd"][n % 2]} for n in range(8)]
    write_lines(project.folder / "train.jsonl", rows)
    (project.folder / "rewards.py").write_text(
        "def lowercase(response, answer, scale=1, key=''): return scale * sum(map(str.islower, response))"
    )
    parent, held_out = project.folder / "parent", f"data.eval={project.folder / 'train.jsonl'}"
    project.train(parent, held_out, "run.steps=2")
    project.train(parent, held_out, "run.steps=4", "trainer.lr=0.02")
    changes = (f"run.start_from={parent}", "rewards.0.kwargs={scale: 0.5, key: hunter2}")
    branch = project.train(project.folder / "branch", held_out, "run.steps=6", "trainer.lr=0.02", *changes)
    return FinishedRun(parent, branch.base), branch


def test_changes_and_branches_are_marked_and_lead_to_the_step_after_them(family, show):
    page = show(*(run.folder for run in family), width=375)
    resumed, branched = (text for text in page.each("#event-list li > :last-child") if "After step" in text)
    assert (
        resumed.startswith("parent and 1 other: After step 2:")
        and "trainer.lr was 0.01, and is now 0.02" in resumed
    )
    assert branched.startswith("branch: After step 4: branched from step 4 of parent; ")
    assert "rewards.0.kwargs.scale was not set, and is now 0.5" in branched
    marks = page.each("#charts .chart:first-child .mark line", "x1.baseVal.value")
    steps = page.each("#charts .chart:first-child .point", "cx.baseVal.value")  # the branch is drawn first
    assert marks == [steps[1], steps[3], steps[1]]
    assert {"rewards.0.kwargs.scale null 0.5", "rewards.0.kwargs.key null (hidden)"} < set(
        page.rows("#different")
    )
    assert "hunter2" not in page.each("html", "outerHTML")[0] and page.fits()
    page.click("#event-list [data-name*=branched]")
    assert page.each("#run, #step-number", "value") == ["branch", "5"]


def test_each_source_has_a_curve_which_leads_to_its_samples(family, show):
    run = family[0]
    page = show(run.folder)
    assert page.each("#sources h3") == ["even", "odd"]
    page.choose("#source-metric", "source/tokens_mean/")
    expected = [run.series(f"source/tokens_mean/{name}")[-1] for name in ("even", "odd")]
    assert list(map(float, page.each("#sources .readout b"))) == pytest.approx(expected, rel=6e-3)
    page.click("#sources .chart:last-child .point")
    groups = {s["group"] for s in run.samples() if (s["step"], s["data_source"]) == (1, "odd")}
    assert (
        page.each("#count") == [f"{len(groups)} of 4 groups."] and "source: odd" in page.each("#detail h3")[0]
    )


def test_a_prompt_is_followed_through_training_evaluation_and_runs(family, show):
    def entries(run):
        kinds = {"samples": "", "evaluations": ", evaluation"}
        found = {
            (s["step"], words) for k, words in kinds.items() for s in run.samples(k) if s["answer"] == "5"
        }
        return [f"step {step}{words}" for step, words in sorted(found, reverse=True)]

    page = show(*(run.folder for run in family))
    page.tab_to("#search")
    page.call("Input.insertText", text="u:q5 a")
    assert page.each("#list .quiet") == entries(family[0]) and len(entries(family[0])) > 3
    page.tab_to("[data-name=follow]")
    page.press("Enter")
    page.choose("#run", "branch")
    assert page.each("#list .marks .quiet") == entries(family[1]) and page.each("#search", "value") == [""]
    page.press("End")
    assert page.each("#detail h3")[0].startswith("Step 0, group 5 · evaluation")
    page.click("#back")
    assert page.each("#count") == ["8 of 8 groups."] and page.each("#detail h3")[0].startswith(
        "Step 0, group 5"
    )


def test_a_dip_in_a_long_run_is_one_click_away_and_a_missing_step_is_named(show, tmp_path):
    rewards = [0.1 if step == 1234 else 0.5 + step % 7 / 100 for step in range(3000)]
    write_lines(
        tmp_path / "run/metrics.jsonl", ({"step": s, "reward/mean": r} for s, r in enumerate(rewards))
    )
    for step in range(1134, 1334):
        write_lines(tmp_path / f"run/samples/step-{step}.jsonl", [{"response": f"at{step} " * 500}] * 8)
    page = show(tmp_path / "run", width=375)
    page.click(".dip")
    assert page.each("#detail h3")[0].startswith("Step 1234,") and "at1234" in page.rows("#detail")[0]
    assert page.value("(({top}) => 0 <= top && top < innerHeight)(byId('list').getBoundingClientRect())")
    page.choose("#step-number", "2000")
    assert page.each("#count")[0].startswith("Step 2000 has no such samples in this page")
    assert page.each("#step-number", "value") == ["1333"]
    folded = page.each("#detail tbody pre", "clientHeight")[0]
    page.click("#unfold")
    assert page.each("#detail tbody pre", "clientHeight")[0] > 2 * folded
    page.choose("#search", "at1234")
    assert page.each("#count")[0].startswith(
        "Found in 1 group of 1 step, newest first. Only what the page holds"
    )


def test_a_sweep_has_a_sortable_table_and_bands_over_seeds(project, show, tmp_path, monkeypatch):
    def in_this_process(self, arguments):
        if "trainer.lr=0.5" in arguments:
            return "it ran out of memory"
        launch.train(load_config(Path(arguments[0]), arguments[1:]))
        return None

    monkeypatch.setattr(runner._Trainer, "train", in_this_process)
    grid = [f"run.dir={tmp_path / 'grid'}", "run.steps=2", "trainer.lr=1e-5,0.03,0.5", "run.seed=0,1"]
    groups = runner.sweep(project.config_file, grid).result["groups"][:2]
    for model in tmp_path.glob("grid/*/model"):  # as people do to save room
        shutil.rmtree(model)
    page = show(tmp_path / "grid", width=375)
    assert page.each("#runs .warn, #comparison .warn") == []

    def column(name):
        return [float(text) for text in page.each(f"#comparison td[data-label='{name}']")]

    best_first = sorted(groups, key=lambda group: -group["mean"])
    assert (
        column("trainer.lr")
        == [float(group["settings"]["trainer.lr"]) for group in best_first]
        == [0.03, 1e-5]
    )
    for name in ("Mean", "Std", "Min", "Max"):
        assert column(name) == pytest.approx([group[name.lower()] for group in best_first], rel=1e-3)
    assert page.each("#findings p")[0] == "lr=0.5_seed=0 failed: it ran out of memory" and page.fits()
    page.tab_to("[data-name='sort trainer.lr']")
    for expected in ([1e-5, 0.03], [0.03, 1e-5]):
        page.press("Enter")
        assert column("trainer.lr") == expected

    page.click("#comparison input")
    seeds = [
        FinishedRun(tmp_path / "grid" / name, None).series("reward/mean") for name in groups[0]["folders"]
    ]
    chart = "#charts .chart:first-child"
    ((means, band),) = zip(
        *(page.each(f"{chart} .{part}", "getAttribute('points').split(' ')") for part in ("curve", "band")),
        strict=True,
    )
    heights = page.each(f"{chart} .grid", "y1.baseVal.value")
    levels = [float(text) for text in page.each(f"{chart} text[text-anchor=end]")]

    def values(points):
        scale = (levels[1] - levels[0]) / (heights[1] - heights[0])
        return [levels[0] + scale * (float(point.split(",")[1]) - heights[0]) for point in points]

    assert values(means) == pytest.approx(list(map(fmean, zip(*seeds, strict=True))), abs=1e-3)
    assert values(band) == pytest.approx([*map(min, *seeds), *[*map(max, *seeds)][::-1]], abs=1e-3)


def test_of_many_rows_the_best_eight_are_drawn(show, tmp_path):
    for number in range(10):
        write_lines(tmp_path / f"{number}/metrics.jsonl", [{"step": 1, "actor/loss": 10 - number}])
    page = show(*(tmp_path / str(number) for number in range(10)))
    assert page.each("#legend .name") == list("23456789")
    page.click("#comparison input")
    page.click("#comparison tbody tr:last-child input")
    assert page.each("#legend .name") == list("02345678")
    assert len(set(page.each("#legend .dot", "style.cssText"))) == 8


def test_a_served_page_follows_a_run_through_a_resume_and_keeps_the_readers_place(train, session):
    def step_2(run):
        return [sample["response"] for sample in run.samples() if sample["group"] == 5]

    def shown():
        return session.each("#detail tbody th", "querySelector('pre')?.textContent ?? ''")

    def wait_for_news(selector, text):
        session.value("takeNews()")  # sooner than the page's own timer
        session.wait_for_text(selector, text)

    kept = "run={save_every: 1, keep_checkpoints: 9}"
    run = train(kept, "run.steps=2", at="run")
    with open_server([run.folder], 0, 10**6) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            session.open(server.url, width=375)
            session.wait_for_text("#detail", "Step 2, group 4")
            session.choose(".chart select", "reward/lowercase")
            session.tab_to("#list")
            session.press("ArrowDown")
            session.wait_for_text("#detail", "Step 2, group 5")
            place = "[document.activeElement.id, byId('list').getBoundingClientRect().top]"
            before, first = session.value(place), step_2(run)

            train(kept, "run.steps=3", at="run")
            session.wait_for_text("#runs", "3 of 3")
            session.wait_for("byId('step').max === '2'")
            assert session.value(place) == pytest.approx(before, abs=1)  # scrolling goes by whole pixels
            assert shown() == first
            assert session.each(".chart select", "value")[0] == "reward/lowercase"
            assert session.each(".curve", "points.length")[0] == 3

            for lost in ("model", "checkpoints/step-2", "checkpoints/step-3"):
                shutil.rmtree(run.folder / lost)
            train(kept, "run.steps=1", at="run")
            wait_for_news("#count", "has gone back")
            assert "1 of 1" in session.rows("#runs")[0] and shown() == first
            train(kept, "run.steps=3", at="run")
            redone = run.folder / "samples/step-000002.jsonl"  # which a resume would repeat exactly
            durable.write_text(redone, redone.read_text().replace('"response": "', '"response": "again '))
            wait_for_news("#detail", "again ")
            assert shown() == [f"again {response}" for response in first]

            session.choose("#search", "again")
            session.wait_for_text("#count", "Found in 4 groups of 1 step")
            session.click("#back")
            session.click("#newest")
            session.wait_for_text("#detail", "Step 3,")
            assert session.faults() == [] and session.fits()
        finally:
            server.shutdown()
    session.wait_for_text("#status", "The server does not answer")
    session.call("Page.navigate", url="about:blank")
