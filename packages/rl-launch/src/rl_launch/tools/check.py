"""`rl-launch check`: reads the data and tries the rewards as a run would, without loading any weights."""

import math
import random
import re
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rl_core import InputError
from rl_core.data import Prompt, PromptSet
from rl_core.device import Device
from rl_core.rewards import Attempt, RewardConfig, ScoringPool
from rl_core.rewards.extraction import AnswerHints, final_answer
from rl_core.rewards.notation import read_numeral
from rl_core.rewards.records import Failure, RewardOutcome, Score, TrainerState, is_timeout
from rl_core.rewards.verifiers import gold_answer
from rl_launch.config import Config, Role
from rl_launch.preflight import check_backends, open_inputs
from rl_launch.safe_text import escape_controls, redact
from rl_launch.tracking.trackers import check_trackers

FULL = 1.0
"""A verifier's maximum score. A user's function is assumed to have the same scale."""

_GOLD = "GOLD"
_BOXED = r"\boxed{GOLD}"
_ANSWER_FORMS = (
    _GOLD,
    _BOXED,
    "#### GOLD",
    "Answer: GOLD",
    "The answer is GOLD.",
    "<answer>GOLD</answer>",
    "<think>So.</think>\n<answer>GOLD</answer>",
    "<think>So.</think>\n\\boxed{GOLD}",
)
_NO_ANSWER = "The answer is 1."
_PROSE = re.compile(r"(?<![\\\w])[^\W\d_]{2,} [^\W\d_]{2,}\b")


@dataclass(frozen=True)
class Trial:
    form: str
    """The response's template, with GOLD in place of the answer."""
    response: str
    outcome: RewardOutcome

    @property
    def is_full(self) -> bool:
        return isinstance(self.outcome, Score) and self.outcome.value >= FULL


class GoldTrials:
    """Tries one reward on gold answers. `score` runs that reward on one attempt."""

    def __init__(
        self,
        reward: RewardConfig,
        score: Callable[[Attempt], RewardOutcome],
        encode: Callable[[str], list[int]],
    ) -> None:
        self._reward, self._score, self._encode = reward, score, encode
        # `math` accepts an exact copy of the gold answer without parsing it, which would prove nothing.
        self._forms = {"math": [_BOXED], "exact": [_GOLD]}.get(reward.name or "", list(_ANSWER_FORMS))

    def best(self, row: Attempt) -> Trial:
        """The best-scoring form for this row. A form that earns the full reward is tried first next time."""
        if row.answer is None:  # only check that the reward runs
            return self._try(_NO_ANSWER, "", row)
        answer = _final_result(row.answer) if self._reward.name == "math" else row.answer
        trials = []
        for form in self._forms:
            trials.append(trial := self._try(form, answer, row))
            if trial.is_full:
                self._forms.sort(key=lambda other: other != trial.form)
                break
            if is_timeout(trial.outcome):  # a lower score in another form must not hide it
                return trial
        return max(trials, key=_trial_rank)

    def _try(self, form: str, answer: str, row: Attempt) -> Trial:
        response = form.replace(_GOLD, answer)
        attempt = replace(
            row,
            response=response,
            response_ids=self._encode(response),
            trainer_state=row.trainer_state or TrainerState(),
            tagged_response=response,  # treat it as a final reply, even if the prompt opens a <think> tag
        )
        return Trial(form, response, self._score(attempt))


def _final_result(gold: str) -> str:
    """What a model would box: the gold answer, or its final result if it is a worked solution."""
    gold = gold_answer(gold)
    is_worked = _PROSE.search(re.sub(r"\\text\w*\{[^{}]*\}", "", gold)) and not read_numeral(gold)
    return (final_answer(gold, AnswerHints(words=False)) if is_worked else None) or gold


def _trial_rank(trial: Trial) -> tuple[int, float]:
    if isinstance(trial.outcome, Score):
        return 2, trial.outcome.value
    return int(trial.outcome is None), 0.0


_NAMED_ROWS = 5


@dataclass(frozen=True)
class GoldMiss:
    """A row whose gold answer did not earn the full reward."""

    row: str
    answer: str | None
    response: str
    reward: float | None
    error: str | None


