"""Runs that train on another run's rollouts, without an engine."""

import shutil

import pytest
from safetensors.torch import load_file

from rl_core import InputError
from rl_core.builtin.config import TransformersRolloutConfig
from rl_core.records import Finish
from rl_launch.testing import assert_same_run
from rl_launch.workers.offload import OffloadManager

SAVE = "run.save_rollouts=true"
PARTIAL = "rollout.max_splits=3"


@pytest.fixture(scope="module")
def saved(project, tmp_path_factory):
    return project.train(tmp_path_factory.mktemp("saved"), SAVE, PARTIAL).folder


@pytest.mark.parametrize(
    "settings",
    [
        ("algorithm={kl_coef: 0.1, prompts_per_update: 2}",),
        ("algorithm={name: dapo, samples_per_prompt: 2, overlong: null}", PARTIAL),
        ("algorithm.name=ppo", "rollout={max_splits: 2, split: interrupt, max_new_tokens: 24}"),
        ("rollout={run_ahead: true, max_staleness: 1}",),
    ],
    ids=["grpo", "filtered-and-capped", "ppo-interrupted", "run-ahead"],
)
def test_a_replay_is_the_same_run_and_neither_builds_nor_syncs(settings, train, project, monkeypatch):
    first = train(*settings, SAVE, f"data.eval={project.folder / 'test.jsonl'}", "run.eval_every=1")
    monkeypatch.setattr(TransformersRolloutConfig, "build", None)
    monkeypatch.delattr(OffloadManager, "sync")
    again = train(*settings, f"run.replay={first.folder}")
    assert_same_run(again, first, tolerance=0)
    for key in ("actor/tokens", "rollout/staleness_mean", "prompts/dropped/filtered"):
        assert again.series(key) == first.series(key) != []
    assert bool(first.series("prompts/dropped/filtered")[-1]) == ("dapo" in settings[0])
    finishes = [load_file(path)["finish"] for path in first.folder.glob("rollouts/*/*/*")]
    assert any(Finish.ABORTED in finish.tolist() for finish in finishes) == ("max_splits" in settings[-1])
    assert again.series("time/enter_generate") == again.series("perf/generate/tokens_per_second") == []


def test_both_the_saving_run_and_the_replay_can_be_resumed(train):
    first = train(SAVE, "run.save_every=1", at="first")
    for unsaved in ("checkpoints/step-3", "model"):
        shutil.rmtree(first.folder / unsaved)
    (first.folder / "rollouts/step-000003/generate-1/rank-7.safetensors").write_text("cut off by a kill")
    train(SAVE, at="first")
    train(f"run.replay={first.folder}", "run.steps=1", at="again")
    assert_same_run(train(f"run.replay={first.folder}", at="again"), first, tolerance=0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.temperature=1", "rollout.temperature was 0.7, and is now the default"),
        ("run.seed=1", "run.seed was"),
        ("data.train={project}/test.jsonl", "the content of data.train"),
        ("data.eval={project}/test.jsonl", "set data.eval=null"),
        ("algorithm.samples_per_prompt=2", "continues another prompt"),
        ("run.steps=1", "keep the saved run.steps"),
        ("run.steps=4", r"lacks \d+ of the \d+ samples"),
        ("run.replay={project}", "run.save_rollouts=true"),
        ("run.dir={saved}", "a folder of its own"),
    ],
)
def test_rollouts_that_are_not_this_runs_are_refused(override, message, saved, train, project):
    with pytest.raises(InputError, match=message):
        train(PARTIAL, f"run.replay={saved}", override.format(project=project.folder, saved=saved))


def test_a_damaged_or_missing_file_is_refused(saved, train, tmp_path):
    copy = shutil.copytree(saved, tmp_path / "copy")
    path = copy / "rollouts/step-000001/generate-1/rank-0.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"rank-0\.safetensors is damaged"):
        train(PARTIAL, f"run.replay={copy}")
    path.unlink()
    with pytest.raises(InputError, match="first sample 0"):
        train(PARTIAL, f"run.replay={copy}")
