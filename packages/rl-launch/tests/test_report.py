"""What `rl-launch report` puts in its page. test_report_page.py has what a browser makes of that."""

import base64
import json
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


def runs_in(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text())[1])["runs"]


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
    assert (b["broken"], b["y"][0], b["last"]) == ([7], 5.5, 6000)
    steps = [sheet["step"] for sheet in run["sheets"]]
    assert (steps[0], steps[-1]) == (1, 100) and max(map(int.__sub__, steps[1:], steps)) <= 2 * 100 / len(
        steps
    ) + 1
    response = run["sheets"][0]["groups"][0]["samples"][0]["response"]
    assert re.fullmatch(r"start<+ \[… 1,008 characters left out …\] <+end", response)
    notes = " ".join(run["notes"])
    assert "up to 10 steps" in notes and f"Of the 100 steps in samples/, {len(steps)} are here" in notes
    assert f"have {8 * len(steps)} samples, and {2 * len(steps)} are here" in notes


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
    assert ["rewards.0.name", "x"] in described(tmp_path)["settings"]
    assert "hunter2" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing is not a run folder"),
        (["runs"], "These are: runs/0 runs/1"),
        (["runs/0/run.json"], "is not a run folder"),
        (["runs/0", "--to", "runs/0/run.json"], "must name a file that ends in .html"),
        (["runs/0", "--to", "runs/0/run.json/a.html"], "cannot write"),
        ([f"runs/{n}" for n in range(9)], "up to 8 runs"),
    ],
)
def test_bad_usage_is_refused(tmp_path, arguments, message):
    for number in range(9):
        write(tmp_path / f"runs/{number}/run.json", "{}")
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
