"""The reward model's pass. It reads the policy's token ids if it has the same tokenizer, else text."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

from rl_core.data import DataConfig
from rl_core.data.template import with_date
from rl_core.errors import warn_once
from rl_core.model import position_limit
from rl_core.records import Batch, Column, Ragged
from rl_core.stats import Stat
from rl_launch.config import Role
from rl_launch.stages.stage import Job, ModelInfo, Phase, Stage, StageContext, StageOutput

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MARK = "7070707"


def score_with_model(context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
    policy, judge = context.models[Role.ACTOR], context.models[Role.REWARD_MODEL]
    inputs, cut = batch, 0
    if batch:
        data = context.config.data
        alike = Column.EPISODE not in batch and _speak_alike(policy, judge, data)
        inputs, cut = _as_token_ids(batch, policy, judge) if alike else _as_text(batch, policy, judge, data)
    if cut:
        warn_once(
            "Some conversations are too long for the reward model, which reads them without their start."
        )
    stats = {"reward_model/cut_share": Stat("mean", cut, len(batch))}
    yield StageOutput.of(batch, context.trainers[Role.REWARD_MODEL].forward(inputs), stats)


def _speak_alike(policy: ModelInfo, judge: ModelInfo, data: DataConfig) -> bool:
    if policy.spec.media.kinds:  # a judge that reads media was checked to read the policy's
        return bool(judge.spec.media.kinds)
    ours, theirs = policy.tokenizer, judge.tokenizer
    if theirs.chat_template and (data.chat_template_file or data.chat_template != "auto"):
        return False  # the prompts are in another template than the one that it has learnt from
    return ours.chat_template == theirs.chat_template and ours.get_vocab() == theirs.get_vocab()


def _as_token_ids(batch: Batch, policy: ModelInfo, judge: ModelInfo) -> tuple[Batch, int]:
    """The sampled ids, and how many samples were cut.

    A reward model has learnt from whole turns, so every response ends as the template ends one, whether it
    stopped at the turn's end, at another special token or at the length limit.
    """
    tokenizer = judge.tokenizer
    ending = _end_of_turn(tokenizer)
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    responses = []
    for ids in batch[Column.RESPONSE].to_lists():
        stopped = ids and (ids[-1] in special or ids[-1] in policy.spec.stop_ids)
        responses.append((ids[:-1] if stopped else ids) + ending)
    limit = _positions(judge)
    lengths = [n + len(ids) for n, ids in zip(batch[Column.PROMPT].lengths, responses, strict=True)]
    if judge.spec.media.kinds or max(lengths) <= limit:  # a medium cannot be cut
        return batch.with_columns({Column.RESPONSE: Ragged.from_lists(responses, torch.int64)}), 0
    prompts = batch[Column.PROMPT].to_lists()
    rows = [(prompt + ids)[-limit:] for prompt, ids in zip(prompts, responses, strict=True)]
    return _one_group_each(batch, rows), sum(length > limit for length in lengths)


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the chat template writes after an assistant's text. Without one, the end-of-sequence id."""
    for content in (_MARK, [{"type": "text", "text": _MARK}]) if tokenizer.chat_template else ():
        turns: list[Any] = [{"role": role, "content": content} for role in ("user", "assistant")]
        with suppress(
            Exception
        ):  # a template may raise anything on the form of content that it does not take
            text = tokenizer.apply_chat_template(turns, tokenize=False)
            if len(parts := str(text).split(_MARK)) == 3:
                # Encoded behind some text, or a tokenizer might put a space in front.
                mark, whole = (
                    tokenizer.encode(_MARK + end, add_special_tokens=False) for end in ("", parts[2])
                )
                return list(whole[len(mark) :])
    return [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def _as_text(batch: Batch, policy: ModelInfo, judge: ModelInfo, data: DataConfig) -> tuple[Batch, int]:
    """The conversations in the reward model's own tokens, and how many were cut."""
    tokenizer = judge.tokenizer
    limit = int(min(_positions(judge), tokenizer.model_max_length))
    tokenizer.truncation_side = "left"
    rows, cut = [], 0
    for messages in _messages(batch, policy):
        text = _conversation(tokenizer, messages, data)
        ids = tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template, verbose=False)
        if len(ids) > limit:  # the tokenizer's own cut keeps the special tokens that it adds
            cut += 1
            ids = tokenizer.encode(
                text, add_special_tokens=not tokenizer.chat_template, truncation=True, max_length=limit
            )
        rows.append(ids)
    return _one_group_each(batch, rows), cut


def _messages(batch: Batch, policy: ModelInfo) -> list[list[dict[str, Any]]]:
    if Column.EPISODE in batch:  # one that failed at its start has none, and its score is not used
        nothing = [{"role": role, "content": "?"} for role in ("user", "assistant")]
        return [episode["messages"] or nothing for episode in batch[Column.EPISODE].to_json()]
    responses = policy.tokenizer.batch_decode(batch[Column.RESPONSE].to_lists(), skip_special_tokens=True)
    return [
        [*source["messages"], {"role": "assistant", "content": response}]
        for source, response in zip(batch[Column.SOURCE].to_json(), responses, strict=True)
    ]


def _conversation(tokenizer: PreTrainedTokenizerBase, turns: list[dict[str, Any]], data: DataConfig) -> str:
    if not tokenizer.chat_template:
        return "\n".join(_plain(turn["content"]) for turn in turns)
    template = with_date(tokenizer.get_chat_template(), data.template_date)
    return str(tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False))


def _plain(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def _positions(judge: ModelInfo) -> int:
    return position_limit(judge.spec.hf_config().get_text_config()) or sys.maxsize


def _one_group_each(batch: Batch, rows: Sequence[list[int]]) -> Batch:
    """For whole conversations, in which it is not known where the prompt ends."""
    columns: dict[str, Ragged] = {
        Column.PROMPT: Ragged.from_lists([row[:-1] for row in rows], torch.int64),
        Column.RESPONSE: Ragged.from_lists([row[-1:] for row in rows], torch.int64),
    }
    return Batch(batch.ids, batch.ids, columns)


REWARD_MODEL = Stage(
    "reward_model",
    score_with_model,
    reads=(Column.PROMPT, Column.RESPONSE, Column.SOURCE),
    writes=(Column.SCORE,),
    role=Role.REWARD_MODEL,
    phase=Phase.FORWARD,
)
