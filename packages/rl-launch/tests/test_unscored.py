"""A broken scorer is not a wrong answer, and never raises a figure: training, its filter and its metrics."""

import json
import math
import shutil
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from rl_core import RunError
from rl_core.records import Batch, Column, Ragged
from rl_launch.algorithms.policy_gradient import without_unscored
from rl_launch.results import PromptCounts, SampleResult, TrainingBatch, TrainingResult
from rl_launch.run.metrics import evaluation_metrics, training_metrics
from rl_launch.stages.stage import Job, StageContext
from rl_launch.testing import assert_same_run
from rl_launch.workers.jobs import WorkerReport

T, E = "timeout", "error"


def prepared(config, groups):
    """A batch of two-token responses after the advantages stage. T or E stands for a failure."""
    values = [value for group in groups for value in group]
    rewards = [math.nan if value in (T, E) else value for value in values]
    columns = {
        Column.REWARD: Ragged.from_scalars(torch.tensor(rewards, dtype=torch.float64)),
        Column.VERDICT: Ragged.from_json(line(value).as_json() for value in values),
        Column.LOSS_MASK: Ragged.from_lists([[True, True]] * len(values), torch.bool),
    }
    if config.algorithm.advantage == "gae":
        columns[Column.OLD_VALUES] = Ragged.from_lists([[0.5, 0.25]] * len(values), torch.float32)
    batch = Batch(range(len(values)), [n for n, group in enumerate(groups) for _ in group], columns)
    (output,) = config.algorithm.build(config).advantages(
        StageContext(config, {}, {}, {}), batch, Job("advantages", [])
    )
    batch = without_unscored(batch.with_columns(output.batch.columns))
    return {name: batch[name].to_lists() for name in (*output.batch.columns, Column.LOSS_MASK)}


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo", "reinforce_pp", "ppo", "dpo", "own"])
def test_a_time_out_trains_as_its_group_s_lowest_reward_and_an_error_is_left_out(name, project, tmp_path):
    (tmp_path / "own.py").write_text("def centred(rewards, groups): return rewards - rewards.mean()")
    own = f"algorithm.advantage={{path: {tmp_path / 'own.py'}, function: centred}}"
    config = project.config(tmp_path, own if name == "own" else f"algorithm.name={name}")
    # The third group has no reward of its own, and so takes the lowest of the batch.
    found = prepared(config, [[T, 3, 2, E], [-1, T, 5, T], [T, T, E, T], [4, T, 4, 4]])
    expected = prepared(config, [[2, 3, 2, E], [-1, -1, 5, -1], [-1, -1, E, -1], [4, 4, 4, 4]])
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert [place for place, mask in enumerate(found[Column.LOSS_MASK]) if not any(mask)] == [3, 10]
    assert found[Column.ADVANTAGES][4][0] < 0 and found[Column.ADVANTAGES][3] == [0, 0]


def test_a_batch_without_any_reward_trains_nothing(project, tmp_path):
    found = prepared(project.config(tmp_path, "algorithm.name=ppo"), [[T], [T], [E]])
    assert (found[Column.LOSS_MASK], found[Column.ADVANTAGES]) == ([[False] * 2] * 3, [[0, 0]] * 3)


def groups_of(run):
    groups = defaultdict(list)
    for sample in run.samples():
        groups[sample["group"]].append(sample)
    return list(groups.values())


def resume_from(step, run):
    """Leave the folder as if the run had been killed once this step was saved."""
    shutil.rmtree(run.folder / "model")
    for folder in (run.folder / "checkpoints").glob("step-*"):
        if int(folder.name.removeprefix("step-")) > step:
            shutil.rmtree(folder)


