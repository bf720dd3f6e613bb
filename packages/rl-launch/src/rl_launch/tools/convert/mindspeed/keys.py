"""Every key that MindSpeed-RL's config classes take: how it is read, or why it is ignored."""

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
    KeyTable,
    Ranks,
    Text,
    Used,
    Whole,
    changes,
    each,
    lacking,
    needless,
)


def _split(value: Any) -> Any:
    return str(value).split(",") if isinstance(value, str | int) else value


_Numbers = Annotated[list[Whole], BeforeValidator(_split)]


_UNREAD = "MindSpeed-RL accepts it and makes no use of it"
_PARTS = "no part of the run is laid out this way"

MEGATRON: KeyTable = {
    "model": Used(Text, None, "it names the entry with the model's dimensions"),
    "stage": Used(Text),
    "tokenizer_name_or_path": Used(Text),
    "data_path": Used(Text),
    "split": Used(Annotated[list[Amount], BeforeValidator(_split)], [], "all of data.train is trained on"),
    "load": Used(Text, None, "its role starts from model.path"),
    "global_batch_size": Used(Count),
    "seq_length": Used(Count, None, "data.max_prompt_tokens bounds prompts"),
    "train_iters": Used(Count),
    "save_interval": Used(Whole, 0),
    "seed": Used(int, 1234),
    "no_shuffle": Used(bool, False),
    "bf16": Used(bool, True),
    "npu_deterministic": Used(bool, False),
    "micro_batch_size": Used(Count, 1, "a budget in tokens sizes these micro-batches"),
    "lr": Used(Amount),
    "lr_decay_style": Used(Text, "linear"),
    "min_lr": Used(Amount, 0.0, "the learning rate does not decay"),
    "lr_warmup_fraction": Used(Annotated[float, Field(ge=0, lt=1)], 0.0, "there is no warm-up"),
    "weight_decay": Used(Amount, 0.01),
    "clip_grad": Used(Amount, 1.0),
    "adam_beta1": Used(Amount, 0.9),
    "adam_beta2": Used(Amount, 0.999),
    **each("attention_dropout hidden_dropout", Used(Amount, 0.1, "dropout is always off")),
    **each("tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size", Used(Ranks, 1)),
    "expert_model_parallel_size": Used(Ranks, 1),
    "context_parallel_algo": Used(Literal["ulysses_cp_algo", "megatron_cp_algo"], "ulysses_cp_algo"),
    "num_layers_per_virtual_pipeline_stage": Used(Count),
    "num_layer_list": Used(_Numbers, None, "the layers are split as evenly as can be"),
    "noop_layers": Used(_Numbers, [], "the layers are split as evenly as can be"),
    "num_layers": Used(Ranks, None, FROM_CONFIG),
    **each("num_experts q_lora_rank kv_lora_rank", Used(Count, None, FROM_CONFIG)),
    "moe_aux_loss_coeff": Used(Amount, 0.001, "there is no auxiliary loss"),
    "moe_router_load_balancing_type": Used(Text, "aux_loss", "there is no auxiliary loss"),
    "recompute_granularity": Used(Literal["full", "selective"]),
    "recompute_method": Used(Literal["uniform", "block"], "uniform"),
    "recompute_num_layers": Used(Count, 1),
    **each(
        """moe_tp_extend_ep use_distributed_optimizer overlap_grad_reduce use_tp_pp_dp_mapping swap_optimizer
        use_fused_rmsnorm use_fused_swiglu use_fused_rotary_pos_emb""",
        Used(bool, False),
    ),
    "ddp_bucket_size": Used(Count),
    "overlap_param_gather": Used(bool, False, "it needs use_distributed_optimizer and overlap_grad_reduce"),
    "tp_comm_overlap": Used(bool, False, "it is for the updates of a role with tensor parallelism"),
    **needless(
        """hidden_size ffn_hidden_size num_attention_heads kv_channels group_query_attention num_query_groups
        untie_embeddings_and_output_weights max_position_embeddings padded_vocab_size add_qkv_bias
        disable_bias_linear attention_bias position_embedding_type use_rotary_position_embeddings rotary_base
        normalization norm_epsilon swiglu rope_scaling_type rope_scaling_factor low_freq_factor
        high_freq_factor original_max_position_embeddings beta_fast beta_slow rope_scaling_mscale
        rope_scaling_mscale_all_dim rope_scaling_original_max_position_embeddings multi_latent_attention
        qk_pos_emb_head_dim qk_head_dim v_head_dim qk_layernorm first_k_dense_replace
        moe_layer_freq moe_router_topk n_shared_experts moe_ffn_hidden_size moe_router_num_groups
        moe_router_group_topk moe_router_topk_scaling_factor norm_topk_prob moe_router_score_function spec
        mm_model""",
        FROM_CONFIG,
    ),
    **needless(
        """use_mcore_models transformer_impl use_flash_attn shape_order no_bias_dropout_fusion
        no_masked_softmax_fusion attention_softmax_in_fp32 no_gradient_accumulation_fusion
        moe_token_dispatcher_type make_vocab_size_divisible_by accumulate_allreduce_grads_in_fp32""",
        BUILT_IN,
    ),
    **needless(
        """variable_seq_lengths no_pad_to_seq_lengths pad_to_multiple_of reset_position_ids
        reset_attention_mask attention_mask_type tokenizer_padding_side""",
        PACKED,
    ),
    **needless(
        """save finetune pretrained_checkpoint no_load_optim no_load_rng no_save_optim no_save_rng
        load_checkpoint_loosely""",
        RESUMING,
    ),
    **needless(
        """dataset_additional_keys is_instruction_dataset is_pairwise_dataset dataloader_type num_workers
        full_shuffle_instruction_dataset""",
        "the driver reads the data files as they are, and finds their columns",
    ),
    **needless("tokenizer_type tokenizer_not_use_fast vocab_extra_ids", "the model's tokenizer is used"),
    **needless("eval_iters eval_interval", "for evaluation, set data.eval and run.eval_every"),
    **needless("log_interval log_throughput", "every step is logged, with its throughput"),
    **needless("do_sample use_kv_cache algorithm skip_train", "it is for Megatron's own training loop"),
    "dpo_loss_type": Used(Literal["sigmoid", "ipo"], "sigmoid", "only stage dpo reads it"),
    "ref_model": Used(str, "", "the reference is the model that training starts from"),
    **needless("refer_model_iter", "the reference never changes"),
    **needless("sequence_parallel", "it always comes with tensor parallelism"),
    **needless("distributed_backend", "the device decides it"),
    **needless("no_shared_storage", "run.dir must be on a file system that all nodes share"),
    **needless("init_method_std", "no weight starts at random"),
    **needless("initial_loss_scale", "bfloat16 needs no loss scaling"),
    **needless("no_check_for_nan_in_loss_and_grad", "an update that is not finite is always skipped"),
    **lacking(
        """moe_grouped_gemm moe_permutation_async_comm moe_alltoall_overlap_comm
        use_fused_moe_token_permute_and_unpermute gemm_gradient_accumulation_fusion""",
        "MindSpeed's fused and overlapped expert kernels are not used",
    ),
    **lacking(
        """use_ascend_coc coc_mode coc_parallel_num coc_fused_kernel use_cp_send_recv_overlap
        use_fused_ring_attention_update lora_fusion""",
        "this fused or overlapped kernel of MindSpeed's is not used",
    ),
    **lacking(
        "reuse_fp32_param recompute_activation_function swap_attention",
        "to save memory, see trainer.recompute and trainer.micro_batch_tokens",
    ),
    **lacking("enable_high_availability", "after a failure, the same command resumes the run"),
    **changes("ai_framework", "MindSpore is not supported: the run uses PyTorch"),
    **changes("optimizer", "the optimiser is AdamW", "adam"),
    **changes("seq_aux", "the MoE auxiliary loss is not supported"),
    **changes("moe_router_enable_expert_bias", "the routing bias is read from the weights and stays fixed"),
    **changes("prompt_type prompt_type_path", "set data.chat_template, data.system_prompt or data.suffix"),
    "lora_target_modules": Used(list[Text], [], "it names no module, or its role is not trained"),
    "lora_r": Used(Count, 8, "no adapter is trained"),
    "lora_alpha": Used(Annotated[float, Field(gt=0)], 16, "no adapter is trained"),
    **needless("lora_ckpt_filter", "the checkpoints of a LoRA run never hold the base model"),
    # From releases 2.0 to 2.3.
    **needless(
        """moe_intermediate_size multi_head_latent_attention n_group topk_group routed_scaling_factor
        qk_nope_head_dim qk_rope_head_dim rope_scaling_beta_fast rope_scaling_beta_slow""",
        FROM_CONFIG,
    ),
    **needless("cp_attention_mask_type variable_seq_length", PACKED),
    **changes("use_deter_comp", "set cluster.deterministic"),
}

