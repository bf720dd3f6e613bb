"""The reward model's pass. It reads the policy's token ids if it has the same tokenizer, else text."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from rl_core.model import position_limit
from rl_core.records import Batch, Column, Ragged
from rl_launch.config import Role
from rl_launch.stages.stage import Job, Kit, Model, Output, Phase, Stage


def rate(kit: Kit, batch: Batch, job: Job) -> Iterator[Output]:
    policy, judge = kit.models[Role.ACTOR], kit.models[Role.REWARD_MODEL]
    inputs = batch if not batch or _speak_alike(policy, judge) else _translate(batch, policy, judge)
    yield Output.of(batch, kit.trainers[Role.REWARD_MODEL].forward(inputs))


def _speak_alike(policy: Model, judge: Model) -> bool:
    if policy.spec.media.kinds:  # a judge that reads media was checked to read the policy's
        return bool(judge.spec.media.kinds)
    ours, theirs = policy.tokenizer, judge.tokenizer
    return ours.chat_template == theirs.chat_template and ours.get_vocab() == theirs.get_vocab()


def _translate(batch: Batch, policy: Model, judge: Model) -> Batch:
    texts = policy.tokenizer.batch_decode(batch[Column.RESPONSE].to_lists(), skip_special_tokens=True)
    positions = position_limit(judge.spec.hf_config()) or float("inf")
    limit = int(min(positions, judge.tokenizer.model_max_length))
    sources = batch[Column.SOURCE].to_json()
    rows = [
        _encode(judge, source["messages"], text, limit) for source, text in zip(sources, texts, strict=True)
    ]
    # Where a prompt ends among these tokens is not known, so each sample is a group of its own.
    columns: dict[str, Ragged] = {
        Column.PROMPT: Ragged.from_lists([row[:-1] for row in rows], torch.int64),
        Column.RESPONSE: Ragged.from_lists([row[-1:] for row in rows], torch.int64),
    }
    return Batch(batch.ids, batch.ids, columns)


def _encode(judge: Model, prompt: Sequence[dict[str, Any]], response: str, limit: int) -> list[int]:
    """The conversation, in the model's chat template if it has one. If too long, it loses its start."""
    tokenizer = judge.tokenizer
    turns = [*prompt, {"role": "assistant", "content": response}]
    if tokenizer.chat_template:
        text = str(tokenizer.apply_chat_template(turns, tokenize=False))
    else:
        text = "\n".join(_plain(turn["content"]) for turn in turns)
    tokenizer.truncation_side = "left"
    ids: list[int] = tokenizer.encode(
        text, add_special_tokens=not tokenizer.chat_template, truncation=True, max_length=limit
    )
    return ids


def _plain(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


REWARD_MODEL = Stage(
    "reward_model",
    rate,
    reads=(Column.PROMPT, Column.RESPONSE, Column.SOURCE),
    writes=(Column.SCORE,),
    role=Role.REWARD_MODEL,
    phase=Phase.FORWARD,
)