@dataclass(frozen=True)
class GoldReport:
    uses_answers: bool
    """If false, `full` means nothing: a format verifier is skipped, and a function is only test-called."""
    tried: int
    full: int
    failed: int
    not_applicable: int
    posed_as: dict[str, int]
    """For each way to present a gold answer as a response, the rows that scored best with it."""
    misses: list[GoldMiss]


class GoldTally:
    def __init__(
        self,
        config: Config,
        index: int,
        pool: ScoringPool,
        encode: Callable[[str], list[int]],
        seconds: float,
    ) -> None:
        """Scores gold answers with `config.rewards[index]`. After `seconds`, further rows are skipped."""
        self._config, self._index, self._seconds = config, index, seconds
        self.reward = config.rewards[index]
        self._trials = GoldTrials(self.reward, partial(pool.outcome, index), encode)
        self._counts: Counter[str] = Counter()
        self._forms: Counter[str] = Counter()
        self._misses: list[tuple[int, GoldMiss]] = []
        self._first_failure = ""
        self._uses_answers = False

    def add(self, index: int, prompt: Prompt) -> None:
        if self._seconds <= 0 or (self.reward.name and not self.reward.needs_answer):
            return
        start = time.monotonic()
        trial = self._trials.best(
            Attempt(prompt.prompt, "", (), prompt.answer, prompt.fields, prompt.data_source)
        )
        self._seconds -= time.monotonic() - start
        self._uses_answers = prompt.answer is not None
        self._forms[trial.form] += 1
        if isinstance(trial.outcome, Failure):
            self._counts["failed"] += 1
            self._first_failure = self._first_failure or f"{prompt.origin}: it {trial.outcome.cause}"
            self._add_miss(index, prompt, trial)
        elif trial.outcome is None:
            self._counts["not_applicable"] += 1
        elif trial.is_full:
            self._counts["full"] += 1
        elif self._uses_answers:
            self._add_miss(index, prompt, trial)

    def report(self) -> GoldReport:
        """Raises `InputError` if the reward fails so often that it would stop a run."""
        counts, tried, allowed = self._counts, self._forms.total(), self._config.scoring.max_failure_share
        if counts["failed"] > allowed * tried:
            raise InputError(
                f"rewards.{self._index}: {self.reward.title} failed on {counts['failed']} of {tried} rows,"
                f" and scoring.max_failure_share is {allowed}. On {self._first_failure}"
            )
        return GoldReport(
            uses_answers=self._uses_answers,
            tried=tried,
            full=counts["full"],
            failed=counts["failed"],
            not_applicable=counts["not_applicable"],
            posed_as=dict(self._forms.most_common()),
            misses=[miss for _, miss in self._misses],
        )

    def _add_miss(self, index: int, prompt: Prompt, trial: Trial) -> None:
        """Keep the misses with the lowest row numbers, since rows arrive in any order."""
        reward = trial.outcome.value if isinstance(trial.outcome, Score) else None
        error = redact(trial.outcome.cause) if isinstance(trial.outcome, Failure) else None
        miss = GoldMiss(prompt.origin, prompt.answer, trial.response, reward, error)
        self._misses = sorted([*self._misses, (index, miss)], key=lambda pair: pair[0])[:_NAMED_ROWS]


_WORDS_AND_SIGNS = re.compile(r"\w+|\S")  # so that spacing makes no difference


@dataclass(frozen=True)
class OverlapReport:
    rows: int
    """How many of the evaluation rows read have a prompt that was also read in the training set."""
    examples: list[dict[str, str]]
    """The first few, each as its `eval` row and a `train` row."""


class OverlapFinder:
    """Finds evaluation prompts that are also trained on. Add all training rows before any evaluation row."""

    def __init__(self, train: PromptSet) -> None:
        self._train = train
        self._train_rows: dict[int, int] = {}
        self._found: list[tuple[int, str, int]] = []

    def add(self, split: str, index: int, prompt: Prompt) -> None:
        # The same text with other media is a different prompt. Hashing saves memory on large sets.
        key = hash((*_WORDS_AND_SIGNS.findall(prompt.text), *(preview.name for preview in prompt.previews)))
        if split == "train":
            self._train_rows[key] = min(index, self._train_rows.get(key, index))
        elif key in self._train_rows:
            self._found.append((index, prompt.origin, self._train_rows[key]))

    def report(self) -> OverlapReport:
        first = sorted(self._found)[:_NAMED_ROWS]
        trained = self._train.read([row for _, _, row in first])
        pairs = zip(first, trained, strict=True)
        return OverlapReport(
            len(self._found), [{"eval": own[1], "train": other.origin} for own, other in pairs]
        )