def test_a_time_out_that_waits_in_a_checkpoint_trains_as_a_wrong_answer(train, reward):
    source = """
        import time
        def score(response, answer):
            time.sleep(600 * ((answer, response) == {!r}))
            return sum(map(ord, response)) % 2
    """
    settings = [
        "algorithm={name: dapo, overlong: null, filter: {prompts_per_round: 12}}",
        "rollout.max_splits=2",
        "run={save_every: 1, keep_checkpoints: 3}",
        "scoring.timeout_seconds=3",
    ]
    expected = train(reward(source.format(None)), *settings)
    state = json.loads((expected.folder / "checkpoints/step-1/state.json").read_text())
    waiting = {group["id"] for group in state["source"]["pending"] if group["samples"]}
    trained = [g for g in groups_of(expected) if g[0]["group"] in waiting and "dropped" not in g[0]]
    wrong = ([sample for sample in group if sample["reward"] == 0] for group in trained)
    slow = next(own[0] for own in wrong if len({sample["response"] for sample in own}) == len(own) > 1)

    settings.append(reward(source.format((slow["answer"], slow["response"]))))
    resume_from(1, train(*settings, at="slow"))
    found = train(*settings, at="slow")

    assert sum(found.series("scoring/timeouts")) == 1
    assert found.series("reward/mean") == expected.series("reward/mean")
    torch.testing.assert_close(found.weight_changes(), expected.weight_changes(), rtol=0, atol=0)


def line(value, group=0, source="a"):
    """Of a run whose reward `right` may fail, and whose `style` always gives 0."""
    common = {"group": group, "data_source": source, "tokens": 1, "finish_reason": "stop", "version": 0}
    common |= {"prompt": "", "response": "", "answer": ""}
    if value in (T, E):
        return SampleResult(**common, reward=None, rewards={"style": 0.0}, failure=value, failed=["right"])
    return SampleResult(**common, reward=value, rewards={"right": value, "right/exact": value, "style": 0.0})


@pytest.mark.parametrize(
    ("values", "mean"), [([1, 1, T, E], 0.5), ([1, -1, T, E], -0.5), ([-2, -4, T, -2], -3), ([5, 3, T, 4], 3)]
)
def test_in_an_evaluation_a_failure_counts_as_the_lowest_reward_and_at_most_0(values, mean):
    metrics = evaluation_metrics([line(value) for value in values])
    assert [metrics[f"eval/reward{part}"] for part in ("", "/right", "/right/exact")] == [mean] * 3


def test_a_source_that_was_never_scored_counts_but_an_evaluation_that_never_was_has_no_reward():
    metrics = evaluation_metrics([line(1), line(-1), line(T, source="b")])
    assert (metrics["eval/source/a"], metrics["eval/source/b"]) == (0, -1)
    assert "eval/reward" not in evaluation_metrics([line(T), line(E)])


def test_a_reward_that_does_not_apply_to_a_failed_sample_keeps_its_mean():
    other = replace(line(1), rewards={"other": 1.0})
    assert evaluation_metrics([other, line(T), line(1)])["eval/reward/other"] == 1


def test_time_outs_do_not_raise_the_training_reward_and_failed_groups_are_not_uniform():
    groups = [[1, 1, T], [1, 0, E], [E, E, T], [1, T, E]]
    samples = [line(value, group) for group, values in enumerate(groups) for value in values]
    batch, prompts = TrainingBatch(1, range(4), samples), PromptCounts(4, 4, 0, {}, 0)
    metrics = training_metrics(TrainingResult(batch, prompts, WorkerReport(), seconds=1))
    assert (metrics["reward/mean"], metrics["reward/right"]) == (4 / 8, 4 / 8)
    assert metrics["reward/uniform_group_share"] == 1 / 2


def test_failures_cannot_make_a_checkpoint_the_best_and_the_terminal_shows_them(
    train, reward, project, tmp_path, capsys, caplog
):
    """The first trained weights get four of five right; the next get three, and break the reward twice."""
    scripted = reward(f"""
        from pathlib import Path
        def score(response, answer):
            if int(answer) < 40:
                return len(response)
            with Path({str(tmp_path / "calls")!r}).open("a+") as calls:
                call = calls.tell()
                calls.write(".")
            return int("00000" "11110" "111xx"[call])
    """)
    settings = ["run={steps: 2, eval_every: 1}", "scoring.max_failure_share=0.5"]
    run = train(scripted, f"data.eval={project.folder / 'test.jsonl'}", *settings)
    assert run.series("eval/reward") == [0, 0.8, 0.6]
    manifests = sorted(run.folder.glob("checkpoints/*/manifest.json"))
    assert [json.loads(path.read_text())["eval_reward"] for path in manifests] == [0.8, 0.6]
    assert "eval reward 0.600 (2 unscored)" in capsys.readouterr().out
    assert "step 2: scoring had 2 errors and 0 time-outs; see the run's evaluations folder" in caplog.text


