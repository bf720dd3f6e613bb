"""What `rl-launch report` puts in its page. test_report_page.py has what a browser makes of that."""

import base64
import json
import random
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from rl_launch.cli import app

JPEG = b"\xff\xd8" + bytes(9000)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, content):
    """Text, bytes, or objects for lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = "".join(json.dumps(line) + "\n" for line in content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


def data_in(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text())[1])


def runs_in(page):
    return data_in(page)["runs"]


def compared(tmp_path, *configs):
    """The report of runs that have only these configs."""
    for number, config in enumerate(configs):
        write(tmp_path / f"{number}/run.json", "{}")
        write(tmp_path / f"{number}/config.yaml", json.dumps(config))
    assert report(*range(len(configs))).exit_code == 0
    return data_in(tmp_path / "report.html")


def described(run, *options):
    result = report(run, *options)
    assert (result.exit_code, result.stdout) == (0, f"{run / 'report.html'}\n"), result.output
    return runs_in(run / "report.html")[0]


def test_a_live_runs_half_written_lines_are_passed_over_in_silence(tmp_path):
    write(tmp_path / "metrics.jsonl", '{"step": 1, "a": 2}\n{"step": 2, "a": 1')
    write(
        tmp_path / "samples/step-000001.jsonl", '{"group": 0, "response": "é"}\n{"response": "é'.encode()[:-1]
    )
    write(tmp_path / "samples/.step-000002.jsonl.partial", '{"group": 1}\n')
    write(tmp_path / "config.yaml", "run: {steps: 1}")
    run = described(tmp_path)
    assert (run["curves"]["a"]["y"], run["finished"], run["notes"]) == ([2], False, [])
    assert [s["response"] for sheet in run["sheets"] for g in sheet["groups"] for s in g["samples"]] == ["é"]


def test_what_is_no_number_is_a_gap_and_damaged_lines_are_counted(tmp_path):
    values = ["1", "NaN", "null", "-Infinity", "1e999", "9" * 400, '"3"', "[1]", "0.123456789"]
    lines = [f'{{"step": {step}, "a": {value}}}' for step, value in enumerate(values)]
    damaged = ["\0\0\0", "[]", "{}", '{"step": "9"}', '{"step": 8, "a": 7}', "[" * 10**5]
    write(tmp_path / "metrics.jsonl", "\n".join([*lines, *damaged, '{"step": 9, "b": 1}']))
    write(
        tmp_path / "samples/step-1.jsonl", '{}\n7\n{"rewards": 3, "media": 4, "reward": NaN, "prompt": []}\n'
    )
    write(tmp_path / "config.yaml", "run: [")
    run = described(tmp_path)
    assert run["curves"]["a"]["y"] == [1, *[None] * 7, 0.12346] and run["curves"]["b"]["x"] == [9]
    assert [sample["reward"] for sample in run["sheets"][0]["groups"][0]["samples"]] == [None, None]
    assert run["notes"] == [
        "config.yaml is missing or damaged.",
        "Lines of metrics.jsonl that are damaged or out of order: 6.",
        "Lines of samples that are damaged: 1.",
    ]


def test_a_long_run_fits_keeps_its_spikes_and_says_what_it_lacks(tmp_path):
    metrics = (
        {"step": s, "a": 1000 if s == 1234 else 1, "b": None if s == 77 else s} for s in range(1, 6001)
    )
    write(tmp_path / "metrics.jsonl", metrics)
    for step in range(1, 101):
        samples = [
            {"group": n // 2, "response": f"start{'<' * 5000}end", "media": [f"{step}{n // 2}"]}
            for n in range(8)
        ]
        write(tmp_path / f"samples/step-{step:06}.jsonl", samples)
        write(tmp_path / f"media/{step}0.jpg", JPEG)

    run = described(tmp_path, "--megabytes", 1)

    assert 0.9e6 < (tmp_path / "report.html").stat().st_size <= 1e6
    a, b = run["curves"]["a"], run["curves"]["b"]
    assert (a["x"][123], a["y"][123], a["low"][123], a["high"][123]) == (1240, 100.9, 1, 1000)
    assert (a["opens"][123], b["opens"][7]) == (1234, 77)
    assert (b["broken"], b["y"][0], b["last"]) == ([7], 5.5, 6000)
    steps = [sheet["step"] for sheet in run["sheets"]]
    assert (steps[0], steps[-1]) == (1, 100) and max(map(int.__sub__, steps[1:], steps)) <= 2 * 100 / len(
        steps
    ) + 1
    response = run["sheets"][0]["groups"][0]["samples"][0]["response"]
    assert re.fullmatch(r"start<+ \[… 1,008 characters left out …\] <+end", response)
    notes = " ".join(run["notes"])
    assert "up to 10 steps" in notes and f"Of the 100 steps in samples/, {len(steps)} are here" in notes
    held = sum(len(group["samples"]) for sheet in run["sheets"] for group in sheet["groups"])
    assert f"have {8 * len(steps)} samples, and {held} are here" in notes


def test_every_step_is_held_if_all_fit(tmp_path):
    write(tmp_path / "run.json", "{}")
    for step in range(1, 201):
        groups = 150 if step in (1, 77) else 1
        write(
            tmp_path / f"samples/step-{step}.jsonl",
            ({"group": n, "response": "x" * 800} for n in range(groups)),
        )
    run = described(tmp_path, "--megabytes", 1)
    assert run["notes"] == ["config.yaml is missing or damaged."]
    assert sum(len(sheet["groups"]) for sheet in run["sheets"]) == 498


def test_dips_are_in_the_page_even_if_few_steps_and_no_whole_group_fit(tmp_path):
    noise = random.Random(0)
    metrics = [
        {"step": s, "reward/mean": s / 500 + noise.gauss(0, 0.02), "actor/grad_norm": noise.uniform(1, 1.5)}
        for s in range(1, 301)
    ]
    metrics[122]["reward/mean"] -= 0.2  # far from the run's lowest reward, which is at its start
    metrics[210]["actor/grad_norm"], metrics[33]["actor/grad_norm"] = 9, None
    for line in metrics[260:]:
        line["reward/mean"] -= 0.3 + (line["step"] == 261) / 10
    write(tmp_path / "metrics.jsonl", metrics)
    write(large := tmp_path / "large.jsonl", [{"group": 0, "response": "x" * 4000}] * 64)
    (tmp_path / "samples").mkdir()
    for step in range(1, 301):
        (tmp_path / f"samples/step-{step}.jsonl").hardlink_to(large)

    run = described(tmp_path, "--megabytes", 1)

    held = {sheet["step"] for sheet in run["sheets"]}
    assert {1, 34, 123, 211, 261, 300} < held and len(held) < 20
    assert {34, 123, 211, 261} <= {dip["step"] for dip in run["dips"]} <= {34, 123, 211, *range(261, 267)}
    last = run["sheets"][-1]
    assert (last["logged"], len(last["groups"][0]["samples"]), last["groups"][0]["more_samples"]) == (
        64,
        8,
        56,
    )


def test_a_run_that_is_too_large_keeps_the_same_prompts_of_every_evaluation(tmp_path):
    write(tmp_path / "run.json", "{}")
    write(large := tmp_path / "large.jsonl", ({"group": n, "response": "x" * 2000} for n in range(100)))
    for kind, steps in (("samples", range(500)), ("evaluations", range(0, 500, 50))):
        (tmp_path / kind).mkdir()
        for step in steps:
            (tmp_path / kind / f"step-{step}.jsonl").hardlink_to(large)
    sheets = described(tmp_path, "--megabytes", 1)["sheets"]
    held = [[group["id"] for group in own["groups"][:10]] for own in sheets if own["kind"] == "evaluations"]
    assert held == [list("0123456789")] * 10


def test_a_loss_that_falls_steeply_at_first_has_a_clear_trend(tmp_path):
    write(tmp_path / "metrics.jsonl", ({"step": step, "actor/loss": 3**-step} for step in range(12)))
    assert described(tmp_path)["trend"]["clear"]


@pytest.mark.parametrize(("slope", "clear"), [(0, False), (0.01, True), (-0.01, True)])
def test_a_trend_is_clear_only_beyond_the_noise(tmp_path, slope, clear):
    rewards = [slope * step + step % 2 / 10 for step in range(1, 51)]
    write(tmp_path / "metrics.jsonl", ({"step": s, "reward/mean": r} for s, r in enumerate(rewards, 1)))
    first, last = (pytest.approx(slope * middle + 0.05) for middle in (5.5, 45.5))
    assert described(tmp_path)["trend"] == {"first": first, "last": last, "steps": 10, "clear": clear}


def test_eight_runs_with_many_metrics_fit_the_smallest_page(tmp_path):
    line = {f"reward/part {n} {'x' * 180}": n / 7 for n in range(400)} | {"time/step": 1, "reward/mean": 2}
    for number in range(8):
        write(tmp_path / f"{number}/metrics.jsonl", ({"step": step, **line} for step in range(3)))
        write(tmp_path / f"{number}/config.yaml", json.dumps(line))
    assert report(*range(8), "--megabytes", 1).stdout == "report.html\n"
    assert (tmp_path / "report.html").stat().st_size <= 1e6
    for run in runs_in(tmp_path / "report.html"):
        assert {"time/step", "reward/mean"} < run["curves"].keys()
        assert f"Metrics without a curve, for lack of room: {402 - len(run['curves'])}." in run["notes"]


def test_a_picture_is_held_once_and_only_pictures_of_the_run_are_read(tmp_path):
    run = tmp_path / "run"
    write(run / "run.json", "{}")
    for path in (run / "media/aa.jpg", tmp_path / "outside.jpg"):
        write(path, JPEG)
    write(run / "media/bb.jpg", "no picture")
    write(
        run / "samples/step-1.jsonl",
        [{"group": n, "media": ["aa", "bb", "cc", "../../outside"]} for n in range(3)],
    )
    assert "Media of which the run kept no picture: 3." in described(run)["notes"]
    assert (run / "report.html").read_bytes().count(base64.b64encode(JPEG)) == 1


def test_settings_that_may_hold_keys_stay_out(tmp_path):
    write(tmp_path / "run.json", "{}")
    write(
        tmp_path / "config.yaml", "cluster: {env: {A: hunter2}}\nrewards: [{name: x, kwargs: {key: hunter2}}]"
    )
    described(tmp_path)
    assert ["rewards.0.name", "x"] in data_in(tmp_path / "report.html")["same"]
    assert "hunter2" not in (tmp_path / "report.html").read_text()


def test_every_difference_shows_and_no_credential_does(tmp_path):
    def config(n):
        kwargs = {"scale": n / 2, "strict": bool(n), "key": f"hunter{n}", "pin": 4710 + n, "id": 10**9 + n}
        kwargs |= {"same": "hunter9", "deep": {"list": [f"hunter{n}"]}, "from": f"${{oc.env:KEY_{n}}}"}
        reward = {"kwargs": kwargs, "url": f"https://me:hunter{n}@localhost"}
        return {"rewards": [reward], "data": {"suffix": f"{'a' * 500}{n}{'z' * 500}"}}

    data = compared(tmp_path, config(0), config(1), config(0))

    different = {key.removeprefix("rewards.0."): values for key, values in data["different"]}
    hidden = ["(hidden) value 1", "(hidden) value 2", "(hidden) value 1"]
    assert [value[-8:] for value in different.pop("data.suffix")] == [" value 1", " value 2", " value 1"]
    assert different == {
        "kwargs.scale": ["0.0", "0.5", "0.0"],
        "kwargs.strict": ["false", "true", "false"],
        "kwargs.from": ["${oc.env:KEY_0}", "${oc.env:KEY_1}", "${oc.env:KEY_0}"],
        **dict.fromkeys(("kwargs.key", "kwargs.pin", "kwargs.id", "kwargs.deep.list.0", "url"), hidden),
    }
    assert data["same"] == [["rewards.0.kwargs.same", "(hidden)"]]
    assert not re.search("hunter|471[01]|100000000", json.dumps(data))


def test_a_number_from_the_environment_differs_under_one_reference(train, reward, tmp_path, monkeypatch):
    source = reward("def score(response, answer, scale): return float(scale)")
    for scale in "12":
        monkeypatch.setenv("SCALE", scale)
        train(source, "rewards.0.kwargs.scale=${oc.env:SCALE}", "run.steps=1", at=scale)
    report(1, 2)
    values = ["${oc.env:SCALE} value 1", "${oc.env:SCALE} value 2"]
    assert data_in(tmp_path / "report.html")["different"] == [["rewards.0.kwargs.scale", values]]


def test_only_runs_that_differ_in_nothing_but_the_seed_share_a_row(tmp_path):
    points = [(1, 0, "a"), (1, 1, "a"), (2, 0, "a"), (1, 0, "a"), (1, 2, "b")]
    configs = ({"lr": lr, "run": {"seed": seed}, "kwargs": {"mode": mode}} for lr, seed, mode in points)
    data = compared(tmp_path, *configs)
    assert (data["rows"], data["columns"]) == ([[0, 1], [2], [3], [4]], ["lr", "kwargs.mode"])


def test_a_list_names_a_prompt_by_its_last_message(tmp_path):
    prompts = [
        "<|im_start|>system\nBe good.<|im_end|>\n<|im_start|>user\nWhy\nso?<|im_end|>\n"
        "<|im_start|>assistant\n<think>",
        "<|start_header_id|>user<|end_header_id|>\n\nWhy so?<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>",
        "<bos><start_of_turn>user\nWhy so?<end_of_turn>\n<start_of_turn>model\n",
        "<s>[INST] Why so? [/INST]",
        "User: Why so?\nAssistant:",
    ]
    write(tmp_path / "run.json", "{}")
    write(tmp_path / "samples/step-1.jsonl", ({"group": n, "prompt": p} for n, p in enumerate(prompts)))
    assert [group["title"] for group in described(tmp_path)["sheets"][0]["groups"]] == ["Why so?"] * 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing is not a run folder"),
        (["runs"], "These are: runs/0 runs/1"),
        (["runs/0/run.json"], "is not a run folder"),
        (["runs/0", "--to", "runs/0/run.json"], "must name a file that ends in .html"),
        (["runs/0", "--to", "runs/0/run.json/a.html"], "cannot write"),
        ([f"runs/{n}" for n in range(257)], "up to 256 runs"),
        (["runs/0", "--serve", "--to", "a.html"], "--to cannot be used with --serve"),
        (["runs/0", "--port", "0"], "--port needs --serve"),
        (["missing", "--serve"], "missing is not a run folder"),
        (["damaged"], "sweep.json is damaged"),
        (["waiting"], "no run of the sweep in waiting has begun"),
    ],
)
def test_bad_usage_is_refused(tmp_path, arguments, message):
    for number in range(max(2, len(arguments))):
        write(tmp_path / f"runs/{number}/run.json", "{}")
    write(tmp_path / "damaged/sweep.json", "[]")
    write(tmp_path / "waiting/sweep.json", '{"metric": "eval/reward", "runs": []}')
    result = report(*arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_a_report_replaces_an_earlier_report_and_no_other_page(tmp_path):
    write(tmp_path / "report.html", "<title>My thesis</title>")
    write(tmp_path / "run.json", "{}")
    result = report(tmp_path)
    assert result.exit_code == 2 and "is not a DockRL report" in result.stderr
    assert (tmp_path / "report.html").read_text() == "<title>My thesis</title>"
    (tmp_path / "report.html").unlink()
    for step in (1, 2):
        write(tmp_path / "metrics.jsonl", [{"step": step}])
        assert described(tmp_path)["step"] == step


def test_the_command_needs_no_torch(tmp_path):
    write(tmp_path / "run.json", "{}")
    command = [sys.executable, "-X", "importtime", "-m", "rl_launch", "report", "."]
    imported = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "rl_launch.tools.report" in imported and " torch" not in imported
