"""Converts the rollout engine's settings."""

from rl_launch.tools.convert.keys import Heading
from rl_launch.tools.convert.mindspeed.source import MindSpeedRun
from rl_launch.tools.convert.output import ConvertedConfig

_ROLLOUT_KEYS = {
    "sampling_config.max_tokens": "rollout.max_new_tokens",
    "sampling_config.temperature": "rollout.temperature",
    "sampling_config.top_p": "rollout.top_p",
    "sampling_config.min_p": "rollout.min_p",
    "infer_tensor_parallel_size": "rollout.tensor_parallel",
    "infer_pipeline_parallel_size": "rollout.pipeline_parallel",
    "gpu_memory_utilization": "rollout.memory_fraction",
    "enable_prefix_caching": "rollout.prefix_caching",
    "max_num_seqs": "rollout.max_sequences",
    "offload_train_param": "cluster.offload.parameters",
    "offload_train_grad": "cluster.offload.gradients",
    "offload_train_optimizer": "cluster.offload.optimizer",
}


def translate_rollout(run: MindSpeedRun, target: ConvertedConfig) -> None:
    engine, rl = run.generate, run.rl
    target.put("rollout.backend", "vllm")
    target.copy(engine, **_ROLLOUT_KEYS)
    top_k = engine["sampling_config.top_k"]
    target.put("rollout.top_k", top_k if top_k > 0 else None, *engine.origin("sampling_config.top_k"))
    tokens = max(engine["max_num_batched_tokens"], engine["max_num_seqs"])
    target.put("rollout.max_batch_tokens", tokens, *engine.origin("max_num_batched_tokens"))
    graph = engine["torchair_graph"] or not engine["enforce_eager"]
    origins = engine.origin("enforce_eager", *filter(engine.has, ["torchair_graph"]))
    target.put("rollout.mode", "auto" if graph else "eager", *origins)
    if engine["max_model_len"] < run.sample_tokens:
        reason = "it cut responses to long prompts short; here each has all of rollout.max_new_tokens"
        target.skip(engine, "max_model_len", Heading.CHANGES, reason)
    if rl["partial_rollout_max_split"] > 1 and run.stage != "ray_ppo":
        target.copy(
            rl,
            partial_rollout_max_split="rollout.max_splits",
            require_max_age_all_finished="rollout.wait_for_oldest",
        )
        target.note_difference(
            "algorithm.correction: tokens sampled under older weights get importance weights"
        )
    _experts(run, target)


def _experts(run: MindSpeedRun, target: ConvertedConfig) -> None:
    engine = run.generate
    if engine["enable_expert_parallel"]:
        # MindSpeed-RL counts tensor-parallel groups, and DockRL counts workers.
        workers = engine["infer_expert_parallel_size"] * engine["infer_tensor_parallel_size"]
        origins = engine.origin("enable_expert_parallel", "infer_expert_parallel_size")
        target.put("rollout.expert_parallel", workers, *origins)
        if engine["expert_map_path"] and workers > 1:
            target.put_for_npu("rollout.expert_map", engine["expert_map_path"], engine, "expert_map_path")
            if target.npu:
                target.note_path("rollout.expert_map", "a relative path starts at the converted file")
    if engine["eplb_token_collects"]:
        origins = engine.origin("eplb_token_collects", "eplb_token_save_path")
        target.put("rollout.record_expert_loads", engine["eplb_token_save_path"], *origins)
