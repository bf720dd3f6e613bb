"""The input of a prefill pass: the tokens that the prefix cache lacks, with what they share only once."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rl_core.attention import Segment, Segments
from rl_core.attention.segments import Path, indices_of, runs_of
from rl_core.builtin.prefix_cache import Keys, RadixTree
from rl_core.builtin.sampling import SequenceState
from rl_core.records import Attachment


def keys_of(sequence: SequenceState, media: Hashable) -> Keys:
    """Its tokens. The first whose embedding or position id an attachment changes is paired with `media`."""
    tokens, attachment = sequence.context, sequence.request.attachment
    if attachment is None:
        return tokens
    moved = (attachment.positions != torch.arange(len(attachment.positions))[:, None]).any(1)
    first = min([*attachment.slots.tolist(), *moved.nonzero()[:1, 0].tolist()], default=len(tokens))
    return (*tokens[:first], *((token, media) for token in tokens[first : first + 1]), *tokens[first + 1 :])


class MediaInput(NamedTuple):
    attachment: Attachment
    rows: Tensor  # bool [slots]: which of its embeddings the pass needs
    tokens: Tensor  # int64: the tokens of the pack that they replace


class Prefill:
    """Attention reads the pack's own keys, followed by those in the prefix cache's `cached` slots.

    With `two_way_media`, each run of replaced tokens is a span. The cache may hold a span's beginning, whose
    states were computed with all of it in view. So the span here is only its remainder.
    """

    def __init__(
        self,
        sequences: Sequence[SequenceState],
        keys: Sequence[Keys],
        kept: RadixTree,
        *,
        two_way_media: bool = False,
    ) -> None:
        found = [kept.find(own[:-1]) for own in keys]  # the last token is run for its logits
        pack, added = RadixTree(), []
        for own, path in zip(keys, found, strict=True):
            known, start = sum(map(len, path)), pack.size
            # New tokens are alike only if they follow the same cached ones.
            shared = pack.add(((path[-1][-1] if path else None, own[known]), *own[known + 1 :]))
            added.append((shared, range(start, pack.size)))
        placed, end = {}, pack.size
        for run in dict.fromkeys(run for path in found for run in path):
            placed[run] = range(end, end := end + len(run))
        self.cached = indices_of(tuple(placed)) if placed else None

        attachments = [sequence.request.attachment for sequence in sequences]
        axes = max(attachment.positions.shape[1] if attachment else 1 for attachment in attachments)
        self.paths: list[Path] = []  # each sequence's tokens among the keys
        self.media: list[MediaInput] = []
        tokens: list[int] = []
        segments, positions = [], []
        for sequence, attachment, path, (shared, new) in zip(
            sequences, attachments, found, added, strict=True
        ):
            prefix, context = (*(placed[run] for run in path), *shared), sequence.context
            self.paths.append((*prefix, new) if new else prefix)
            if not new:
                continue
            first = len(context) - len(new)
            segments.append(Segment(new.start, len(new), prefix))
            tokens += context[first:]
            every = (
                attachment.positions_of(len(context)) if attachment else torch.arange(len(context))[:, None]
            )
            positions.append(every[first:].expand(-1, axes))
            if attachment and (rows := attachment.slots >= first).any():
                self.media.append(MediaInput(attachment, rows, attachment.slots[rows] - first + new.start))
        spans = [span for media in self.media for span in runs_of(media.tokens)] if two_way_media else []
        self.segments = Segments(segments, spans)
        self.tokens, self.positions = torch.tensor(tokens), torch.cat(positions).long()
