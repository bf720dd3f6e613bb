"""`rl-launch check`. The tiny tokenizer has a token a character, and its template adds six."""

import json
import shutil
import subprocess
import sys

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub.utils import filter_repo_objects
from typer.testing import CliRunner

from rl_launch.cli import app
from rl_launch.tools.check import splits as check_tool

MATH = "rewards=[{name: math}]"


@pytest.fixture
def check(project, tmp_path):
    def check(*arguments, rows=None):
        if rows is not None:
            (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            arguments = (f"data.train={tmp_path / 'rows.jsonl'}", *arguments)
        command = ["check", str(project.config_file), f"run.dir={tmp_path / 'run'}", *arguments]
        return CliRunner().invoke(app, command, catch_exceptions=False)

    return check


@pytest.fixture
def report(check):
    def report(*arguments, rows=None):
        result = check("--json", *arguments, rows=rows)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return report


def with_answers(*answers):
    return [{"prompt": "?", "answer": answer} for answer in answers]


def test_rows_drops_lengths_and_the_first_prompt(report, project):
    rows = [{"prompt": "x" * length, "answer": f"00{length}"} for length in range(100, 0, -1)]
    found = report(MATH, f"data.eval={project.folder / 'test.jsonl'}", rows=rows)
    assert found["train"].pop("rewards")["math"]["full"] == 26
    assert found["train"] == {
        "rows": 100,
        "checked": 100,
        "dropped": 74,
        "dropped_by_reason": {"too_long": 74},
        "prompt_tokens": {"min": 7, "p50": 56, "p90": 96, "p99": 105, "max": 106},
        "first": {"prompt": f"<s>u:{'x' * 26}\na:", "answer": "0026"},
    }
    assert (found["eval"]["rows"], found["eval"]["dropped"]) == (5, 0)
    assert found["eval"]["first"] == {"prompt": "<s>u:40?????\na:", "answer": "40"}


def test_evaluation_prompts_that_are_also_trained_on_are_named(check, report, tmp_path, monkeypatch):
    rows = [{"prompt": prompt} for prompt in ("1 + 2", "x" * 40, "3 + 4", "1 + 2", "56")]
    held_out = [
        {"prompt": prompt} for prompt in ("5 6", "3+4 ", "x" * 40, [{"role": "user", "content": "1 + 2"}])
    ]
    (tmp_path / "held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in held_out))
    setting = f"data.eval={tmp_path / 'held.jsonl'}"
    assert report(setting, rows=rows)["eval"]["also_in_train"] == {
        "rows": 2,
        "examples": [
            {"eval": f"{tmp_path}/held.jsonl, row {own}", "train": f"{tmp_path}/rows.jsonl, row {other}"}
            for own, other in ((2, 3), (4, 1))
        ],
    }
    assert "  prompts that are also in data.train: 2\n" in check(setting, rows=rows).stdout
    monkeypatch.setattr(check_tool, "_READING_SECONDS", 0)
    assert (
        "also in data.train: 0 among the rows read; --all"
        in check(f"data.eval={tmp_path / 'rows.jsonl'}").stdout
    )


def test_math_golds_that_no_boxed_result_matches_are_named(check):
    good = [
        "1,000",
        r"\frac{1}{2}",
        r"So it is $\boxed{7}$.",
        "Yes",
        r"5 \text{ square units}",
        r"y = 2x + 3",
    ]
    bad = ["We add 3 and 4 to get 7", "Tom keeps 12 of the 30 apples"]
    lines = check(MATH, rows=with_answers(*good, *bad)).stdout.splitlines()
    assert lines[:3] == [
        "data.train: 8 rows, 0 dropped",
        "  prompt tokens: min 7, p50 7, p90 7, p99 7, max 7 (data.max_prompt_tokens is 32)",
        r'  reward math: 6 of 8 gold answers earn full reward, posed as "\boxed{GOLD}"',
    ]
    assert lines[3].endswith(r'rows.jsonl, row 7: against "We add 3 and 4 to get 7", "\boxed{7}" earns 0')
    assert "rows.jsonl, row 8: " in lines[4]
    assert lines[-3:] == ["  | <s>u:?", "  | a:", "Its gold answer: 1,000"]


def test_each_reward_is_tried_in_the_form_that_it_asks_for(report, tmp_path):
    (tmp_path / "own.py").write_text(
        "print('loading')\n"
        "def verl(data_source, solution_str, ground_truth, extra_info):\n"
        "    return {'score': 1 if solution_str == f'Answer: {ground_truth}' else -1}\n"
        "def trl(completions, completion_ids, answer, **columns):\n"
        "    assert list(map(len, completion_ids)) == list(map(len, completions))\n"
        "    return [None if a == '1' else 0.5 * (a in c) for a, c in zip(answer, completions)]\n"
    )
    own = [{"path": str(tmp_path / "own.py"), "function": name} for name in ("verl", "trl")]
    rewards = [{"name": "exact"}, {"name": "regex", "pattern": "#### (?P<answer>[0-9]+)"}, {"name": "format"}]
    found = report(f"rewards={json.dumps(rewards + own)}", rows=with_answers("1", "2", "-3"))["train"][
        "rewards"
    ]
    assert {label: (gold["tried"], gold["full"]) for label, gold in found.items()} == {
        "exact": (3, 3),
        "regex": (3, 2),
        "format": (0, 0),
        "verl": (3, 3),
        "trl": (3, 0),
    }
    assert found["verl"]["posed_as"] == {"Answer: GOLD": 3}
    assert [miss["answer"] for miss in found["regex"]["misses"]] == ["-3"]
    assert (found["trl"]["not_applicable"], [miss["reward"] for miss in found["trl"]["misses"]]) == (
        1,
        [0.5, 0.5],
    )


def test_a_reward_that_fails_often_enough_to_stop_a_run_is_status_2(check, reward):
    dividing = reward("def score(response, answer): return 1 / int(answer)")
    rare = check(dividing, rows=with_answers(1, 1, 0, 1))
    assert (rare.exit_code, "it failed on 1" in rare.stdout, "row 3: " in rare.stdout) == (0, True, True)
    often = check(dividing, "--json", rows=with_answers(1, 0))
    assert (often.exit_code, often.stdout) == (2, "")
    assert "failed on 1 of 2 rows" in often.stderr
    assert "rows.jsonl, row 2: it raised ZeroDivisionError" in often.stderr


def test_a_key_that_a_reward_quotes_in_an_error_is_not_shown(check, reward, monkeypatch):
    monkeypatch.setenv("CHECKED_KEY", "sk-not-to-be-shown")
    quoting = reward("def score(response, answer, key): raise ValueError(f'{key} is wrong')")
    settings = (quoting, "rewards.0.kwargs.key=${oc.env:CHECKED_KEY}", "scoring.max_failure_share=1")
    for options in ([], ["--json"]):
        text = check(*settings, *options, rows=with_answers(1)).stdout
        assert "${oc.env:CHECKED_KEY} is wrong" in text and "sk-not" not in text


def test_without_answers_a_function_is_only_run(check):
    text = check(rows=[{"prompt": "?"}]).stdout
    assert "reward lowercase: there are no gold answers; it was run on 1 rows" in text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.lrr=1", "Did you mean trainer.lr?"),
        ("data.train=nowhere.jsonl", "nowhere.jsonl"),
        ("data.max_prompt_tokens=2", "7 to 14 tokens, and data.max_prompt_tokens is 2"),
        ("rewards.0.function=nothing", "rewards.0: "),
    ],
)
def test_bad_input_is_status_2(override, message, check):
    result = check(override, "--json")
    assert (result.exit_code, result.stdout, message in result.stderr) == (2, "", True), result.stderr