_NO_KL = "this run has no KL term"
_NO_TOOLS = "this run has no tools"
_DOCK = "the dock and the driver settle how samples reach each stage"

RL: KeyTable = {
    **{
        f"{role}_resource.num_npus": Used(Count, None, _PARTS)
        for role in ("actor", "reference", "reward", "critic", "vit")
    },
    "use_integrated_worker": Used(bool, True, "roles without a placement take turns on the actor's workers"),
    "integrated_mode_config.ref_model_load_path": Used(Text, None, _NO_KL),
    "hccl_buffersize": Used(Count, 256),
    "n_samples_per_prompt": Used(Count, 1),
    "mini_batch_size": Used(Count, 1, "one update covers the whole step, which is the default"),
    "max_prompt_length": Used(Count, 512),
    "epochs": Used(Count, 1),
    "shuffle_mini_batch": Used(bool, False),
    "adv_estimator": Used(Literal["group_norm", "gae"], "group_norm"),
    "gamma": Used(Amount, 1.0, "only GAE reads it"),
    "lam": Used(Amount, 0.95, "only GAE reads it"),
    "cliprange_value": Used(Amount, 0.5, "this run has no critic"),
    "clip_ratio": Used(Amount, 0.2, "clip_ratio_low and clip_ratio_high replace it"),
    "clip_higher_enable": Used(bool, False, "only DAPO reads it"),
    **each("clip_ratio_low clip_ratio_high", Used(Amount, 0.1, "it needs DAPO and clip_higher_enable")),
    "token_level_loss": Used(bool, True, "only DAPO reads it"),
    "entropy_coeff": Used(float, 0.0),
    "init_kl_coef": Used(Amount, 0.01, _NO_KL),
    "kl_penalty": Used(Literal["kl", "abs", "mse", "low_var_kl"], "low_var_kl", _NO_KL),
    "use_kl_in_reward": Used(bool, False, "only PPO reads it"),
    "kl_ctrl_type": Used(Literal["fixed", "adaptive"], "fixed", "the KL coefficient is fixed"),
    "kl_target": Used(Amount, 100.0, "the KL coefficient is fixed"),
    "kl_horizon": Used(Count, 1000, "the KL coefficient is fixed"),
    "rule_reward": Used(bool, True, "the list under rewards says it"),
    "verifier_function": Used(list[Text], ["base_acc"]),
    "verifier_weight": Used(list[float], [1.0]),
    "verifier_parallel": Used(Count, 1),
    "verifier_timeout": Used(Amount, 30),
    "overlong_buffer_enable": Used(bool, False),
    "overlong_buffer": Used(Whole, 0, "there is no overlong penalty"),
    "overlong_buffer_penalty_factor": Used(Amount, 1.0, "there is no overlong penalty"),
    "filter_groups_enable": Used(bool, False, "only DAPO reads it"),
    "filter_groups_metric": Used(Text, "acc", NO_FILTER),
    "filter_groups_max_batches": Used(int, 1, NO_FILTER),
    "filter_groups_train_batch_size": Used(Count, 1, NO_FILTER),
    "partial_rollout_max_split": Used(Count, 1, "responses are generated in one piece"),
    "require_max_age_all_finished": Used(bool, True, "responses are generated in one piece"),
    "use_dynamic_bsz": Used(bool, False, PACKED),
    **each(
        """max_packing_token_size ref_max_packing_token_size actor_max_packing_token_size
        update_max_packing_token_size""",
        Used(Count, 4096, "it sizes no pass of this run"),
    ),
    **each(
        "actor_forward_micro_batch_size ref_forward_micro_batch_size vit_forward_micro_batch_size",
        Used(Count, None, "it sizes no pass of this run"),
    ),
    **each(
        "reward_dispatch_size ref_dispatch_size actor_logprob_dispatch_size critic_value_dispatch_size",
        Used(Count, None, "this run needs no such pass"),
    ),
    **each("is_multimodal reuse_image_embeds colocate_actor_and_vit", Used(bool, False)),
    **needless(
        """actor_rollout_dispatch_size dynamic_sampling_dispatch_size adv_dispatch_size kl_dispatch_size
        actor_update_dispatch_size critic_update_dispatch_size actor_image_embeds_dispatch_size data_strategy
        transfer_queue_data_shard_num transfer_queue_data_shard_port_base zmq_communication""",
        _DOCK,
    ),
    **needless(
        """use_remove_padding use_dp_batch_balance dynamic_max_batch_size ref_dynamic_max_batch_size
        actor_dynamic_max_batch_size update_dynamic_max_batch_size""",
        PACKED,
    ),
    **needless("blocking async_engine", "each stage starts as soon as its samples are ready"),
    **needless("guarantee_order", "the result never depends on the order of arrival"),
    **needless("beta num_samples_per_step advantage_whiten tp_split_expert", _UNREAD),
    **needless("num_cpus_for_local_task num_cpus_for_placement_group", "a worker reserves one CPU"),
    **needless("runtime_env_path", "variables of your own, such as HCCL_SOCKET_IFNAME, go in cluster.env"),
    **needless("rollout_max_tokens", "the overlong penalty ends at rollout.max_new_tokens"),
    **needless("log_max_throughput", "every step is logged, with its throughput"),
    **each("use_tensorboard use_wandb use_swanlab", Used(bool, False)),
    **each("wandb_project wandb_exp_name swanlab_project swanlab_exp_name swanlab_mode", Used(str, "")),
    **needless("wandb_save_dir swanlab_save_dir", "a tracker keeps its files in run.dir"),
    **lacking("td_status_log enable_sharding_validate", "these checks of releases 2.0 and 2.1 do not run"),
    "share_backbone": Used(bool, False, "under LoRA, the reference is the actor with its adapter off"),
    "multi_turn_enable": Used(bool, False, _NO_TOOLS),
    "tool_config_path": Used(Text, None, _NO_TOOLS),
    **each("max_tool_calls max_parallel_calls max_tool_response_length", Used(Whole, 0, _NO_TOOLS)),
    "max_total_response_length": Used(Count, None, _NO_TOOLS),
    "tool_response_truncate_side": Used(str, None, "a tool's long result always loses its middle"),
    "tool_parser_format": Used(Literal["hermes"], None, _NO_TOOLS),
}

