"""Asynchronous rollout on one worker: what a step trains, the bound on staleness, and replays."""

import datetime
import json
import shutil
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from rl_core import InputError, RunError
from rl_core.records import Column
from rl_core.testing import tiny_model
from rl_launch.algorithms.policy_gradient import PolicyGradient
from rl_launch.callbacks import LoopCallback
from rl_launch.config import Role
from rl_launch.testing import TinyProject, assert_identical_runs, assert_same_run
from rl_launch.tools.eval.config import load_evaluated
from rl_launch.tools.eval.evaluation import evaluate

ASYNCHRONOUS = ("rollout={asynchronous: true, max_staleness: 2, max_new_tokens: 40}", "run.steps=6")
ODD_PROMPTS_VARY = """
    def score(completion_ids, answer, **_):
        return [float(i) * (int(answer[0]) % 2) for i, _ in enumerate(completion_ids)]
"""


def events(run, kind):
    return [event for event in run.samples("schedule") if event["event"] == kind]


class Crash(LoopCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, run, result):
        if result.step == self.step:
            raise RuntimeError("the crash")


class KeepWeights(LoopCallback):
    """Exports each version of the weights."""

    def on_step_end(self, run, result):
        run.workers.export(run.folder.path / f"version-{result.step}")


@pytest.fixture(scope="module")
def trained_batches():
    return []


@pytest.fixture(scope="module")
def recorded(project, tmp_path_factory, trained_batches):
    step = PolicyGradient.optimizer_step

    def keeping(self, role, context, batch, job):
        if role == Role.ACTOR:
            names = (Column.PROMPT, Column.RESPONSE, Column.SAMPLING_LOGPROBS, Column.VERSIONS)
            trained_batches.append(list(zip(*(batch[name].to_lists() for name in names), strict=True)))
        return step(self, role, context, batch, job)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PolicyGradient, "optimizer_step", keeping)
        return project.train(tmp_path_factory.mktemp("recorded"), *ASYNCHRONOUS, callbacks=[KeepWeights()])


def test_every_admitted_prompt_is_trained_within_the_bound(recorded):
    samples = recorded.samples()
    assert Counter(sample["group"] for sample in samples) == dict.fromkeys(range(24), 4)
    assert not any("dropped" in sample for sample in samples)
    assert max(sample["step"] - 1 - sample["version"] for sample in samples) == 2
    counts = (recorded.series(f"prompts/{key}") for key in ("drawn", "trained", "pending"))
    assert all(drawn == trained + pending for drawn, trained, pending in zip(*counts, strict=True))
    assert max(recorded.series("rollout/logprob_gap")) < 1e-5


def test_a_step_does_not_wait_for_the_longest_groups(recorded):
    longest = {}
    for sample in recorded.samples():
        longest[sample["group"]] = max(sample["tokens"], longest.get(sample["group"], 0))
    admitted, first = events(recorded, "generate")[0]["admitted"], events(recorded, "train")[0]["groups"]
    assert admitted == list(range(12))
    rounds = events(recorded, "pause")[0]["replicas"]["0"]["count"]
    assert rounds == sorted(longest[group] for group in admitted)[7]  # then one step's groups are left
    assert first == [group for group in admitted if longest[group] <= rounds][:4]
    order = [group for event in events(recorded, "train") for group in event["groups"]]
    assert order != sorted(order)


