"""Model FLOPs of a pass: its matrix products, at two operations per multiply-add.

Padding, recomputation and repeated prompts are not counted. Nor are the savings from prefixes that different
prompts or responses happen to share.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rl_core.config import Head
from rl_core.hf_config import declared_window, has_delta_nets
from rl_core.records import Batch, Column

_FAMILIES = (
    *("llama", "mistral", "ministral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "glm4_moe", "gpt_oss"),
    *("gemma2", "gemma3_text"),
)


@dataclass
class Work:
    runs: list[tuple[int, int]] = field(default_factory=list)  # as `add_run` takes them
    outputs: int = 0  # tokens that the head reads

    def add_run(self, tokens: int, after: int = 0) -> None:
        """Count `tokens` causal tokens that also attend to `after` earlier ones."""
        self.runs.append((tokens, after))

    @property
    def tokens(self) -> int:
        """Those that run through the layers."""
        return sum(tokens for tokens, _ in self.runs)

    def pairs(self, window: int | None = None) -> int:
        """The attended (query, key) pairs in a layer with this sliding window."""

        def among_first(tokens: int) -> int:
            keys = min(tokens, window or tokens)
            return keys * (keys + 1) // 2 + (tokens - keys) * keys

        return sum(among_first(after + tokens) - among_first(after) for tokens, after in self.runs)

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

    per_token: int  # in products with weights
    per_pair: Mapping[int | None, int]  # of all attention layers with each window
    per_output: int
    recurrence: int = 0  # for each token, in products with the states of recurrent layers

    def forward(self, work: Work) -> int:
        return self.per_token * work.tokens + self._mixing(work) + self.per_output * work.outputs

    def backward(self, work: Work, *, frozen_weights: bool) -> int:
        """A frozen matrix needs no gradient of its own. An adapter's small products are not counted."""
        return self.forward(work) + (self._mixing(work) if frozen_weights else self.forward(work))

    def _mixing(self, work: Work) -> int:
        """The products that involve no weights."""
        attention = sum(cost * work.pairs(window) for window, cost in self.per_pair.items())
        return attention + self.recurrence * work.tokens


def costs_of(config: Any, head: Head = "lm") -> Costs | None:
    """FLOP costs from a language model's Hugging Face config. None for an unknown architecture."""
    hybrid = has_delta_nets(config)
    if config.model_type not in _FAMILIES and not hybrid:
        return None
    per_token, recurrence, per_pair = 0, 0, Counter[int | None]()
    for layer in range(config.num_hidden_layers):
        if hybrid and config.layer_types[layer] == "linear_attention":
            projections, mixing = _delta_net(config)
            recurrence += 2 * mixing
        else:
            projections, mixing = _attention(config, gated=hybrid)
            window = declared_window(config, layer) if hasattr(type(config), "sliding_window") else None
            per_pair[window] += 2 * mixing
        per_token += 2 * (projections + _mlp(config, layer))
    rows = config.vocab_size if head == "lm" else 1
    return Costs(per_token, per_pair, 2 * rows * config.hidden_size, recurrence)


def _attention(config: Any, *, gated: bool) -> tuple[int, int]:
    """One attention layer's multiply-adds per token, and per (query, key) pair."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    if config.model_type != "deepseek_v3":
        dim = getattr(config, "head_dim", None) or hidden // heads
        return hidden * dim * ((2 + gated) * heads + 2 * config.num_key_value_heads), 2 * heads * dim
    plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    queries = heads * (plain + rotary)
    query = config.q_lora_rank * (hidden + queries) if config.q_lora_rank else hidden * queries
    key_value = hidden * (config.kv_lora_rank + rotary) + config.kv_lora_rank * heads * (plain + value)
    return query + key_value + heads * value * hidden, queries + heads * value


def _delta_net(config: Any) -> tuple[int, int]:
    """One gated delta net's multiply-adds per token: in its projections, and with its state.

    A token reads the state with its key, writes to it, and reads it with its query. A chunked scan does more.
    """
    heads, key_dim = config.linear_num_value_heads, config.linear_key_head_dim
    keys, values = config.linear_num_key_heads * key_dim, heads * config.linear_value_head_dim
    return config.hidden_size * (2 * keys + 3 * values + 2 * heads), 3 * key_dim * values


def _mlp(config: Any, layer: int) -> int:
    """One MLP's multiply-adds per token, counting the router and the active experts."""
    family = config.model_type
    if family == "gpt_oss":
        width, scores = config.num_experts_per_tok * config.intermediate_size, config.num_local_experts
    elif family in ("deepseek_v3", "glm4_moe") and layer >= config.first_k_dense_replace:
        width = (config.num_experts_per_tok + config.n_shared_experts) * config.moe_intermediate_size
        scores = config.n_routed_experts
    elif family == "qwen3_5_moe_text" or (
        family in ("qwen3_moe", "qwen3_next") and _is_sparse(config, layer)
    ):
        shared = 0 if family == "qwen3_moe" else config.shared_expert_intermediate_size
        width = config.num_experts_per_tok * config.moe_intermediate_size + shared
        scores = config.num_experts + bool(shared)  # the shared expert has a gate
    else:
        width, scores = config.intermediate_size, 0
    return int(config.hidden_size * (3 * width + scores))


def _is_sparse(config: Any, layer: int) -> bool:
    is_turn = (layer + 1) % config.decoder_sparse_step == 0
    return bool(config.num_experts and is_turn and layer not in config.mlp_only_layers)