GENERATE: KeyTable = {
    "infer_tensor_parallel_size": Used(Ranks, 8),
    "infer_pipeline_parallel_size": Used(Ranks, 1),
    "infer_expert_parallel_size": Used(Ranks, 1, "it needs enable_expert_parallel"),
    "max_num_seqs": Used(Count, 1),
    "max_num_batched_tokens": Used(Count, 2048),
    "max_model_len": Used(Count, 2048, "it is data.max_prompt_tokens plus rollout.max_new_tokens"),
    "gpu_memory_utilization": Used(Amount, 0.5),
    "enforce_eager": Used(bool, True),
    **each(
        """enable_expert_parallel enable_prefix_caching offload_train_optimizer offload_train_grad
        offload_train_param torchair_graph eplb_token_collects""",
        Used(bool, False),
    ),
    "eplb_token_save_path": Used(Text, "./"),
    "expert_map_path": Used(Text),
    "limit_mm_image_per_prompt": Used(Whole, 1),
    "limit_mm_video_per_prompt": Used(Whole, 0),
    "sampling_config.max_tokens": Used(Count, 128),
    "sampling_config.temperature": Used(Amount, 0.2),
    "sampling_config.top_k": Used(int, 50),
    "sampling_config.top_p": Used(Amount, 1.0),
    "sampling_config.min_p": Used(Amount, 0.0),
    **needless("sampling_config.seed", "each sample's seed follows from run.seed"),
    **needless("sampling_config.logprobs sampling_config.detokenize", "ids and log-probs are always kept"),
    **needless("data_parallel_size", "the workers are divided into replicas"),
    **needless("tokenizer_name_or_path dtype", "the engine follows the section model"),
    **needless(
        "trust_remote_code", "the megatron backend takes the architectures that come with transformers"
    ),
    **needless(
        "num_scheduler_steps ascend_scheduler_config_enabled",
        "the engine schedules with vLLM's own scheduler",
    ),
}