_MAX_FULL_ROWS = 50_000  # a larger set is sampled, in one pass over its files
_READING_SECONDS = 30.0
_SCORING_SECONDS = 15.0
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class SplitReport:
    rows: int
    """All rows, including dropped ones."""
    checked: int
    """If fewer than `rows`, these are a random sample, and the drops are scaled up from it."""
    dropped: int
    dropped_by_reason: dict[str, int]
    prompt_tokens: dict[str, int]
    first: dict[str, str | None]
    """The first prompt that is kept, as the model reads it, and its answer."""
    rewards: dict[str, GoldReport]
    also_in_train: OverlapReport | None
    """Only for the evaluation set."""


def check_splits(config: Config, *, every_row: bool) -> dict[str, SplitReport]:
    """A report for each split. Raises `InputError` for anything that would keep a run from starting."""
    check_trackers(config)
    inputs = open_inputs(config, weights=False)
    if device := _device_kind(config):
        check_backends(inputs.config, inputs.models, device)
    encode = partial(inputs.models[Role.ACTOR].tokenizer.encode, add_special_tokens=False, verbose=False)
    seconds = math.inf if every_row else _SCORING_SECONDS
    overlap = OverlapFinder(inputs.train) if config.data.eval else None
    reports = {}
    with ExitStack() as stack:
        pool = None
        if config.rewards:
            scoring = config.scoring.model_copy(update={"processes": 1})
            pool = stack.enter_context(ScoringPool(config.rewards, scoring))
        for prompts in inputs.sets:
            tallies = [
                GoldTally(config, i, pool, encode, seconds) for i in range(len(config.rewards)) if pool
            ]
            rows = enumerate(prompts) if every_row else _sample(prompts)
            reports[str(prompts.split)] = _check_split(prompts, rows, tallies, overlap)
    return reports


def _device_kind(config: Config) -> str | None:
    """The configured kind, even if this machine lacks it. None for a running cluster, which is not joined."""
    if config.cluster.device != "auto":
        return config.cluster.device
    return Device.find().kind if config.cluster.address is None else None


def _sample(prompts: PromptSet) -> Iterator[tuple[int, Prompt]]:
    """Rows in a random order, so that they are a fair sample whenever the time runs out."""
    count = len(prompts) if len(prompts) <= _MAX_FULL_ROWS else prompts.read_ahead
    order = random.Random(0).sample(range(len(prompts)), count)
    spent, since = 0.0, time.monotonic()
    for start in range(0, count, prompts.read_ahead):
        indices = order[start : start + prompts.read_ahead]
        fetched = prompts.read(indices)
        if not start:  # the first pass is needed for any sample at all
            since = time.monotonic()
        for pair in zip(indices, fetched, strict=True):
            spent += time.monotonic() - since
            yield pair
            if spent > _READING_SECONDS:
                return
            since = time.monotonic()


def _check_split(
    prompts: PromptSet,
    rows: Iterator[tuple[int, Prompt]],
    tallies: Sequence[GoldTally],
    overlap: OverlapFinder | None,
) -> SplitReport:
    lengths = array("i")
    reasons: Counter[str] = Counter()
    for index, prompt in rows:
        lengths.append(len(prompt.ids))
        if prompt.unfit:
            reasons[prompt.unfit] += 1
            continue
        for tally in tallies:
            tally.add(index, prompt)
        if overlap:
            overlap.add(prompts.split, index, prompt)
    if reasons.total() == len(lengths):
        raise InputError(
            f"data.{prompts.split}: all {len(lengths):,} rows read are dropped ({', '.join(reasons)})."
            f" They have {min(lengths)} to {max(lengths)} tokens,"
            f" and data.max_prompt_tokens is {prompts.config.max_prompt_tokens}"
        )
    dropped = {reason: round(count * len(prompts) / len(lengths)) for reason, count in reasons.most_common()}
    first = next(prompt for prompt in prompts if not prompt.unfit)
    tokens = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    return SplitReport(
        rows=len(prompts),
        checked=len(lengths),
        dropped=sum(dropped.values()),
        dropped_by_reason=dropped,
        prompt_tokens=dict(zip(_PERCENTILES, map(int, tokens), strict=True)),
        first={"prompt": first.text, "answer": first.answer},
        rewards={tally.reward.label: tally.report() for tally in tallies},
        also_in_train=overlap.report() if overlap and prompts.split == "eval" else None,
    )


