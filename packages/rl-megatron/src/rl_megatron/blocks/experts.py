"""A mixture of experts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from rl_megatron.blocks.block import Block, Saved, must_divide
from rl_megatron.blocks.mlp import Mlp
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.weight_map import Weight, WeightMap, replicated, within

if TYPE_CHECKING:
    from megatron.core.transformer.spec_utils import ModuleSpec

    from rl_megatron.modules.classes import LayerClasses


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    stored_as: str = "mlp"
    count: int
    per_token: int
    width: int
    activation: str = "silu"
    normalise: bool  # a token's weights add up to one, before `scale`
    scores: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid scores come with a bias and groups
    scale: float = 1.0
    groups: int = 1
    groups_per_token: int = 1
    shared_width: int = 0
    held: range | None = None  # the experts whose weights are listed; by default all

    @classmethod
    def of(cls, config: Any, **fields: Any) -> Self:
        """Softmax routing, from the fields that Qwen3-MoE's config has. `fields` add to them."""
        sizes = {
            "hidden": config.hidden_size,
            "count": getattr(config, "num_experts", None),
            "per_token": config.num_experts_per_tok,
            "width": config.moe_intermediate_size,
            "activation": config.hidden_act,
            "normalise": getattr(config, "norm_topk_prob", True),
        }
        return cls(**sizes | fields)

    @classmethod
    def with_sigmoid_routing(cls, config: Any) -> Self:
        """From the fields that DeepSeek-V3's config has."""
        return cls.of(
            config,
            count=config.n_routed_experts,
            scores="sigmoid",
            scale=config.routed_scaling_factor,
            groups=config.n_group,
            groups_per_token=config.topk_group,
            shared_width=config.n_shared_experts * config.moe_intermediate_size,
        )

    @property
    def routed_experts(self) -> int:
        return self.count

    def on_expert_rank(self, rank: int, ranks: int) -> Self:
        each = self.count // ranks
        return replace(self, held=range(rank * each, (rank + 1) * each))

    def weights(self) -> WeightMap:
        weights = replicated("router", "gate", self.count, self.hidden)
        if self.scores == "sigmoid":
            weights["router.choice_bias"] = Weight(
                {"gate.e_score_correction_bias": (self.count,)}, buffer=True
            )
        one = {name: replace(w, expert=True) for name, w in self._mlp(self.width).weights().items()}
        for local, number in enumerate(self.held or range(self.count)):
            weights |= within(f"experts.local_experts.{local}.", f"experts.{number}.", one)
        if self.shared_width:
            weights |= within("shared_experts.", "shared_experts.", self._mlp(self.shared_width).weights())
        return weights

    def module(self, classes: LayerClasses) -> ModuleSpec:
        from rl_megatron.modules.experts import experts_spec

        return experts_spec(self, classes)

    def saved(self) -> Saved:
        routing = Saved(2 * self.per_token * self.hidden, float32=self.hidden)
        return routing + self._mlp(self.per_token * self.width + self.shared_width).saved()

    def layout_problems(self, config: MegatronTrainerConfig) -> Iterator[str]:
        yield from must_divide(config, self.count, "the model's experts", "expert_parallel")
        yield from must_divide(config, self.width, "the width of an expert", "expert_tensor_parallel")
        yield from must_divide(
            config, self.shared_width, "the width of the shared experts", "tensor_parallel"
        )

    def unusable_options(self, config: MegatronTrainerConfig) -> Iterator[str]:
        return self._mlp(self.width).unusable_options(config)

    def settings(self) -> dict[str, Any]:
        return self._mlp(self.width).settings() | {
            "num_moe_experts": self.count,
            "moe_ffn_hidden_size": self.width,
            "moe_shared_expert_intermediate_size": self.shared_width or None,
            "moe_router_topk": self.per_token,
            # These two describe our router, and are used only by Megatron's validation.
            "moe_router_dtype": "fp32",
            "moe_router_pre_softmax": True,
        }

    def _mlp(self, width: int) -> Mlp:
        return Mlp(hidden=self.hidden, width=width, activation=self.activation)
