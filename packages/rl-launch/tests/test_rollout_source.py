"""Dynamic sampling and partial rollout: which groups a step trains, and where every other prompt goes."""

from collections import Counter, defaultdict

import pytest

from rl_core import RunError
from rl_launch.algorithms.policy_gradient import PolicyGradient
from rl_launch.config import Role
from rl_launch.testing import assert_same_run

ODD_PROMPTS_VARY = """
    def score(completion_ids, answer, **_):
        return [float(i) * (int(answer[0]) % 2) for i, _ in enumerate(completion_ids)]
"""
LONG_TAIL = ("rollout.max_new_tokens=24", "run.steps=6")
DROPS = ("too_long", "filtered", "stale")


def groups_of(samples):
    groups = defaultdict(list)
    for sample in samples:
        groups[sample["group"]].append(sample)
    return groups


def assert_accounted_for(run, prompts_per_step=4):
    keys = ["drawn", "trained", "pending", *(f"dropped/{reason}" for reason in DROPS)]
    for step, (drawn, trained, *rest) in enumerate(
        zip(*(run.series(f"prompts/{k}") for k in keys), strict=True)
    ):
        assert trained == prompts_per_step * (step + 1)
        assert drawn == trained + sum(rest)
    groups = groups_of(run.samples())
    assert all([sample["sample"] for sample in group] == [0, 1, 2, 3] for group in groups.values())
    assert sum("dropped" not in group[0] for group in groups.values()) == trained


def test_over_long_prompts_are_dropped_and_counted(train):
    run = train("data.max_prompt_tokens=11", "data.shuffle=false")
    # BOS, "u:", a line break and "a:" are 6 tokens; prompt n has n % 7 question marks.
    fitting = [n for n in range(40) if 6 + len(str(n)) + n % 7 <= 11][:12]
    assert [int(sample["answer"]) for sample in run.samples()[::4]] == fitting
    assert run.series("prompts/dropped/too_long")[-1] == fitting[-1] + 1 - 12
    assert_accounted_for(run)


@pytest.mark.parametrize(
    ("staleness", "trained"),
    [(0, [1, 3, 5, 7, 13, 15, 17, 19]), (1, [1, 3, 5, 7, 9, 11, 13, 15])],
    ids=["surplus is dropped", "surplus is kept"],
)
def test_dapo_fills_each_batch_with_varying_groups_in_draw_order(staleness, trained, train, reward):
    run = train(
        reward(ODD_PROMPTS_VARY),
        "algorithm={name: dapo, overlong: null, filter: {prompts_per_round: 6}}",
        "data.shuffle=false",
        f"rollout.max_staleness={staleness}",
        "run.steps=2",
    )
    assert [int(s["answer"]) for s in run.samples()[::4] if "dropped" not in s] == trained
    assert all(int(s["answer"]) % 2 == (s["dropped"] == "stale") for s in run.samples() if "dropped" in s)
    assert run.series("rollout/staleness_max") == [0, staleness]
    assert_accounted_for(run)


def test_dapo_filters_on_a_named_metric_and_penalises_length(train, reward):
    run = train(
        reward(ODD_PROMPTS_VARY),
        "algorithm={name: dapo, filter: {metric: score}, overlong: {buffer_tokens: 4, penalty: 0.5}}",
    )
    for sample in run.samples():
        assert int(sample["answer"]) % 2 or sample["dropped"] == "filtered"
        penalty = min(0, (4 - sample["tokens"]) / 4)
        assert sample["reward"] == pytest.approx(sample["rewards"]["score"] + 0.5 * penalty)
    assert {-1, 0} < {sample["rewards"]["overlong"] for sample in run.samples()}


def test_an_unfillable_batch_ends_with_the_numbers_and_a_checkpoint(train, reward, tmp_path):
    early_ones_vary = ODD_PROMPTS_VARY.replace("% 2", "< 5")
    settings = (reward(early_ones_vary), "algorithm={name: dapo, overlong: null}", "data.shuffle=false")
    with pytest.raises(RunError, match=r"step 2 needs 4 groups .* has 1 after 2 rounds, in which 8 groups"):
        train(*settings, "algorithm.filter.max_rounds=2", at="run")
    assert (tmp_path / "run/checkpoints/step-1/manifest.json").exists()
    run = train(*settings, "algorithm.filter.max_rounds=20", "run.steps=2", at="run")
    assert run.series("step") == [1, 2]
    assert_accounted_for(run)


