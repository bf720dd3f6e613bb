"""Every key that MindSpeed-RL's config classes take: how it is read, or why it is ignored."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field


class Heading(StrEnum):
    """The lists at the end of a converted file, in their order."""

    UNKNOWN = "Unknown keys"
    CHANGES = "Not supported, so the run differs"
    LACKING = "Not supported; only speed, memory or logging differ"
    NPU = "For NPUs alone; --npu writes them"
    NEEDLESS = "Not needed"


@dataclass(frozen=True)
class Used:
    """A key that a conversion may use, with MindSpeed-RL's default."""

    kind: Any
    default: Any = None
    unused_reason: str = "it takes no effect in this run"
    """The reason that is listed if the conversion did not use the key."""


@dataclass(frozen=True)
class Ignored:
    """A key that is never used."""

    reason: str
    heading: Heading = Heading.NEEDLESS
    harmless: tuple[Any, ...] = ()
    """Values that have no effect, besides null, false and zero."""


KeyTable = dict[str, Used | Ignored]


def _split(value: Any) -> Any:
    return str(value).split(",") if isinstance(value, str | int) else value


_Count = Annotated[int, Field(ge=1, le=2**31)]
_Ranks = Annotated[int, Field(ge=1, le=4096)]
_Whole = Annotated[int, Field(ge=0)]
_Amount = Annotated[float, Field(ge=0)]
_Text = Annotated[str, Field(min_length=1)]
_Numbers = Annotated[list[_Whole], BeforeValidator(_split)]


def _all(names: str, entry: Used | Ignored) -> KeyTable:
    return dict.fromkeys(names.split(), entry)


def _needless(names: str, reason: str) -> KeyTable:
    return _all(names, Ignored(reason))


def _lacking(names: str, reason: str, *harmless: Any) -> KeyTable:
    return _all(names, Ignored(reason, Heading.LACKING, harmless))


def _changes(names: str, reason: str, *harmless: Any) -> KeyTable:
    return _all(names, Ignored(reason, Heading.CHANGES, harmless))


FROM_CONFIG = "the model's config.json says this"
_PACKED = "samples are always packed, and balanced by tokens"
_RESUMING = "a run saves its whole state in run.dir, and the same command resumes it"
_BUILT_IN = "the backend chooses its own implementation"
_UNREAD = "MindSpeed-RL accepts it and makes no use of it"
_PARTS = "no part of the run is laid out this way"

