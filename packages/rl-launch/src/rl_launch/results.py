"""What a sample, a batch, an evaluation and a step come to. The logs are derived from these."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypeVar

from rl_core import RunError

if TYPE_CHECKING:
    from rl_core.data import TokenGroup
    from rl_launch.workers.jobs import WorkerReport

WORK_STATS = "work/"
"""The prefix of the stats that count tokens and FLOPs. They are logged only as rates."""
FRESH_GAP, STALE_GAP = "rollout/logprob_gap", "rollout/stale_logprob_gap"
# Rounding alone gives about 1e-6 in float32 and 0.06 in bfloat16; weights one large step old give 0.7.
GAP_LIMITS = {False: 0.01, True: 0.25}
"""The largest mean log-prob gap that rounding explains, by whether the model runs in bfloat16."""
_QUANTIZED_GAP_LIMIT = 0.5


def gap_limit(half_precision: bool, quantization: str | None) -> float:
    """The largest mean log-prob gap that is no sign of a fault, given `rollout.quantization`."""
    return _QUANTIZED_GAP_LIMIT if quantization else GAP_LIMITS[half_precision]


def loss_mask_spans(
    ids: Sequence[int], mask: Sequence[bool], decode: Callable[[list[int]], Any], forks: Collection[int] = ()
) -> list[dict[str, Any]]:
    """A response's text, cut wherever its loss mask changes, and before the tokens at which it `forks`."""
    starts = [i for i in range(len(ids)) if not i or mask[i] != mask[i - 1] or i in forks]
    return [
        {"text": str(decode(list(ids[start:end]))), "tokens": end - start, "loss_mask": bool(mask[start])}
        | ({"fork": True} if start in forks else {})
        for start, end in pairwise([*starts, len(ids)])
    ]


@dataclass(kw_only=True)
class SampleResult:
    """One scored response. Its fields are the keys of a line of `samples/*.jsonl`."""

    group: int = 0
    sample: int = 0
    """Its number within the group."""
    prompt: str
    response: str
    finish_reason: str
    reward: float | None
    """None in a run without rewards, or if scoring failed and the failed reward sets no value for that."""
    rewards: Mapping[str, float]
    """The parts of the reward, by label. A reward that does not apply has none."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What the rewards gave `log_extra`, and a judge's reason, as `label/key`."""
    answer: Any
    data_source: str
    tokens: int
    version: int
    """Of the weights that sampled its first token."""
    media: Sequence[str] = ()
    failure: str | None = None
    """`error` or `timeout`."""
    message: str = ""
    failed: Sequence[str] = ()
    """The labels of the rewards that failed."""
    dropped: str | None = None
    """Why its group was not trained."""
    messages: Sequence[Mapping[str, Any]] | None = None
    """An episode's conversation. Its `response` is the last turn, and its `tokens` are the model's own."""
    episode: Mapping[str, int] | None = None
    """An episode's turns, calls, failed calls by kind, forks and restarts. Counts of 0 are left out."""
    spans: Sequence[Mapping[str, Any]] = ()
    """An episode's tokens after the prompt, as `loss_mask_spans` gives them."""

    def as_json(self) -> dict[str, Any]:
        """Without the optional fields that do not apply."""
        unused = [name for name in ("extras", "media", "dropped", "spans") if not getattr(self, name)]
        unused += ["messages", "episode"] if self.episode is None else []
        unused += [] if self.failure else ["failure", "message", "failed"]
        return {name: value for name, value in vars(self).items() if name not in unused}

    def has_failed(self, name: str) -> bool:
        """Whether the reward behind `name`, a label or `label/extra`, failed on this sample."""
        return name.partition("/")[0] in self.failed


@dataclass(frozen=True, kw_only=True)
class EpisodeResult:
    """What the scorer is told of an episode, in the column EPISODE."""

    messages: Sequence[dict[str, Any]]
    prompt_messages: int
    finish_reason: str
    counts: Mapping[str, int]
    last_turn_tokens: int
    spent_tokens: int
    """Of `rollout.max_new_tokens`."""
    reward: float | None
    """The environment's or the program's."""
    failure: str | None
    environment: Mapping[str, Any] | None
    tool_rewards: Sequence[float]


_Sample = TypeVar("_Sample", bound=SampleResult)


