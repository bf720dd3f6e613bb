"""`rl-launch init`."""

import json
import re
import runpy

import pytest
from typer.testing import CliRunner

from rl_launch import load_config
from rl_launch.cli import app
from rl_launch.testing import FinishedRun

FILES = ["config.schema.json", "config.yaml", "reward.py", "test.jsonl", "train.jsonl"]


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = command("init", "my task/first")
    assert "rl-launch train 'my task/first/config.yaml'" in result.stdout
    return tmp_path / "my task/first"


def test_the_project_trains_with_only_its_model_swapped_for_a_tiny_one(written, project):
    assert sorted(path.name for path in written.iterdir()) == FILES
    shorter = ("run.steps=1", "data.max_eval_prompts=2", "cluster.device=cpu")
    result = command("train", written / "config.yaml", f"model.path={project.folder / 'model'}", *shorter)
    assert result.exit_code == 0, result.stderr
    run = FinishedRun(written / "runs/first", project.folder / "model")
    assert [set(sample["rewards"]) for sample in run.samples()] == [{"correct", "correct/has_number"}] * 64
    assert len(run.series("eval/reward")) == 2


def test_the_answers_are_right_and_held_out_and_the_reward_knows_them(written):
    correct = runpy.run_path(str(written / "reward.py"))["correct"]
    rows = [json.loads(line) for name in FILES[3:] for line in (written / name).read_text().splitlines()]
    assert len({row["prompt"] for row in rows}) == len(rows) == 2100
    for row in rows:
        task = row["prompt"].removeprefix("What is ").removesuffix("?")
        assert correct(f"{task} = {eval(task)}.", row["answer"])["score"] == 1
    wrong = ("", "It is 17.", "It is -7.", "7.5", "7, or 8")
    assert [correct(response, "7")["score"] for response in wrong] == [0] * 5


def test_the_config_names_its_schema_and_its_commented_keys_are_real(written):
    text = (written / "config.yaml").read_text()
    assert text.startswith("# yaml-language-server: $schema=config.schema.json\n")
    assert (written / "config.schema.json").read_text() == command("schema").stdout
    (written / "config.yaml").write_text(re.sub(r"(?m)^  # ", "  ", text))
    config = load_config(written / "config.yaml")
    assert (config.algorithm.kl_coef, len(config.rewards), bool(config.data.system_prompt)) == (0.01, 2, True)


@pytest.mark.parametrize("name", FILES)
def test_one_file_in_the_way_stops_all_writing(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("mine")
    result = command("init")
    assert (result.exit_code, f"already has {name}" in result.stderr) == (2, True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_a_dangling_link_is_not_followed_and_a_file_is_no_folder(tmp_path):
    (tmp_path / "reward.py").symlink_to(tmp_path / "elsewhere")
    assert (command("init", tmp_path).exit_code, (tmp_path / "elsewhere").exists()) == (2, False)
    (tmp_path / "file").touch()
    result = command("init", tmp_path / "file")
    assert (result.exit_code, "not a folder" in result.stderr) == (2, True)
