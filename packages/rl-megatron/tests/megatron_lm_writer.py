"""Checkpoints of megatron-core's own GPTModel, saved its own way, and the log-probs of its own forward pass.

Nothing here uses DockRL's weight maps. Only two CUDA kernels are replaced, by plain torch.
"""

import argparse
import queue
import re
import warnings
import zlib
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies import filesystem_async, state_dict_saver  # noqa: F401
from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.moe import grouped_gemm_util, moe_utils
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from rl_megatron.cpu import adapt_to_cpu

TOKENS = torch.randint(100, (2, 12), generator=torch.Generator().manual_seed(0))
ITERATION, PADDED_VOCABULARY = 20, 128


class PlainAttention(torch.nn.Module):
    """Without Transformer Engine, Megatron has no kernel for latent attention."""

    def __init__(self, softmax_scale=None, **unused):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *unused, **unused_too):
        by_head = (states.permute(1, 2, 0, 3) for states in (query, key, value))
        output = torch.nn.functional.scaled_dot_product_attention(
            *by_head, is_causal=True, scale=self.scale, enable_gqa=True
        )
        return output.permute(2, 0, 1, 3).flatten(2)


def grouped_product(rows, matrices, counts, trans_b):
    return torch.cat(
        [own @ matrix for own, matrix in zip(rows.split(counts.tolist()), matrices, strict=True)]
    )


def transformer_config(hf, layout):
    fields = {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": hf.intermediate_size,
        "num_attention_heads": hf.num_attention_heads,
        "num_query_groups": hf.num_key_value_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": getattr(hf, "mlp_bias", False),
        "add_qkv_bias": hf.model_type == "qwen2" or hf.attention_bias,
        "qk_layernorm": hf.model_type not in ("llama", "qwen2"),
        "use_cpu_initialization": True,
        "pipeline_dtype": torch.float32,
        "moe_token_dispatcher_type": "alltoall",
    }
    if hf.model_type not in ("llama", "qwen2", "qwen3"):
        fields |= {"moe_ffn_hidden_size": hf.moe_intermediate_size, "moe_router_topk": hf.num_experts_per_tok}
    if hf.model_type == "qwen3_moe":
        fields["num_moe_experts"] = hf.num_experts
    if hf.model_type in ("deepseek_v3", "glm4_moe"):
        fields |= {
            "num_moe_experts": hf.n_routed_experts,
            "moe_layer_freq": [int(n >= hf.first_k_dense_replace) for n in range(hf.num_hidden_layers)],
            "moe_shared_expert_intermediate_size": hf.n_shared_experts * hf.moe_intermediate_size,
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_topk_scaling_factor": hf.routed_scaling_factor,
        }
    if hf.model_type != "deepseek_v3":
        return TransformerConfig(**fields, **layout, kv_channels=hf.head_dim)
    return MLATransformerConfig(
        **fields,
        **layout,
        q_lora_rank=hf.q_lora_rank,
        kv_lora_rank=hf.kv_lora_rank,
        qk_head_dim=hf.qk_nope_head_dim,
        qk_pos_emb_head_dim=hf.qk_rope_head_dim,
        v_head_dim=hf.v_head_dim,
        rope_type="rope",
    )


def build(hf, config, virtual):
    spec = get_gpt_decoder_block_spec(config, False, "RMSNorm", vp_stage=virtual)
    for layer in spec.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = PlainAttention
    return GPTModel(
        config,
        spec,
        vocab_size=PADDED_VOCABULARY,
        max_sequence_length=64,
        pre_process=parallel_state.is_pipeline_first_stage(False, virtual),
        post_process=parallel_state.is_pipeline_last_stage(False, virtual),
        parallel_output=False,
        share_embeddings_and_output_weights=hf.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_base=hf.rope_parameters["rope_theta"],
        rotary_percent=hf.rope_parameters.get("partial_rotary_factor", 1.0),
        vp_stage=virtual,
    ).eval()


def randomise(stage, seed):
    """Ranks that hold the same tensor draw the same values."""
    biases = [(name, buffer) for name, buffer in stage.named_buffers() if name.endswith("expert_bias")]
    for name, tensor in [*stage.named_parameters(), *biases]:
        key = re.sub(r"(?<=layers\.)\d+", lambda n: str(stage.decoder.layers[int(n[0])].layer_number), name)
        if stage.share_embeddings_and_output_weights:
            key = key.replace("output_layer", "embedding.word_embeddings")
        if ".experts." in name:
            key += f" {parallel_state.get_expert_model_parallel_rank()}"
            key += f" {parallel_state.get_expert_tensor_parallel_rank()}"
        elif getattr(tensor, "tensor_model_parallel", False):
            key += f" {parallel_state.get_tensor_model_parallel_rank()}"
        values = torch.randn(
            tensor.shape, generator=torch.Generator().manual_seed(zlib.crc32(key.encode(), seed))
        )
        tensor.copy_(0.2 * values + ("layernorm" in name))


