import pytest
import torch
from pydantic import ValidationError

from rl_core import InputError
from rl_core.errors import warn_once
from rl_core.registry import rollout_config
from rl_core.testing import tiny_model
from rl_vllm import VllmRolloutConfig
from rl_vllm.arguments import engine_arguments


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3}
    return {
        "dense": tiny_model(tmp_path_factory.mktemp("dense"), **sizes),
        "experts": tiny_model(tmp_path_factory.mktemp("experts"), "qwen3_moe"),
        "dense layers": tiny_model(tmp_path_factory.mktemp("layers"), "qwen3_moe", mlp_only_layers=[0, 1]),
    }


def test_the_backend_is_registered():
    assert rollout_config("vllm") is VllmRolloutConfig


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel": 4, "expert_parallel": 2}, "multiple of tensor_parallel"),
        ({"pipeline_parallel": 2, "expert_parallel": 2}, "equal to tensor_parallel"),
        ({"pipeline_parallel": 2, "record_expert_loads": "loads"}, "pipeline_parallel"),
        ({"expert_map": "map.json"}, "expert_parallel above 1"),
        ({"max_batch_tokens": 100}, "at least max_sequences"),
        (
            {"pipeline_parallel": 2, "engine_args": {"async_scheduling": True}},
            "not work with pipeline_parallel",
        ),
        ({"expert_parallel": 2, "engine_args": {"async_scheduling": True}}, "not work with expert_parallel"),
        ({"temperature": 0.001}, "temperature"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        VllmRolloutConfig(**settings)


@pytest.mark.parametrize(
    ("model", "workers", "settings", "message"),
    [
        ("dense", 4, {"pipeline_parallel": 2, "tensor_parallel": 3}, "replicas of 6 workers"),
        ("dense", 4, {"tensor_parallel": 4}, "6 attention heads"),
        ("dense", 2, {"tensor_parallel": 2}, "3 key-value heads"),
        ("dense", 3, {"tensor_parallel": 3}, r"intermediate_size \(64\)"),
        ("dense", 3, {"pipeline_parallel": 3}, "exceeds 2 layers"),
        ("dense", 2, {"expert_parallel": 2}, "expert_parallel: the model has no experts"),
        ("dense", 1, {"record_expert_loads": "loads"}, "record_expert_loads: the model has no experts"),
        ("dense layers", 2, {"expert_parallel": 2}, "expert_parallel: the model has no experts"),
        ("dense layers", 1, {"record_expert_loads": "loads"}, "the model has no experts"),
        ("experts", 3, {"expert_parallel": 3}, "divide the 4 experts"),
        ("experts", 2, {"expert_parallel": 2, "expert_map": "absent.json"}, "absent.json is no expert map"),
        ("dense", 1, {"mode": "graph"}, "rollout.mode"),
        ("dense", 1, {"max_new_tokens": 512}, "512 positions"),
        ("dense", 1, {"engine_args": {"block_sise": 64}}, "did you mean block_size"),
        ("dense", 1, {"engine_args": {"block_size": "large"}}, "engine_args.block_size: .*integer"),
        ("dense", 1, {"engine_args": {"scheduling_policy": "lifo"}}, "engine_args.scheduling_policy"),
        ("dense", 1, {"engine_args": {"compilation_config": {"modes": 0}}}, "compilation_config.modes"),
        ("dense", 1, {"engine_args": {"data_parallel_size": 2}}, "use rollout.expert_parallel"),
        ("dense", 1, {"engine_args": {"logprobs_mode": "raw_logits"}}, "depends on its value"),
        ("dense", 1, {"engine_args": {"quantization": "fp8"}}, "use rollout.quantization"),
        ("dense", 1, {"engine_args": {"speculative_config": {}}}, "use rollout.draft_tokens"),
    ],
)
def test_what_cannot_run_is_refused_before_it_starts(models, model, workers, settings, message):
    with pytest.raises(InputError, match=message):
        VllmRolloutConfig(**{"max_new_tokens": 8, **settings}).check(models[model], workers, "cpu")


def test_a_whole_prompt_must_fit_a_step_without_chunks(models, build):
    with pytest.raises(InputError, match="max_batch_tokens must be at least 332"):
        build(models["dense"], max_prompt_tokens=300, chunked_prefill=False, max_batch_tokens=256)


def test_further_arguments_reach_vllm_beside_our_own(models, build):
    passed = {"block_size": 64, "compilation_config": {"cudagraph_num_of_warmups": 3}}
    config = build(models["dense"], max_prompt_tokens=20, engine_args=passed)._engine.llm.vllm_config
    assert (config.cache_config.block_size, config.model_config.max_model_len) == (64, 52)
    assert "none" in config.compilation_config.custom_ops


def test_the_memory_fraction_bounds_a_cpus_cache(models, build):
    with pytest.raises(InputError, match="memory_fraction leaves 0 bytes"):
        build(models["dense"], memory_fraction=1e-8)


@pytest.mark.parametrize(("mode", "eager"), [("auto", False), ("graph", False), ("eager", True)])
def test_an_accelerator_gets_graphs_sleep_and_the_expert_map(models, mode, eager):
    from vllm import EngineArgs

    passed = {"additional_config": {"enable_prefill_mc2": True}}
    config = VllmRolloutConfig(
        mode=mode, memory_fraction=0.7, expert_parallel=2, expert_map="map.json", engine_args=passed
    )
    arguments = EngineArgs(**engine_arguments(config, models["experts"], "npu", 16))
    assert (arguments.enforce_eager, arguments.enable_sleep_mode) == (eager, True)
    assert arguments.gpu_memory_utilization == 0.7
    given = arguments.additional_config
    assert (given["weight_nz_mode"], given["enable_prefill_mc2"]) == (0, True)
    assert given["eplb_config"]["expert_map_path"] == "map.json"


def on_a_gpu(spec, **settings):
    from vllm import EngineArgs

    return EngineArgs(**engine_arguments(VllmRolloutConfig(**settings), spec, "cuda", 16))


def test_a_gpu_keeps_flashinfers_all_reduce_off_beside_the_users_passes(models):
    passed = {"compilation_config": {"pass_config": {"eliminate_noops": False}}}
    passes = on_a_gpu(models["dense"], engine_args=passed).compilation_config.pass_config
    assert (passes.fuse_allreduce_rms, passes.eliminate_noops) == (False, False)


def test_in_deterministic_mode_a_gpu_times_no_kernels(models):
    assert "combo_kernels" not in on_a_gpu(models["dense"]).compilation_config.inductor_compile_config
    torch.use_deterministic_algorithms(True)
    try:
        inductor = on_a_gpu(models["dense"]).compilation_config.inductor_compile_config
    finally:
        torch.use_deterministic_algorithms(False)
    assert (inductor["combo_kernels"], inductor["benchmark_combo_kernel"]) == (False, False)


def test_a_gpu_schedules_ahead_or_says_why_not(models, caplog):
    warn_once.cache_clear()
    assert on_a_gpu(models["experts"], tensor_parallel=2).async_scheduling is None  # vLLM's default is on
    assert not caplog.messages
    for key in ("pipeline_parallel", "expert_parallel"):
        assert on_a_gpu(models["experts"], **{key: 2}).async_scheduling is False
        assert f"because of rollout.{key}" in caplog.messages[-1]


@pytest.mark.parametrize(
    ("device", "given", "fraction"),
    [("cuda", None, 0.85), ("npu", None, 0.85), ("cuda", 0.3, 0.3), ("cpu", None, None)],
)
def test_an_engine_takes_most_of_an_accelerator_that_it_has_alone(device, given, fraction):
    assert VllmRolloutConfig(memory_fraction=given).alone_on(device).memory_fraction == fraction
