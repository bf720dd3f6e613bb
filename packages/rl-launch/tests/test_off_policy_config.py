"""The keys of the dual clip, importance weights and rejection."""

import pytest

from rl_core import InputError
from rl_core.algorithms import Rejection
from rl_launch.config import Role
from rl_launch.stages.stage import Job


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("dual_clip: 1", "dual_clip.*greater than 1"),
        ("name: gspo, dual_clip: 3", "dual_clip takes effect only with loss: clipped"),
        ("min_weight: 0.5", "min_weight takes effect only with correction: mask"),
        ("correction: none, weight_level: sequence", "weight_level takes effect only with a correction"),
        ("name: dpo, reject: [{level: mean, max: 2}]", "reject takes effect only with a loss but dpo"),
        ("reject: [{level: mean}]", "reject.0.max"),
        ("reject: [{level: mean, max: 0.5}]", "min must be at most 1, and max at least 1"),
        ("reject: [{level: mean, max: 1}]", "rounding alone"),
        ("reject: [{level: mean, measure: k3, min: 0.1, max: 2}]", "min takes effect only with measure"),
    ],
)
def test_what_cannot_take_effect_is_refused(project, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        project.config(tmp_path, f"algorithm={{{keys}}}")


def test_the_keys_reach_the_loss(project, tmp_path):
    def loss(keys):
        config = project.config(tmp_path, f"algorithm={{{keys}}}")
        algorithm = config.algorithm.build(config)
        return algorithm.loss(Role.ACTOR, Job("update", [0], 1, 0, algorithm.state))

    found = loss("dual_clip: 3, correction: mask, min_weight: 0.5")
    assert (found.dual_clip, found.min_weight, found.sequence_weights) == (3, 0.5, False)
    assert loss("weight_level: sequence").correction == "truncate"  # though no token can be stale
    found = loss("reject: [{level: token, max: 4}, {level: worst, measure: k3, max: 0.1}]")
    assert found.reject == [Rejection("token", "weight", 0.25, 4), Rejection("worst", "k3", 0, 0.1)]
    assert found.correction == "none"


def test_a_step_that_loses_every_token_says_so(train, caplog):
    stale = "rollout={max_staleness: 1, run_ahead: true}"
    run = train(stale, "run.steps=2", "algorithm.reject=[{level: worst, max: 1.0001}]")
    assert run.series("actor/rejected_token_share") == [0, 1]
    assert run.series("actor/grad_norm")[1] == 0
    assert "left no token of step 2" in caplog.text
