"""Routing replay in whole runs, whose engine has routers that choose differently from the trainer's."""

import json
from functools import partial

import pytest
import torch

from rl_core import InputError
from rl_core.builtin import TransformersRolloutConfig
from rl_core.builtin.sampler import TransformersRollout
from rl_core.config import RolloutConfig
from rl_core.dock import Dock
from rl_core.errors import warn_once
from rl_core.records import Batch, Column, Ragged
from rl_core.routing import ExpertShape
from rl_core.testing import tiny_model
from rl_core.testing.routing import other_routers
from rl_launch.callbacks import LoopCallback
from rl_launch.config import Role
from rl_launch.stages.routes import with_route_columns, with_whole_routes
from rl_launch.stages.stage import TOKEN_COLUMNS, Job, Phase, Stage, StageContext, StageOutput
from rl_launch.testing import TinyProject, assert_identical_runs, assert_same_run
from rl_launch.workers.jobs import SingleRankChannel, consume

GAP, SHARE = "rollout/logprob_gap", "actor/rerouted_share"
PAUSING = (
    "rollout={max_splits: 2, max_staleness: 2, run_ahead: true}",
    "algorithm.epochs=2",
    "run.save_every=1",
)
OFF = "rollout.routing_replay=false"


class Crash(LoopCallback):
    def on_step_end(self, run, result):
        if result.step == 2:
            raise RuntimeError("the crash")


@pytest.fixture(scope="module", autouse=True)
def _planted():
    step = TransformersRollout.step

    def leaning(self):
        with other_routers(4):
            return step(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransformersRollout, "step", leaning)
        yield


@pytest.fixture(autouse=True)
def _fresh_notices():
    warn_once.cache_clear()


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return TinyProject(tmp_path_factory.mktemp("project"), "qwen3_moe")


@pytest.fixture(scope="module")
def replayed(sparse, tmp_path_factory):
    return sparse.train(tmp_path_factory.mktemp("replayed"), *PAUSING, "run.save_rollouts=true")


def crash(project, folder, *settings):
    """Returns the columns in the dock of the checkpoint that is left."""
    with pytest.raises(RuntimeError, match="the crash"):
        project.train(folder, *settings, callbacks=[Crash()])
    return json.loads((folder / "checkpoints/step-1/dock/dock.json").read_text())["columns"]


def test_it_is_on_by_default_and_closes_the_gap_across_pauses(replayed):
    assert max(replayed.series("rollout/staleness_max")) > 0
    assert len(replayed.series(GAP)) == 3 and max(replayed.series(GAP)) < 1e-5
    assert len(replayed.series(SHARE)) == 3 and min(replayed.series(SHARE)) > 0.1


def test_a_resumed_run_has_the_routes_of_its_pending_samples(sparse, replayed, tmp_path):
    assert crash(sparse, tmp_path, *PAUSING)["prompt_routes"]["shared"]
    assert_identical_runs(sparse.train(tmp_path, *PAUSING), replayed)


def test_saved_rollouts_keep_their_routes(sparse, replayed, tmp_path):
    settings = (*PAUSING, f"run.replay={replayed.folder}")
    assert_same_run(sparse.train(tmp_path / "again", *settings), replayed, 1e-6)
    other = tiny_model(tmp_path / "other", "qwen3_moe", num_hidden_layers=3).folder
    with pytest.raises(InputError, match=r"run\.replay: its routes are not .* 2 of 4 experts in 3 layers"):
        sparse.train(tmp_path / "refused", *settings, f"model.path={other}")


def test_samples_that_were_stored_without_routes_are_still_trained(sparse, tmp_path, caplog):
    columns = crash(sparse, tmp_path / "run", *PAUSING, OFF, "run.save_rollouts=true")
    assert "finish" in columns and not [name for name in columns if "route" in name]
    resumed = sparse.train(tmp_path / "run", *PAUSING)
    assert resumed.series("step") == [1, 2, 3] and "the trainer chooses their experts" in caplog.text
    assert resumed.series(GAP)[0] > 1e-2 and resumed.series(GAP)[-1] < 1e-5

    saved = sparse.train(tmp_path / "saved", OFF, "run.steps=1", "run.save_rollouts=true")
    assert not saved.series(SHARE)
    assert_same_run(sparse.train(tmp_path / "again", "run.steps=1", f"run.replay={saved.folder}"), saved)


