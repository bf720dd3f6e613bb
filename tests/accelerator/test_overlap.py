"""The Megatron trainer's overlapped collectives on two devices, against plain transformers."""

from importlib.util import find_spec

import pytest
import torch

from rl_launch.tools.doctor.records import BackendLayout, Check, Invariant
from rl_launch.tools.doctor.runner import run_checks


def test_each_overlap_gives_the_same_gradient(device):
    if device.kind != "cpu" and torch.get_device_module(device.kind).device_count() < 2:
        pytest.skip(f"torch finds no second {device.kind} device")
    axes = {"overlap_param_gather": "context_parallel"}
    if device.kind == "cuda" and device.has_bfloat16 and find_spec("transformer_engine"):
        axes["tp_comm_overlap"] = "tensor_parallel"
    dtype = "bfloat16" if device.kind != "cpu" and device.has_bfloat16 else "float32"
    layouts = [BackendLayout("megatron", (axis,), name) for name, axis in axes.items()]
    checks = [Check(Invariant.GRADIENT, device.kind, dtype, 2, layout) for layout in layouts]
    for check, result in run_checks(checks, 200):
        assert result.status == "passed", f"{check}: {result.summary}\n{result.details}"
