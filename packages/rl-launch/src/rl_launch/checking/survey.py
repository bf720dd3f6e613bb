"""Reading each split as a run would, and counting what becomes of its rows."""

import math
import random
import time
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

from rl_core import InputError
from rl_core.data import Prompt, PromptSet
from rl_core.device import Device
from rl_core.rewards import ScoringPool
from rl_launch.checking.gold import GoldReport, GoldTally
from rl_launch.checking.overlap import OverlapFinder, OverlapReport
from rl_launch.config import Config, Role
from rl_launch.preflight import check_backends, open_inputs
from rl_launch.tracking.trackers import check_trackers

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