def test_episodes_under_an_adapter_keep_their_routes_through_pauses_and_a_resume(tmp_path, caplog):
    project = TinyProject(tmp_path, "qwen3_moe").with_agent()
    settings = ("rollout={asynchronous: true, max_staleness: 2}", "model.lora.rank=2", "run.save_every=1")
    settings += ("run.prompts_per_step=2", "algorithm.samples_per_prompt=2", "agent.max_turns=3")
    whole = project.train(tmp_path / "whole", *settings)
    assert max(whole.series("rollout/staleness_max")) > 0 and max(whole.series("agent/turns_max")) > 1
    assert max(whole.series(GAP)) < 1e-5 and min(whole.series(SHARE)) > 0.1
    assert "record" in crash(project, tmp_path / "broken", *settings)
    assert_identical_runs(project.train(tmp_path / "broken", *settings), whole, checkpoint=False)
    assert "chooses their experts" not in caplog.text


def test_where_it_cannot_work_auto_says_so_and_true_is_refused(
    project, sparse, tmp_path, monkeypatch, caplog
):
    with pytest.raises(InputError, match="routing_replay cannot take effect: the model has no experts"):
        project.train(tmp_path / "dense", "rollout.routing_replay=true")
    monkeypatch.setattr(TransformersRolloutConfig, "routes_obstacle", RolloutConfig.routes_obstacle)
    with pytest.raises(InputError, match="cannot take effect: the engine transformers does not support it"):
        sparse.train(tmp_path / "true", "rollout.routing_replay=true")
    assert not sparse.train(tmp_path / "auto", "run.steps=1").series(SHARE)
    assert "Routing replay is off" in caplog.text


@pytest.mark.parametrize(
    ("passes", "stored"),
    [([[0, 1, 2, 3]], 3 + 2 + 2 + 4 + 2), ([[2, 3], [0, 1]], 5 + 5 + 3 + 2 + 2), ([[0], [1, 2, 3]], 13)],
    ids=["one replica", "the first sample comes last", "the first sample is done"],
)
def test_the_dock_holds_a_prompt_s_routes_once_and_gives_each_sample_its_own(passes, stored):
    experts = [[0, 0, 0, 1, 1], [0, 0, 0, 2, 2], [0, 3, 0, 1, 1], [0, 0, 0, 3, 3]]
    routes, seen = Ragged.from_rows(torch.tensor(own).byte().view(-1, 1, 1) for own in experts), []

    def generate(context, batch, job):
        columns = {Column.RESPONSE: Ragged.from_lists([[7] * 3] * len(batch), torch.int64)}
        yield StageOutput.of(batch, {**columns, Column.ROUTES: routes.take(batch.ids)})

    def update(context, batch, job):
        seen.append(batch[Column.ROUTES].values.view(4, 5).tolist())
        yield StageOutput.of(batch, {})

    def run(stage, rows):
        stage = with_whole_routes(stage, ExpertShape((0,), 4, 1), [0])
        claim = partial(dock.claim, stage.name, "a replica", among=rows)
        consume(
            stage, StageContext(None, {}, {}, {}), Job(stage.name, [0]), dock, SingleRankChannel(), claim, 1
        )

    writing = Stage("generate", generate, (Column.PROMPT,), (Column.RESPONSE,), role=Role.ROLLOUT)
    stages = list(
        map(with_route_columns, (writing, Stage("update", update, TOKEN_COLUMNS, phase=Phase.TRAIN)))
    )
    dock = Dock.local([stage.consumer() for stage in stages])
    prompts = {Column.PROMPT: Ragged.from_lists([[4, 5, 6]] * 4, torch.int64)}
    dock.add(Batch(range(4), [0] * 4, prompts, frozenset(prompts)), ["generate", "update"])
    for rows in passes:
        run(stages[0], rows)
    held = (values for chunk in dock.storage.chunks.values() for values in chunk.values())
    assert sum(len(values) for values in held if values.dtype == torch.uint8) == stored
    run(stages[1], range(4))
    assert seen == [experts]
