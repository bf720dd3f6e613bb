"""Runs with async rewards, rewards for some sources only, and rewards that log."""

import json
from statistics import fmean

import pytest

from rl_core.testing import tiny_model
from rl_launch.callbacks import LoopCallback
from rl_launch.testing import FinishedRun, assert_identical_runs
from rl_launch.tools.check.output import as_text
from rl_launch.tools.check.splits import check_run
from rl_launch.tools.eval.outcomes import GradedSample, Grader
from rl_launch.workers.scorer import scorer_count

# A call ends only once all 4 groups of its step, or all 5 of the evaluation, have been called for.
REWARDS = """
import asyncio, collections, random

calls = collections.Counter()

async def together(completions, answer, trainer_state, log_metric, log_extra):
    batch = len(completions), trainer_state.global_step
    calls[batch] += 1
    while calls[batch] < (4 if len(completions) > 1 else 5):
        await asyncio.sleep(0.01)
    log_metric("mean", int(answer[0]))
    log_extra("gold", [f"is {gold}" for gold in answer])
    return [len(completion) for completion in completions]

async def noisy(response, log_extra, log_metric):
    await asyncio.sleep(random.SystemRandom().random() / 50)
    log_extra("seen", [{"text": response}])
    log_metric("size", len(response))
    return random.random()

async def thirteen_at_once(response, answer):
    calls["check"] += 1
    place = calls["check"] - 2  # check tries its first row alone
    while place >= 0 and calls["check"] - 1 < (place // 13 + 1) * 13:
        await asyncio.sleep(0.01)
    return 1

def even(completions, answer):
    return [None if int(gold) % 2 else 10 for gold in answer]

def length(response):
    return len(response)
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("rewards") / "own.py"
    path.write_text(REWARDS)
    return path


@pytest.fixture(scope="module")
def run(project, file):
    settings = f"rewards=[{{path: {file}, function: together}}]", f"data.eval={project.folder / 'test.jsonl'}"
    return project.train(file.parent / "run", *settings, "run.steps=2", "profile.timeline=true")


def test_all_calls_of_a_step_and_of_an_evaluation_are_in_flight_together(run: FinishedRun):
    assert run.series("scoring/timeouts") == run.series("scoring/errors") == [0, 0]
    assert run.series("eval/scoring_timeouts") == run.series("eval/scoring_errors") == [0, 0]
    events = json.loads((run.folder / "profile" / "timeline.json").read_text())
    assert any(event["name"] == "score" for event in events)


def test_what_a_reward_logs_reaches_the_metrics_and_samples(run: FinishedRun):
    samples = run.samples()
    assert all(sample["extras"] == {"together/gold": f"is {sample['answer']}"} for sample in samples)
    by_step = [[sample for sample in samples if sample["step"] == step] for step in (1, 2)]
    assert run.series("reward/together/mean") == [fmean(int(s["answer"]) for s in own) for own in by_step]
    assert run.series("reward/mean") == [fmean(s["reward"] for s in own) for own in by_step]
    assert run.series("eval/reward/together/mean") == [42, 42]


def test_a_resume_with_pending_groups_is_the_same_run_in_any_order_of_arrival(train, file):
    settings = f"rewards=[{{path: {file}, function: noisy}}]", "rollout.max_splits=2", "run.save_every=1"
    expected = train(*settings)
    assert expected.series("prompts/pending")[0] > 0

    class Crash(LoopCallback):
        def on_step_end(self, run, result):
            if result.step == 2:
                raise KeyError

    with pytest.raises(KeyError):
        train(*settings, at="run", callbacks=[Crash()])
    resumed = train(*settings, at="run")
    assert_identical_runs(resumed, expected)
    assert all(isinstance(sample["extras"]["noisy/seen"]["text"], str) for sample in resumed.samples())


def test_a_rewards_mean_covers_only_its_own_sources(train, file, tmp_path):
    rows = ({"prompt": "?" * n, "answer": "1", "data_source": "ab"[n % 2]} for n in range(1, 9))
    (tmp_path / "mixed.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    rewards = [
        {"path": str(file), "function": "length", "sources": ["a"]},
        {"name": "exact", "sources": ["b"]},
    ]
    settings = f"rewards={json.dumps(rewards)}", f"data.train={tmp_path / 'mixed.jsonl'}"
    found = train(*settings, "run.steps=1", "run.prompts_per_step=8")
    samples = found.samples()
    assert {(s["data_source"], *s["rewards"]) for s in samples} == {("a", "length"), ("b", "exact")}
    assert found.series("reward/length") == [fmean(s["reward"] for s in samples if s["data_source"] == "a")]


def test_a_reward_model_scores_a_sample_for_which_every_reward_returns_none(train, file, tmp_path):
    tiny_model(tmp_path / "grader", head="score")
    settings = f"rewards=[{{path: {file}, function: even}}]", f"reward_model.model.path={tmp_path / 'grader'}"
    samples = train(*settings, "run.steps=1", "data.shuffle=false").samples()
    bonuses = {int(s["answer"]): round(s["reward"] - s["rewards"]["reward_model"]) for s in samples}
    assert bonuses == {0: 10, 1: 0, 2: 10, 3: 0} and not any("failure" in sample for sample in samples)


def test_check_tries_an_async_reward_on_many_rows_at_once(project, file, tmp_path):
    reward = f"{{path: {file}, function: thirteen_at_once, max_concurrent_calls: 13}}"
    report = check_run(project.config(tmp_path / "run", f"rewards=[{reward}]"), every_row=True)
    gold = report.splits["train"].rewards["thirteen_at_once"]
    assert (gold.tried, gold.full, gold.failed) == (40, 40, 0)


@pytest.mark.parametrize(("asked", "rows"), [(None, 3), (0, 0)])
def test_check_tries_an_async_reward_on_few_rows_unless_asked(project, file, tmp_path, asked, rows):
    config = project.config(tmp_path / "run", f"rewards=[{{path: {file}, function: noisy}}]")
    report = check_run(config, every_row=False, judge_calls=asked)
    assert report.splits["train"].rewards["noisy"].tried == rows
    assert f"tried on only {rows} row(s)" in as_text(config, report)


def test_there_are_no_more_scorers_than_a_reward_allows_calls(project, file, tmp_path):
    config = project.config(tmp_path, f"rewards=[{{path: {file}, function: noisy, max_concurrent_calls: 3}}]")
    assert [scorer_count(config, nodes) for nodes in (2, 3, 8)] == [2, 3, 3]
    assert scorer_count(project.config(tmp_path), 8) == 8


def test_eval_grades_each_source_by_its_own_rewards(project, file, tmp_path):
    own = {"path": str(file), "function": "length"}
    rewards = [own, {"name": "math", "sources": ["sums"]}, {"name": "format", "sources": ["sums"]}]
    grader = Grader(project.config(tmp_path, f"rewards={json.dumps(rewards)}"))
    fixed = {
        "prompt": "?",
        "response": "5",
        "finish_reason": "stop",
        "answer": "4",
        "tokens": 1,
        "version": 0,
    }
    parts = [("sums", {"length": 1, "math": 0}), ("poems", {"length": 1}), ("poems", {"length": 0})]
    samples = [GradedSample(**fixed, reward=1, rewards=found, data_source=source) for source, found in parts]
    assert grader.grade(samples).labels == ["math", "length"]
    assert [sample.outcome for sample in samples] == ["bad_format", "correct", "wrong"]
