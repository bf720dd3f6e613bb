"""Per-token KL(policy || reference) estimates, policy-gradient surrogates, and the `Loss` classes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rl_core.algorithms.rejection import Rejection, accepted
from rl_core.errors import InputError
from rl_core.records import Batch, Column
from rl_core.stats import Stat, Stats

KlEstimator = Literal["k1", "abs", "mse", "k3"]

MAX_LOG_RATIO = 20.0
"""Log-ratios are clamped to this before `exp`, so that one stray token cannot overflow an update."""


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor, estimator: KlEstimator = "k3") -> Tensor:
    """With d = logprobs - ref_logprobs: k1 is d, abs is |d|, mse is d^2 / 2, and k3 is exp(-d) + d - 1."""
    difference = logprobs - ref_logprobs
    match estimator:
        case "k1":
            return difference
        case "abs":
            return difference.abs()
        case "mse":
            return difference.square() / 2
        case "k3":
            difference = difference.clamp(min=-MAX_LOG_RATIO)
            return (-difference).expm1() + difference
    raise ValueError(f"unknown KL estimator {estimator!r}; use k1, abs, mse or k3")


def adapt_kl_coef(coef: float, kl: float, target: float, samples: int, horizon_samples: int) -> float:
    """The proportional controller of Ziegler et al. (2019), after `samples` whose mean KL was `kl`."""
    error = max(-0.2, min(0.2, kl / target - 1))
    return coef * (1 + error * min(1.0, samples / horizon_samples))


def bounded_ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def clipped_surrogate(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss. Like the other surrogates, it returns losses and a clipped mask, both [tokens]."""
    ratio = bounded_ratio(logprobs - old_logprobs)
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    return torch.where(clipped > free, clipped, free), clipped > free


def dual_clipped(losses: Tensor, advantages: Tensor, max_ratio: float) -> tuple[Tensor, Tensor]:
    """The dual clip of Ye et al. (2020). PPO's own leaves the loss of a negative advantage unbounded."""
    ceiling = -advantages * max_ratio
    capped = (advantages < 0) & (losses > ceiling)
    return torch.where(capped, ceiling, losses), capped