def test_a_run_that_never_filled_a_batch_shows_its_samples_and_can_be_changed(train, reward, tmp_path):
    settings = ("algorithm={name: dapo, overlong: null, filter: {max_rounds: 3}}", "run.steps=1")
    with pytest.raises(RunError, match="has 0 after 3 rounds"):
        train(*settings, reward("def score(response, answer): return 0"), at="run")
    assert len((tmp_path / "run/samples/step-000001.jsonl").read_text().splitlines()) == 3 * 4 * 4
    assert_same_run(train(*settings, at="run"), train(*settings), tolerance=0)


@pytest.mark.parametrize("split", ["cap", "interrupt"])
@pytest.mark.parametrize("algorithm", ["grpo", "dapo"])
def test_partial_rollout_trains_every_prompt_within_the_age_bound(split, algorithm, train, monkeypatch):
    ages = Counter()

    def watched(algorithm, role, context, batch, job, step=PolicyGradient.optimizer_step):
        assert role == Role.ACTOR
        ages.update((job.step - 1 - batch["versions"].values).tolist())
        return step(algorithm, role, context, batch, job)

    monkeypatch.setattr(PolicyGradient, "optimizer_step", watched)
    run = train(*LONG_TAIL, "rollout.max_splits=3", f"rollout.split={split}", f"algorithm.name={algorithm}")
    assert_accounted_for(run)
    assert {0, 1} <= set(ages) <= {0, 1, 2}
    assert max(sample["tokens"] for sample in run.samples()) == 24
    assert max(run.series("rollout/logprob_gap")) < 1e-5 < max(run.series("rollout/stale_logprob_gap"))
    assert len(run.series("actor/truncated_weight_share")) == len(run.series("rollout/logprob_gap")) == 6
    if algorithm == "grpo":
        assert run.series("prompts/drawn")[0] == 12
        assert run.series("prompts/drawn")[-1] == 24  # none for a step after the last, and none dropped


def test_without_waiting_the_oldest_are_dropped_as_stale(train):
    run = train(
        "rollout={max_new_tokens: 60, max_splits: 2, split: interrupt, wait_for_oldest: false}", "run.steps=8"
    )
    assert run.series("prompts/dropped/stale")[-1] > 0
    assert max(run.series("rollout/staleness_max")) == 1
    assert_accounted_for(run)


@pytest.mark.parametrize("split", ["cap", "interrupt"])
def test_under_frozen_weights_a_continued_greedy_response_is_unchanged_and_scored_once(
    split, train, reward, tmp_path
):
    calls = tmp_path / "calls"
    counting = reward(f"""
        def score(response, answer):
            print(answer, file=open({str(calls)!r}, "a"))
            return len(response)
    """)
    greedy = (counting, *LONG_TAIL, "trainer.lr=0", "rollout.top_k=1", "data.shuffle=false")
    whole = train(*greedy).samples()
    calls.unlink()
    partial = train(*greedy, "rollout.max_splits=3", f"rollout.split={split}")

    def responses(samples):
        return sorted((s["group"], s["response"], s["tokens"], s["finish_reason"]) for s in samples)

    assert responses(partial.samples()) == responses(whole)
    assert {sample["finish_reason"] for sample in whole} == {"stop", "length"}
    assert Counter(calls.read_text().split()) == {str(n): 4 for n in range(24)}


def test_capped_partial_rollout_does_not_depend_on_how_many_samples_decode_together(train):
    settings = (*LONG_TAIL, "rollout.max_splits=2")
    assert_same_run(train(*settings, "rollout.cache_tokens=150"), train(*settings))


def test_a_failed_scorer_is_no_wrong_answer_and_too_many_stop_the_run(train, reward):
    failing = reward("""
        def score(response, answer):
            return 1 if len(response) % 4 else [][0]
    """)
    run = train(failing, "scoring.max_failure_share=0.9")
    assert sum(run.series("scoring/errors")) == sum(len(s["response"]) % 4 == 0 for s in run.samples()) > 0
    assert run.series("reward/mean") == [1, 1, 1]
    assert run.series("actor/grad_norm") == [0, 0, 0]
    with pytest.raises(RunError, match=r"scoring failed for \d+ of 16 samples.*IndexError"):
        train(failing, "scoring.max_failure_share=0.05")
