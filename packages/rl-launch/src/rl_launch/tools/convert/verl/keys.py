"""The keys of verl 0.2 to 0.9: how each is read, with verl's default, or why it is ignored.

A name that ends in `.*` is a mapping whose keys verl does not define, because it hands them to other code.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rl_launch.tools.convert.keys import (
    BUILT_IN,
    FROM_CONFIG,
    NO_FILTER,
    PACKED,
    RESUMING,
    Amount,
    Count,
    Ignored,
    KeyTable,
    Ranks,
    Used,
    Whole,
    changes,
    each,
    lacking,
    needless,
)

# A path may hold a placeholder for an environment variable. Other text makes a choice, and must be known.
_Path = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
_Text = Annotated[_Path, Field(pattern=r"^[^\x00]*$")]
_AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Texts = Annotated[list[_Text], _AS_LIST]
_Paths = Annotated[list[_Path], _AS_LIST]
_Share = Annotated[float, Field(ge=0, le=1)]
_Frequency = int | Literal["after_each_epoch"]
_Estimator = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "k1+", "k2+", "k3+", "kl+", "low_var_kl+"
]


def _under(prefix: str, table: KeyTable) -> KeyTable:
    return {f"{prefix}.{name}": entry for name, entry in table.items()}


_LOADING = "the driver reads the data files as they are"
_SIZES_NO_PASS = "it sizes no pass of this run"
_NO_KL = "this run has no such KL term"
_NO_TOOLS = "this run has no tools"
_NO_LORA = "this run's trainer takes no adapter from it"
_TRACING = "to trace a run, set profile.trace"
_FSDP_ONLY = "the built-in trainer shards with FSDP alone; trainer.backend: megatron has this parallelism"
_ONE_LAYOUT = "this model is laid out as the actor is, unless its own trainer section says otherwise"
_RAY = "DockRL starts or joins Ray itself; see cluster.address"
_OFFLOAD = "cluster.offload says what leaves the device"

_PROFILER = needless(
    """tool enable all_ranks ranks save_path discrete relocate_results finish_hook_cmd finish_hook_all_ranks
    finish_hook_ranks use_profile profile_ranks step_start step_end tool_config.*""",
    _TRACING,
)
_CHECKPOINT = needless("contents save_contents load_contents async_save strict mbridge_config.*", RESUMING)
_QAT = changes("enable", "quantisation-aware training is not supported") | needless(
    "mode group_size ignore_patterns activation_observer quantization_config_path", "it is for qat.enable"
)
_REPLAY: KeyTable = {
    "mode": Used(Literal["disabled", "R2", "R3"], "disabled", "only the actor replays routes"),
    **needless("record_file replay_file", "routes travel with each sample"),
}
_ENTROPY = needless(
    "entropy_from_logits_with_chunking entropy_from_logits_chunk_size entropy_checkpointing",
    "logits are always computed in chunks",
)
_ANY_ENGINE: KeyTable = {
    **each("param_offload grad_offload optimizer_offload", Used(bool, False, _OFFLOAD)),
    "dtype": Used(_Text, "bfloat16", "model.dtype holds for all roles"),
    "full_determinism": Used(bool, False, "cluster.deterministic holds for all roles"),
    **needless("seed", "all seeds follow from run.seed"),
    **needless("strategy forward_only use_torch_compile", BUILT_IN),
    **needless("use_remove_padding pad_to_length pad_to_length_bucket", PACKED),
    **_ENTROPY,
    **_under("qat", _QAT),
    **_under("router_replay", _REPLAY),
}

FSDP: KeyTable = {
    **_ANY_ENGINE,
    **each("offload_policy cpu_offload", Used(bool, False, _OFFLOAD)),
    **needless(
        """wrap_policy.min_num_params wrap_policy.transformer_layer_cls_to_wrap min_num_params offload_params
        reshard_after_forward forward_prefetch use_orig_params""",
        BUILT_IN,
    ),
    **needless(
        "model_dtype mixed_precision.param_dtype mixed_precision.reduce_dtype mixed_precision.buffer_dtype",
        "master weights are float32, and model.dtype sets the rest",
    ),
    **lacking("fsdp_size", "the weights are sharded over all workers", -1),
    **lacking("ulysses_sequence_parallel_size", _FSDP_ONLY, 1),
    **needless("turbo_config.*", "it is for FSDP Turbo, which is not used"),
}

OTHER_ENGINES: KeyTable = {  # VeOmni, TorchTitan and Automodel, which all shard with FSDP too
    **FSDP,
    **lacking(
        """ulysses_parallel_size expert_parallel_size tensor_parallel_size pipeline_parallel_size
        context_parallel_size tp_size pp_size cp_size ep_size""",
        _FSDP_ONLY,
        1,
    ),
    **needless(
        """activation_gpu_limit attn_implementation basic_modules causal_conv1d_implementation ckpt_manager
        chunk_gated_delta_rule_implementation cross_entropy_loss_implementation dsa_attention_implementation
        dsa_indexer_implementation enable_fsdp_offload enable_full_shard enable_reentrant init_device
        force_use_huggingface load_balancing_loss_implementation load_checkpoint_path mhc_implementation
        mixed_precision moe_implementation moe_load_balance_monitor_interval rms_norm_gated_implementation
        rms_norm_implementation rotary_pos_emb_implementation swiglu_mlp_implementation activation_checkpoint
        attn_type data_parallel_replicate_size data_parallel_shard_size data_parallel_size max_seq_len
        spmd_backend distributed_strategy dp_replicate_size sequence_parallel defer_fsdp_grad_sync
        activation_checkpointing enable_compile mp_param_dtype mp_reduce_dtype mp_output_dtype
        backend_config.* moe_config.*""",
        BUILT_IN,
    ),
    **changes("enable_fp8", "training is in bfloat16"),
}

_TRANSFORMER: KeyTable = {
    "recompute_granularity": Used(Literal["full", "selective"]),
    "recompute_method": Used(Literal["uniform", "block"], None, "it needs recompute_granularity: full"),
    "recompute_num_layers": Used(Count, None, "it needs recompute_granularity: full"),
    **needless("swiglu normalization multi_head_latent_attention", FROM_CONFIG),
    **needless("context_parallel_size sequence_parallel use_distributed_optimizer", "the layout says this"),
    **needless(
        """recompute_modules attention_backend apply_rope_fusion bias_activation_fusion bias_dropout_fusion
        masked_softmax_fusion persist_layer_norm gradient_accumulation_fusion deallocate_pipeline_outputs
        moe_grouped_gemm moe_permute_fusion moe_token_dispatcher_type moe_router_dtype moe_enable_deepep
        moe_shared_expert_overlap moe_flex_dispatcher_backend use_flash_attn use_fused_mhc use_naive_l2norm
        use_ascend_gdn use_triton_gdn apply_dsa_kernel_fusion context_parallel_algo cp_partition_mode
        cp_comm_type max_seqlen_per_dp_cp_rank sequence_packing_scheduler dsa_indexer_use_sparse_loss""",
        "the backend chooses its own kernels; trainer.megatron tunes some of them",
    ),
    **each("use_fused_rmsnorm use_fused_swiglu use_fused_rotary_pos_emb", Used(bool, False)),
    **lacking(
        """num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage pipeline_model_parallel_layout
        account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split""",
        "the layers are split evenly, unless trainer.stage_layers gives each stage's number",
    ),
    **changes(
        "moe_aux_loss_coeff moe_z_loss_coeff moe_router_load_balancing_type dsa_indexer_loss_coeff",
        "auxiliary losses are not supported: they would make the gradient depend on batching",
        "none",
    ),
    **changes("moe_router_bias_update_rate", "the routing bias is read from the weights and stays fixed"),
    **needless("moe_router_enable_expert_bias", FROM_CONFIG),
    **changes("fp8 fp8_recipe", "training is in bfloat16"),
}

MEGATRON: KeyTable = {
    **_ANY_ENGINE,
    # The short names are Megatron Lite's.
    **each(
        """tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size
        expert_model_parallel_size tp pp cp ep""",
        Used(Ranks, 1, _ONE_LAYOUT),
    ),
    **each(
        "virtual_pipeline_model_parallel_size expert_tensor_parallel_size vpp etp",
        Used(Ranks, None, "the layout has no use for it"),
    ),
    "use_distributed_optimizer": Used(bool, True),
    **_under("override_transformer_config", _TRANSFORMER),
    **needless("sequence_parallel", "it always comes with tensor parallelism"),
    **needless(
        """use_mbridge vanilla_mbridge use_dist_checkpointing dist_checkpointing_path
        dist_checkpointing_prefix dist_ckpt_optim_fully_reshardable
        distrib_optim_fully_reshardable_mem_efficient""",
        "the trainer reads the Hugging Face weights in model.path as they are",
    ),
    **needless("pad_bshd_to_minibatch_max max_seqlen_per_dp_cp_rank", PACKED),
    **needless("attention_backend_override impl_cfg.*", BUILT_IN),
    **lacking(
        """use_megatron_fsdp dynamic_context_parallel num_layers_per_virtual_pipeline_stage
        override_ddp_config.* override_mcore_model_config.*""",
        "the megatron backend has no such option; see its keys under trainer",
    ),
}

_SCHEDULES = "lr_scheduler_type warmup_style lr_scheduler lr_decay_style"
OPTIM: KeyTable = {
    "lr": Used(Amount, 1e-6),
    "weight_decay": Used(Amount, 0.01),
    "betas": Used(Annotated[list[Amount], Field(min_length=2, max_length=2)], [0.9, 0.999]),
    "eps": Used(Amount),
    **each("clip_grad grad_clip", Used(Amount, 1.0)),
    "lr_warmup_steps": Used(int, -1, "it asks for no warm-up"),
    **each("lr_warmup_steps_ratio warmup_steps_ratio", Used(_Share, 0.0, "it asks for no further warm-up")),
    **each(_SCHEDULES, Used(_Text, "constant")),
    **each("min_lr_ratio min_lr lr_min", Used(Amount, 0.0, "the learning rate does not decay")),
    "lr_decay_steps": Used(Count, None, "the learning rate does not decay"),
    **needless("total_training_steps", "verl replaces it with the run's length"),
    **needless("optimizer_impl zero_indexed_step use_checkpoint_opt_param_scheduler", BUILT_IN),
    **changes("optimizer name", "the optimiser is AdamW", "AdamW", "adam", "adamw", "FusedAdam"),
    **changes("num_cycles", "a cosine decay falls once", 0.5),
    **changes("lr_warmup_init lr_start init_lr_ratio", "the warm-up starts at zero"),
    **changes("lr_decay_ratio", "set trainer.decay_steps", 1.0),
    **changes("decay_type min_lr_factor", "set trainer.decay and trainer.min_lr"),
    **changes("weight_decay_incr_style wd_incr_style", "the weight decay is constant", "constant"),
    **needless("lr_wsd_decay_style lr_wsd_decay_steps", "it is for a WSD schedule"),
    **needless(
        """use_precision_aware_optimizer main_grads_dtype exp_avg_dtype exp_avg_sq_dtype master_weights
        master_weight_dtype store_param_remainders""",
        "master weights and Adam's moments are always float32",
    ),
    **needless(
        """muon_coefficient_type muon_extra_scale_factor muon_fp32_matmul_prec muon_match_adamw_update_rms
        muon_momentum muon_nesterov muon_num_ns_steps muon_scalar_optimizer muon_scale_mode muon_split_qkv
        muon_tp_mode use_layer_wise_distributed_optimizer""",
        "it is for Muon",
    ),
    **_under(
        "override_optimizer_config",
        {
            "eps": Used(Amount),
            "adam_eps": Used(Amount),
            **each("adam_beta1 adam_beta2", Used(Amount)),
            **needless("decoupled_weight_decay fused foreach fp8_recipe", BUILT_IN),
            **lacking(
                """optimizer_cpu_offload optimizer_offload_fraction offload_fraction
                overlap_cpu_optimizer_d2h_h2d use_precision_aware_optimizer main_grads_dtype exp_avg_dtype
                exp_avg_sq_dtype""",
                "the optimiser's state is float32, and on the device during an update",
            ),
        },
    ),
}
COSINE_OPTIM = OPTIM | each(_SCHEDULES, Used(_Text, "cosine"))
"""VeOmni's and Automodel's."""
FSDP_SFT_OPTIM = {
    **COSINE_OPTIM,
    "lr": Used(Amount, 1e-5),
    "betas": Used(list[Amount], [0.9, 0.95]),
    **each("lr_warmup_steps_ratio warmup_steps_ratio", Used(_Share, 0.1)),
}

_LORA: KeyTable = {
    "rank": Used(Whole, 0, _NO_LORA),
    "alpha": Used(Amount, 32, _NO_LORA),
    "type": Used(Literal["lora", "canonical_lora", "vlm_lora"], "lora", "each layer has its own factors"),
    "target_modules": Used(_Texts, ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"], _NO_LORA),
    "adapter_path": Used(_Text, None, _NO_LORA),
    **changes("exclude_modules", "name the Hugging Face modules in model.lora.exclude"),
    **changes("dropout", "an adapter has no dropout"),
    **needless("merge", "the engine always samples from the policy that is trained"),
    **needless("lora_A_init_method lora_B_init_method", "A and B start as in PEFT"),
    **needless("dropout_position a2a_experimental dtype", BUILT_IN),
    **needless(
        "freeze_vision_model freeze_vision_projection freeze_language_model",
        "model.freeze says which parts get no adapter",
    ),
}

MODEL: KeyTable = {
    **each("path partial_pretrain", Used(_Path)),
    **each("tokenizer_path hf_config_path", Used(_Text, None, "it is the model's own")),
    "trust_remote_code": Used(bool, False, "the backend takes the architectures that come with transformers"),
    "external_lib": Used(_Paths),
    "custom_chat_template": Used(_Path),
    "override_config.*": Used(Any, None, "only the actor's model is changed, by model.overrides"),
    "enable_gradient_checkpointing": Used(bool, True, "recompute_granularity says it"),
    "lora_rank": Used(Whole, 0, _NO_LORA),
    "lora_alpha": Used(Amount, 16, _NO_LORA),
    "target_modules": Used(_Text | list[_Text], "all-linear", _NO_LORA),
    "exclude_modules": Used(_Text | list[_Text], None, _NO_LORA),
    "lora_adapter_path": Used(_Path, None, _NO_LORA),
    **_under("lora", _LORA),
    **needless("use_remove_padding", PACKED),
    **needless("torch_dtype", "model.dtype: auto is bfloat16 where the hardware has it"),
    **needless(
        """use_shm use_liger use_fused_kernels fused_kernel_options.impl_backend tiled_mlp.num_shards strategy
        gradient_checkpointing_kwargs.activations_checkpoint_method input_tokenizer
        gradient_checkpointing_kwargs.activations_checkpoint_granularity
        gradient_checkpointing_kwargs.activations_checkpoint_num_layers""",
        BUILT_IN,
    ),
    **lacking(
        "enable_activation_offload tiled_mlp.enabled",
        "to save memory, see trainer.recompute and trainer.micro_batch_tokens",
    ),
    **each("mtp.enable mtp.enable_rollout", Used(bool, False, "no multi-token prediction head is loaded")),
    "mtp.num_speculative_tokens": Used(Count, 1, "nothing is drafted"),
    **changes("mtp.enable_train", "the layers for multi-token prediction are not trained"),
    **_under(
        "mtp",
        needless(
            """detach_encoder mtp_loss_scaling_factor speculative_algorithm speculative_num_steps method
            speculative_eagle_topk speculative_num_draft_tokens""",
            "no multi-token prediction head is loaded",
        ),
    ),
}

_ANY_ROLE: KeyTable = {
    "strategy": Used(_Text, None, "all roles use the actor's backend"),
    **needless("model_engine load_weight use_torch_compile use_fused_kernels nccl_timeout", BUILT_IN),
    **needless("use_remove_padding pad_to_length", PACKED),
    **needless("rollout_n", "it repeats rollout.n"),
    **needless("param_offload", _OFFLOAD),
    **lacking("ulysses_sequence_parallel_size", _FSDP_ONLY, 1),
    **_ENTROPY,
    **_under("profiler", _PROFILER),
    **_under("profile", _PROFILER),
    **_under("router_replay", _REPLAY),
}
_TRAINED_ROLE: KeyTable = {
    **_ANY_ROLE,
    "ppo_mini_batch_size": Used(Count, 256, "one update covers the whole step, which is the default"),
    "ppo_epochs": Used(Count, 1),
    "shuffle": Used(bool, False),
    "grad_clip": Used(Amount, 1.0, "optim.clip_grad says it"),
    "use_dynamic_bsz": Used(bool, False, PACKED),
    **each("ppo_micro_batch_size ppo_micro_batch_size_per_gpu", Used(Count, None, _SIZES_NO_PASS)),
    "ppo_max_token_len_per_gpu": Used(Count, 16384, _SIZES_NO_PASS),
    "loss_agg_mode": Used(
        Literal[
            "token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"
        ],
        "token-mean",
    ),
    "loss_scale_factor": Used(Count, None, "it is for seq-mean-token-sum-norm"),
    **needless("data_loader_seed", "all seeds follow from run.seed"),
    **_under("checkpoint", _CHECKPOINT),
}
_LOG_PROBS: KeyTable = {
    "log_prob_use_dynamic_bsz": Used(bool, None, PACKED),
    **each(
        "log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu log_prob_max_token_len_per_gpu",
        Used(Count, None, _SIZES_NO_PASS),
    ),
}
_OTHER_LOSS = "it is for another loss_mode"

ACTOR: KeyTable = {
    **_TRAINED_ROLE,
    "clip_ratio": Used(Amount, 0.2, "verl reads clip_ratio_low and clip_ratio_high in its place"),
    **each("clip_ratio_low clip_ratio_high", Used(Amount, 0.2)),
    "clip_ratio_c": Used(Amount, 3.0, "only the vanilla loss reads it"),
    "entropy_coeff": Used(float, 0.0),
    "use_kl_loss": Used(bool, False),
    "kl_loss_coef": Used(Amount, 0.001, _NO_KL),
    "kl_loss_type": Used(_Estimator, "low_var_kl", _NO_KL),
    "policy_loss.loss_mode": Used(_Text, "vanilla"),
    "freeze_vision_tower": Used(bool, False, "the model was taken to read only text"),
    "tis_imp_ratio_cap": Used(float, -1, "it asks for no importance weights"),
    **needless("tau_pos tau_neg", _OTHER_LOSS),
    **_under(
        "policy_loss",
        needless(
            "clip_cov_ratio clip_cov_lb clip_cov_ub kl_cov_ratio ppo_kl_coef dro_beta tau_pos tau_neg",
            _OTHER_LOSS,
        ),
    ),
    **needless("use_prefix_grouper", "a prompt is always computed once for all its samples"),
    **needless(
        "calculate_entropy calculate_sum_pi_squared sum_pi_squared_checkpointing use_rollout_log_probs",
        "a pass computes what the loss and the metrics need",
    ),
    **_under("qat", _QAT),
}

REFERENCE: KeyTable = _ANY_ROLE | _LOG_PROBS | {"model.path": Used(_Path, None, "it is the actor's")}

CRITIC: KeyTable = {
    **_TRAINED_ROLE,
    "enable": Used(bool, None, "the advantage says whether there is a critic"),
    "cliprange_value": Used(Amount, 0.5),
    "ppo_max_token_len_per_gpu": Used(Count, 32768, _SIZES_NO_PASS),
    **each(
        "forward_micro_batch_size forward_micro_batch_size_per_gpu forward_max_token_len_per_gpu",
        Used(Count, None, _SIZES_NO_PASS),
    ),
    **needless("kl_ctrl.type kl_ctrl.kl_coef", "verl accepts it and makes no use of it"),
}

_ENGINE_OPTION = "verl hands it to its engine; vLLM's own options go in rollout.engine_args"
_SERVING = "the engine runs in the workers' own processes"
_GREEDY = "evaluation during a run is greedy"

ROLLOUT: KeyTable = {
    **_LOG_PROBS,
    "name": Used(Literal["vllm", "sglang", "trtllm", "hf"], "vllm"),
    "n": Used(Count, 1),
    "temperature": Used(Amount, 1.0),
    "top_k": Used(int, -1, "it asks for nothing"),
    "top_p": Used(_Share, 1.0),
    "do_sample": Used(bool, True, "responses are always sampled"),
    **each("prompt_length response_length", Used(Count, None, "it repeats a length under data")),
    "tensor_model_parallel_size": Used(Ranks, 2),
    **each("pipeline_model_parallel_size expert_parallel_size", Used(Ranks, 1)),
    "gpu_memory_utilization": Used(_Share, 0.5),
    "enforce_eager": Used(bool, False),
    "free_cache_engine": Used(bool, True, _OFFLOAD),
    "max_num_batched_tokens": Used(Count, 8192),
    "max_num_seqs": Used(Count, 256),
    "max_model_len": Used(Count, None, "it is data.max_prompt_tokens plus rollout.max_new_tokens"),
    **each("enable_chunked_prefill enable_prefix_caching", Used(bool, True)),
    "quantization": Used(_Text),
    "enable_rollout_routing_replay": Used(bool, False, "router_replay.mode says it"),
    "nnodes": Used(Whole, 0, "the engine shares the actor's devices"),
    "n_gpus_per_node": Used(Count, None, "the engine shares the actor's devices"),
    "engine_kwargs.vllm.speculative_config.num_speculative_tokens": Used(Count),
    **lacking("engine_kwargs.vllm.* engine_kwargs.sglang.* engine_kwargs.trtllm.*", _ENGINE_OPTION),
    **lacking("engine_kwargs.swap_space engine_kwargs.attention_backend", _ENGINE_OPTION),
    "val_kwargs.n": Used(Count, 1, _GREEDY),
    "val_kwargs.temperature": Used(Amount, 0, _GREEDY),
    **needless("val_kwargs.top_k val_kwargs.top_p val_kwargs.do_sample", _GREEDY),
    **changes("ignore_eos", "a response ends at the end-of-sequence token"),
    **changes("use_fire_sampling over_sample_rate", "every sample is drawn in the same way, and kept"),
    **needless("data_parallel_size moe_tensor_parallel_size", "the workers are divided into replicas"),
    **needless("dtype", "the engine follows model.dtype"),
    **needless("seed full_determinism", "each sample's seed follows from run.seed"),
    **needless("calculate_log_probs logprobs_mode", "the log-probs of sampling are always kept"),
    **needless("limit_images", "data.media.max_images drops prompts with more"),
    **needless(
        """load_format layered_summon multi_stage_wake_up update_weights_bucket_megabytes
        layer_name_map.qkv_layer_name layer_name_map.gate_proj_layer_name checkpoint_engine.backend
        checkpoint_engine.update_weights_bucket_megabytes checkpoint_engine.custom_backend_module
        checkpoint_engine.engine_kwargs.*""",
        "DockRL has its own way of sending weights to the engine",
    ),
    **needless(
        """mode chat_scheduler skip_tokenizer_init disable_log_stats scheduling_policy cudagraph_capture_sizes
        standalone_gpu_memory_utilization quantization_config_file mtp qat agent.num_workers
        moe_load_balance_metrics_interval server.timeout server.max_attempts server.retry_delay
        server.max_connections server.max_start_wait_time sglang_engine_mode sglang_rollout_mode
        enable_sleep_mode""",
        _SERVING,
    ),
    **lacking("agent.custom_async_server.path prometheus.enable disaggregation.enabled", _SERVING),
    **needless("agent.custom_async_server.name prometheus.port prometheus.file", _SERVING),
    **needless("prometheus.served_model_name", _SERVING),
    **_under(
        "disaggregation",
        needless(
            """prefill_replicas decode_replicas decode_tensor_model_parallel_size transfer_backend
            bootstrap_port ib_device""",
            _SERVING,
        ),
    ),
    **_under(
        "trace",
        needless(
            "backend token2text project_name experiment_name max_samples_per_step_per_worker",
            "every sample is written to the run folder",
        ),
    ),
    **changes("skip_rollout skip.enable", "see run.save_rollouts and run.replay"),
    **needless("skip_dump_dir skip.action skip.dump_dir skip.max_dump_step", "it is for skipping rollouts"),
    **_under("profiler", _PROFILER),
    "multi_turn.enable": Used(bool, False, _NO_TOOLS),
    **each("multi_turn.tool_config_path multi_turn.function_tool_path", Used(_Path, None, _NO_TOOLS)),
    **each(
        "multi_turn.max_assistant_turns multi_turn.max_turns multi_turn.max_user_turns",
        Used(Whole, None, _NO_TOOLS),
    ),
    "multi_turn.max_parallel_calls": Used(Whole, 1, _NO_TOOLS),
    "multi_turn.max_tool_response_length": Used(Count, 256, _NO_TOOLS),
    "multi_turn.tool_response_truncate_side": Used(_Text, "middle", "a long result always loses its middle"),
    "multi_turn.format": Used(_Text, None, _NO_TOOLS),
    **changes(
        "multi_turn.interaction_config_path", "write the interaction as an agent.environment with step"
    ),
    **changes("multi_turn.completion_callback agent.agent_loop_config_path", "write it as an agent.program"),
    **needless(
        """multi_turn.use_inference_chat_template multi_turn.tokenization_sanity_check_mode
        multi_turn.enable_tokenization_sanity_check multi_turn.num_repeat_rollouts""",
        "an episode keeps the token ids that were sampled",
    ),
    "agent.default_agent_loop": Used(_Text, "single_turn_agent", _NO_TOOLS),
}

_ANY_DATA: KeyTable = {
    **each("train_files val_files", Used(_Paths)),
    "val_max_samples": Used(int, -1, "it asks for nothing"),
    "apply_chat_template_kwargs.*": Used(Any),
    **changes("train_max_samples", "all rows are trained on; give a smaller file, or set run.steps", -1),
    **changes("custom_cls.path", "no dataset class is run; write its rows to a file"),
    **needless("custom_cls.name use_shm", _LOADING),
    "truncation": Used(_Text, "error", "a prompt that is too long is dropped and counted"),
}

DATA: KeyTable = {
    **_ANY_DATA,
    "prompt_key": Used(_Text, "prompt"),
    **each("max_prompt_length max_response_length", Used(Count, 512)),
    "train_batch_size": Used(Count, 1024, "async_training says how many prompts a step has"),
    "gen_batch_size": Used(Count, None, NO_FILTER),
    "shuffle": Used(bool, True),
    "seed": Used(int),
    "filter_overlong_prompts": Used(bool, False, "a prompt that is too long is dropped and counted"),
    **each("image_key video_key audio_key", Used(_Text, None, "the columns of media are detected")),
    "mm_processor_kwargs.*": Used(Any),
    **changes("reward_fn_key", "rewards get the column data_source", "data_source"),
    **changes("tokenizer", "the model's own tokenizer is used"),
    **changes(
        "sampler.class_path datagen.path",
        "prompts are drawn in a seeded order; see data.skip_solved and weights",
    ),
    **needless(
        """val_batch_size return_raw_input_ids return_raw_chat return_full_prompt return_multi_modal_inputs
        dataloader_num_workers filter_overlong_prompts_workers validation_shuffle image_patch_size
        trust_remote_code sampler.class_name datagen.name""",
        _LOADING,
    ),
    **needless("tool_config_path function_tool_path", "it repeats a key under multi_turn"),
}

SFT_DATA: KeyTable = {
    **_ANY_DATA,
    "train_batch_size": Used(Count, 256),
    "max_length": Used(Count, 1024),
    "micro_batch_size": Used(Count, None, _SIZES_NO_PASS),
    "micro_batch_size_per_gpu": Used(Count, 4, _SIZES_NO_PASS),
    "max_token_len_per_gpu": Used(Count, 8192, _SIZES_NO_PASS),
    "use_dynamic_bsz": Used(bool, True, PACKED),
    "prompt_key": Used(_Texts, ["question"], "the rows are conversations"),
    "response_key": Used(_Texts, ["answer"], "the rows are conversations"),
    **each("prompt_dict_keys response_dict_keys", Used(_Texts, [], "the rows are conversations")),
    "multiturn.enable": Used(bool, False),
    **each("messages_key multiturn.messages_key", Used(_Text, "messages", "this column is detected")),
    "chat_template": Used(_Path),
    **changes("tools_key multiturn.tools_key", "the tools are read from the column tools", "tools"),
    **needless(
        "enable_thinking_key multiturn.enable_thinking_key",
        "a row's own template variables go in its column chat_template_kwargs",
    ),
    **changes("enable_thinking_default", "set data.chat_template_kwargs.enable_thinking", "none"),
    **needless("pad_mode balance_dp_token", PACKED),
    **needless("num_workers ignore_input_ids_mismatch", _LOADING),
}


ALGORITHM: KeyTable = {
    "adv_estimator": Used(_Text, "gae"),
    "norm_adv_by_std_in_grpo": Used(bool, True, "only GRPO reads it"),
    **each("gamma lam", Used(_Share, 1.0, "this advantage does not read it")),
    "use_kl_in_reward": Used(bool, False),
    "kl_penalty": Used(_Estimator, "kl", _NO_KL),
    "kl_ctrl.kl_coef": Used(Amount, 0.001, _NO_KL),
    "kl_ctrl.type": Used(Literal["fixed", "adaptive"], "fixed", "the KL coefficient is fixed"),
    "kl_ctrl.horizon": Used(Count, 10000, "the KL coefficient is fixed"),
    "kl_ctrl.target_kl": Used(Amount, 0.1, "the KL coefficient is fixed"),
    "filter_groups.enable": Used(bool, False, NO_FILTER),
    "filter_groups.metric": Used(_Text, "score", NO_FILTER),
    "filter_groups.max_num_gen_batches": Used(int, 0, NO_FILTER),
    **needless("filter_groups.max_inflight_gen_batches", "each round draws as many prompts as are needed"),
    **changes("use_pf_ppo", "samples are not drawn again by their reward"),
    **needless("pf_ppo.reweight_method pf_ppo.weight_pow", "it is for use_pf_ppo"),
    **needless("gdpo_reward_keys gdpo_reward_weights", "it is for GDPO"),
    **changes("rollout_is", "set algorithm.correction"),  # 0.6.0 alone has these here
    **needless(
        """rollout_is_threshold rollout_is_threshold_lower rollout_is_level rollout_is_mode
        rollout_is_veto_threshold""",
        "it is for rollout_is",
    ),
}

_NO_WEIGHTS = "there are no such importance weights"

CORRECTION: KeyTable = {
    "rollout_is": Used(Literal["token", "sequence"]),
    "rollout_is_threshold": Used(_Text, "2.0", _NO_WEIGHTS),
    "rollout_rs": Used(_Text),
    **each("rollout_rs_threshold rollout_rs_threshold_lower", Used(_Text, None, "nothing is rejected")),
    **changes("rollout_token_veto_threshold", "write it as a rule in algorithm.reject"),
    **changes("rollout_is_batch_normalize", "importance weights are not normalised"),
    **changes("bypass_mode", "the old log-probs are the trainer's, and algorithm.correction covers the gap"),
    **changes("loss_type use_policy_gradient", "the loss is the clipped one", "ppo_clip"),
}

_SANDBOX = "the code verifier has a local sandbox"
_NO_OVERLONG = "there is no overlong penalty"
_NO_REWARD_MODEL = "this run has no reward model"
_OVERLONG: KeyTable = {
    "enable": Used(bool, False, _NO_OVERLONG),
    "len": Used(Whole, 0, _NO_OVERLONG),
    "penalty_factor": Used(Amount, 0.0, _NO_OVERLONG),
    **needless("log", "every part of the reward is logged"),
}

REWARD: KeyTable = {
    **each(
        "reward_manager reward_manager.name",
        Used(_Text, "naive", "a function's signature says how it is called"),
    ),
    **changes(
        "reward_manager.module.path reward_loop_module_path",
        "write the reward manager as a function under rewards",
    ),
    **needless(
        """reward_manager.source reward_manager.module.name reward_loop_source reward_loop_class_name
        use_reward_loop launch_reward_fn_async""",
        "scoring always runs beside generation",
    ),
    "num_workers": Used(Count),
    **_under("overlong_buffer", _OVERLONG),
    **_under("reward_kwargs.overlong_buffer_cfg", _OVERLONG),
    "reward_kwargs.max_resp_len": Used(Count, None, "the overlong penalty ends at rollout.max_new_tokens"),
    "sandbox_fusion.url": Used(_Text, None, _SANDBOX),
    **needless("sandbox_fusion.max_concurrent sandbox_fusion.memory_limit_mb", _SANDBOX),
}

CUSTOM_REWARD: KeyTable = {
    "path": Used(_Path),
    "name": Used(_Text, "compute_score", "no file is named"),
    "reward_kwargs.*": Used(Any, None, "no file is named"),
}

_SCORER_ENGINE = "a reward model runs on the trainer's backend, and not on an engine"

REWARD_MODEL: KeyTable = {
    **_ANY_ROLE,
    "enable": Used(bool, False, _NO_REWARD_MODEL),
    **each("model_path model.path", Used(_Path, None, _NO_REWARD_MODEL)),
    "model.trust_remote_code": Used(bool, False, _NO_REWARD_MODEL),
    "enable_resource_pool": Used(bool, False, _NO_REWARD_MODEL),
    "n_gpus_per_node": Used(Whole, 8, "the reward model has no devices of its own"),
    "nnodes": Used(Whole, 0, "the reward model has no devices of its own"),
    "use_dynamic_bsz": Used(bool, None, PACKED),
    **each(
        "micro_batch_size micro_batch_size_per_gpu forward_max_token_len_per_gpu",
        Used(Count, None, _SIZES_NO_PASS),
    ),
    **needless("max_length", "a conversation that is too long for the reward model loses its start"),
    **needless(
        """model.input_tokenizer model.external_lib model.use_shm model.use_remove_padding
        model.use_fused_kernels model.override_config.*""",
        BUILT_IN,
    ),
    **_under("rollout", dict.fromkeys([*ROLLOUT, "engine_kwargs.*"], Ignored(_SCORER_ENGINE))),
}

_NO_PROJECT = "no tracker of this run has projects and names"

_ANY_TRAINER: KeyTable = {
    "total_epochs": Used(Count, 30, "total_training_steps says it"),
    "total_training_steps": Used(Count),
    "project_name": Used(_Text, "verl_examples", _NO_PROJECT),
    "experiment_name": Used(_Text, None, _NO_PROJECT),
    "logger": Used(_Texts, ["console", "wandb"], "metrics always go to the console and to metrics.jsonl"),
    **each("save_freq test_freq", Used(_Frequency, -1, "there is nothing to evaluate on")),
    "nnodes": Used(Count, 1),
    "n_gpus_per_node": Used(Count, 8),
    "device": Used(_Text, "cuda", "the device is detected"),
    "resume_mode": Used(_Text, "auto", RESUMING),
    **each("resume_from_path resume_path", Used(_Text, None, RESUMING)),
    **each("max_actor_ckpt_to_keep max_ckpt_to_keep", Used(Count)),
    "remove_previous_ckpt_in_save": Used(bool, False),
    **needless("default_local_dir", "run.dir takes its place, and holds another format"),
    **lacking("default_hdfs_dir", "run.copy_to copies a run to a URL"),
    **needless("balance_batch", PACKED),
    **needless("profile_interval", _TRACING),
}

TRAINER: KeyTable = {
    **_ANY_TRAINER,
    "critic_warmup": Used(Whole, 0, "this run has no critic"),
    "v1.trainer_mode": Used(Literal["sync", "colocate_async", "separate_async"], "sync"),
    "v1.sampler.max_off_policy_threshold": Used(Count, 8, "generation and training take turns"),
    **each("log_val_generations val_generations_to_log_to_wandb", Used(Whole, 0, "no tracker gets samples")),
    **changes("val_only", "train would train; run rl-launch eval on this config"),
    **changes("v1.sampler.custom_sampler.path", "groups are trained in the order in which they finish"),
    **needless("val_before_train", "with data.eval, a run is always evaluated at its start and its end"),
    **needless(
        "rollout_data_dir validation_data_dir dump_high_diff_dir dump_high_diff_tokens",
        "every sample is written to the run folder, and rl-launch report shows them",
    ),
    **needless("max_critic_ckpt_to_keep del_local_ckpt_after_load esi_redundant_time", RESUMING),
    **needless("ray_wait_register_center_timeout", _RAY),
    **needless("use_legacy_worker_impl use_v1", "it chooses between verl's own implementations"),
    **needless(
        "profile_steps npu_profile.options.* controller_nsight_options.* worker_nsight_options.*", _TRACING
    ),
    **_under(
        "v1",
        needless(
            """sync colocate_async.num_warmup_batches separate_async.num_warmup_batches
            separate_async.parameter_sync_step separate_async.hybrid_rollout.* sampler.max_off_policy_strategy
            sampler.sync_refill_failed_groups sampler.custom_sampler.name sampler.sampler_kwargs.*""",
            "rollout.max_staleness alone bounds how far generation runs ahead",
        ),
    ),
}

SFT_TRAINER: KeyTable = {
    **_ANY_TRAINER,
    "total_epochs": Used(Count, 4, "total_training_steps says it"),
    "project_name": Used(_Text, "gsm8k-sft", _NO_PROJECT),
    "n_gpus_per_node": Used(Count, 1, "torchrun's options say it"),
    "nnodes": Used(Count, 1, "torchrun's options say it"),
    "seed": Used(int, 1),
    **_under("checkpoint", _CHECKPOINT),
}

TORCHRUN: KeyTable = {"nnodes": Used(Count, 1), "nproc_per_node": Used(Count, 1)}

ASYNCHRONOUS: KeyTable = {
    "rollout.nnodes": Used(Count, 1),
    "rollout.n_gpus_per_node": Used(Count, 8),
    "rollout.total_rollout_steps": Used(Count, 100),
    "async_training.staleness_threshold": Used(Amount, 0.1),
    "async_training.trigger_parameter_sync_step": Used(Count, 4),
    "async_training.require_batches": Used(Count, 1),
    **each("rollout.test_freq", Used(int, -1, "trainer.test_freq says it")),
    **needless("rollout.n rollout.total_epochs", "the same key of another section says it"),
    **_under(
        "async_training",
        needless(
            """partial_rollout use_trainer_do_validate use_rollout_log_probs compute_prox_log_prob
            use_dynamic_resource_scheduling dynamic_schedule_policy dynamic_schedule_deactivate_ratio
            dynamic_schedule_enable_rebalance concurrent_samples_per_replica""",
            "responses always go on under new weights, and each role keeps its devices",
        ),
    ),
}

_NO_TEACHER = "this run has no teacher"

DISTILLATION: KeyTable = {
    "enabled": Used(bool, False, _NO_TEACHER),
    "nnodes": Used(Whole, 0, _NO_TEACHER),
    "n_gpus_per_node": Used(Whole, 8, _NO_TEACHER),
    "teacher_models.teacher_model.model_path": Used(_Path, None, _NO_TEACHER),
    "distillation_loss.use_task_rewards": Used(bool, True, _NO_TEACHER),
    "distillation_loss.distillation_loss_coef": Used(Amount, 1.0, "it needs a teacher and use_task_rewards"),
    **needless(
        """teacher_key teacher_models.teacher_model.key teacher_models.teacher_model.num_replicas
        teacher_models.teacher_model.inference.*""",
        "a teacher runs on the trainer's backend, and reads every sample",
    ),
    **_under(
        "distillation_loss",
        needless(
            """loss_mode topk loss_max_clamp log_prob_min_clamp use_policy_gradient policy_loss_mode
            clip_ratio clip_ratio_low clip_ratio_high""",
            "distill has one loss: the policy gradient of the reverse KL",
        ),
    ),
}

_HYDRA = needless("hydra.*", "it sets up Hydra itself")

TOP: KeyTable = {
    **_HYDRA,
    **each("model_engine actor@actor_rollout_ref.actor", Used(_Text)),
    **needless("actor_rollout_ref.hybrid_engine", "cluster.placement says which roles share devices"),
    **needless("actor_rollout_ref.nccl_timeout", "cluster.timeout_seconds bounds every wait"),
    **_under("actor_rollout_ref.profiler", _PROFILER),
    **_under(
        "global_profiler", _PROFILER | needless("profile_continuous_steps global_tool_config.*", _TRACING)
    ),
    **lacking("global_profiler.steps", _TRACING),
    **needless("ray_kwargs.ray_init.* ray_kwargs.timeline_json_file ray_init.num_cpus", _RAY),
    **needless("ray_init.timeline_json_file", _RAY),
    **lacking("ray_kwargs.ray_init.runtime_env.env_vars.*", "variables for the workers go in cluster.env"),
    **needless("transfer_queue.*", "the dock carries the samples between the stages"),
    **changes("skip.rollout.enable skip.rollout_tq.enable skip.async_rollout.enable", "see run.replay"),
    **{
        f"skip.{what}.{name}": Ignored("it is for skipping rollouts")
        for what in ("rollout", "rollout_tq", "async_rollout")
        for name in ("dump_dir", "steps", "action")
    },
    **{
        name: entry
        for name, entry in REWARD.items()
        if name.startswith(("reward_manager.", "sandbox_fusion."))
    },
}

SFT_TOP: KeyTable = {
    **_HYDRA,
    "engine": Used(_Text),
    **needless("optim model", "it chooses one of verl's groups of keys, as engine does"),
    **needless("use_remove_padding", PACKED),
    **lacking("ulysses_sequence_parallel_size", _FSDP_ONLY, 1),
    **_under("checkpoint", _CHECKPOINT),
    **_under("profiler", _PROFILER),
}

FSDP_SECTIONS = ("fsdp_config", "fsdp", "model.fsdp_config")
OTHER_SECTIONS = ("veomni", "torchtitan")
MEGATRON_SECTIONS = ("megatron", "engine", "mindspeed")
_ENGINES = {
    name: entry
    for sections, table in (
        (FSDP_SECTIONS, FSDP),
        (OTHER_SECTIONS, OTHER_ENGINES),
        (MEGATRON_SECTIONS, MEGATRON),
    )
    for section in sections
    for name, entry in _under(section, table).items()
}

RL_KEYS: KeyTable = {
    **TOP,
    **ASYNCHRONOUS,
    **_under("data", DATA),
    **_under("actor_rollout_ref.model", MODEL),
    **_under("actor_rollout_ref.actor", ACTOR | _ENGINES | _under("optim", OPTIM)),
    **_under("actor_rollout_ref.ref", REFERENCE | _ENGINES | _under("optim", OPTIM)),
    **_under("actor_rollout_ref.rollout", ROLLOUT),
    **_under("critic", CRITIC | _ENGINES | _under("optim", OPTIM) | _under("model", MODEL)),
    **_under("reward_model", REWARD | REWARD_MODEL | _ENGINES),
    **_under("reward", REWARD | _under("reward_model", REWARD_MODEL)),
    **_under("custom_reward_function", CUSTOM_REWARD),
    **_under("reward.custom_reward_function", CUSTOM_REWARD),
    **_under("algorithm", ALGORITHM | _under("rollout_correction", CORRECTION)),
    **_under("distillation", DISTILLATION),
    **_under("trainer", TRAINER),
}
"""Every key of an RL run, in full."""

SFT_KEYS: KeyTable = {
    **SFT_TOP,
    **_under("torchrun", TORCHRUN),
    **_under("data", SFT_DATA),
    **_under("model", MODEL | _under("fsdp_config", FSDP)),
    **_under("engine", OTHER_ENGINES | MEGATRON),
    **_under("optim", OPTIM),
    **_under("trainer", SFT_TRAINER),
}