def with_lowest_rewards(samples: Sequence[_Sample]) -> list[_Sample]:
    """Copies for taking means. A reward that failed is replaced by the lowest one seen, and at most 0.

    Responses that break a reward are rarely good ones, so leaving them out would raise the mean. A reward
    that no sample has stays missing: on an unknown scale, even 0 may be high.
    """
    totals = [sample.reward for sample in samples if sample.reward is not None]
    total = min(0.0, *totals) if totals else None
    lowest: dict[str, float] = {}
    for sample in samples:
        for name, value in sample.rewards.items():
            lowest[name] = min(value, lowest.get(name, 0.0))

    def filled(sample: _Sample) -> _Sample:
        lost = {name: low for name, low in lowest.items() if sample.has_failed(name)}
        reward = total if sample.reward is None else sample.reward
        return replace(sample, reward=reward, rewards={**lost, **sample.rewards})

    return [filled(sample) if sample.failure else sample for sample in samples]


@dataclass
class FailureCount:
    """How many samples could not be scored."""

    samples: int = 0
    errors: int = 0
    timeouts: int = 0
    first_message: str = ""

    def add(self, samples: Iterable[SampleResult]) -> None:
        for sample in samples:
            self.samples += 1
            self.errors += sample.failure == "error"
            self.timeouts += sample.failure == "timeout"
            self.first_message = self.first_message or sample.message

    def check(self, allowed_share: float, expected_samples: int = 0) -> None:
        """Stop if too large a share has failed: of the samples so far, or of those expected in all."""
        if (failed := self.errors + self.timeouts) > allowed_share * max(self.samples, expected_samples):
            raise RunError(
                f"scoring failed for {failed} of {self.samples} samples"
                f" ({self.errors} errors, {self.timeouts} time-outs),"
                f" and scoring.max_failure_share is {allowed_share}. The first: {self.first_message}"
            )


@dataclass(frozen=True, kw_only=True)
class DatasetSample:
    """One response from the data. Its fields are the keys of a line of `samples/*.jsonl`."""

    group: int
    """Counts the rows that were trained."""
    sample: int
    prompt: str
    response: str
    tokens: int
    """Those that are trained."""
    data_source: str
    row: str
    """The file and row."""
    label: str | None
    """In a pair, `chosen` or `rejected`."""
    media: Sequence[str]
    spans: Sequence[Mapping[str, Any]]
    """If only a part of the response is trained, what `loss_mask_spans` gives."""

    def as_json(self) -> dict[str, Any]:
        optional = ("label", "media", "spans")
        return {name: value for name, value in vars(self).items() if value or name not in optional}


@dataclass(frozen=True)
class TrainingBatch:
    """The groups that a step trains. Their tensors are in the dock."""

    step: int
    groups: Sequence[int]
    samples: Sequence[SampleResult] = ()
    """Those that were generated."""
    dropped: Sequence[SampleResult] = ()
    """The samples of the groups that were dropped while the batch was being filled."""
    dataset_samples: Sequence[DatasetSample] = ()
    """Those that were read from the data."""
    token_groups: Mapping[int, TokenGroup] = field(default_factory=dict)
    """The tokens of those, by group."""

    @property
    def tokens(self) -> int:
        """Of the responses that are trained."""
        return sum(s.tokens for s in self.samples) + sum(s.tokens for s in self.dataset_samples)

    def sample_lines(self) -> list[dict[str, Any]]:
        generated = (sample.as_json() for sample in (*self.samples, *self.dropped))
        return [*generated, *(sample.as_json() for sample in self.dataset_samples)]


class BatchUnfilled(RunError):
    """The filter let too few groups through. The run is otherwise sound, and can be saved."""

    def __init__(self, message: str, samples: Sequence[SampleResult]) -> None:
        super().__init__(message)
        self.samples = samples


@dataclass(frozen=True)
class PromptCounts:
    """Since the start of the run. Every prompt drawn is trained, pending or dropped."""

    drawn: int
    trained: int
    pending: int
    dropped: Mapping[str, int]
    """By reason."""
    epoch: int
    cut: int | None = None
    """The trained rows of a dataset that were cut to `data.max_tokens`."""
    source_names: Sequence[str] = ()
    """The `data_source` values that have metrics of their own."""
    source_epochs: Mapping[str, float] = field(default_factory=dict)
    """With weights, the passes over each source."""


@dataclass(frozen=True)
class TrainingResult:
    batch: TrainingBatch
    prompts: PromptCounts
    report: WorkerReport
    seconds: float


@dataclass(frozen=True)
class EvaluationResult:
    step: int
    samples: Sequence[SampleResult]
    """The greedy responses. Without rewards, those that were sampled for the held-out stages, if any."""
    seconds: float
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Of the algorithm's held-out stages."""

    @property
    def reward(self) -> float | None:
        """The mean over all prompts, so that no failure can make a checkpoint the best."""
        rewards = [s.reward for s in with_lowest_rewards(self.samples) if s.reward is not None]
        return fmean(rewards) if rewards else None


@dataclass
class StepResult:
    """Step 0 trains nothing."""

    step: int
    training: TrainingResult | None = None
    evaluation: EvaluationResult | None = None
