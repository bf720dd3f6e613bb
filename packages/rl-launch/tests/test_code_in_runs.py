"""The `code` reward in `check` and `train`."""

import json
import sys

import pytest
from typer.testing import CliRunner

from rl_core import InputError
from rl_launch.cli import app

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

ROW = {"prompt": "1?", "test_list": ["assert one() == 1"], "code": "def one(): return 1"}


@pytest.fixture
def with_rows(tmp_path):
    def overrides(*rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return f"data.train={tmp_path / 'rows.jsonl'}", "rewards=[{name: code}]"

    return overrides


@pytest.fixture
def check(project, tmp_path, with_rows):
    def check(*rows):
        command = ["check", "--json", str(project.config_file), f"run.dir={tmp_path / 'run'}"]
        return CliRunner().invoke(app, [*command, *with_rows(*rows)], catch_exceptions=False)

    return check


def test_check_runs_each_rows_own_solution(check):
    result = check(ROW, {**ROW, "code": "def one(): return 2"})
    found = json.loads(result.stdout)["train"]["rewards"]["code"]
    assert (found["tried"], found["full"]) == (2, 1)
    assert [miss["response"] for miss in found["misses"]] == ["def one(): return 2"]


def test_check_finds_broken_tests_without_a_solution(check):
    result = check({"prompt": "1?", "test": "import absent_module\nassert one() == 1"})
    assert result.exit_code == 2
    assert "the tests are broken" in result.stderr


def test_a_row_without_tests_is_refused_before_training(train, with_rows):
    with pytest.raises(InputError, match=r"rewards.0: .*rows.jsonl.* 2: the row has no tests"):
        train(*with_rows(ROW, {"prompt": "2?"}))


def test_a_missing_sandbox_is_refused_before_training(train, with_rows, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(InputError, match=r"rewards.0: .*apt install bubblewrap"):
        train(*with_rows(ROW))


def test_a_run_scores_random_text_as_wrong_and_not_as_failed(train, with_rows, tmp_path):
    train(*with_rows(ROW, ROW), "run.steps=1", "run.prompts_per_step=1", at="run")
    lines = [line for file in (tmp_path / "run/samples").glob("*") for line in file.read_text().splitlines()]
    assert {json.loads(line)["reward"] for line in lines} == {0}
