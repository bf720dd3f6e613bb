"""A program for `test_megatron_mindspeed.py`: the real MindSpeed under our trainer, on the CPU.

torch_npu cannot load without CANN, so an empty package stands in for it, and Megatron's CUDA calls are
adapted as for any CPU. All of MindSpeed's patches of Megatron and of torch are real.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import logging
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from rl_core.device import Device
from rl_core.testing import check_trainer, npu_kernels, run_ranks, tiny_model
from rl_core.testing.oracle import assemble, assert_agree, copied
from rl_core.testing.training import LR, TEST_SETTINGS, ProbeLoss, random_batch, replica_share
from rl_megatron import MegatronTrainerConfig, devices
from rl_megatron.config import AscendTrainerOptions

EVERYTHING = {"ascend": dict.fromkeys(AscendTrainerOptions.model_fields, True)}
LAYOUTS = [
    ("llama", 1, {}),
    ("qwen2", 2, {"distributed_optimizer": False, "overlap_grad_reduce": False}),
    ("qwen3", 4, {"tensor_parallel": 2, "pipeline_parallel": 2, "recompute": "full"}),
    ("llama", 2, {"pipeline_parallel": 2, "virtual_stages": 2, "stage_layers": (0, 1, 1, 0)}),
    ("llama", 2, {"context_parallel": 2}),
    ("llama", 2, {"context_parallel": 2, "context_split": "ulysses", "recompute": "selective"}),
    ("qwen3", 2, {"context_parallel": 2, "context_split": "ring", **EVERYTHING}),
    ("qwen3_moe", 4, {"expert_parallel": 2}),
    ("deepseek_v3", 2, {"tensor_parallel": 2, "expert_parallel": 2, **EVERYTHING}),
    ("gemma3_text", 2, {"tensor_parallel": 2}),
    ("glm4_moe", 2, {"expert_parallel": 2, **EVERYTHING}),
    ("gpt_oss", 2, {"tensor_parallel": 2, "expert_tensor_parallel": 2}),
]


class EmptyTorchNpu(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        wanted = name.partition(".")[0] in ("torch_npu", "torchair", "acl")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if wanted else None

    def exec_module(self, module):
        def anything(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.MagicMock(name=name)

        kernels = {name: value for name, value in vars(npu_kernels).items() if name.startswith("npu_")}
        vars(module).update(kernels, __getattr__=anything, __file__=__file__, unsupported_dtype=[])


class OnAnyDevice(MegatronTrainerConfig):
    def _check_device(self, device):
        pass


def start() -> None:
    sys.meta_path.append(EmptyTorchNpu())
    torch.npu = mock.MagicMock(current_device=lambda: "cpu")
    sys.argv[1:] = ["--optimization-level", "of another program"]
    before = torch.compile, dist.all_reduce, torch.Tensor.view, list(logging.getLogger().handlers)
    importlib.import_module("transformers")
    with mock.patch.object(logging.Logger, "handle") as logged:
        devices.import_megatron("npu")
    assert not [call for call in logged.call_args_list if call.args[0].name.startswith("transformers")]
    assert (torch.compile, dist.all_reduce, torch.Tensor.view, logging.getLogger().handlers) == before
    assert importlib.util.find_spec("flash_attn") is None
    devices.prepare("cpu")
    assert sys.modules["megatron.core.optimizer"].Adam.__module__.startswith("mindspeed.")
    importlib.import_module("rl_megatron.trainer")


def resumes(folder: Path) -> None:
    """MindSpeed's AdamW counts its steps in another place than torch's."""
    spec, config = tiny_model(folder / "model"), MegatronTrainerConfig(**TEST_SETTINGS)

    def train(resuming):
        trainer = config.build(spec, Device())
        for seed in range(3):
            trainer.step(replica_share(random_batch(seed=seed), trainer.topology), ProbeLoss(), lr=LR)
            if resuming and seed == 1:
                trainer.save(folder / "saved")
                trainer = config.build(spec, Device())
                trainer.load(folder / "saved")
        return copied(trainer.weights())

    assert_agree(*(assemble(run_ranks(2, partial(train, resuming))) for resuming in (True, False)), 0)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    start()
    for number, (family, ranks, layout) in enumerate(LAYOUTS):
        print(family, layout, flush=True)
        check_trainer(OnAnyDevice(**TEST_SETTINGS, **layout), tiny_model(folder / str(number), family), ranks)
    resumes(folder)