def gspo_surrogate(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """GSPO's loss for one sample, whose tokens share the geometric mean of their ratios.

    This is the paper's GSPO-token. It equals GSPO when a sample has one advantage. Otherwise each token's
    advantage and importance weight still apply to that token alone.
    """
    fixed = logprobs.detach()
    return clipped_surrogate(logprobs - fixed, (old_logprobs - fixed).mean(), advantages, clip_low, clip_high)


def cispo_surrogate(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """CISPO's loss: the clipped ratio is a detached weight, so clipped tokens keep their gradient."""
    ratio = bounded_ratio(logprobs.detach() - old_logprobs)
    weight = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -weight * advantages * logprobs, weight != ratio


Surrogate = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(log-probs, old log-probs, advantages) -> losses, each [tokens], for one sample's unmasked tokens."""

_Average = Literal["token", "sequence", "sum", "budget"]
_SurrogateName = Literal["clipped", "gspo", "cispo"]
_Correction = Literal["none", "truncate", "mask"]


class _UnmaskedTokens:
    """A batch's per-token columns where LOSS_MASK is set, on the device of the head's `output`.

    Tokens are selected, not multiplied by the mask, so a NaN in a masked token cannot reach the gradient.
    """

    def __init__(self, batch: Batch, output: Column) -> None:
        self._batch, self._device = batch, batch[output].values.device
        self._places = batch[Column.LOSS_MASK].values.nonzero().squeeze(1).to(self._device)
        self.counts = _unmasked_counts(batch)

    def __getitem__(self, name: Column) -> Tensor:
        return self._batch[name].values.to(self._device)[self._places]

    def by_sample(self, *columns: Tensor) -> list[tuple[Tensor, ...]]:
        return list(zip(*(column.split_with_sizes(self.counts) for column in columns), strict=True))


def _unmasked_counts(batch: Batch) -> list[int]:
    return [int(mask.sum()) for mask in batch[Column.LOSS_MASK]]


def _old(batch: Batch) -> Column:
    return Column.OLD_LOGPROBS if Column.OLD_LOGPROBS in batch else Column.LOGPROBS


def _mean(values: Tensor) -> Stat:
    return Stat("mean", float(values.detach().sum()), len(values))


@dataclass(frozen=True)
class PolicyLoss:
    """Surrogate + kl_coef * KL - entropy_coef * entropy.

    It reads LOSS_MASK and ADVANTAGES, and REF_LOGPROBS when `kl_coef` is set. Without OLD_LOGPROBS in the
    batch, the update is taken to be on-policy.

    `average` is the mean over tokens (`token`), or the mean over samples of each one's mean (`sequence`), sum
    (`sum`), or sum divided by `budget_tokens` (`budget`).

    `correction` is importance sampling for off-policy tokens: it multiplies each token's surrogate by exp(old
    - SAMPLING_LOGPROBS), or with `sequence_weights` by the product of these over its sample. A weight above
    `max_weight` is truncated to it, or masked to 0. So is one below `min_weight` masked.

    What `reject` rejects leaves every term and the denominator. That needs OLD_LOGPROBS.

    With `dual_clip`, the `clipped` surrogate's ratio also stops there if the advantage is negative.
    """

    clip_low: float = 0.2
    clip_high: float = 0.2
    kl_coef: float = 0.0
    kl_estimator: KlEstimator = "k3"
    entropy_coef: float = 0.0
    average: _Average = "token"
    budget_tokens: int = 1
    surrogate: _SurrogateName | Surrogate = "clipped"
    correction: _Correction = "none"
    max_weight: float = 2.0
    min_weight: float = 0.0
    sequence_weights: bool = False
    reject: Sequence[Rejection] = ()
    dual_clip: float | None = None

    def __post_init__(self) -> None:
        for key, names in (("average", _Average), ("surrogate", _SurrogateName), ("correction", _Correction)):
            given = getattr(self, key)
            if given not in get_args(names) and not (key == "surrogate" and callable(given)):
                raise ValueError(f"unknown {key} {given!r}; use one of {', '.join(get_args(names))}")
        if self.dual_clip is not None and self.surrogate != "clipped":
            raise ValueError("dual_clip needs the surrogate clipped")

    @property
    def needs_entropy(self) -> bool:
        return self.entropy_coef != 0

    def weight(self, batch: Batch) -> float:
        counts = _unmasked_counts(self._accepted(batch))
        if self.average == "token":
            return sum(counts)
        return sum(count > 0 for count in counts) * (self.budget_tokens if self.average == "budget" else 1)

    def bundles(self, batch: Batch) -> list[list[int]]:
        reads_all = self.kl_coef != 0 or self.needs_entropy or callable(self.surrogate)
        rows = enumerate(zip(self._accepted(batch)[Column.LOSS_MASK], batch[Column.ADVANTAGES], strict=True))
        return [[i] for i, (mask, advantages) in rows if (mask if reads_all else advantages[mask]).any()]

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        live = _UnmaskedTokens(self._accepted(batch), Column.LOGPROBS)
        logprobs = live[Column.LOGPROBS]
        losses, stats = self._surrogate(live, logprobs, live[_old(batch)].detach(), live[Column.ADVANTAGES])
        if self.correction != "none":
            weights, weight_stats = self._importance_weights(batch, live)
            losses, stats = losses * weights, stats | weight_stats
        if self.kl_coef:
            kl = kl_estimate(logprobs, live[Column.REF_LOGPROBS], self.kl_estimator)
            losses = losses + self.kl_coef * kl
            stats["kl"] = _mean(kl)
        if self.needs_entropy:
            losses = losses - self.entropy_coef * live[Column.ENTROPY]
            stats["entropy"] = _mean(live[Column.ENTROPY])
        if self.average == "sequence":
            counts = torch.tensor(live.counts, dtype=torch.int64, device=losses.device)
            losses = losses / counts.repeat_interleave(counts)
        return losses.sum(), stats

    def _accepted(self, batch: Batch) -> Batch:
        return batch.with_columns({Column.LOSS_MASK: accepted(batch, self.reject)}) if self.reject else batch

    def _importance_weights(self, batch: Batch, live: _UnmaskedTokens) -> tuple[Tensor, dict[str, Stat]]:
        """One for each `live` token. A sample's product also spans its tokens that were rejected."""
        sampled = _UnmaskedTokens(batch, Column.LOGPROBS) if self.sequence_weights else live
        log_weights = sampled[_old(batch)].detach() - sampled[Column.SAMPLING_LOGPROBS]
        if self.sequence_weights:
            log_weights = torch.stack([tokens.sum() for (tokens,) in sampled.by_sample(log_weights)])
        weights = bounded_ratio(log_weights)
        over, under = weights > self.max_weight, weights < self.min_weight
        weights = weights.masked_fill(over, self.max_weight if self.correction == "truncate" else 0)
        weights, touched, stats = weights.masked_fill(under, 0), over | under, {}
        if self.sequence_weights:
            counts = torch.tensor(live.counts, dtype=torch.int64, device=weights.device)
            stats["sequence_weight_mean"] = _mean(weights[counts > 0])
            weights, touched = weights.repeat_interleave(counts), touched.repeat_interleave(counts)
        return weights, stats | {"truncated_weight_share": _mean(touched)}

    def _surrogate(
        self, live: _UnmaskedTokens, logprobs: Tensor, old: Tensor, advantages: Tensor
    ) -> tuple[Tensor, dict[str, Stat]]:
        clip = (self.clip_low, self.clip_high)
        if not any(live.counts):
            return logprobs, {}
        if self.surrogate in ("clipped", "cispo"):
            function = clipped_surrogate if self.surrogate == "clipped" else cispo_surrogate
            losses, clipped = function(logprobs, old, advantages, *clip)
            stats = {"clipped_share": _mean(clipped)}
            if self.dual_clip is not None:
                losses, capped = dual_clipped(losses, advantages, self.dual_clip)
                stats["dual_clipped_share"] = _mean(capped)
            return losses, stats
        samples = [sample for sample in live.by_sample(logprobs, old, advantages) if len(sample[0])]
        if callable(self.surrogate):
            return torch.cat([_checked(self.surrogate(*sample), sample[0]) for sample in samples]), {}
        parts = [gspo_surrogate(new, old, advantages, *clip) for new, old, advantages in samples]
        losses, clipped = (torch.cat(column) for column in zip(*parts, strict=True))
        return losses, {"clipped_share": _mean(clipped)}


def _checked(losses: object, logprobs: Tensor) -> Tensor:
    if not isinstance(losses, Tensor) or losses.shape != logprobs.shape:
        found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise InputError(
            f"a loss function must return one loss for each of {len(logprobs)} tokens; got {found}"
        )
    if logprobs.requires_grad and not losses.requires_grad:
        raise InputError("a loss function must return a tensor that is computed from its log-probs")
    return losses


@dataclass(frozen=True)
class PreferenceLoss:
    """DPO, averaged over pairs. It reads LOSS_MASK, REF_LOGPROBS, and the ADVANTAGES of `best_and_worst`."""

    beta: float = 0.1

    @property
    def needs_entropy(self) -> bool:
        return False

    def weight(self, batch: Batch) -> float:
        return len(self.bundles(batch))

    def bundles(self, batch: Batch) -> list[list[int]]:
        """Each group's chosen and rejected sample."""
        signs = [float(row.sum().sign()) for row in batch[Column.ADVANTAGES]]
        pairs = [[i for i in indices if signs[i]] for indices in batch.members().values()]
        if any(pair and sorted(signs[i] for i in pair) != [-1, 1] for pair in pairs):
            raise ValueError("DPO needs each group's one chosen and one rejected sample in the same batch")
        return [sorted(pair, key=lambda i: -signs[i]) for pair in pairs if pair]

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        live = _UnmaskedTokens(batch, Column.LOGPROBS)
        log_ratios = live[Column.LOGPROBS] - live[Column.REF_LOGPROBS]
        rewards = self.beta * torch.stack([tokens.sum() for (tokens,) in live.by_sample(log_ratios)])
        pairs = self.bundles(batch)
        margins = rewards[[chosen for chosen, _ in pairs]] - rewards[[rejected for _, rejected in pairs]]
        return -logsigmoid(margins).sum(), {"margin": _mean(margins), "kl": _mean(log_ratios)}


class _TokenMean:
    """A loss that is the mean over the tokens of LOSS_MASK."""

    @property
    def needs_entropy(self) -> bool:
        return False

    def weight(self, batch: Batch) -> float:
        return sum(_unmasked_counts(batch))

    def bundles(self, batch: Batch) -> list[list[int]]:
        return [[index] for index, count in enumerate(_unmasked_counts(batch)) if count]


@dataclass(frozen=True)
class CrossEntropyLoss(_TokenMean):
    """Supervised fine-tuning: the negative log-prob, averaged over the tokens of LOSS_MASK."""

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        return -_UnmaskedTokens(batch, Column.LOGPROBS)[Column.LOGPROBS].sum(), {}


REF_LOGPROB_SUM = "ref_logprob_sum"
"""A column with one float32 a sample: the `logprob_sums` of the reference."""


def logprob_sums(batch: Batch) -> Tensor:
    """[samples]: each one's LOGPROBS, summed where LOSS_MASK is set."""
    live = _UnmaskedTokens(batch, Column.LOGPROBS)
    return torch.stack([tokens.sum() for (tokens,) in live.by_sample(live[Column.LOGPROBS])])


@dataclass(frozen=True)
class OfflinePreferenceLoss:
    """DPO on given pairs, averaged over them. It reads LOSS_MASK and REF_LOGPROB_SUM.

    A group is one pair, and its sample with the lower id is the chosen one.

    `sigmoid` is DPO's loss, with the labels taken to be wrong with probability `label_smoothing`. `ipo` is
    (d - 1 / (2 beta))^2, where d is the difference of the two samples' log-ratios per token.

    `sft_coef` adds the mean cross-entropy of the chosen tokens. That mean is over tokens, not pairs, so it
    needs `chosen_tokens_mean`: the chosen samples' mean length in the whole batch, on all ranks.
    """

    beta: float = 0.1
    kind: Literal["sigmoid", "ipo"] = "sigmoid"
    label_smoothing: float = 0.0
    sft_coef: float = 0.0
    chosen_tokens_mean: float = 1.0

    @property
    def needs_entropy(self) -> bool:
        return False

    def weight(self, batch: Batch) -> float:
        return len(self.bundles(batch))

    def bundles(self, batch: Batch) -> list[list[int]]:
        """Each group's chosen and rejected sample."""
        pairs = [sorted(indices, key=batch.ids.__getitem__) for indices in batch.members().values()]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError("DPO needs each group's one chosen and one rejected sample in the same batch")
        return pairs

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        logprobs = logprob_sums(batch)
        log_ratios = logprobs - batch[REF_LOGPROB_SUM].values.to(logprobs.device)
        chosen, rejected = map(list, zip(*self.bundles(batch), strict=True))
        counts = _unmasked_counts(batch)
        margins = self.beta * (log_ratios[chosen] - log_ratios[rejected])
        if self.kind == "ipo":
            per_token = log_ratios / log_ratios.new_tensor(counts)
            losses = (per_token[chosen] - per_token[rejected] - 1 / (2 * self.beta)).square()
        else:
            doubt = self.label_smoothing
            losses = -(1 - doubt) * logsigmoid(margins) - doubt * logsigmoid(-margins)
        stats = {
            "accuracy": _mean(margins > 0),
            "margin": _mean(margins),
            "chosen_reward": _mean(self.beta * log_ratios[chosen]),
            "rejected_reward": _mean(self.beta * log_ratios[rejected]),
        }
        if self.sft_coef:
            losses = losses - self.sft_coef * logprobs[chosen] / self.chosen_tokens_mean
            total = -float(logprobs[chosen].detach().sum())
            stats["sft_loss"] = Stat("mean", total, sum(counts[index] for index in chosen))
        return losses.sum(), stats


@dataclass(frozen=True)
class ValueLoss(_TokenMean):
    """PPO's clipped squared error, halved, over tokens. It reads LOSS_MASK, OLD_VALUES and RETURNS."""

    clip: float | None = 0.2

    def __call__(self, batch: Batch) -> tuple[Tensor, Stats]:
        live = _UnmaskedTokens(batch, Column.VALUES)
        values, old, returns = live[Column.VALUES], live[Column.OLD_VALUES], live[Column.RETURNS]
        near = values if self.clip is None else values.clamp(old - self.clip, old + self.clip)
        free, clipped = (values - returns).square(), (near - returns).square()
        losses = torch.where(clipped > free, clipped, free) / 2
        return losses.sum(), {"clipped_share": _mean(clipped > free), "value_mean": _mean(values)}
