"""Model FLOPs of a pass: its matrix products, at two operations per multiply-add.

Padding, recomputation and repeated prompts are not counted. Nor are the savings from prefixes that different
prompts or responses happen to share.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rl_core.config import Head
from rl_core.records import Batch, Column

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3")


@dataclass
class Work:
    tokens: int = 0  # that run through the layers
    pairs: int = 0  # attended (query, key) pairs
    outputs: int = 0  # tokens that the head reads

    def add_run(self, tokens: int, after: int = 0) -> None:
        """Count `tokens` causal tokens that also attend to `after` earlier ones."""
        self.tokens += tokens
        self.pairs += tokens * after + tokens * (tokens + 1) // 2

    @classmethod
    def of(cls, batch: Batch, indices: Iterable[int], head: Head) -> Work:
        """A trainer's pass over these samples, with each group's prompt computed once."""
        work, groups = cls(), set()
        for index in indices:
            prompt, response = batch[Column.PROMPT].lengths[index], batch[Column.RESPONSE].lengths[index]
            if batch.groups[index] not in groups:
                groups.add(batch.groups[index])
                work.add_run(prompt)
            work.add_run(response if head == "score" else max(0, response - 1), prompt)
            read = int(batch[Column.OUTPUT_MASK][index].sum()) if Column.OUTPUT_MASK in batch else response
            work.outputs += 1 if head == "score" else read
        return work


@dataclass(frozen=True)
class Costs:
    """FLOPs of a forward pass through all layers."""

    per_token: int
    per_pair: int
    per_output: int

    def forward(self, work: Work) -> int:
        return self.per_token * work.tokens + self.per_pair * work.pairs + self.per_output * work.outputs

    def backward(self, work: Work, *, frozen_weights: bool) -> int:
        """A frozen matrix needs no gradient of its own. An adapter's small products are not counted."""
        return self.forward(work) + (self.per_pair * work.pairs if frozen_weights else self.forward(work))


def costs_of(config: Any, head: Head = "lm") -> Costs | None:
    """FLOP costs from a language model's Hugging Face config. None for an unknown architecture."""
    kinds = set(getattr(config, "layer_types", None) or ())
    windowed = kinds != {"full_attention"} if kinds else getattr(config, "sliding_window", None)
    if config.model_type not in _FAMILIES or windowed:
        return None
    layers, (projections, per_pair) = config.num_hidden_layers, _attention(config)
    per_token = layers * projections + sum(_mlp(config, layer) for layer in range(layers))
    rows = config.vocab_size if head == "lm" else 1
    return Costs(2 * per_token, 2 * layers * per_pair, 2 * rows * config.hidden_size)


def _attention(config: Any) -> tuple[int, int]:
    """One attention layer's multiply-adds per token, and per (query, key) pair."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    if config.model_type != "deepseek_v3":
        dim = getattr(config, "head_dim", None) or hidden // heads
        return 2 * hidden * dim * (heads + config.num_key_value_heads), 2 * heads * dim
    plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    queries = heads * (plain + rotary)
    query = config.q_lora_rank * (hidden + queries) if config.q_lora_rank else hidden * queries
    key_value = hidden * (config.kv_lora_rank + rotary) + config.kv_lora_rank * heads * (plain + value)
    return query + key_value + heads * value * hidden, queries + heads * value


def _mlp(config: Any, layer: int) -> int:
    """One MLP's multiply-adds per token, counting the router and the active experts."""
    experts, shared = 0, 0
    if config.model_type == "deepseek_v3" and layer >= config.first_k_dense_replace:
        experts, shared = config.n_routed_experts, config.n_shared_experts
    elif config.model_type == "qwen3_moe" and layer not in config.mlp_only_layers:
        experts = 0 if (layer + 1) % config.decoder_sparse_step else config.num_experts
    width = config.intermediate_size
    if experts:
        width = config.moe_intermediate_size * (config.num_experts_per_tok + shared)
    return int(config.hidden_size * (3 * width + experts))
