"""The media in an episode's context: those of its prompt, and the images that its tools return."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from safetensors.torch import load, save
from torch import Tensor

from rl_core.agents.records import Message
from rl_core.data.media import MediaReader
from rl_core.records import Attachment, Column


@dataclass(eq=False)
class ContextMedia:
    """A context up to the end of its last medium, with the placeholders expanded."""

    ids: tuple[int, ...]
    cells: Mapping[str, Tensor]
    embed: Callable[[Tensor], Tensor]
    """Turns the MEDIA cell into the EMBEDS cell."""
    is_the_prompts: bool

    @cached_property
    def attachment(self) -> Attachment:
        """Only for the engine's thread, since it may run the encoder."""
        cell = self.embed(self.cells[Column.MEDIA])
        return Attachment(cell, self.cells[Column.EMBED_SLOTS], self.cells[Column.POSITIONS])


@dataclass
class GroupMedia:
    """Expands the contexts of one group's episodes, which share whatever media they have in common."""

    reader: MediaReader
    embed: Callable[[Tensor], Tensor]
    prompt: tuple[int, ...] = ()
    cells: Mapping[str, Tensor] = field(default_factory=dict)
    """The prompt's MEDIA and EMBEDS, if the episodes begin with that prompt."""
    _known: dict[tuple[tuple[int, ...], tuple[bytes, ...]], ContextMedia] = field(default_factory=dict)

    async def check(self, images: Sequence[bytes]) -> None:
        """Raise `InputError` unless the model can be shown these."""
        await asyncio.to_thread(self.reader.stored, None, images)

    async def expand(
        self, ids: tuple[int, ...], images: tuple[bytes, ...]
    ) -> tuple[tuple[int, ...], ContextMedia | None]:
        """The placeholders in `ids` stand for the prompt's media, and then for the `images`."""
        placeholders = self.reader.placeholder_ids
        if not (placeholders or images):
            return ids, None
        end = max((place for place, token in enumerate(ids, 1) if token in placeholders), default=0)
        if not (end or images):
            return ids, None
        if (key := (ids[:end], images)) not in self._known:
            self._known.setdefault(key, await asyncio.to_thread(self._load, *key))
        return (*self._known[key].ids, *ids[end:]), self._known[key]

    def _load(self, ids: tuple[int, ...], images: tuple[bytes, ...]) -> ContextMedia:
        expanded = self.reader.stored(self.cells.get(Column.MEDIA), images).expand(ids)
        if not images and expanded.ids == self.prompt[: len(expanded.ids)]:
            return ContextMedia(expanded.ids, expanded.cells, lambda _: self.cells[Column.EMBEDS], True)
        return ContextMedia(expanded.ids, expanded.cells, self.embed, False)


def message_content(text: str, images: Sequence[bytes]) -> str | list[Message]:
    if not images:
        return text
    return [{"type": "text", "text": text}, *({"type": "image", "image": image} for image in images)]


def split_images(messages: Sequence[Message]) -> tuple[list[Message], tuple[bytes, ...]]:
    """The messages with an empty part in place of each image file, and those files."""
    images: list[bytes] = []

    def emptied(part: Message) -> Message:
        if not isinstance(part.get("image"), bytes):
            return part
        images.append(part["image"])
        return {**part, "image": ""}

    plain = [
        {**m, "content": list(map(emptied, m["content"]))} if isinstance(m.get("content"), list) else m
        for m in messages
    ]
    return plain, tuple(images)


def pack_attachments(attachments: Sequence[Attachment]) -> Tensor:
    """uint8 [bytes]: one cell for the dock."""
    named = {
        f"{number}/{name}": tensor.clone(memory_format=torch.contiguous_format)
        for number, attachment in enumerate(attachments)
        for name, tensor in vars(attachment).items()
    }
    return torch.frombuffer(bytearray(save(named)), dtype=torch.uint8) if named else _NOTHING


def unpack_attachments(cell: Tensor) -> list[Attachment]:
    named = load(cell.numpy().tobytes()) if len(cell) else {}
    parts = ("cell", "slots", "positions")
    return [Attachment(*(named[f"{n}/{part}"] for part in parts)) for n in range(len(named) // len(parts))]


_NOTHING = torch.empty(0, dtype=torch.uint8)
