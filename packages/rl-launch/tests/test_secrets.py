"""A key from the environment is in no file of a run, and in no message."""

import json
import os

import pytest
import yaml
from omegaconf import OmegaConf
from typer.testing import CliRunner

import rl_launch
from rl_core import InputError
from rl_launch import load_config
from rl_launch.cli import app
from rl_launch.run.folder import RunFolder
from rl_launch.tools.report import write_report

OLD, NEW = "sk-first-4f9a1c77", "sk-second-0b3e62d5"
JUDGE = """
import os
def score(response, answer, key):
    assert key == os.environ["SENT"] and key.split("-")[0] == "sk"
    return len(response)
"""
KEYED = ("rewards.0.kwargs.key=${oc.env:JUDGE}", "cluster.env.SENT=${oc.env:JUDGE}")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("JUDGE", OLD)
    monkeypatch.setenv("SENT", "")  # so that what a run sets is undone


def holding(folder, key):
    return [path.name for path in folder.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]


def test_a_run_stores_the_reference_and_resumes_with_a_new_key(train, reward, monkeypatch, caplog):
    settings = (reward(JUDGE), *KEYED)
    folder = train(*settings, "run.steps=1", at="run").folder
    stored = yaml.safe_load((folder / "config.yaml").read_text())
    assert stored["rewards"][0]["kwargs"]["key"] == stored["cluster"]["env"]["SENT"] == "${oc.env:JUDGE}"
    assert holding(folder, OLD) == []

    monkeypatch.setenv("JUDGE", NEW)
    train(*settings, "run.steps=1", at="run")
    assert load_config(folder / "config.yaml").rewards[0].kwargs == {"key": NEW}
    assert train(*settings, "run.steps=2", at="run").series("scoring/errors") == [0, 0]
    assert holding(folder, OLD) == holding(folder, NEW) == []
    assert "sk-" not in caplog.text


@pytest.mark.parametrize("steps", [1, 2], ids=["finished", "continued"])
def test_a_run_that_stored_a_key_loses_it(steps, train, reward, monkeypatch, caplog):
    typed = [setting.replace("${oc.env:JUDGE}", OLD) for setting in KEYED]
    folder = train(reward(JUDGE), *typed, "run.steps=1", at="run").folder
    identity = json.loads((folder / "run.json").read_text())["identity"]
    identity = {key: value for key, value in identity.items() if not key.startswith("the files")}
    (folder / "run.json").write_text(json.dumps({"format": 1, "identity": identity}))
    assert sorted(holding(folder, OLD)) == ["config.yaml", "run.json"]

    monkeypatch.setenv("JUDGE", NEW)
    run = train(reward(JUDGE), *KEYED, f"run.steps={steps}", at="run")
    assert run.series("step")[-1] == steps
    assert holding(folder, "sk-") == [] and "sk-" not in caplog.text
    assert load_config(folder / "config.yaml").cluster.env == {"SENT": NEW}


def test_a_typed_key_that_changes_is_not_printed(train, reward):
    source = reward("def score(response, answer, key): return 1")
    train(source, f"rewards.0.kwargs.key={OLD}", "run.steps=1", at="run")
    with pytest.raises(
        InputError, match=r"rewards\.0\.kwargs\.key was \(not shown\), and is now \(not shown\)"
    ):
        train(source, f"rewards.0.kwargs.key={NEW}", at="run")


def test_a_key_is_followed_to_wherever_the_config_takes_it(project, train, reward, tmp_path, monkeypatch):
    monkeypatch.setenv("RATE", "0.25")
    settings = (
        reward("def score(response, answer, headers, again): return len(response)"),
        r"rewards.0.kwargs={headers: {kind: Bearer, sent: ['${..kind} ${oc.env:JUDGE,none}']}, again: 1}",
        "rewards.0.kwargs.again=${.headers}",
        "model.overrides={name_or_path: 'x-${rewards.0.kwargs.headers.sent.0}'}",
        "algorithm={name: ppo, kl_coef: 0.1}",
        "critic.warmup_steps=0",
        "trainer.lr=${oc.env:RATE}",
        "tracking={trackers: [tensorboard]}",
        "run.steps=1",
    )
    folder = train(*settings, at="run").folder
    write_report([folder], folder / "report.html", 10**6)
    assert [name for name in holding(folder, OLD) if name != "config.json"] == []  # the model's own overrides
    monkeypatch.delenv("RATE")
    loaded = load_config(folder / "config.yaml")
    assert loaded.trainer.lr == 0.25
    assert loaded.rewards[0].kwargs["again"] == {"kind": "Bearer", "sent": [f"Bearer {OLD}"]}
    assert loaded.critic.model.overrides == {"name_or_path": f"x-Bearer {OLD}"}


