"""What an NPU's engine is given, and what is refused. The engine itself needs the device."""

import sys
from importlib.machinery import ModuleSpec

import pytest
import torch
from pydantic import ValidationError
from torch import nn

from rl_core import InputError
from rl_core.device import Device
from rl_core.sizing import Workload
from rl_core.testing import tiny_model
from rl_vllm import VllmRolloutConfig, ascend
from rl_vllm.arguments import engine_arguments
from rl_vllm.config import AscendRolloutOptions

OPTIONS = {
    "capture": {"capture": "decode"},
    "capture_sizes": {"capture_sizes": [8, 2]},
    "npugraph_ex": {"capture": "decode", "npugraph_ex": True},
    "balance_scheduling": {"balance_scheduling": True},
    "cpu_binding": {"cpu_binding": True},
}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("experts"), "qwen3_moe")


@pytest.mark.parametrize("option", AscendRolloutOptions.model_fields)
def test_an_option_changes_an_npus_arguments_and_is_refused_elsewhere(spec, option):
    config = VllmRolloutConfig(max_new_tokens=8, expert_parallel=2, ascend=OPTIONS[option])
    others = {name: value for name, value in OPTIONS[option].items() if name != option}
    without = VllmRolloutConfig(expert_parallel=2, ascend=others)
    config.check(spec, 2, "npu")
    assert ascend.engine_arguments(config) != ascend.engine_arguments(without)
    for device in ("cpu", "cuda"):
        with pytest.raises(InputError, match=r"rollout\.ascend\.\w+ takes effect only on an npu"):
            config.check(spec, 2, device)


def test_vllm_understands_the_graph_settings(spec):
    from vllm import EngineArgs
    from vllm.config import CUDAGraphMode

    config = VllmRolloutConfig(ascend={"capture": "decode", "capture_sizes": [8, 2]})
    graphs = EngineArgs(**engine_arguments(config, spec, "npu", 16)).compilation_config
    assert (graphs.cudagraph_mode, graphs.cudagraph_capture_sizes) == (CUDAGraphMode.FULL_DECODE_ONLY, [2, 8])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "eager", "ascend": {"capture": "decode"}}, "no effect with mode: eager"),
        ({"ascend": {"npugraph_ex": True}}, "only with ascend.capture: decode"),
        ({"ascend": {"capture": "decode", "capture_sizes": [257]}}, "no batch exceeds max_sequences"),
        ({"ascend": {"balance_scheduling": True}}, "expert_parallel above tensor_parallel"),
    ],
)
def test_an_option_without_effect_is_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        VllmRolloutConfig(**settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pipeline_parallel": 2}, "no pipeline stages"),
        ({"expert_parallel": 2, "expert_map": "map.txt"}, "must end in .json"),
        (
            {"engine_args": {"additional_config": {"weight_nz_mode": 2}}},
            "config.weight_nz_mode cannot be set",
        ),
        ({"engine_args": {"compilation_config": {"cudagraph_mode": "FULL"}}}, "cudagraph_mode cannot be set"),
    ],
)
def test_what_vllm_ascend_cannot_do_is_refused(spec, settings, message):
    with pytest.raises(InputError, match=message):
        VllmRolloutConfig(max_new_tokens=8, **settings).check(spec, 2, "npu")


def test_a_worker_learns_what_keeps_vllm_from_an_npu_before_it_builds_a_trainer(tmp_path, monkeypatch):
    config = VllmRolloutConfig()
    monkeypatch.setitem(sys.modules, "vllm_ascend", None)
    with pytest.raises(InputError, match="needs vllm-ascend"):
        config.check_device(Device("npu"))
    monkeypatch.setattr(ascend, "find_spec", lambda name: ModuleSpec(name, None, origin=str(tmp_path)))
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    with pytest.raises(InputError, match="expandable_segments"):
        config.check_device(Device("npu"))


def test_an_engine_needs_vllm_to_have_taken_the_npu(spec):
    from rl_vllm.engine import Engine

    with pytest.raises(InputError, match="did not load vllm-ascend"):
        Engine(VllmRolloutConfig(), spec, Device("npu"), 16)


def test_a_build_for_another_generation_is_refused(tmp_path):
    (tmp_path / "_build_info.py").write_text("__device_type__ = 'A2'\n")
    ascend.check_build(tmp_path, 223)
    with pytest.raises(InputError, match="built for Atlas A2, but this NPU is Atlas A3"):
        ascend.check_build(tmp_path, 253)


@pytest.mark.parametrize(("family", "level"), [("qwen2", 2), ("qwen3_moe", 1), ("deepseek_v3", 1)])
def test_a_dense_model_sleeps_without_a_copy_on_the_host(tmp_path, family, level):
    spec = tiny_model(tmp_path, family)
    (rank,) = VllmRolloutConfig(max_new_tokens=8).footprint(spec, Workload(1, "npu", 8, 8, 1, 1)).ranks
    assert rank.host == (rank.parameters if level == 1 else 0)
    assert ascend.sleep_level(spec.text_config()) == level


def test_parameters_that_are_swapped_on_waking_are_put_back():
    model = nn.Sequential(nn.Linear(2, 3))
    weight = model[0].weight
    with ascend.same_parameters(model):
        model[0].weight = nn.Parameter(torch.zeros(2, 3))
    assert model[0].weight is weight


def test_loads_are_shared_after_each_step_of_a_real_engine(spec, build):
    llm, groups = build(spec)._engine.llm, []
    llm.engine_core.engine_core.scheduler.balance_gather = groups.append  # vllm-ascend's scheduler has it
    ascend.share_loads(llm)
    assert (llm.step(), llm.step(), groups) == ([], [], [llm.dp_group] * 2)