_NO_TRACE = "no trace is taken"
_NO_DUMP = "nothing is dumped"

PROFILER: KeyTable = {
    **each("profile mstx profile_with_memory profile_record_shapes", Used(bool, False, _NO_TRACE)),
    "profile_with_module": Used(bool, False, _NO_TRACE),
    "profile_step_start": Used(Count, 1, _NO_TRACE),
    "profile_step_end": Used(Count, 2, _NO_TRACE),
    "profile_ranks": Used(Literal["all"] | list[Whole], "all", _NO_TRACE),
    "profile_level": Used(Literal["level_none", "level0", "level1", "level2"], "level0", _NO_TRACE),
    "stage": Used(str | list[str], "all", _NO_TRACE),
    **needless("role profile_save_path profile_export_type profile_analysis", "traces go to run.dir"),
    **needless("profile_with_cpu profile_with_npu", "a trace covers host and device"),
}

MSPROBE: KeyTable = {
    **each(
        "msprobe actor_train_dump reference_dump critic_train_dump actor_infer_dump",
        Used(bool, False, _NO_DUMP),
    ),
    **each("step_start step_end", Used(Whole, 0, _NO_DUMP)),
    **needless("key_data_dump", "a probe always holds the step's key tensors"),
    **needless("role dump_path configurations_dump", "dumps and the config go to run.dir"),
    **needless("token_range_start token_range_end", "the engine's layers are not dumped"),
}