def test_other_text_from_the_environment_must_match_on_resume(train, monkeypatch):
    settings = ("data.suffix=${oc.env:SUFFIX}", "run.seed=${oc.env:SEED}", "data.max_prompt_tokens=64")
    monkeypatch.setenv("SUFFIX", "be brief")
    monkeypatch.setenv("SEED", "1")
    train(*settings, "run.steps=1", at="run")
    monkeypatch.setenv("SUFFIX", "be wordy")
    monkeypatch.setenv("SEED", "2")
    with pytest.raises(
        InputError, match=r"(?s)data\.suffix was text from the env.*run\.seed was 1, and is now 2"
    ):
        train(*settings, at="run")


def test_a_rewards_number_from_the_environment_must_match_on_resume(train, reward, monkeypatch):
    source = reward("def score(response, answer, scale): return float(scale)")
    settings = (source, "rewards.0.kwargs.scale=${oc.env:SCALE}", "run.steps=1")
    monkeypatch.setenv("SCALE", "0.5")
    train(*settings, at="run")
    monkeypatch.setenv("SCALE", "2")
    with pytest.raises(InputError, match=r"rewards\.0\.kwargs\.scale was text from the environment"):
        train(*settings, at="run")


@pytest.mark.parametrize("form", ["os.environ", "OmegaConf", "Config"])
def test_a_key_that_python_passes_is_not_stored(form, project, tmp_path, monkeypatch):
    monkeypatch.chdir(project.folder)
    given = yaml.safe_load(project.config_file.read_text()) | {"run": {"dir": str(tmp_path), "steps": 1}}
    if form == "os.environ":
        monkeypatch.setenv("JUDGE_API_KEY", OLD)
        given["cluster"]["env"] = {"SENT": f"Bearer {os.environ['JUDGE_API_KEY']}"}
    elif form == "OmegaConf":
        given = OmegaConf.merge(given, {"cluster": {"env": {"SENT": "Bearer ${oc.env:JUDGE}"}}})
    else:
        given = project.config(tmp_path, "cluster.env.SENT=Bearer ${oc.env:JUDGE}", "run.steps=1")
    folder = rl_launch.train(given, rewards=[lambda response: 1])
    assert holding(folder, OLD) == []
    assert load_config(folder / "config.yaml").cluster.env == {"SENT": f"Bearer {OLD}"}


@pytest.mark.parametrize(
    "override", ["trainer.lr=${oc.env:JUDGE}", "cluster.env=[{" + "x" * 65 + ": '${oc.env:JUDGE}'}]"]
)
def test_a_key_in_the_wrong_place_is_not_quoted(override, project, tmp_path):
    with pytest.raises(InputError, match=override.partition("=")[0]) as raised:
        project.config(tmp_path, override)
    assert "sk-" not in str(raised.value)


def test_a_reward_that_quotes_its_key_in_an_error(project, reward, tmp_path):
    source = reward("def score(response, answer, key): raise ValueError(f'401: {key} is wrong')")
    arguments = ["train", str(project.config_file), f"run.dir={tmp_path / 'run'}", source, KEYED[0]]
    result = CliRunner().invoke(app, arguments)
    assert "401: ${oc.env:JUDGE} is wrong" in result.stderr and OLD not in result.output

    CliRunner().invoke(app, [*arguments, "scoring.max_failure_share=1", "run.steps=1"])
    assert holding(tmp_path / "run", "is wrong") and holding(tmp_path / "run", OLD) == []


def test_the_cause_of_a_restart_is_logged_without_the_key(project, tmp_path):
    folder = RunFolder(project.config(tmp_path, KEYED[1]))
    folder.log_restart(f"a worker died, and its last output was: 401 for {OLD}", 0)
    assert holding(tmp_path, "401 for ${oc.env:JUDGE}") == ["restarts.jsonl"]
