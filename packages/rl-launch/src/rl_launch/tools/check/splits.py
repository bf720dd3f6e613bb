"""Reading each split as a run would: its drops, lengths, first row, and overlap with the training set."""

import math
import random
import re
import time
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_core import InputError
from rl_core.data import Prompt, PromptSet, RowSet, TrainingRow
from rl_core.device import Device
from rl_core.lora import adapter_of
from rl_core.rewards import ScoringPool
from rl_launch.config import Config, Role
from rl_launch.preflight import check_backends, open_inputs
from rl_launch.preflight.branch import Branch, plan_branch
from rl_launch.preflight.inputs import RunInputs
from rl_launch.run.fingerprints import training_fingerprints
from rl_launch.run.record import Parent
from rl_launch.run.restoring import check_copy
from rl_launch.run.run_copy import RunCopy
from rl_launch.run.user_callbacks import load_callbacks
from rl_launch.tools.check.agent import AgentReport, Reset, check_agent
from rl_launch.tools.check.gold import NAMED_ROWS, GoldReport, GoldTally
from rl_launch.tools.check.judge import TRIAL_CALLS, JudgeCalls, JudgeReport, JudgeTally, count_calls
from rl_launch.tools.check.sources import SourceReport, SourceTally
from rl_launch.tracking.trackers import check_trackers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_WORDS_AND_SIGNS = re.compile(r"\w+|\S")  # so that spacing makes no difference


@dataclass(frozen=True)
class OverlapReport:
    rows: int
    """The number of evaluation rows that were also read in the training set. RL compares prompts."""
    examples: list[dict[str, str]]
    """The first few, each as its `eval` row and a `train` row."""


class OverlapFinder:
    """Finds evaluation prompts that are also trained on. Add all training rows before any evaluation row."""

    def __init__(self, train: RowSet[Any]) -> None:
        self._train = train
        self._train_rows: dict[int, int] = {}
        self._found: list[tuple[int, str, int]] = []

    def add(self, split: str, index: int, row: Prompt | TrainingRow) -> None:
        # The same text with other media is a different row. Hashing saves memory on large sets.
        if isinstance(row, Prompt):
            key = hash((*_WORDS_AND_SIGNS.findall(row.text), *(preview.name for preview in row.previews)))
        else:
            key = hash(tuple((g.prompt, g.responses, *(p.name for p in g.previews)) for g in row.groups))
        if split == "train":
            self._train_rows[key] = min(index, self._train_rows.get(key, index))
        elif key in self._train_rows:
            self._found.append((index, row.origin, self._train_rows[key]))

    def report(self) -> OverlapReport:
        first = sorted(self._found)[:NAMED_ROWS]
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
    tokens: dict[str, int]
    """Percentiles of the prompts' lengths, or of each row's longest sample."""
    cut: int
    first: dict[str, Any]
    """The first row that is kept, as the model reads it: a prompt and its answer, or a row's `samples`."""
    sources: list[SourceReport]
    rewards: dict[str, GoldReport]
    """Without the judges."""
    also_in_train: OverlapReport | None
    """Only for the evaluation set."""


@dataclass(frozen=True)
class AdapterReport:
    parameters: int
    matrices: int
    quantized: bool
    """Whether the model that it adapts has 4-bit weights."""


@dataclass(frozen=True)
class CheckReport:
    splits: dict[str, SplitReport]
    adapters: dict[Role, AdapterReport]
    """Of the trained roles that have one."""
    agent: AgentReport | None
    judges: dict[str, JudgeReport]
    branch: Branch | None
    """If the run is a branch that has yet to begin."""


def check_run(config: Config, *, every_row: bool, judge_calls: int | None = None) -> CheckReport:
    """Raises `InputError` for anything that would keep a run from starting."""
    load_callbacks(config)
    check_trackers(config)
    if config.run.copy_to:
        check_copy(RunCopy(config))
    # A branch is compared with its parent by the content of the model's files.
    inputs = open_inputs(config, quick=config.run.start_from is None)
    branch = _plan_branch(config, inputs) if config.run.start_from else None
    if device := _device_kind(config):
        check_backends(inputs.config, inputs.models, device)
    tokenizer = inputs.models[Role.ACTOR].tokenizer
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    seconds = math.inf if every_row else _SCORING_SECONDS
    overlap = OverlapFinder(inputs.data.train) if config.data.eval else None
    agent, train = None, inputs.data.train
    resets: list[Reset] = []
    if config.agent and isinstance(train, PromptSet) and any(not row.unfit for row in train):
        agent, resets = check_agent(inputs.config, inputs.models[Role.ACTOR], train)
    with ExitStack() as stack:
        pool = None
        if config.rewards:
            scoring = config.scoring.model_copy(update={"processes": 1})
            episodes, environment = bool(config.agent), bool(config.agent and config.agent.environment)
            pool = stack.enter_context(
                ScoringPool(config.rewards, scoring, episodes=episodes, environment=environment)
            )

        calls = TRIAL_CALLS if judge_calls is None else judge_calls
        async_rows = judge_calls if every_row else calls
        judges = {i: JudgeTally(config, i, calls) for i, r in enumerate(config.rewards) if r.name == "judge"}
        sources: dict[str, SourceTally] = {}

        def check(rows: RowSet[Any], overlap: OverlapFinder | None) -> SplitReport:
            tried = [i for i in range(len(config.rewards)) if isinstance(rows, PromptSet) and i not in judges]
            tallies = [GoldTally(config, index, pool, encode, seconds, async_rows) for index in tried if pool]
            for tally, (row, reset) in product(tallies, resets if rows is train else ()):
                tally.add_reset(row, reset.attributes)
            read = enumerate(rows) if every_row else _sample(rows)
            sources[rows.split] = counts = SourceTally(rows)
            return _check_split(rows, read, tallies, list(judges.values()), counts, overlap, tokenizer)

        reports = {str(rows.split): check(rows, overlap) for rows in inputs.sets}
        scored = dict(reports)  # in sft and offline_dpo, data.eval is read again as prompts
        if (prompts := inputs.data.held_out_prompts) and prompts is not inputs.data.held_out:
            scored["eval"] = check(prompts, None)
            reports["eval"] = replace(reports["eval"], rewards=scored["eval"].rewards)
        steps = _steps(config, inputs, branch, reports["train"])
        judged = {
            judge.reward.label: judge.report(
                pool, _judge_calls(config, index, steps, prompts, scored, sources)
            )
            for index, judge in judges.items()
            if pool
        }
    adapters = {
        role: AdapterReport(adapter.parameters, len(adapter.targets), bool(model.spec.quantization))
        for role, model in inputs.models.items()
        if role.trains and (adapter := adapter_of(model.spec, role.head))
    }
    return CheckReport(reports, adapters, agent, judged, branch)


