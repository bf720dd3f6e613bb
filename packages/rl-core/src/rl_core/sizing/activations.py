"""Estimates of a decoder's activations, for any backend whose attention keeps no matrix of scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rl_core.logprobs import block_logits
from rl_core.sizing.records import Workload
from rl_core.sizing.tensors import Stored

_LIVE_WITHOUT_GRADIENT = 0.75  # of what a layer would keep for its backward pass
_COPIES_OF_LOGITS = 3  # in float32, while a block's gradient is made
PATCHES_PER_TOKEN = 4  # as in Qwen's towers
_MATRICES_PER_LAYER = 5


@dataclass(frozen=True)
class Widths:
    """Elements for each token in one layer."""

    layers: int
    hidden: int
    vocabulary: int
    queries: int
    keys_and_values: int  # as attention sees them
    outputs: int  # of attention
    latents: int  # that latent attention's keys, values and queries are made from
    mlp: int  # of all the experts that a token meets
    routes: int  # how many times a token is copied for its experts

    @classmethod
    def of(cls, config: Any) -> Widths:
        """From a text config. A field that it lacks is taken to be as in a plain transformer."""

        def field(name: str, default: int = 0) -> int:
            value = getattr(config, name, None)
            return value if isinstance(value, int) and value else default

        hidden, heads = field("hidden_size"), field("num_attention_heads", 1)
        key = value = field("head_dim", hidden // heads)
        if field("kv_lora_rank"):
            key, value = field("qk_nope_head_dim") + field("qk_rope_head_dim"), field("v_head_dim")
        mlp = field("intermediate_size", 4 * hidden)
        if routes := field("num_experts_per_tok"):
            mlp = (routes + field("n_shared_experts")) * field("moe_intermediate_size", mlp)
        return cls(
            layers=field("num_hidden_layers", 1),
            hidden=hidden,
            vocabulary=field("vocab_size"),
            queries=heads * key,
            keys_and_values=field("num_key_value_heads", heads) * (key + value),
            outputs=heads * value,
            latents=field("kv_lora_rank") + field("q_lora_rank"),
            mlp=mlp,
            routes=routes,
        )


@dataclass(frozen=True)
class Activations:
    """Bytes for one micro-batch of `tokens`, of which a rank holds one `split`-th."""

    widths: Widths
    itemsize: int
    tokens: int
    split: int = 1
    key_copies: float = 1.0
    """Each response gets its own copy of its prompt's keys, and gathered keys are not split."""

    @property
    def boundary(self) -> int:
        """A layer's input: all that is kept of a layer that will be run again."""
        return self._bytes(self.widths.hidden)

    @property
    def attention(self) -> int:
        """What attention itself keeps."""
        w = self.widths
        return self._bytes(w.queries + self.key_copies * w.keys_and_values + w.outputs)

    @property
    def layer(self) -> int:
        """What a layer keeps for its backward pass."""
        w = self.widths
        norms = (2 * w.hidden + w.latents) * (2 + 4 / self.itemsize)  # each also keeps its input in float32
        routing = (2 * w.routes + 4 / self.itemsize) * w.hidden if w.routes else 0  # so does the router
        return self.attention + self._bytes(norms + w.outputs + 4 * w.mlp + routing)

    @property
    def without_gradient(self) -> int:
        return int(_LIVE_WITHOUT_GRADIENT * self.layer) + self.boundary

    def logits(self, device: str, rows: int) -> int:
        """The output layer's passing needs, where this rank holds `rows` of the vocabulary."""
        block = min(self.tokens * rows, block_logits(device))
        return 4 * (_COPIES_OF_LOGITS * block + self.tokens * self.widths.hidden)

    def _bytes(self, width: float) -> int:
        return int(self.tokens * width * self.itemsize / self.split)


def embedder_activations(tensors: Sequence[Stored], itemsize: int, prompt_tokens: int, *, kept: bool) -> int:
    """For prompts that are all media: the inputs and outputs of every trained matrix, or of one layer's."""
    matrices = [(t.shape[0] + t.elements // t.shape[0], t.trained) for t in tensors if len(t.shape) > 1]
    passing = sum(sorted(width for width, _ in matrices)[-_MATRICES_PER_LAYER:])
    held = sum(width for width, trained in matrices if trained) if kept else 0
    return max(passing, held) * itemsize * prompt_tokens * PATCHES_PER_TOKEN


def micro_batches(workload: Workload, replicas: int, budget: int) -> tuple[int, int]:
    """The tokens of the largest micro-batch, and how many a replica runs. A long sample runs alone."""
    prompts, samples = workload.share(replicas)
    total = prompts * workload.prompt_tokens + samples * workload.response_tokens
    tokens = min(total, max(budget, workload.sample_tokens))
    return tokens, min(samples, -(-samples * workload.sample_tokens // tokens) if total > tokens else 1)


def prompt_key_copies(workload: Workload, tokens: int) -> float:
    """Keys for each token of a pack of one prompt and its responses."""
    responses = min(
        workload.samples_per_prompt, (tokens - workload.prompt_tokens) // workload.response_tokens
    )
    packed = workload.prompt_tokens + responses * workload.response_tokens
    return 1 + responses * workload.prompt_tokens / packed
