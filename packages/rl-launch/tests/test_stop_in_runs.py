"""`rollout.stop` in whole runs, on a model whose stop string spans three tokens."""

import pytest

from rl_core import InputError
from rl_core.builtin.config import TransformersRolloutConfig
from rl_core.testing import tiny_model, tiny_tokenizer
from rl_core.testing.models import script_model
from rl_launch.callbacks import LoopCallback
from rl_launch.testing import TinyProject, assert_identical_runs

STOP = ("rollout.stop=</answer>", "rollout.stop_ids=[]", "rollout.max_new_tokens=12")
SCRIPT = ["<answer>"], "123", ["</"], ["ans"], ["wer>."], "XY", [" and on"]
STOPPED = {f"<answer>{digit}</answer>." for digit in "123"}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Its model repeats the script for ever. The stop string ends in the middle of the fifth token."""
    project = TinyProject(tmp_path_factory.mktemp("project"))
    tiny_model(project.folder / "model", vocab_size=112)
    script_model(project.folder / "model", tiny_tokenizer(), [SCRIPT])
    (project.folder / "rewards.py").write_text(
        "def lowercase(response):\n    return float('2' in response)\n"
    )
    return project


class Crash(LoopCallback):
    def on_step_end(self, run, result):
        if run.step == 2:
            raise OSError("power cut")


def assert_stopped(samples):
    assert {sample["response"] for sample in samples} <= STOPPED and samples
    assert {sample["finish_reason"] for sample in samples} == {"stop"}


@pytest.mark.parametrize("limit", [5, 12])
def test_training_and_evaluation_stop_there_also_at_the_limit(train, project, limit):
    run = train(
        *STOP, f"rollout.max_new_tokens={limit}", f"data.eval={project.folder / 'test.jsonl'}", "run.steps=1"
    )
    assert_stopped(run.samples())
    assert_stopped(run.samples("evaluations"))
    assert run.series("rollout/tokens") == [5 * len(run.samples())]


def test_a_stop_string_spans_a_pause_and_a_resume(train):
    paused = (*STOP, "rollout.max_splits=3", "trainer.lr=1e-4")  # after four tokens, within the stop string
    whole = train(*paused)
    with pytest.raises(OSError, match="power cut"):
        train(*paused, "run.save_every=1", at="resumed", callbacks=[Crash()])
    assert_identical_runs(train(*paused, at="resumed"), whole)
    assert_stopped(whole.samples())
    assert max(whole.series("rollout/staleness_max")) > 0


def test_a_stop_string_spans_an_interruption(train):
    settings = (
        "rollout.split=interrupt",
        "rollout.max_splits=2",
        "rollout.cache_tokens=150",
        "trainer.lr=1e-4",
    )
    assert_stopped(train(*STOP, *settings).samples())


def test_the_teacher_scores_responses_that_end_there(train, project):
    teacher = f"teacher.model.path={project.folder / 'model'}"
    assert_stopped(train(*STOP, "algorithm={name: distill}", "rewards=[]", teacher, "run.steps=1").samples())


@pytest.mark.parametrize("splits", [1, 16])
def test_it_ends_each_turn_of_an_agent(tmp_path, splits):
    """With 16 splits, a pass gives an episode four tokens, so that it pauses within the stop string."""
    project = TinyProject(tmp_path).with_agent(scripts=[SCRIPT])
    (tmp_path / "game.py").write_text(
        "class Game:\n"
        "    def reset(self, **row):\n        self.turns = 0\n"
        "    def step(self, text):\n        self.turns += 1\n"
        "        return 'Sure?', float('2' in text), self.turns == 2\n"
    )
    agent = ("agent.tools=[]", f"agent.environment={{path: {tmp_path / 'game.py'}, class: Game}}")
    limits = (
        "rollout.max_new_tokens=64",
        f"rollout.max_splits={splits}",
        "run.steps=1",
        "run.prompts_per_step=1",
    )
    run = project.train(tmp_path / "run", STOP[0], *agent, *limits)
    for sample in run.samples():
        turns = [message["content"] for message in sample["messages"] if message["role"] == "assistant"]
        assert len(turns) == 2 and set(turns) <= STOPPED and sample["finish_reason"] == "stop"
    assert run.samples()


def test_it_is_refused_for_a_backend_without_stop_strings(train, monkeypatch):
    monkeypatch.setattr(TransformersRolloutConfig, "takes_stop_strings", False)
    with pytest.raises(InputError, match=r"rollout\.stop: the backend transformers has no stop strings"):
        train(*STOP)