def _plan_branch(config: Config, inputs: RunInputs) -> Branch | None:
    models = {role: model.spec.folder for role, model in inputs.models.items()}
    fingerprints = {**inputs.fingerprints, **training_fingerprints(inputs.config, models, inputs.sets)}
    return plan_branch(config, inputs, fingerprints, verify=False)


def _steps(config: Config, inputs: RunInputs, branch: Branch | None, train: SplitReport) -> range:
    """Those that the run trains itself."""
    if branch:
        return range(branch.record.first_step + 1, branch.inputs.config.run.steps + 1)
    if isinstance(inputs.origin, Parent):
        return range(inputs.origin.first_step + 1, inputs.config.run.steps + 1)
    return range(1, config.run.in_steps(train.rows - train.dropped).steps + 1)


def _judge_calls(
    config: Config,
    index: int,
    steps: range,
    held_out: PromptSet | None,
    reports: Mapping[str, SplitReport],
    sources: Mapping[str, SourceTally],
) -> JudgeCalls:
    reward, train = config.rewards[index], reports["train"]
    evaluated, sampled = 0, config.run.epochs is not None and train.checked < train.rows
    if held_out and (limit := config.data.max_eval_prompts):
        evaluated = sum(reward.applies_to(prompt.data_source) for prompt in held_out.fitting(limit)[0])
    elif held_out:
        report = reports["eval"]
        evaluated = round((report.rows - report.dropped) * sources["eval"].share_of(reward))
        sampled |= report.checked < report.rows
    return count_calls(config, index, steps, sources["train"].share_of(reward), evaluated, sampled=sampled)


def _device_kind(config: Config) -> str | None:
    """The configured kind, even if this machine lacks it. None for a running cluster, which is not joined."""
    if config.cluster.device != "auto":
        return config.cluster.device
    return Device.find().kind if config.cluster.address is None else None


def _sample(prompts: RowSet[Any]) -> Iterator[tuple[int, Any]]:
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
    prompts: RowSet[Any],
    rows: Iterator[tuple[int, Prompt | TrainingRow]],
    tallies: Sequence[GoldTally],
    judges: Sequence[JudgeTally],
    sources: SourceTally,
    overlap: OverlapFinder | None,
    tokenizer: "PreTrainedTokenizerBase",
) -> SplitReport:
    lengths, cut = array("i"), 0
    reasons: Counter[str] = Counter()
    for index, row in rows:
        lengths.append(len(row.ids) if isinstance(row, Prompt) else row.tokens)
        sources.add(index, row)
        if row.unfit:
            reasons[row.unfit] += 1
            continue
        if isinstance(row, Prompt):
            for tally in tallies:
                tally.add(index, row)
            for judge in judges:
                judge.add(row)
        else:
            cut += row.cut
        if overlap:
            overlap.add(prompts.split, index, row)
    if reasons.total() == len(lengths):
        raise InputError(
            f"data.{prompts.split}: all {len(lengths):,} rows read are dropped ({', '.join(reasons)})."
            f" They have {min(lengths)} to {max(lengths)} tokens,"
            f" and data.{prompts.limit_key} is {getattr(prompts.config, prompts.limit_key)}"
        )
    dropped = {reason: round(count * len(prompts) / len(lengths)) for reason, count in reasons.most_common()}
    first = next(prompt for prompt in prompts if not prompt.unfit)
    tokens = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    return SplitReport(
        rows=len(prompts),
        checked=len(lengths),
        dropped=sum(dropped.values()),
        dropped_by_reason=dropped,
        cut=round(cut * len(prompts) / len(lengths)),
        tokens=dict(zip(_PERCENTILES, map(int, tokens), strict=True)),
        first=_described(first, tokenizer),
        sources=sources.report(),
        rewards={tally.reward.label: tally.report() for tally in tallies},
        also_in_train=overlap.report() if overlap and prompts.split == "eval" else None,
    )


def _described(row: Prompt | TrainingRow, tokenizer: "PreTrainedTokenizerBase") -> dict[str, Any]:
    if isinstance(row, Prompt):
        return {"prompt": row.text, "answer": row.answer}
    samples: list[list[dict[str, Any]]] = [
        [{"text": text, "trained": trained} for text, trained in group.pieces(response, tokenizer)]
        for group in row.groups
        for response in group.responses
    ]
    answer = "".join(piece["text"] for piece in samples[0] if piece["trained"])
    return {"prompt": samples[0][0]["text"], "answer": answer, "samples": samples}
