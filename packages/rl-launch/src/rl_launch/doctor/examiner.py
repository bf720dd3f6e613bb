"""One check, from its model to its verdict. This runs in an `Isolated` process, which stays on the CPU."""

import tempfile
import traceback
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from rl_core import InputError
from rl_core.config import ModelConfig, RolloutConfig, TrainerConfig
from rl_core.device import Device
from rl_core.model import ModelSpec, load_model_spec
from rl_core.registry import rollout_config, trainer_config
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.training import TEST_SETTINGS
from rl_launch.doctor.bench import Bench
from rl_launch.doctor.deterministic import same_bits
from rl_launch.doctor.gradient import same_gradient
from rl_launch.doctor.groups import groups_carry_tensors
from rl_launch.doctor.offload import offload_frees_memory
from rl_launch.doctor.policy import same_policy
from rl_launch.doctor.records import Check, Invariant, Layout, Outcome

_CHECKS = {
    Invariant.GRADIENT: same_gradient,
    Invariant.POLICY: same_policy,
    Invariant.OFFLOAD: offload_frees_memory,
    Invariant.DETERMINISTIC: same_bits,
    Invariant.GROUPS: groups_carry_tensors,
}
_SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}  # a head size for fused kernels
_LARGE = {"hidden_size": 512, "intermediate_size": 2048}  # spans many of a driver's 2 MiB pages
# DeepSeek-V3's head sizes, without experts.
_LATENT = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 2}

_Config = TypeVar("_Config", TrainerConfig, RolloutConfig)


def run_check(check: Check, folder: str, seconds: float) -> Outcome:
    """Build a tiny model and run one check on it. The calling process itself stays on the CPU."""
    spec, trainer, rollout = _model(check, Path(folder)), None, None
    if check.trainer:
        trainer = _config(trainer_config(check.trainer.backend), check.trainer, check.device, TEST_SETTINGS)
    if check.rollout:
        rollout = _config(
            rollout_config(check.rollout.backend), check.rollout, check.device, {"max_new_tokens": 16}
        )
    for layout, config in ((check.trainer, trainer), (check.rollout, rollout)):
        if layout and config:
            if check.device == "cpu":
                config.preload("cpu")  # once for all checks, since their workers are forked from here
            try:
                config.check(spec, check.workers, check.device)
            except InputError as error:
                return _handle_refusal(check, layout, str(error).partition("\n")[0], folder, seconds)
    bench = Bench(check, spec, trainer, rollout, Path(tempfile.mkdtemp(dir=folder)), seconds)
    try:
        outcome = _CHECKS[check.invariant](bench)
    except (AssertionError, TimeoutError) as error:
        outcome = Outcome("failed", str(error).partition("\n")[0], details=traceback.format_exc())
    return replace(outcome, summary="; warning: ".join([outcome.summary, *bench.warnings()]))


def _config(kind: type[_Config], layout: Layout, device: str, settings: Mapping[str, Any]) -> _Config:
    variant = kind.variants(device)[layout.variant] if layout.variant else {}
    return kind.model_validate(
        {"backend": layout.backend, **settings, **dict.fromkeys(layout.axes, 2), **variant}
    )


def _handle_refusal(check: Check, layout: Layout, reason: str, folder: str, seconds: float) -> Outcome:
    """A backend may refuse a parallel layout or latent attention, but not the plain case."""
    if not (layout.axes or check.latent):
        return Outcome("failed", reason)
    side, other = ("trainer", check.rollout) if layout is check.trainer else ("rollout", check.trainer)
    if other is None or not other.axes:
        return Outcome("skipped", reason)
    # Still test the other backend's layout, since no other check may cover it.
    outcome = run_check(replace(check, **{side: Layout(layout.backend)}), folder, seconds)  # type: ignore[arg-type]
    return replace(outcome, summary=f"{outcome.summary}; with the {side} not split, since {reason}")


def _model(check: Check, parent: Path) -> ModelSpec:
    family, fields = "qwen3", _SIZES | (_LARGE if check.invariant == Invariant.OFFLOAD else {})
    if any(layout and "expert_parallel" in layout.axes for layout in (check.trainer, check.rollout)):
        # In bfloat16 each token uses all four experts, or rounding would sometimes change the routing.
        chosen = 2 if check.dtype == "float32" else 4
        family, fields = "qwen3_moe", {**fields, "moe_intermediate_size": 128, "num_experts_per_tok": chosen}
    if check.latent:
        family, fields = "deepseek_v3", {**fields, **_LATENT}
    folder, dtype = (
        parent / "-".join([family, check.dtype, *map(str, fields.values())]),
        getattr(torch, check.dtype),
    )
    if not (done := folder / "done").exists():
        spec = tiny_model(folder, family, head="lm", seed=0, **fields)
        if dtype != torch.float32:  # so that the oracle has the same weights
            Oracle(spec).model.to(dtype).save_pretrained(folder)
        done.touch()
    return replace(load_model_spec(ModelConfig(path=str(folder), dtype="float32"), Device())[0], dtype=dtype)
