"""The config of the policy-gradient algorithms. Each name is a set of defaults for the other keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rl_core.config import Section
from rl_launch.config.algorithm import AlgorithmConfig, UserFunction
from rl_launch.config.cluster import Role

if TYPE_CHECKING:
    from rl_launch.algorithms.base import Algorithm
    from rl_launch.config import Config

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"clip_high": 0.28, "filter": {}, "overlong": {}},
    "ppo": {"advantage": "gae", "whiten": True, "kl_in": "reward", "kl_estimator": "k1"},
    "rloo": {"advantage": "leave_one_out", "average": "sum", "kl_in": "reward", "kl_estimator": "k1"},
    "reinforce_pp": {"advantage": "return", "whiten": True, "kl_in": "reward", "kl_estimator": "k1"},
    "dr_grpo": {"advantage": "group_mean", "average": "budget"},
    "gspo": {"loss": "gspo", "average": "sequence", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0},
    "dpo": {"advantage": "best_worst", "loss": "dpo"},
}

WITHIN_GROUP = ("group", "group_mean", "leave_one_out", "best_worst")


class RejectionRule(Section):
    """Bounds on how far off-policy a token or a sample may be. What lies outside is not trained on."""

    level: Literal["token", "sequence", "mean", "worst"]
    """`token` tests each token separately. The others test a whole sample: by the total over its tokens
    (`sequence`), by their `mean`, or by its `worst` token. For `weight`, the total is the product, and the
    mean is the geometric mean."""
    measure: Literal["weight", "mse", "k3"] = "weight"
    """What is tested. With r = old log-prob - sampling log-prob, `weight` is exp(r), `mse` is r * r / 2, and
    `k3` is exp(r) - 1 - r."""
    max: float = Field(gt=0)
    """The highest value that is kept."""
    min: float | None = Field(None, ge=0)
    """For `weight`: the lowest value that is kept. The default is 1 / `max`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.measure != "weight" and self.min is not None:
            raise ValueError("min takes effect only with measure: weight")
        if self.measure == "weight" and not self.low <= 1 <= self.max:
            raise ValueError("an on-policy weight is 1, so min must be at most 1, and max at least 1")
        if self.low == self.max:
            raise ValueError("min and max are both 1, so rounding alone would reject nearly everything")
        return self

    @property
    def low(self) -> float:
        if self.measure != "weight":
            return 0.0
        return 1 / self.max if self.min is None else self.min


