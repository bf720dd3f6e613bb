"""Encoding: the work on a prompt's media that no update changes, done once for all later passes."""

import zlib
from collections.abc import Iterator

from rl_core.data import Prompt
from rl_core.records import Batch, Column, Ragged
from rl_launch.config import Role
from rl_launch.observing.timeline import in_engine
from rl_launch.stages.stage import Job, Kit, Output, Phase, Stage

ATTACHED = (Column.EMBEDS, Column.EMBED_SLOTS, Column.POSITIONS)
"""What a pass through a multimodal model reads beside the prompt's ids."""


def encode(kit: Kit, batch: Batch, job: Job) -> Iterator[Output]:
    members = batch.members()
    media = [batch[Column.MEDIA][own[0]] for own in members.values()]
    with in_engine():
        cells, stats = kit.encoders[Role.ENCODER].encode(media)
    by_group = dict(zip(members, cells, strict=True))
    embeds = Ragged.from_rows(by_group[group] for group in batch.groups)
    yield Output(Batch(batch.ids, batch.groups, {Column.EMBEDS: embeds}, frozenset({Column.EMBEDS})), stats)


def home(prompt: Prompt) -> int:
    """It follows from the media alone, so that they come back to the worker whose cache has them."""
    return zlib.crc32(prompt.cells[Column.MEDIA].numpy().data)


ENCODE = Stage(
    "encode", encode, (Column.MEDIA,), (Column.EMBEDS,), role=Role.ENCODER, phase=Phase.ENCODE, split="groups"
)