MEGATRON: KeyTable = {
    "model": Used(_Text, None, "it names the entry with the model's dimensions"),
    "stage": Used(_Text),
    "tokenizer_name_or_path": Used(_Text),
    "data_path": Used(_Text),
    "split": Used(Annotated[list[_Amount], BeforeValidator(_split)], [], "all of data.train is trained on"),
    "load": Used(_Text, None, "its role starts from model.path"),
    "global_batch_size": Used(_Count),
    "seq_length": Used(_Count, None, "data.max_prompt_tokens bounds prompts"),
    "train_iters": Used(_Count),
    "save_interval": Used(_Whole, 0),
    "seed": Used(int, 1234),
    "no_shuffle": Used(bool, False),
    "bf16": Used(bool, True),
    "npu_deterministic": Used(bool, False),
    "micro_batch_size": Used(_Count, 1, "a budget in tokens sizes these micro-batches"),
    "lr": Used(_Amount),
    "lr_decay_style": Used(_Text, "linear"),
    "min_lr": Used(_Amount, 0.0, "the learning rate does not decay"),
    "lr_warmup_fraction": Used(Annotated[float, Field(ge=0, lt=1)], 0.0, "there is no warm-up"),
    "weight_decay": Used(_Amount, 0.01),
    "clip_grad": Used(_Amount, 1.0),
    "adam_beta1": Used(_Amount, 0.9),
    "adam_beta2": Used(_Amount, 0.999),
    **_all("attention_dropout hidden_dropout", Used(_Amount, 0.1, "dropout is always off")),
    **_all("tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size", Used(_Ranks, 1)),
    "expert_model_parallel_size": Used(_Ranks, 1),
    "context_parallel_algo": Used(Literal["ulysses_cp_algo", "megatron_cp_algo"], "ulysses_cp_algo"),
    "num_layers_per_virtual_pipeline_stage": Used(_Count),
    "num_layer_list": Used(_Numbers, None, "the layers are split as evenly as can be"),
    "noop_layers": Used(_Numbers, [], "the layers are split as evenly as can be"),
    "num_layers": Used(_Ranks, None, FROM_CONFIG),
    **_all("num_experts q_lora_rank kv_lora_rank", Used(_Count, None, FROM_CONFIG)),
    "moe_aux_loss_coeff": Used(_Amount, 0.001, "there is no auxiliary loss"),
    "moe_router_load_balancing_type": Used(_Text, "aux_loss", "there is no auxiliary loss"),
    "recompute_granularity": Used(Literal["full", "selective"]),
    "recompute_method": Used(Literal["uniform", "block"], "uniform"),
    "recompute_num_layers": Used(_Count, 1),
    **_all(
        """moe_tp_extend_ep use_distributed_optimizer overlap_grad_reduce use_tp_pp_dp_mapping swap_optimizer
        use_fused_rmsnorm use_fused_swiglu use_fused_rotary_pos_emb""",
        Used(bool, False),
    ),
    "ddp_bucket_size": Used(_Count),
    "overlap_param_gather": Used(bool, False, "it needs use_distributed_optimizer and overlap_grad_reduce"),
    "tp_comm_overlap": Used(bool, False, "it is for the updates of a role with tensor parallelism"),
    **_needless(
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
    **_needless(
        """use_mcore_models transformer_impl use_flash_attn shape_order no_bias_dropout_fusion
        no_masked_softmax_fusion attention_softmax_in_fp32 no_gradient_accumulation_fusion
        moe_token_dispatcher_type make_vocab_size_divisible_by accumulate_allreduce_grads_in_fp32""",
        _BUILT_IN,
    ),
    **_needless(
        """variable_seq_lengths no_pad_to_seq_lengths pad_to_multiple_of reset_position_ids
        reset_attention_mask attention_mask_type tokenizer_padding_side""",
        _PACKED,
    ),
    **_needless(
        """save finetune pretrained_checkpoint no_load_optim no_load_rng no_save_optim no_save_rng
        load_checkpoint_loosely""",
        _RESUMING,
    ),
    **_needless(
        """dataset_additional_keys is_instruction_dataset is_pairwise_dataset dataloader_type num_workers
        full_shuffle_instruction_dataset""",
        "the driver reads the data files as they are, and finds their columns",
    ),
    **_needless("tokenizer_type tokenizer_not_use_fast vocab_extra_ids", "the model's tokenizer is used"),
    **_needless("eval_iters eval_interval", "for evaluation, set data.eval and run.eval_every"),
    **_needless("log_interval log_throughput", "every step is logged, with its throughput"),
    **_needless("do_sample use_kv_cache algorithm skip_train", "it is for Megatron's own training loop"),
    "dpo_loss_type": Used(Literal["sigmoid", "ipo"], "sigmoid", "only stage dpo reads it"),
    "ref_model": Used(str, "", "the reference is the model that training starts from"),
    **_needless("refer_model_iter", "the reference never changes"),
    **_needless("sequence_parallel", "it always comes with tensor parallelism"),
    **_needless("distributed_backend", "the device decides it"),
    **_needless("no_shared_storage", "run.dir must be on a file system that all nodes share"),
    **_needless("init_method_std", "no weight starts at random"),
    **_needless("initial_loss_scale", "bfloat16 needs no loss scaling"),
    **_needless("no_check_for_nan_in_loss_and_grad", "an update that is not finite is always skipped"),
    **_lacking(
        """moe_grouped_gemm moe_permutation_async_comm moe_alltoall_overlap_comm
        use_fused_moe_token_permute_and_unpermute gemm_gradient_accumulation_fusion""",
        "MindSpeed's fused and overlapped expert kernels are not used",
    ),
    **_lacking(
        """use_ascend_coc coc_mode coc_parallel_num coc_fused_kernel use_cp_send_recv_overlap
        use_fused_ring_attention_update lora_fusion""",
        "this overlap of communication and computation is not used",
    ),
    **_lacking(
        "reuse_fp32_param recompute_activation_function swap_attention",
        "to save memory, see trainer.recompute and trainer.micro_batch_tokens",
    ),
    **_lacking("enable_high_availability", "after a failure, the same command resumes the run"),
    **_changes("ai_framework", "MindSpore is not supported: the run uses PyTorch"),
    **_changes("optimizer", "the optimiser is AdamW", "adam"),
    **_changes("seq_aux", "the MoE auxiliary loss is not supported"),
    **_changes("moe_router_enable_expert_bias", "the routing bias is read from the weights and stays fixed"),
    **_changes("prompt_type prompt_type_path", "set data.chat_template, data.system_prompt or data.suffix"),
    "lora_target_modules": Used(list[_Text], [], "it names no module, or its role is not trained"),
    "lora_r": Used(_Count, 8, "no adapter is trained"),
    "lora_alpha": Used(Annotated[float, Field(gt=0)], 16, "no adapter is trained"),
    **_needless("lora_ckpt_filter", "the checkpoints of a LoRA run never hold the base model"),
    # From releases 2.0 to 2.3.
    **_needless(
        """moe_intermediate_size multi_head_latent_attention n_group topk_group routed_scaling_factor
        qk_nope_head_dim qk_rope_head_dim rope_scaling_beta_fast rope_scaling_beta_slow""",
        FROM_CONFIG,
    ),
    **_needless("cp_attention_mask_type variable_seq_length", _PACKED),
    **_changes("use_deter_comp", "set cluster.deterministic"),
}

_NO_KL = "this run has no KL term"
_NO_TOOLS = "this run has no tools"
_NO_FILTER = "groups are not filtered"
_DOCK = "the dock and the driver settle how samples reach each stage"

RL: KeyTable = {
    **{
        f"{role}_resource.num_npus": Used(_Count, None, _PARTS)
        for role in ("actor", "reference", "reward", "critic", "vit")
    },
    "use_integrated_worker": Used(bool, True, "roles without a placement take turns on the actor's workers"),
    "integrated_mode_config.ref_model_load_path": Used(_Text, None, _NO_KL),
    "hccl_buffersize": Used(_Count, 256),
    "n_samples_per_prompt": Used(_Count, 1),
    "mini_batch_size": Used(_Count, 1, "one update covers the whole step, which is the default"),
    "max_prompt_length": Used(_Count, 512),
    "epochs": Used(_Count, 1),
    "shuffle_mini_batch": Used(bool, False),
    "adv_estimator": Used(Literal["group_norm", "gae"], "group_norm"),
    "gamma": Used(_Amount, 1.0, "only GAE reads it"),
    "lam": Used(_Amount, 0.95, "only GAE reads it"),
    "cliprange_value": Used(_Amount, 0.5, "this run has no critic"),
    "clip_ratio": Used(_Amount, 0.2, "clip_ratio_low and clip_ratio_high replace it"),
    "clip_higher_enable": Used(bool, False, "only DAPO reads it"),
    **_all("clip_ratio_low clip_ratio_high", Used(_Amount, 0.1, "it needs DAPO and clip_higher_enable")),
    "token_level_loss": Used(bool, True, "only DAPO reads it"),
    "entropy_coeff": Used(float, 0.0),
    "init_kl_coef": Used(_Amount, 0.01, _NO_KL),
    "kl_penalty": Used(Literal["kl", "abs", "mse", "low_var_kl"], "low_var_kl", _NO_KL),
    "use_kl_in_reward": Used(bool, False, "only PPO reads it"),
    "kl_ctrl_type": Used(Literal["fixed", "adaptive"], "fixed", "the KL coefficient is fixed"),
    "kl_target": Used(_Amount, 100.0, "the KL coefficient is fixed"),
    "kl_horizon": Used(_Count, 1000, "the KL coefficient is fixed"),
    "rule_reward": Used(bool, True, "the list under rewards says it"),
    "verifier_function": Used(list[_Text], ["base_acc"]),
    "verifier_weight": Used(list[float], [1.0]),
    "verifier_parallel": Used(_Count, 1),
    "verifier_timeout": Used(_Amount, 30),
    "overlong_buffer_enable": Used(bool, False),
    "overlong_buffer": Used(_Whole, 0, "there is no overlong penalty"),
    "overlong_buffer_penalty_factor": Used(_Amount, 1.0, "there is no overlong penalty"),
    "filter_groups_enable": Used(bool, False, "only DAPO reads it"),
    "filter_groups_metric": Used(_Text, "acc", _NO_FILTER),
    "filter_groups_max_batches": Used(int, 1, _NO_FILTER),
    "filter_groups_train_batch_size": Used(_Count, 1, _NO_FILTER),
    "partial_rollout_max_split": Used(_Count, 1, "responses are generated in one piece"),
    "require_max_age_all_finished": Used(bool, True, "responses are generated in one piece"),
    "use_dynamic_bsz": Used(bool, False, _PACKED),
    **_all(
        """max_packing_token_size ref_max_packing_token_size actor_max_packing_token_size
        update_max_packing_token_size""",
        Used(_Count, 4096, "it sizes no pass of this run"),
    ),
    **_all(
        "actor_forward_micro_batch_size ref_forward_micro_batch_size vit_forward_micro_batch_size",
        Used(_Count, None, "it sizes no pass of this run"),
    ),
    **_all(
        "reward_dispatch_size ref_dispatch_size actor_logprob_dispatch_size critic_value_dispatch_size",
        Used(_Count, None, "this run needs no such pass"),
    ),
    **_all("is_multimodal reuse_image_embeds colocate_actor_and_vit", Used(bool, False)),
    **_needless(
        """actor_rollout_dispatch_size dynamic_sampling_dispatch_size adv_dispatch_size kl_dispatch_size
        actor_update_dispatch_size critic_update_dispatch_size actor_image_embeds_dispatch_size data_strategy
        transfer_queue_data_shard_num transfer_queue_data_shard_port_base zmq_communication""",
        _DOCK,
    ),
    **_needless(
        """use_remove_padding use_dp_batch_balance dynamic_max_batch_size ref_dynamic_max_batch_size
        actor_dynamic_max_batch_size update_dynamic_max_batch_size""",
        _PACKED,
    ),
    **_needless("blocking async_engine", "each stage starts as soon as its samples are ready"),
    **_needless("guarantee_order", "the result never depends on the order of arrival"),
    **_needless("beta num_samples_per_step advantage_whiten tp_split_expert", _UNREAD),
    **_needless("num_cpus_for_local_task num_cpus_for_placement_group", "a worker reserves one CPU"),
    **_needless("runtime_env_path", "variables of your own, such as HCCL_SOCKET_IFNAME, go in cluster.env"),
    **_needless("rollout_max_tokens", "the overlong penalty ends at rollout.max_new_tokens"),
    **_needless("log_max_throughput", "every step is logged, with its throughput"),
    **_all("use_tensorboard use_wandb use_swanlab", Used(bool, False)),
    **_all("wandb_project wandb_exp_name swanlab_project swanlab_exp_name swanlab_mode", Used(str, "")),
    **_needless("wandb_save_dir swanlab_save_dir", "a tracker keeps its files in run.dir"),
    **_lacking("td_status_log enable_sharding_validate", "these checks of releases 2.0 and 2.1 do not run"),
    "share_backbone": Used(bool, False, "under LoRA, the reference is the actor with its adapter off"),
    "multi_turn_enable": Used(bool, False, _NO_TOOLS),
    "tool_config_path": Used(_Text, None, _NO_TOOLS),
    **_all("max_tool_calls max_parallel_calls max_tool_response_length", Used(_Whole, 0, _NO_TOOLS)),
    "max_total_response_length": Used(_Count, None, _NO_TOOLS),
    "tool_response_truncate_side": Used(str, None, "a tool's long result always loses its middle"),
    "tool_parser_format": Used(Literal["hermes"], None, _NO_TOOLS),
}

GENERATE: KeyTable = {
    "infer_tensor_parallel_size": Used(_Ranks, 8),
    "infer_pipeline_parallel_size": Used(_Ranks, 1),
    "infer_expert_parallel_size": Used(_Ranks, 1, "it needs enable_expert_parallel"),
    "max_num_seqs": Used(_Count, 1),
    "max_num_batched_tokens": Used(_Count, 2048),
    "max_model_len": Used(_Count, 2048, "it is data.max_prompt_tokens plus rollout.max_new_tokens"),
    "gpu_memory_utilization": Used(_Amount, 0.5),
    "enforce_eager": Used(bool, True),
    **_all(
        """enable_expert_parallel enable_prefix_caching offload_train_optimizer offload_train_grad
        offload_train_param torchair_graph eplb_token_collects""",
        Used(bool, False),
    ),
    "eplb_token_save_path": Used(_Text, "./"),
    "expert_map_path": Used(_Text),
    "limit_mm_image_per_prompt": Used(_Whole, 1),
    "limit_mm_video_per_prompt": Used(_Whole, 0),
    "sampling_config.max_tokens": Used(_Count, 128),
    "sampling_config.temperature": Used(_Amount, 0.2),
    "sampling_config.top_k": Used(int, 50),
    "sampling_config.top_p": Used(_Amount, 1.0),
    "sampling_config.min_p": Used(_Amount, 0.0),
    **_needless("sampling_config.seed", "each sample's seed follows from run.seed"),
    **_needless("sampling_config.logprobs sampling_config.detokenize", "ids and log-probs are always kept"),
    **_needless("data_parallel_size", "the workers are divided into replicas"),
    **_needless("tokenizer_name_or_path dtype", "the engine follows the section model"),
    **_needless(
        "trust_remote_code", "the megatron backend takes the architectures that come with transformers"
    ),
    **_needless(
        "num_scheduler_steps ascend_scheduler_config_enabled",
        "the engine schedules with vLLM's own scheduler",
    ),
}

_NO_TRACE = "no trace is taken"
_NO_DUMP = "nothing is dumped"

PROFILER: KeyTable = {
    **_all("profile mstx profile_with_memory profile_record_shapes", Used(bool, False, _NO_TRACE)),
    "profile_with_module": Used(bool, False, _NO_TRACE),
    "profile_step_start": Used(_Count, 1, _NO_TRACE),
    "profile_step_end": Used(_Count, 2, _NO_TRACE),
    "profile_ranks": Used(Literal["all"] | list[_Whole], "all", _NO_TRACE),
    "profile_level": Used(Literal["level_none", "level0", "level1", "level2"], "level0", _NO_TRACE),
    "stage": Used(str | list[str], "all", _NO_TRACE),
    **_needless("role profile_save_path profile_export_type profile_analysis", "traces go to run.dir"),
    **_needless("profile_with_cpu profile_with_npu", "a trace covers host and device"),
}

MSPROBE: KeyTable = {
    **_all(
        "msprobe actor_train_dump reference_dump critic_train_dump actor_infer_dump",
        Used(bool, False, _NO_DUMP),
    ),
    **_all("step_start step_end", Used(_Whole, 0, _NO_DUMP)),
    **_needless("key_data_dump", "a probe always holds the step's key tensors"),
    **_needless("role dump_path configurations_dump", "dumps and the config go to run.dir"),
    **_needless("token_range_start token_range_end", "the engine's layers are not dumped"),
}