def test_each_token_has_the_log_prob_of_its_own_version_of_the_weights(recorded, trained_batches):
    """Keys that had outlived their weights would change the tokens after an update."""
    models = [AutoModelForCausalLM.from_pretrained(recorded.folder / f"version-{n}") for n in range(6)]
    spanning = [sample for batch in trained_batches for sample in batch if len(set(sample[3])) > 1]
    assert spanning
    vocabulary = len(json.loads((recorded.base / "tokenizer.json").read_text())["model"]["vocab"])
    for prompt, response, logprobs, versions in spanning:
        expected = {}
        for version in set(versions):
            logits = models[version](torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
            every = (logits[:, :vocabulary] / 0.7).log_softmax(-1)
            expected[version] = every[range(len(response)), response].tolist()
        assert logprobs == pytest.approx([expected[v][place] for place, v in enumerate(versions)], abs=1e-4)
        assert logprobs != pytest.approx(expected[versions[0]], abs=1e-3)


def test_with_no_staleness_it_is_the_synchronous_run(train):
    assert_same_run(train("rollout={asynchronous: true, max_staleness: 0}"), train())


@pytest.mark.parametrize("follows", [False, True], ids=["alone", "following the schedule"])
def test_a_resumed_run_is_the_same(follows, recorded, train):
    settings = [*ASYNCHRONOUS, "run.save_every=1", *[f"run.schedule={recorded.folder}"] * follows]
    with pytest.raises(RuntimeError, match="the crash"):
        train(*settings, at="run", callbacks=[Crash(3)])
    resumed = train(*settings, at="run")
    assert_identical_runs(resumed, recorded)
    assert resumed.samples("schedule") == recorded.samples("schedule")


def edited(run, folder, step, edit):
    """A copy of the run whose schedule differs in that step."""
    path = shutil.copytree(run.folder, folder) / f"schedule/step-{step:06}.jsonl"
    lines = edit([json.loads(line) for line in path.read_text().splitlines()])
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return f"run.schedule={folder}"


def test_a_replay_pauses_where_the_record_says_and_notices_that_it_has_diverged(recorded, train, tmp_path):
    def one_step_later(lines):
        lines[1]["replicas"]["0"]["count"] += 1
        return lines

    with pytest.raises(RunError, match=r"in step \d this run has left the schedule"):
        train(*ASYNCHRONOUS, edited(recorded, tmp_path / "edited", 1, one_step_later))


def test_a_record_that_a_crash_has_cut_off_is_followed_to_its_end(recorded, train, tmp_path, caplog):
    run = train(*ASYNCHRONOUS, edited(recorded, tmp_path / "cut", 3, lambda lines: lines[:1]))
    assert "ends in step 3" in caplog.text
    assert [s for s in run.samples() if s["step"] < 3] == [s for s in recorded.samples() if s["step"] < 3]
    assert run.series("prompts/trained")[-1] == 24


def test_dapo_replaces_filtered_groups_and_drops_none_as_stale(train, reward):
    settings = [*ASYNCHRONOUS, reward(ODD_PROMPTS_VARY), "algorithm={name: dapo, overlong: null}"]
    with pytest.raises(RunError, match="max_rounds"):
        train(*settings, "algorithm.filter.max_rounds=1", at="run")
    run = train(*settings, at="run")
    assert all(int(s["answer"]) % 2 == ("dropped" not in s) for s in run.samples())
    drawn, trained, filtered = (
        run.series(f"prompts/{k}")[-1] for k in ("drawn", "trained", "dropped/filtered")
    )
    assert (trained, drawn - filtered) == (24, 24)
    assert max(run.series("rollout/staleness_max")) <= 2
    assert_same_run(train(*settings, f"run.schedule={run.folder}"), run, tolerance=0)


def test_saved_rollouts_are_replayed_by_their_schedule(train):
    saved = train(*ASYNCHRONOUS, "run.save_rollouts=true")
    assert_same_run(train(*ASYNCHRONOUS, f"run.replay={saved.folder}"), saved)


def test_a_replay_on_a_later_day_has_the_recorded_prompts(train, tmp_path, monkeypatch):
    class Later(datetime.date):
        today = staticmethod(lambda: datetime.date(2001, 2, 3))

    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y') }}|{{ messages[0].content }}")
    settings = (*ASYNCHRONOUS, "run.steps=1", f"data.chat_template_file={tmp_path / 'dated.jinja'}")
    run = train(*settings)
    monkeypatch.setattr("rl_launch.run.pins.date", Later)
    assert train(*settings, f"run.schedule={run.folder}").samples() == run.samples()


def test_a_replay_is_evaluated_without_its_schedule(project, train, tmp_path):
    teacher = tiny_model(tmp_path / "teacher", "llama", seed=1).folder
    settings = (*ASYNCHRONOUS, "run.steps=1", "algorithm.name=distill", f"teacher.model.path={teacher}")
    settings += ("rewards=[]", f"data.eval={project.folder / 'test.jsonl'}")
    first = train(*settings)
    replay = train(*settings, f"run.schedule={first.folder}")
    shutil.rmtree(first.folder)
    found = evaluate(load_evaluated(replay.folder, []))
    assert found["eval/reverse_kl"] == pytest.approx(replay.series("eval/reverse_kl")[-1], rel=1e-4)


def test_a_finished_run_is_not_taken_for_the_replay(recorded, train, tmp_path):
    shutil.copytree(recorded.folder, tmp_path / "finished")
    with pytest.raises(InputError, match=r"with other settings:\n.*run.schedule"):
        train(*ASYNCHRONOUS, f"run.schedule={recorded.folder}", at="finished")


def test_the_bound_holds_when_the_steps_are_lowered_and_raised(project, train, tmp_path):
    """With the stages that wait for whole groups: a reward model, a critic's warm-up, and evaluations."""
    judge = tiny_model(tmp_path / "judge", "llama", head="score", seed=1).folder
    settings = (*ASYNCHRONOUS, "algorithm={name: ppo, reject: [{level: token, max: 1.5}]}")
    settings += ("critic.warmup_steps=1", f"reward_model.model.path={judge}")
    settings += (f"data.eval={project.folder / 'test.jsonl'}", "run={save_every: 1, eval_every: 2}")
    with pytest.raises(RuntimeError, match="the crash"):
        train(*settings, at="run", callbacks=[Crash(2)])
    assert train(*settings, "run.steps=2", at="run").series("prompts/pending") == [8, 4]
    run = train(*settings, "run.steps=5", at="run")
    assert Counter(sample["group"] for sample in run.samples()) == dict.fromkeys(range(20), 4)
    assert max(run.series("rollout/staleness_max")) <= 2 and run.series("prompts/pending")[-1] == 0


def test_a_branch_may_turn_it_on_or_off(recorded, train):
    parent = train(*ASYNCHRONOUS, "run={save_every: 2, keep_checkpoints: 3}")
    point = parent.folder / "checkpoints/step-2"
    left = parent.series("prompts/pending")[1]
    plain = train("rollout.max_new_tokens=40", "run.steps=3", f"run.start_from={point}")
    assert left and plain.series("prompts/dropped/branched") == [left]
    again = train(*ASYNCHRONOUS, f"run.start_from={plain.folder}")
    assert again.series("prompts/trained") == [4, 8, 12, 16, 20, 24]


def test_episodes_under_lora_span_versions_and_replay(tmp_path):
    project = TinyProject(tmp_path).with_agent()
    settings = ["rollout={asynchronous: true, max_staleness: 1}", "model.lora={rank: 4}"]
    settings += ["agent.patience_seconds=0", "run.prompts_per_step=2"]
    run = project.train(tmp_path / "run", *settings)
    assert any(pause["replicas"]["0"]["arrivals"] for pause in events(run, "pause"))
    assert max(run.series("rollout/staleness_max")) == 1 and max(run.series("agent/turns_mean")) > 1
    replay = project.train(tmp_path / "replay", *settings, f"run.schedule={run.folder}")
    assert_identical_runs(replay, run)
    assert replay.samples("schedule") == run.samples("schedule")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rollout.max_splits=2"], "takes the place of max_splits"),
        (["rollout.run_ahead=true"], "takes the place of max_splits"),
        (["algorithm={name: dapo, filter: {prompts_per_round: 6}}"], "prompts_per_round takes no effect"),
        (["rollout={asynchronous: false, max_staleness: 0}", "run.schedule=RUN"], "only with rollout.async"),
        (["run.schedule=RUN/model"], "has no schedule/ in it"),
        (["run.schedule=RUN", "run.seed=1"], r"another run's schedule:\n.*run.seed"),
        (["run.schedule=RUN", "run.dir=RUN"], "copy the folder"),
    ],
)
def test_what_cannot_take_effect_is_refused(overrides, message, recorded, train):
    with pytest.raises(InputError, match=message):
        train(*ASYNCHRONOUS, *(own.replace("RUN", str(recorded.folder)) for own in overrides))


def test_a_damaged_schedule_and_one_for_more_replicas_are_refused(recorded, train, tmp_path):
    with pytest.raises(InputError, match=r"step-000001.jsonl, line 1, is damaged"):
        train(*ASYNCHRONOUS, edited(recorded, tmp_path / "damaged", 1, lambda lines: [{"event": "other"}]))
    wider = edited(recorded, tmp_path / "wider", 1, lambda lines: [lines[0] | {"replicas": {"1": [0]}}])
    with pytest.raises(InputError, match="at least 2 replicas in step 1, and here it has 1"):
        train(*ASYNCHRONOUS, wider)
