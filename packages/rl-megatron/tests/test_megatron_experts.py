"""The grouped experts, in each form that checkpoints store them, against plain transformers."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.media import Naming, NoMedia
from rl_core.testing import Oracle, check_trainer, run_ranks, tiny_model
from rl_core.testing.lora import PeftOracle, with_trained_adapter
from rl_core.testing.mxfp4 import tiny_mxfp4_model
from rl_core.testing.oracle import assemble, assert_agree, copied
from rl_core.testing.training import LR, QUICK_SETTINGS, ProbeLoss, random_batch, replica_share
from rl_megatron import MegatronTrainerConfig

EP, ETP = {"expert_parallel": 2}, {"expert_tensor_parallel": 2}


def config_of(layout):
    return MegatronTrainerConfig(**QUICK_SETTINGS, **layout)


def restacked(tensors, storage):
    """Qwen3-MoE's tensors, with its four experts as Qwen3.5 or Qwen3-VL has them."""
    tensors = dict(tensors)
    for layer in [name.removesuffix("0.up_proj.weight") for name in tensors if "experts.0.up_" in name]:
        for stack, parts in {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.items():
            whole = torch.stack(
                [torch.cat([tensors.pop(f"{layer}{n}.{part}.weight") for part in parts]) for n in range(4)]
            )
            tensors[layer + stack] = whole.mT.contiguous() if storage == "transposed" else whole
    return tensors


class Restacked(Oracle):
    def __init__(self, spec, storage):
        super().__init__(spec)
        self._storage = storage

    def weights(self):
        return restacked(super().weights(), self._storage)

    def gradients(self):
        return restacked(super().gradients(), self._storage)


def stacked_model(folder, storage):
    """The model with stacked experts, and its oracle."""
    plain = tiny_model(folder / "plain", "qwen3_moe", moe_intermediate_size=48)
    spec = tiny_model(folder / storage, "qwen3_moe", moe_intermediate_size=48)
    tensors = restacked(load_file(plain.folder / "model.safetensors"), storage)
    save_file(tensors, spec.folder / "model.safetensors", {"format": "pt"})
    return replace(spec, media=NoMedia(naming=Naming(experts=storage))), Restacked(plain, storage)


@pytest.mark.parametrize(
    ("storage", "ranks", "layout"),
    [("stacked", 4, {**EP, **ETP}), ("transposed", 3, {})],  # three replicas' shards end within rows
)
def test_experts_that_are_stored_as_stacks(tmp_path, storage, ranks, layout):
    spec, oracle = stacked_model(tmp_path, storage)
    check_trainer(config_of(layout), spec, ranks, oracle=oracle)


def test_a_checkpoint_of_transposed_stacks_resumes_in_another_layout(tmp_path):
    spec, _ = stacked_model(tmp_path, "transposed")

    def run(layout, saving):
        trainer = config_of(layout).build(spec, Device())
        if saving:
            trainer.step(replica_share(random_batch(), trainer.topology), ProbeLoss(), lr=LR)
        (trainer.save if saving else trainer.load)(tmp_path / "saved")
        return copied(trainer.weights())

    saved = assemble(run_ranks(3, lambda: run({}, True)))
    assert_agree(assemble(run_ranks(2, lambda: run(ETP, False))), saved, 0)


def test_mxfp4_trains_with_each_expert_split(tmp_path):
    """Half of 96 inputs ends within a block."""
    packed, plain = tiny_mxfp4_model(tmp_path, intermediate_size=96, swiglu_limit=0.5)
    check_trainer(config_of(ETP), packed, 2, oracle=Oracle(plain))
    adapted = with_trained_adapter(tmp_path / "adapter", packed)
    check_trainer(config_of(ETP), adapted, 2, oracle=PeftOracle(replace(adapted, folder=plain.folder)))


def test_a_rank_whose_experts_get_no_token(tmp_path):
    spec = tiny_model(tmp_path, "gpt_oss", num_hidden_layers=1, num_local_experts=6)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["model.layers.0.mlp.router.bias"][2:] = -8
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    check_trainer(config_of(EP), spec, 2, oracle=(oracle := Oracle(spec)))
    used = oracle.model.model.layers[0].mlp.experts.down_proj.grad.flatten(1).any(1)
    assert used.tolist() == [True, True, False, False, False, False]


class Operations(TorchDispatchMode):
    """Counts the grouped products, and whatever makes a new tensor of `elements` or more."""

    def __init__(self, elements):
        super().__init__()
        self.seen, self._elements = Counter(), elements

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "grouped_mm" in str(func):
            self.seen["grouped"] += 1
        elif isinstance(result, torch.Tensor) and not func.is_view and result.numel() >= self._elements:
            self.seen[str(func)] += 1
        return result


@pytest.mark.parametrize(("width", "expected"), [(64, {"grouped": 4}), (60, {})])
def test_a_projection_is_one_product_and_no_pass_copies_the_weights(tmp_path, caplog, width, expected):
    spec = tiny_model(tmp_path, "qwen3_moe", num_experts=32, moe_intermediate_size=width)

    def run():
        trainer = MegatronTrainerConfig().build(spec, Device(), frozen=True)
        with Operations(32 * 32 * width) as operations:
            trainer.forward(random_batch((2,)))
        return operations.seen, "Experts run one by one" in caplog.text

    assert run_ranks(1, run) == [(expected, not expected)]


def test_experts_that_are_too_narrow_for_the_grouped_product(tmp_path):
    check_trainer(config_of(ETP), tiny_model(tmp_path, "gpt_oss", intermediate_size=24), 2)


class GroupedLinear(torch.nn.Module):
    """The parameters and the meaning of Transformer Engine's layer, which needs a GPU."""

    def __init__(self, experts, inputs, outputs, **unused):
        super().__init__()
        for number in range(experts):
            self.register_parameter(f"weight{number}", torch.nn.Parameter(torch.empty(outputs, inputs)))

    def forward(self, rows, counts):
        return torch.cat(list(map(torch.nn.functional.linear, rows.split(counts), self.parameters()))), None


@pytest.mark.parametrize("storage", [pytest.param("separate", marks=pytest.mark.thorough), "transposed"])
def test_megatrons_experts_for_transformer_engine_take_the_same_weights(tmp_path, monkeypatch, storage):
    from megatron.core.transformer.mlp import MLPSubmodules
    from megatron.core.transformer.moe.experts import TEGroupedMLP
    from megatron.core.transformer.spec_utils import ModuleSpec

    from rl_megatron.modules import classes, experts, stage

    theirs = ModuleSpec(TEGroupedMLP, submodules=MLPSubmodules(GroupedLinear, linear_fc2=GroupedLinear))
    monkeypatch.setattr(stage, "layer_classes", lambda *a: replace(classes.layer_classes(*a), experts=theirs))
    monkeypatch.delattr(experts, "GroupedExperts")
    separate = storage == "separate"
    spec, oracle = (tiny_model(tmp_path, "qwen3_moe"), None) if separate else stacked_model(tmp_path, storage)
    check_trainer(config_of(EP), spec, 2, oracle=oracle)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ascend": {"fused_swiglu": True}}, "fused_swiglu does not compute"),
        ({"megatron": {"bias_activation_fusion": True}}, "bias_activation_fusion does not compute"),
        ({"megatron": {"moe_grouped_gemm": True}}, "torch's grouped product"),
        ({"recompute": "selective", "megatron": {"recompute_modules": ["moe_act"]}}, "has moe_act"),
    ],
)
def test_kernels_that_are_not_for_gpt_oss_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        MegatronTrainerConfig(**settings).check(tiny_model(tmp_path, "gpt_oss"), 1, "npu")
