"""`trainer.ascend` on the CPU, with a plain implementation of each kernel's documented meaning."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch

from rl_core import adamw
from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.interfaces import Memory
from rl_core.testing import check_trainer, npu_kernels, run_ranks, tiny_model
from rl_core.testing.oracle import assemble, assert_agree, copied
from rl_core.testing.training import LR, QUICK_SETTINGS, ProbeLoss, random_batch, replica_share
from rl_megatron import MegatronTrainerConfig
from rl_megatron.config import AscendTrainerOptions

KERNELS = {"fused_rmsnorm": "npu_rms_norm", "fused_swiglu": "npu_swiglu", "fused_rotary": "npu_rotary_mul"}
EVERYTHING = dict.fromkeys(AscendTrainerOptions.model_fields, True)


class OnAnyDevice(MegatronTrainerConfig):
    def _check_device(self, device: str) -> None:
        pass


@pytest.fixture(autouse=True)
def kernels(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.setitem(sys.modules, "torch_npu", npu_kernels)
    monkeypatch.setattr(adamw, "PIECE_ELEMENTS", 700)
    yield
    sys.modules.pop("rl_megatron.modules.ascend", None)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("option", EVERYTHING)
def test_an_option_is_refused_on_another_device(tmp_path: Path, option: str, device: str) -> None:
    config, spec = MegatronTrainerConfig(ascend={option: True}), tiny_model(tmp_path)
    config.check(spec, 1, "npu")
    for use in (lambda: config.check(spec, 1, device), lambda: config.build(spec, Device(device))):
        with pytest.raises(InputError, match=f"trainer.ascend.{option} takes effect only on an npu"):
            use()


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3_moe", {"expert_parallel": 2}), ("deepseek_v3", {"tensor_parallel": 2}), ("glm4_moe", {})],
)
def test_the_options_change_no_gradient(tmp_path: Path, family: str, layout: dict[str, Any]) -> None:
    config = OnAnyDevice(**QUICK_SETTINGS, **layout, ascend=EVERYTHING)
    check_trainer(config, tiny_model(tmp_path, family=family), 2)


def test_gemma_takes_every_option_but_the_fused_swiglu(tmp_path: Path) -> None:
    spec = tiny_model(tmp_path, family="gemma3_text")
    with pytest.raises(InputError, match="fused_swiglu needs a model whose activation is silu"):
        MegatronTrainerConfig(ascend=EVERYTHING).check(spec, 1, "npu")
    check_trainer(OnAnyDevice(**QUICK_SETTINGS, ascend=EVERYTHING | {"fused_swiglu": False}), spec)


@pytest.mark.parametrize("option", KERNELS)
def test_an_option_reaches_every_layer_and_no_other_kernel(tmp_path: Path, option: str) -> None:
    spec = tiny_model(tmp_path, family="qwen3")

    def count() -> Counter[str]:
        calls: list[str] = []
        for name in KERNELS.values():
            kernel = getattr(npu_kernels, name)
            setattr(npu_kernels, name, lambda *a, f=kernel, **k: calls.append(f.__name__) or f(*a, **k))
        OnAnyDevice(ascend={option: True}).build(spec, Device(), frozen=True).forward(random_batch())
        return Counter(calls)

    layers = spec.hf_config().num_hidden_layers
    expected = {"fused_rmsnorm": 4 * layers + 1, "fused_swiglu": layers, "fused_rotary": 2 * layers}
    assert run_ranks(1, count) == [{KERNELS[option]: expected[option]}]


@pytest.mark.parametrize(
    ("option", "wrong"),
    [
        ("fused_rmsnorm", lambda kernel: lambda x, gamma, epsilon: kernel(x, gamma, 0.1)),
        ("fused_swiglu", lambda kernel: lambda x, dim: kernel(x.roll(x.shape[dim] // 2, dim), dim)),
        ("fused_rotary", lambda kernel: lambda x, cos, sin: kernel(x, cos, -sin)),
    ],
)
def test_a_kernel_of_another_meaning_is_seen(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, option: str, wrong: Callable[[Any], Any]
) -> None:
    monkeypatch.setattr(npu_kernels, KERNELS[option], wrong(getattr(npu_kernels, KERNELS[option])))
    with pytest.raises(AssertionError, match="logprobs is off by"):
        check_trainer(
            OnAnyDevice(**QUICK_SETTINGS, ascend={option: True}), tiny_model(tmp_path, family="qwen3_moe")
        )


def test_a_swapped_optimiser_frees_its_masters_resumes_and_changes_no_weight(tmp_path: Path) -> None:
    spec = replace(tiny_model(tmp_path / "model"), dtype=torch.bfloat16)

    def train(swapped: bool) -> Any:
        config = OnAnyDevice(**QUICK_SETTINGS, ascend={"swap_optimizer": swapped})
        trainer: Any = config.build(spec, Device())
        masters = trainer._optimizer._megatron.get_parameters()
        assert {master.untyped_storage().nbytes() == 0 for master in masters} == {swapped}
        for seed in range(3):
            trainer.step(replica_share(random_batch(seed=seed), trainer.topology), ProbeLoss(), lr=LR)
            trainer.offload(set(Memory))
            trainer.onload(set(Memory))
            if swapped and seed == 1:
                trainer.save(tmp_path / "saved")
                trainer = config.build(spec, Device())
                trainer.load(tmp_path / "saved")
        return copied(trainer.weights())

    swapped, plain = zip(*run_ranks(2, lambda: (train(True), train(False))), strict=True)
    assert_agree(assemble(swapped), assemble(plain), 0)
