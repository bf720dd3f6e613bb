"""What the loop promises to callbacks and algorithms, and which config keys a resume compares."""

import json
import sys
from typing import Literal

import pytest
from pydantic import create_model

import rl_launch
from rl_core import InputError
from rl_core.config import ModelConfig, Section
from rl_launch.algorithms.policy_gradient import PolicyGradient
from rl_launch.callbacks import LoopCallback
from rl_launch.config import AlgorithmConfig, Config, Role
from rl_launch.run.identity import differing, identity, model_identity
from rl_launch.stages.stage import Phase, Stage


class Recorder(LoopCallback):
    def __init__(self):
        self.calls, self.results = [], []

    def on_start(self, run):
        self.calls.append(f"start {run.step}")

    def on_step_end(self, run, result):
        self.calls.append(f"step {result.step}")
        self.results.append(result)

    def on_evaluation(self, run, evaluation):
        self.calls.append(f"evaluation {evaluation.step}")

    def on_save(self, run, checkpoint):
        self.calls.append(f"save {json.loads((checkpoint / 'manifest.json').read_text())['step']}")

    def on_end(self, run):
        self.calls.append(f"end {(run.folder.path / 'model/config.json').exists()}")


def test_callbacks_are_called_in_order_with_the_results_that_the_logs_show(project, train):
    settings = (f"data.eval={project.folder / 'test.jsonl'}", "run={eval_every: 2, save_every: 0}")
    run = train(*settings, at="run", callbacks=[first := Recorder()])
    assert first.calls == [
        *("start 0", "evaluation 0", "step 0", "step 1", "evaluation 2", "step 2"),
        *("evaluation 3", "step 3", "save 3", "end True"),
    ]
    assert [r.evaluation.reward for r in first.results if r.evaluation] == run.series("eval/reward")
    trained = [{"step": r.step, **s.as_json()} for r in first.results[1:] for s in r.training.batch.samples]
    assert json.loads(json.dumps(trained)) == run.samples()

    train(*settings, "run.steps=4", at="run", callbacks=[second := Recorder()])
    assert second.calls == ["start 3", "evaluation 4", "step 4", "save 4", "end True"]


def test_a_checkpoint_holds_each_component_under_its_name(train):
    folder = train("algorithm={name: ppo, kl_coef: 0.1}", "run.steps=1").folder / "checkpoints/step-1"
    state = json.loads((folder / "state.json").read_text())
    assert (state.keys(), state["algorithm"]) == ({"source", "algorithm", "dtype"}, {"kl_coef": 0.1})
    assert {path.name for path in folder.iterdir() if path.is_dir()} == {"actor", "critic", "dock"}


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (Stage("mine", None, reads=("unwritten",)), "mine of grpo reads unwritten, which no stage before it"),
        (Stage("mine", None, (), role=Role.REFERENCE), "mine of grpo runs on the reference"),
        (Stage("mine", None, (), role=Role.CRITIC, phase=Phase.FORWARD), "mine of grpo runs on the critic"),
    ],
)
def test_a_stage_that_could_never_run_is_refused_before_training(train, monkeypatch, stage, message):
    monkeypatch.setattr(PolicyGradient, "stages", lambda _: [stage])
    with pytest.raises(InputError, match=message):
        train()


def test_an_unknown_algorithm_is_refused_with_those_that_there_are(project, tmp_path):
    with pytest.raises(
        InputError, match=r"algorithm\.name: there is no algorithm 'grop'\. Installed: .*grpo"
    ):
        project.config(tmp_path, "algorithm.name=grop")


def test_a_new_section_must_match_on_resume_without_being_listed(project, tmp_path):
    extra = create_model("Extra", __base__=Section, rank=(int, 32))
    later = create_model("Later", __base__=Config, judge=(extra | None, None))
    given = project.config(tmp_path).model_dump()
    unset, empty, changed = (identity(later(**given, judge=own), {}) for own in (None, {}, {"rank": 8}))
    assert unset == identity(project.config(tmp_path), {})
    assert (differing(unset, empty), differing(empty, changed)) == (["judge"], ["judge.rank"])

    model = create_model("LaterModel", __base__=ModelConfig, adapter=(extra | None, None))
    assert model_identity(model(path="a", adapter={}), "model") == {"model.adapter": True}


class Mine(AlgorithmConfig):
    name: Literal["mine"] = "mine"

    def build(self, config):
        raise AssertionError("nothing is trained")


def test_another_packages_algorithm_cannot_filter_groups_of_one_sample():
    with pytest.raises(ValueError, match="samples_per_prompt is 1, but mine compares"):
        Mine(samples_per_prompt=1, filter={})


def test_another_packages_algorithm_is_another_run_though_all_its_keys_are_defaults(project, tmp_path):
    usual = project.config(tmp_path, "algorithm.samples_per_prompt=8")
    other = usual.model_copy(update={"algorithm": Mine()})
    assert differing(identity(usual, {}), identity(other, {})) == ["algorithm.name"]


def test_the_packages_name_train_is_the_function_though_the_loops_module_is_imported():
    assert "rl_launch.train" in sys.modules and rl_launch.train.__name__ == "train"
