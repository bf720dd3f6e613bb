"""Same gradient: a trainer on the user's devices, against plain transformers in float32 on the CPU."""

import math
from typing import Any

from rl_core.device import Device
from rl_core.testing import Oracle
from rl_core.testing.oracle import relative_errors
from rl_core.testing.samples import ProbeLoss, random_batch
from rl_core.testing.training import side_by_side, train_twice
from rl_launch.doctor.bench import Bench
from rl_launch.doctor.records import Outcome

_LOSS = ProbeLoss(needs_entropy=True)
# Errors relative to each tensor's norm; docs/doctor.md has the measurements behind them. In bfloat16,
# rounding loses much of a weight update, so weight changes are left to the policy check.
_GRADIENT_LIMITS = {
    "float32": {
        "initial weights": 0,
        "outputs": 1e-4,
        "loss": 1e-4,
        "gradients": 1e-4,
        "weight changes": 1e-4,
    },
    "bfloat16": {"initial weights": 0, "outputs": 0.015, "loss": 0.02, "gradients": 0.12},
}


def same_gradient(bench: Bench) -> Outcome:
    """Compare a trainer on the user's devices with plain transformers in float32 on the CPU."""
    assert bench.trainer is not None
    results, limits = bench.on_workers(_train), _GRADIENT_LIMITS[bench.check.dtype]
    worst: dict[str, float] = {}
    pairs = side_by_side(results, bench.trainer, Oracle(bench.spec), random_batch(), _LOSS)
    for what, actual, expected in (pair for pair in pairs if pair[0] in limits):
        errors = relative_errors(actual, expected)
        name = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
        if not errors[name] <= limits[what]:
            cause = f"{what}: {name} is off by {errors[name]:.1e} of its norm (limit {limits[what]:g})"
            return Outcome("failed", cause)
        worst[what] = max(worst.get(what, 0.0), errors[name])
    summary = f"gradients within {worst['gradients']:.1e} (limit {limits['gradients']:g})"
    return Outcome("passed", summary, worst)


def _train(bench: Bench, device: Device) -> dict[str, Any]:
    return train_twice(bench.build_trainer(device), random_batch(), _LOSS)