def test_a_large_set_is_sampled_from_end_to_end_and_says_so(report, tmp_path):
    prompts = ["x"] * 45_000 + ["x" * 40] * 15_000
    pq.write_table(pa.table({"prompt": prompts}), tmp_path / "rows.parquet")
    found = report(f"data.train={tmp_path / 'rows.parquet'}", "rewards=[{name: format}]")["train"]
    assert found["rows"] == 60_000
    assert found["checked"] <= 8192
    assert found["dropped"] == pytest.approx(15_000, abs=1100)  # four standard errors


def test_the_time_allowed_cuts_reading_and_scoring_short_unless_all_is_asked_for(check, monkeypatch):
    monkeypatch.setattr(check_tool, "_SCORING_SECONDS", 1e-9)
    assert "1 of 1 gold answers" in check(MATH).stdout
    monkeypatch.setattr(check_tool, "_READING_SECONDS", 0)
    assert "40 rows, about 0 dropped\n  from a random sample of 1 rows" in check(MATH).stdout
    whole = check(MATH, "--all").stdout
    assert ("40 of 40 gold answers" in whole, "sample" in whole) == (True, False)


ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b1m\r\u202e[red]x[/red][/]"
SPELT = r"\x1b[2J\x1b]0;title\x07\x9b1m\r\u202e[red]x[/red][/]"


def test_prompts_and_answers_stay_text(check):
    rows = [{"prompt": ESCAPES, "answer": f"a{ESCAPES}"}]
    text = check(
        "data.max_prompt_tokens=99", "rewards=[{name: regex, pattern: '(?P<answer>z)'}]", rows=rows
    ).stdout
    assert text.count(SPELT) == 4  # as the prompt, as its answer, and as the gold and the response that miss
    assert text.replace("\n", "").isprintable()


def test_a_hub_models_weights_are_not_downloaded(report, project, tmp_path, monkeypatch):
    def download(name, **patterns):
        for file in filter_repo_objects(
            (project.folder / "model").iterdir(), key=lambda f: f.name, **patterns
        ):
            shutil.copy(file, tmp_path)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert report("model.path=owner/actor", "algorithm.kl_coef=1", "reference.model.path=owner/reference")
    assert ((tmp_path / "tokenizer.json").exists(), list(tmp_path.glob("*.safetensors"))) == (True, [])


def test_it_needs_no_weights_no_accelerator_no_ray_and_no_run_folder(project, tmp_path):
    model = shutil.copytree(project.folder / "model", tmp_path / "model")
    (model / "model.safetensors").write_text("not weights")
    (tmp_path / "noisy.py").write_text("print('imported')")
    arguments = [
        "check",
        str(project.config_file),
        "--json",
        f"model.path={model}",
        "model.imports=[noisy.py]",
    ]
    arguments += ["cluster={device: npu, workers: 8}", "run.prompts_per_step=8"]
    program = (
        "import atexit, sys; from rl_launch.cli import main;"
        "atexit.register(lambda: print('ray' in sys.modules, file=sys.stderr)); main()"
    )
    done = subprocess.run(
        [sys.executable, "-B", "-c", program, *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr.split()[-2:]) == (0, ["imported", "False"]), done.stderr
    assert json.loads(done.stdout)["train"]["rows"] == 40
    assert {path.name for path in tmp_path.iterdir()} == {"model", "noisy.py"}