def forward(stages, hf):
    """Log-probs [sequences, tokens, vocabulary] on the last pipeline rank. The stages take turns."""
    group = parallel_state.get_pipeline_model_parallel_group()
    passed = [None]
    for stage in stages:
        for rank in range(group.size()):
            if rank == group.rank():
                stage.set_input_tensor(passed[0])
                passed = [stage(TOKENS, None, None)]
            dist.broadcast_object_list(passed, group=group, group_src=rank)
    return passed[0][..., : hf.vocab_size].log_softmax(-1)


def training_state(hf, config):
    """As Megatron-LM's `generate_state_dict` has it."""
    arguments = argparse.Namespace(
        num_attention_heads=config.num_attention_heads,
        group_query_attention=True,
        num_query_groups=config.num_query_groups,
        rotary_base=int(hf.rope_parameters["rope_theta"]),
        norm_epsilon=config.layernorm_epsilon,
        moe_router_topk=config.moe_router_topk,
        consumed_train_samples=640,
        attention_backend=AttnBackend.auto,
        params_dtype=torch.float32,
    )
    return {"args": arguments, "checkpoint_version": 3.0, "iteration": ITERATION}


def save(root, stages, state, metadata):
    """Under `root`, a checkpoint in each format, named as in Megatron-LM's `get_checkpoint_name`."""
    keys = ["model"] if len(stages) == 1 else [f"model{n}" for n in range(len(stages))]
    folders = {kind: root / kind / f"iter_{ITERATION:07}" for kind in ("torch", "torch_dist")}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
        (folder.parent / "latest_checkpointed_iteration.txt").write_text(str(ITERATION))
    generators = [{"np_rng_state": np.random.get_state(), "torch_rng_state": torch.get_rng_state()}]

    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
    for group in (
        parallel_state.get_pipeline_model_parallel_group(),
        parallel_state.get_expert_model_parallel_group(),
    ):
        name += f"_{group.rank():03}" * (group.size() > 1)
    if 0 in (parallel_state.get_expert_data_parallel_rank(), parallel_state.get_data_parallel_rank()):
        models = {
            key: stage.state_dict_for_save_checkpoint() for key, stage in zip(keys, stages, strict=True)
        }
        (folders["torch"] / name).mkdir()
        torch.save(
            {**state, **models, "rng_state": generators}, folders["torch"] / name / "model_optim_rng.pt"
        )

    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True), **metadata}
    sharded = {
        key: stage.sharded_state_dict(metadata=metadata) for key, stage in zip(keys, stages, strict=True)
    }
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sharded["rng_state"] = ShardedObject("rng_state", generators, (ranks,), (rank,))
    moment = "optimizer.state.exp_avg.decoder.final_layernorm.weight"
    sharded["optimizer"] = ShardedTensor.from_rank_offsets(moment, torch.zeros(8), (0, rank, ranks))
    dist.barrier()
    dist_checkpointing.save(
        {**state, **sharded},
        str(folders["torch_dist"]),
        TorchDistSaveShardedStrategy("torch_dist", 1, thread_count=1),
    )


@torch.no_grad()
def write(root, hf, *, seed=0, metadata=None, **layout):
    """Call it on every rank of a forked world. `layout` has fields of `TransformerConfig`."""
    warnings.simplefilter("ignore")
    torch.compiler.set_stance("force_eager")
    adapt_to_cpu()  # again, for the modules that the trainer does not import
    torch.Tensor.cuda = lambda tensor: tensor
    moe_utils.te_general_gemm, multi_latent_attention.HAVE_TE = None, False
    grouped_gemm_util.grouped_gemm = grouped_gemm_util.ops = SimpleNamespace(gmm=grouped_product)
    filesystem_async._results_queue = queue.Queue()  # or else it starts a manager, which outlives the test
    config = transformer_config(hf, layout)
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        **{key: size for key, size in layout.items() if key.endswith("parallel_size")},
        create_gloo_process_groups=False,
    )
    initialize_rng_tracker(inference_rng_tracker=True)
    virtual = config.virtual_pipeline_model_parallel_size
    stages = [build(hf, config, number) for number in (range(virtual) if virtual else [None])]
    for stage in stages:
        randomise(stage, seed)
    save(root, stages, training_state(hf, config), metadata or {})
    config.bf16 = (
        config.moe_grouped_gemm
    )  # GroupedMLP asserts it for its kernel's sake. The values stay float32
    return forward(stages, hf)
