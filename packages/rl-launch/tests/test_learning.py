"""Every algorithm raises a tiny model's reward, and lowers it when its advantages are negated."""

from dataclasses import replace
from statistics import fmean

import pytest

from rl_core.records import Column
from rl_launch.algorithms.policy_gradient import PolicyGradient
from rl_launch.algorithms.presets import PRESETS
from rl_launch.testing import assert_same_run

LONGER = ("run.steps=12", "run.prompts_per_step=6", "rollout.stop_ids=[]", "rollout.temperature=1")
SETTINGS = {"dapo": ["algorithm.filter.max_rounds=50"]}


def has_learnt(run):
    rewards = run.series("reward/lowercase")
    return fmean(rewards[-2:]) > fmean(rewards[:2]) + 0.15


@pytest.mark.parametrize("name", PRESETS)
def test_an_algorithm_learns_only_with_the_right_sign(name, train, monkeypatch):
    settings = (f"algorithm.name={name}", *LONGER, *SETTINGS.get(name, ()))
    assert has_learnt(train(*settings))

    def flipped(*arguments, estimate=PolicyGradient.advantages):
        for output in estimate(*arguments):
            column = output.batch[Column.ADVANTAGES]
            yield replace(
                output, batch=output.batch.with_columns({Column.ADVANTAGES: column.like(-column.values)})
            )

    monkeypatch.setattr(PolicyGradient, "advantages", flipped)
    rewards = train(*settings).series("reward/lowercase")
    assert fmean(rewards[-2:]) < fmean(rewards[:2])


@pytest.mark.parametrize("name", PRESETS)
def test_micro_batches_change_no_algorithm(name, train):
    settings = (f"algorithm.name={name}", "algorithm.epochs=2", "algorithm.prompts_per_update=3")
    assert_same_run(train(*settings, "trainer.micro_batch_tokens=20"), train(*settings))


def test_own_functions_that_restate_dr_grpo_give_its_run(train, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def centred(rewards, groups):\n"
        "    groups = torch.tensor(groups)\n"
        "    return [r - rewards[groups == g].mean() for r, g in zip(rewards, groups)]\n"
        "def reinforce(logprobs, old, advantages, factor):\n"
        "    return -factor * advantages * logprobs\n"
    )
    mine = train(
        f"algorithm.advantage={{path: {tmp_path}/mine.py, function: centred}}",
        f"algorithm.loss={{path: {tmp_path}/mine.py, function: reinforce, kwargs: {{factor: 1}}}}",
        "algorithm.average=budget",
    )
    assert_same_run(mine, train("algorithm.name=dr_grpo"))


def test_only_the_critic_learns_in_its_warm_up(train):
    settings = (
        "algorithm.name=ppo",
        "critic.warmup_steps=2",
        "critic.trainer.lr=0.02",
        "trainer.warmup_steps=2",
    )
    warming = train(*settings, "run.steps=2", at="ppo")
    assert not any(change.any() for change in warming.weight_changes().values())
    run = train(*settings, "run.steps=4", at="ppo")
    assert run.series("critic/lr") == [0.01, 0.02, 0.02, 0.02]
    assert run.series("actor/lr") == [0.005, 0.01]
    assert all(change.any() for change in run.weight_changes().values())


def test_the_kl_coefficient_follows_the_controller(train):
    run = train(
        "algorithm={name: ppo, kl_coef: 0.1, kl_target: 0.0001, kl_horizon_samples: 32}", "run.steps=5"
    )
    expected = [0.1]
    for kl in run.series("actor/kl")[:-1]:  # Ziegler et al. 2019, with 16 samples a step
        expected.append(expected[-1] * (1 + min(0.2, max(-0.2, kl / 0.0001 - 1)) * 16 / 32))
    assert run.series("actor/kl_coef") == pytest.approx(expected)
    assert expected[1] < expected[0] < max(expected)


@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ([], set()),
        (["algorithm.kl_coef=0.1"], {"reference"}),
        (["algorithm.epochs=2"], {"old_logprobs"}),
        (["algorithm.name=ppo"], {"values"}),
        (["algorithm.name=ppo", "critic.warmup_steps=1"], {"values"}),
        (["algorithm={name: dpo, epochs: 2}"], {"reference"}),
    ],
)
def test_only_passes_that_can_change_the_gradient_are_run(settings, passes, train):
    run = train(*settings, "run.steps=1")
    assert {name for name in ("reference", "old_logprobs", "values") if run.series(f"time/{name}")} == passes
    assert run.series("rollout/logprob_gap")[0] < 1e-5