def test_the_terminal_tells_of_training_prompts_that_are_too_long(train, caplog):
    run = train("data.max_prompt_tokens=11", "data.shuffle=false", "run.steps=4")
    told = [record.getMessage() for record in caplog.records if "too long" in record.getMessage()]
    dropped, drawn = run.series("prompts/dropped/too_long"), run.series("prompts/drawn")
    assert dropped[0] == 0 < dropped[1] < dropped[2] < 10 * dropped[1]
    assert told == [
        f"step {step}: {dropped[step - 1]} of the {drawn[step - 1]} training prompts drawn so far were"
        " dropped: too long (data.max_prompt_tokens is 11)"
        for step in (2, 4)
    ]


@pytest.mark.parametrize("wrong", [0, 0.1], ids=["zero", "a value that rounds"])
def test_default_dapo_drops_groups_that_differ_only_in_their_length_penalty(wrong, train, reward):
    odd_prompts_vary = reward(f"""
        def score(completion_ids, answer, **_):
            return [{wrong} + i * (int(answer[0]) % 2) for i, _ in enumerate(completion_ids)]
    """)
    run = train(odd_prompts_vary, "algorithm.name=dapo", "rollout.max_new_tokens=15", "run.steps=2")
    alike = [group for group in groups_of(run) if int(group[0]["answer"]) % 2 == 0]
    assert any(len({sample["reward"] for sample in group}) > 1 for group in alike)
    assert {group[0].get("dropped") for group in alike} == {"filtered"}
    assert run.series("prompts/dropped/filtered")[-1] == len(alike)


@pytest.mark.parametrize("more", [[], ["rewards.0.on_failure=0", "algorithm.filter.metric=score/acc"]])
def test_groups_whose_scoring_failed_are_not_counted_as_filtered(more, train, reward):
    by_prompt = reward("""
        def score(completion_ids, answer, **_):
            values = [[0, 0, 0, 0], ["?"] * 4, [1, "?", "?", "?"], [1, 1, 1, "?"], [0, 1, "?", 1]]
            return [{"score": value, "acc": value} for value in values[min(int(answer[0]), 4)]]
    """)
    settings = ["algorithm.name=dapo", "data.shuffle=false", "run.steps=1", "scoring.max_failure_share=0.9"]
    run = train(by_prompt, *settings, *more)
    reasons = {int(group[0]["answer"]): group[0].get("dropped") for group in groups_of(run)}
    assert [reasons[n] for n in range(5)] == [
        "filtered",
        "scoring_failed",
        "scoring_failed",
        "filtered",
        None,
    ]
    counts = [run.series(f"prompts/{key}") for key in ("drawn", "dropped/filtered", "dropped/scoring_failed")]
    assert counts == [[8], [2], [2]]


def test_a_resume_gets_no_new_rounds(train, reward):
    later_ones_vary = reward("""
        def score(completion_ids, answer, **_):
            return [i * (int(answer[0]) >= 8) for i, _ in enumerate(completion_ids)]
    """)
    settings = [later_ones_vary, "algorithm.name=dapo", "algorithm.overlong=null", "data.shuffle=false"]
    for rounds in (2, 2, 1):
        with pytest.raises(RunError, match="has 0 after 2 rounds, in which 8 groups were scored"):
            train(*settings, f"algorithm.filter.max_rounds={rounds}", at="run")
    settings.append("algorithm.filter.max_rounds=3")
    assert_same_run(train(*settings, at="run"), train(*settings), tolerance=0)
