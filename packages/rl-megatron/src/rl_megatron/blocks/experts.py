"""A mixture of experts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from rl_core.media import ExpertLayout, Naming
from rl_megatron.blocks.block import Block, Saved, must_divide
from rl_megatron.blocks.mlp import Mlp
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.expert_weights import Stack
from rl_megatron.weight_map import Weight, WeightMap, replicated, within

if TYPE_CHECKING:
    from megatron.core.transformer.spec_utils import ModuleSpec

    from rl_megatron.modules.classes import LayerClasses

_GATE_UP_BIAS, _DOWN_BIAS = "gate_up_proj_bias", "down_proj_bias"


@dataclass(frozen=True)
class ClampedSwiglu:
    """gate * sigmoid(alpha * gate) * (up + 1), with gate below `limit`, and up within it on both sides.

    The gate's and the up projection's outputs alternate, one by one.
    """

    alpha: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    stored_as: str = "mlp"
    count: int
    per_token: int
    width: int
    activation: str = "silu"
    clamped: ClampedSwiglu | None = None  # in place of `activation`, for the routed experts
    bias: bool = False  # on the routed experts' projections, stored as `gate_up_proj_bias` and so on
    storage: ExpertLayout = "separate"
    router_stored_as: str = "gate"
    router_bias: bool = False
    normalise: bool  # a token's weights add up to one, before `scale`
    scores: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid scores come with a fixed bias and groups
    scale: float = 1.0
    groups: int = 1
    groups_per_token: int = 1
    shared_width: int = 0
    shared_stored_as: str = "shared_experts"
    shared_gate: bool = False  # the sigmoid of `<shared_stored_as>_gate` scales the shared experts' output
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

    def as_stored(self, naming: Naming) -> Self:
        return replace(self, storage=naming.experts or self.storage)

    def on_expert_rank(self, rank: int, ranks: int) -> Self:
        each = self.count // ranks
        return replace(self, held=range(rank * each, (rank + 1) * each))

    @property
    def fits_transformer_engine(self) -> bool:
        """Whether Megatron's own grouped experts, which need that library, compute the same."""
        return not (self.bias or self.clamped)

    def weights(self) -> WeightMap:
        router, shared = self.router_stored_as, self.shared_stored_as
        weights = replicated("router", router, self.count, self.hidden, bias=self.router_bias)
        if self.scores == "sigmoid":
            stored = {f"{router}.e_score_correction_bias": (self.count,)}
            weights["router.choice_bias"] = Weight(stored, buffer=True)
        weights |= within("experts.", "experts.", self.stacks())
        if self.shared_width:
            weights |= within("shared_experts.", f"{shared}.", self._mlp(self.shared_width).weights())
        if self.shared_width and self.shared_gate:
            weights |= replicated("shared_experts.gate", f"{shared}_gate", 1, self.hidden)
        return weights

    def stacks(self) -> WeightMap:
        """The routed experts' parameters."""
        held, hidden, width = self.held or range(self.count), self.hidden, self.width
        parts = 1 if self.clamped else 2

        def stored(name: str, separate: list[str], outputs: int, inputs: int) -> dict[str, tuple[int, ...]]:
            if self.storage == "separate":
                shape = (outputs // len(separate), inputs)
                return {f"{number}.{part}.weight": shape for number in held for part in separate}
            sizes = (inputs, outputs) if self.storage == "transposed" else (outputs, inputs)
            return {name: (self.count, *sizes)}

        gate_up = stored("gate_up_proj", ["gate_proj", "up_proj"], 2 * width, hidden)
        down = stored("down_proj", ["down_proj"], hidden, width)
        stacks: WeightMap = {
            "gate_up_proj": Stack(gate_up, "rows", held=held, storage=self.storage, parts=parts),
            "down_proj": Stack(down, "columns", held=held, storage=self.storage),
        }
        if self.bias:
            gate_up, down = {_GATE_UP_BIAS: (self.count, 2 * width)}, {_DOWN_BIAS: (self.count, hidden)}
            stacks[_GATE_UP_BIAS] = Stack(gate_up, "rows", held=held, storage="stacked", parts=parts)
            stacks[_DOWN_BIAS] = Stack(down, held=held, storage="stacked")
        return stacks

    def module(self, classes: LayerClasses) -> ModuleSpec:
        from rl_megatron.modules.experts import experts_spec

        return experts_spec(self, classes)

    def saved(self) -> Saved:
        routing = Saved(2 * self.per_token * self.hidden, float32=self.hidden)
        clamping = Saved(3 * self.per_token * self.width if self.clamped else 0)
        return routing + clamping + self._mlp(self.per_token * self.width + self.shared_width).saved()

    def layout_problems(self, config: MegatronTrainerConfig) -> Iterator[str]:
        yield from must_divide(config, self.count, "the model's experts", "expert_parallel")
        yield from must_divide(config, self.width, "the width of an expert", "expert_tensor_parallel")
        yield from must_divide(
            config, self.shared_width, "the width of the shared experts", "tensor_parallel"
        )

    def unusable_options(self, config: MegatronTrainerConfig) -> Iterator[str]:
        yield from self._mlp(self.width).unusable_options(config)
        options, recomputed = config.megatron, config.megatron.get("recompute_modules")
        if self.clamped and config.ascend.fused_swiglu:
            yield "trainer.ascend.fused_swiglu does not compute this model's clamped activation"
        if self.clamped and options.get("bias_activation_fusion"):
            yield "trainer.megatron.bias_activation_fusion does not compute this model's clamped activation"
        reason = "this model's experts run on torch's grouped product, and not on Transformer Engine's"
        if not self.fits_transformer_engine and options.get("moe_grouped_gemm"):
            yield f"trainer.megatron.moe_grouped_gemm: {reason}"
        if not self.fits_transformer_engine and isinstance(recomputed, list) and "moe_act" in recomputed:
            yield f"trainer.megatron.recompute_modules has moe_act, but {reason}"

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
