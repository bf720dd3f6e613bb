"""Opening the data, and checking it against the rewards and the models."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from rl_core import InputError
from rl_core.data import (
    AgentRows,
    AnyPromptSet,
    PreferenceSet,
    Prompt,
    PromptSet,
    PromptStream,
    RowSet,
    SftSet,
)
from rl_core.data.config import NOT_READ
from rl_core.data.row_set import Split
from rl_core.errors import errors_at
from rl_core.model import position_limit
from rl_core.rewards import Attempt, RewardConfig
from rl_core.rewards.code.row_tests import read_tests
from rl_core.rewards.judge.request import fill_rubric
from rl_core.sandbox import check_sandbox
from rl_launch.config import AlgorithmConfig, Config, Role
from rl_launch.config.algorithm import RowKind
from rl_launch.stages.stage import ModelInfo

_SCANNED_ROWS = 100_000  # a larger set is taken to hold a prompt as long as it may be
_LISTED_SOURCES = 20
_SETS: Mapping[RowKind, type[PromptSet | SftSet | PreferenceSet]] = {
    "prompts": PromptSet,
    "sft": SftSet,
    "preference": PreferenceSet,
}
_log = logging.getLogger(__name__)


def open_sets(
    config: Config, algorithm: AlgorithmConfig, actor: ModelInfo, agent: AgentRows | None = None
) -> list[PromptSet | SftSet | PreferenceSet]:
    """`data.train`, and `data.eval` if it is set. In an evaluation, the second stands for the first too."""
    data, set_class = config.data, _SETS[algorithm.row_kind]
    if algorithm.generates and not algorithm.needs_rewards:  # as in distillation, any prompt will do
        set_class = AnyPromptSet
        if not config.has_rewards:
            data = data.model_copy(update={"answer_key": data.answer_key or "none"})
    media = actor.spec.media.reader(data.media)
    splits: list[Split] = ["train", "eval"] if data.eval else ["train"]
    splits = ["eval", "eval"] if data.train == NOT_READ else splits
    sets: list[PromptSet | SftSet | PreferenceSet]
    if agent and issubclass(set_class, PromptSet):
        sets = [set_class(data, split, actor.tokenizer, media, agent) for split in splits]
    else:
        sets = [set_class(data, split, actor.tokenizer, media) for split in splits]
    PromptStream[Any](sets[0], config.run.seed).check_sources()
    return sets


def fitting_rows(config: Config, rows: RowSet[Any]) -> int:
    _log.info("run.epochs: counting which of the %s rows of data.train fit", f"{len(rows):,}")
    if not (count := sum(not row.unfit for row in rows)):
        raise InputError(f"no row of data.train fits {_limits(config, rows)}")
    return count


def check_answers(config: Config, sets: Sequence[PromptSet]) -> None:
    """Every row must have a reward, and the gold answer or the tests that its rewards need."""
    _check_reward_sources(config, sets)
    for prompts in sets:
        _check_answer_columns(config, prompts)
    for index, reward in enumerate(config.rewards):
        if reward.name == "code":
            with errors_at(f"rewards.{index}"):
                if config.cluster.address is None:  # or else the scorers check their own nodes
                    check_sandbox()
                for prompt in _spread(sets):
                    check_tests(reward, prompt)
        elif reward.name == "judge":
            for prompt in _spread(sets):
                check_rubric(index, reward, prompt)


def _spread(sets: Sequence[PromptSet]) -> Iterator[Prompt]:
    """All rows of a small set. Of a large one, evenly spaced rows and the first of each source."""
    for prompts in sets:
        count = min(len(prompts), prompts.read_ahead)
        rows = {row * len(prompts) // count for row in range(count)}
        yield from prompts.read(sorted(rows | {source.indices[0] for source in prompts.sources}))


def _check_reward_sources(config: Config, sets: Sequence[PromptSet]) -> None:
    known = list(dict.fromkeys(name for prompts in sets for name in prompts.data_sources))
    trains = config.data.train != NOT_READ  # `rl-launch eval` may be given only some of the sources
    if trains and all(prompts.lists_all_sources for prompts in sets):
        for index, reward in enumerate(config.rewards):
            if unknown := [name for name in reward.sources or () if name not in known]:
                listed = ", ".join(known[:_LISTED_SOURCES]) + (", ..." if known[_LISTED_SOURCES:] else "")
                raise InputError(
                    f"rewards.{index}.sources: no row that is scored has the data_source {unknown[0]!r}."
                    f" The data has {listed}"
                )
    if config.reward_model or (config.agent and config.agent.reward_label):
        return
    for prompts in sets if config.rewards else ():
        for name in prompts.data_sources:
            if not any(reward.applies_to(name) for reward in config.rewards):
                raise InputError(
                    f"data.{prompts.split}: no reward applies to the rows whose data_source is {name!r}."
                    " Add that to the sources of a reward, or give their entry a name that one has"
                )


def _check_answer_columns(config: Config, prompts: PromptSet) -> None:
    lacking = [subset for subset in prompts.subsets if subset.layout.answer_key is None]
    answered = [subset for subset in prompts.subsets if subset.layout.answer_key is not None]
    for subset, reward in product(lacking, config.rewards):
        if reward.needs_answer and any(map(reward.applies_to, subset.data_sources)):
            where = subset.table.name if answered else f"data.{prompts.split}"
            other_way = ", or give the reward the sources that it is for" if answered else ""
            raise InputError(
                f"the reward {reward.title} needs gold answers, but {where} has none."
                f" Name their column with data.answer_key{other_way}"
            )
    # Unless the config tells the files apart, a user's reward would get None for a column that was missed.
    if answered and not any(reward.sources for reward in config.rewards):
        for subset in lacking:
            if not (subset.source.name or subset.config.answer_key):
                raise InputError(
                    f"{answered[0].table.name} has answers, but {subset.table.name} has no answer column. Add"
                    " one, or set answer_key to none, in data or in its source, if the rewards need no answer"
                )


def check_tests(reward: RewardConfig, prompt: Prompt) -> None:
    if not prompt.unfit and reward.applies_to(prompt.data_source):
        with errors_at(prompt.origin):
            read_tests(prompt.fields, prompt.answer, reward.tests_key)


def check_rubric(index: int, reward: RewardConfig, prompt: Prompt) -> None:
    if not prompt.unfit and reward.applies_to(prompt.data_source):
        with errors_at(f"rewards.{index}"), errors_at(prompt.origin):
            fill_rubric(reward, Attempt(prompt.prompt, "", answer=prompt.answer, fields=prompt.fields))


def check_held_out(config: Config, prompts: RowSet[Any]) -> None:
    kept = dropped = 0
    for prompt in prompts:
        kept, dropped = kept + (not prompt.unfit), dropped + bool(prompt.unfit)
        if kept == config.data.max_eval_prompts:
            break
    noun, limits = "prompt" if isinstance(prompts, PromptSet) else "row", _limits(config, prompts)
    if not kept:
        raise InputError(f"no {noun} of data.eval fits {limits}")
    if dropped:
        _log.warning("%d %ss of data.eval are over %s, and are left out", dropped, noun, limits)
    if unreached := [source.name for source in prompts.sources if source.indices.start >= kept + dropped]:
        _log.warning(
            "data.max_eval_prompts takes the first %d %ss of data.eval, and so leaves out all of %s",
            *(kept, noun, ", ".join(unreached)),
        )


def _limits(config: Config, rows: RowSet[Any]) -> str:
    media = " or the limits on media" if config.encoder else ""
    return f"data.{rows.limit_key} ({getattr(config.data, rows.limit_key)}){media}"


def check_positions(config: Config, role: Role, model: ModelInfo, sets: Sequence[RowSet[Any]]) -> None:
    """Learned positions end at the model's limit. Rotary ones go on, though no better than guesses."""
    described, data, new = (
        model.spec.hf_config().get_text_config(),
        config.data,
        config.rollout.max_new_tokens,
    )
    if not (limit := position_limit(described)):
        return

    def report(keys: str, advice: str, own: Sequence[RowSet[Any]], tokens: Callable[[Any], int]) -> None:
        shortage = f"{role.prefix}model has {limit} positions, fewer than {keys}"
        if getattr(described, "rope_parameters", None):
            _log.warning("%s", shortage)
        elif any(len(s) > _SCANNED_ROWS or any(not r.unfit and tokens(r) > limit for r in s) for s in own):
            raise InputError(f"{shortage}: {advice}")

    if (own := [s for s in sets if isinstance(s, PromptSet)]) and data.max_prompt_tokens + new > limit:
        keys = (
            f"data.max_prompt_tokens ({data.max_prompt_tokens}) and rollout.max_new_tokens ({new}) together"
        )
        # An environment adds to the row's prompt, and a program writes its own.
        least = (
            data.max_prompt_tokens if (agent := config.agent) and (agent.environment or agent.program) else 0
        )
        report(keys, "lower one of them", own, lambda prompt: max(len(prompt.ids), least) + new)
    if (whole := [s for s in sets if not isinstance(s, PromptSet)]) and data.max_tokens > limit:
        report(f"data.max_tokens ({data.max_tokens})", "lower that", whole, lambda row: row.tokens)