class PolicyGradientConfig(AlgorithmConfig):
    """The policy-gradient algorithms. Each name is a set of defaults for these keys."""

    name: Literal["grpo", "dapo", "ppo", "rloo", "reinforce_pp", "dr_grpo", "gspo", "cispo", "dpo"] = "grpo"
    """The algorithm, which selects the defaults of the other keys."""
    advantage: (
        Literal["group", "group_mean", "leave_one_out", "best_worst", "return", "gae"] | UserFunction
    ) = "group"
    """How rewards become advantages: a built-in estimator, or your own function of `(rewards, groups)`."""
    gamma: float = Field(1.0, ge=0, le=1)
    """The discount per token, for `return` and `gae`."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """GAE's lambda, from 0, which relies on the critic's next value, to 1, which uses the whole return."""
    whiten: bool = False
    """Normalise the advantages of a step's tokens to mean 0 and standard deviation 1."""
    loss: Literal["clipped", "gspo", "cispo", "dpo"] | UserFunction = "clipped"
    """The objective: a built-in one, or your own function of `(logprobs, old_logprobs, advantages)`."""
    average: Literal["token", "sequence", "sum", "budget"] = "token"
    """How the tokens' losses are averaged. `token` is the mean over all tokens. The others are means over
    samples: of each sample's mean (`sequence`), of its sum (`sum`), or of its sum divided by
    `rollout.max_new_tokens` (`budget`). The denominator covers the whole mini-batch, on all ranks."""
    clip_low: float = Field(0.2, ge=0, le=1)
    """The probability ratio is clipped below at 1 - `clip_low`. With one update in a step, the ratio is
    always 1, so nothing is clipped."""
    clip_high: float = Field(0.2, ge=0)
    """The probability ratio is clipped above at 1 + `clip_high`."""
    dual_clip: float | None = Field(None, gt=1)
    """Where the advantage is negative, the probability ratio is also clipped above at this value. verl uses
    3."""
    dpo_beta: float = Field(0.1, gt=0)
    """For `dpo`: the factor on each response's log-ratio to the reference."""
    entropy_coef: float = 0.0
    """The weight of an entropy bonus."""
    kl_coef: float = Field(0.0, ge=0)
    """The weight of the KL divergence from the reference. At 0, no reference is loaded."""
    kl_estimator: Literal["k1", "abs", "mse", "k3"] = "k3"
    """How the KL divergence is estimated. With d = log-prob - the reference's log-prob, `k1` is d, `abs` is
    its absolute value, `mse` is d * d / 2, and `k3` is exp(-d) + d - 1."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Whether the KL term is added to the loss or subtracted from the reward. In the loss, the gradient of
    `k1` is zero in expectation."""
    kl_target: float | None = Field(None, gt=0)
    """Adapt `kl_coef` during the run, so that the KL per token approaches this value."""
    kl_horizon_samples: int = Field(10_000, ge=1)
    """The number of samples over which `kl_coef` adapts to `kl_target`. A higher value adapts more slowly."""
    correction: Literal["auto", "none", "truncate", "mask"] = "auto"
    """The off-policy correction, which weights each token's loss by exp(old log-prob - sampling log-prob).
    `truncate` caps a weight at `max_weight`, and `mask` sets a larger weight to 0. `auto` means `truncate` if
    tokens can be stale, with `rollout.quantization` or with `weight_level: sequence`, and otherwise
    `none`."""
    weight_level: Literal["token", "sequence"] = "token"
    """With `token`, each token has its own importance weight. With `sequence`, every token of a sample gets
    the product of the sample's weights."""
    max_weight: float = Field(2.0, gt=1)
    """Larger importance weights are truncated to this, or masked."""
    min_weight: float = Field(0.0, ge=0, lt=1)
    """With `correction: mask`, smaller importance weights are masked too."""
    reject: list[RejectionRule] = Field(default_factory=list)
    """Rules that leave tokens or whole samples out of the loss and its denominator when they are too far
    off-policy."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        return {**PRESETS.get(str(given.get("name")), {}), **given} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.loss == "dpo") != (self.advantage == "best_worst"):
            raise ValueError("loss: dpo and advantage: best_worst go together")
        surrogate = self.loss != "dpo"
        for applies, keys, condition in (
            (self.advantage in ("return", "gae"), ["gamma"], "advantage: return or gae"),
            (self.advantage == "gae", ["gae_lambda"], "advantage: gae"),
            (not surrogate, ["dpo_beta"], "loss: dpo"),
            (surrogate, ["average", "whiten", "entropy_coef", "kl_coef", "correction"], "a loss but dpo"),
            (surrogate, ["weight_level", "reject"], "a loss but dpo"),
            (self.loss == "clipped", ["dual_clip"], "loss: clipped"),
            (self.loss in ("clipped", "gspo", "cispo"), ["clip_low", "clip_high"], "a clipped loss"),
            (self.kl_target is not None, ["kl_horizon_samples"], "kl_target"),
            (self.kl_coef > 0, ["kl_target"], "a kl_coef above 0 to start from"),
            (self.correction != "none", ["max_weight", "weight_level"], "a correction"),
            (self.correction == "mask", ["min_weight"], "correction: mask"),
        ):
            if not applies and (key := next(filter(self.is_changed, keys), None)):
                raise ValueError(f"{key} takes effect only with {condition}")
        return self

    def is_changed(self, key: str) -> bool:
        """Whether a key differs from this algorithm's default."""
        default = type(self).model_fields[key].get_default(call_default_factory=True)
        return bool(getattr(self, key) != PRESETS.get(self.name, {}).get(key, default))

    @property
    def roles(self) -> Sequence[Role]:
        needed = {
            Role.CRITIC: self.advantage == "gae",
            Role.REFERENCE: self.kl_coef > 0 or self.loss == "dpo",
        }
        return [role for role, is_needed in needed.items() if is_needed]

    @property
    def compares_within_groups(self) -> bool:
        return self.advantage in WITHIN_GROUP

    @property
    def is_corrected(self) -> bool:
        return self.correction in ("truncate", "mask")

    def off_policy(self) -> Self:
        corrects = self.correction == "auto" and self.loss != "dpo"
        return self.model_copy(update={"correction": "truncate"}) if corrects else self

    def unused_role(self, role: Role) -> str:
        if role == Role.CRITIC:
            return "critic takes effect only with algorithm.name: ppo, or advantage: gae"
        if role == Role.TEACHER:
            return "teacher takes effect only with algorithm.name: distill"
        return "reference takes effect only with algorithm.kl_coef above 0"

    def build(self, config: Config) -> Algorithm:
        from rl_launch.algorithms.policy_gradient import PolicyGradient

        return PolicyGradient(self, config)


class DistillConfig(PolicyGradientConfig):
    """On-policy distillation from `teacher`. It has `grpo`'s keys and defaults, and `rewards` is optional."""

    default_lr: ClassVar[float] = 3e-6
    needs_rewards: ClassVar[bool] = False

    name: Literal["distill"] = "distill"  # type: ignore[assignment]
    """Selects on-policy distillation."""
    teacher_coef: float = Field(1.0, gt=0)
    """The weight of the teacher's term in each token's advantage. That term is the teacher's log-prob minus
    the student's."""

    @model_validator(mode="after")
    def _check_loss(self) -> Self:
        if self.loss == "dpo":
            raise ValueError("loss: dpo has no advantage for each token, which the teacher's term needs")
        return self

    @property
    def roles(self) -> Sequence[Role]:
        return [*super().roles, Role.TEACHER]

    @property
    def compares_within_groups(self) -> bool:
        return False

    def check_config(self, config: Config) -> None:
        if not config.has_rewards:
            for key in filter(self.is_changed, ("advantage", "whiten")):
                raise ValueError(f"algorithm.{key} takes effect only with rewards")
        elif self.samples_per_prompt == 1 and self.advantage in WITHIN_GROUP:
            raise ValueError(
                "algorithm.samples_per_prompt is 1, but rewards are compared among the samples of a prompt:"
                " use 2 or more"
            )

    def build(self, config: Config) -> Algorithm:
        from rl_launch.algorithms.distill import Distill

        return Distill(self, config)