_QUOTED_CHARACTERS = 100


def format_reports(config: Config, reports: Mapping[str, SplitReport]) -> str:
    lines = [line for split in reports for line in (*_format_split(config, split, reports), "")]
    first = reports["train"].first
    lines += ["The first prompt, as the model reads it:"]
    lines += [f"  | {line}" for line in str(first["prompt"]).split("\n")]
    lines += ["It has no gold answer." if first["answer"] is None else f"Its gold answer: {first['answer']}"]
    if config.reward_model:
        lines += ["", "The reward model was not run, since that takes its weights."]
    return escape_controls("\n".join(lines))


def _format_split(config: Config, split: str, reports: Mapping[str, SplitReport]) -> Iterator[str]:
    report = reports[split]
    about = "" if report.checked == report.rows else "about "
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in report.dropped_by_reason.items())
    yield f"data.{split}: {report.rows:,} rows, {about}{report.dropped:,} dropped" + (
        reasons and f" ({reasons})"
    )
    if about:
        yield f"  from a random sample of {report.checked:,} rows; --all reads every row"
    if split == "eval" and config.data.max_eval_prompts:
        yield f"  a run evaluates on the first {config.data.max_eval_prompts:,} that are kept"
    tokens = ", ".join(f"{name} {count:,}" for name, count in report.prompt_tokens.items())
    yield f"  prompt tokens: {tokens} (data.max_prompt_tokens is {config.data.max_prompt_tokens:,})"
    if overlap := report.also_in_train:
        yield from _format_overlap(overlap, whole=all(own.checked == own.rows for own in reports.values()))
    for label, gold in report.rewards.items():
        yield f"  reward {label}: {_format_gold(gold)}"
        yield from (f"    {_format_miss(miss)}" for miss in gold.misses)


def _format_overlap(overlap: OverlapReport, whole: bool) -> Iterator[str]:
    count = (
        f"{overlap.rows:,}" if whole else f"{overlap.rows:,} among the rows read; --all compares every row"
    )
    yield f"  prompts that are also in data.train: {count}"
    yield from (f"    {pair['eval']} is {pair['train']}" for pair in overlap.examples)


def _format_gold(gold: GoldReport) -> str:
    if not gold.tried:
        return "reads no gold answer, so it was not tried"
    form = _quoted(next(iter(gold.posed_as)))
    if gold.uses_answers:
        posed = "posed as" if len(gold.posed_as) == 1 else "mostly posed as"
        parts = [f"{gold.full:,} of {gold.tried:,} gold answers earn full reward, {posed} {form}"]
    else:
        parts = [f"there are no gold answers; it was run on {gold.tried:,} rows with the response {form}"]
    parts += [f"it does not apply to {gold.not_applicable:,}"] if gold.not_applicable else []
    parts += [f"it failed on {gold.failed:,}"] if gold.failed else []
    return "; ".join(parts)


def _format_miss(miss: GoldMiss) -> str:
    gold = "" if miss.answer is None else f"against {_quoted(miss.answer)}, "
    result = f"earns {miss.reward:g}" if miss.error is None else f"fails: it {miss.error:.300}"
    return f"{miss.row}: {gold}{_quoted(miss.response)} {result}"


def _quoted(text: str) -> str:
    shortened = text if len(text) <= _QUOTED_CHARACTERS else text[:_QUOTED_CHARACTERS] + "..."
    return '"' + shortened.replace("\n", "\\n") + '"'
