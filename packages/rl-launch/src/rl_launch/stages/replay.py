"""Saving what generation produced, and the stage that serves it again in place of an engine.

A pass of generation is saved under its job's id, so a replay also repeats where each response paused.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from rl_core import InputError
from rl_core.records import Batch, Column, Completion, Finish, Ragged
from rl_launch import durable
from rl_launch.config import Role
from rl_launch.stages.generate import GENERATE, output_of
from rl_launch.stages.stage import Job, StageContext, StageOutput

FOLDER = "rollouts"


def save_rollouts(run: Path, job: Job, rank: int, before: Batch, outputs: Sequence[StageOutput]) -> None:
    """One replica's pass over the samples in `before`."""
    if not outputs:
        return
    batches, contexts = [output.batch for output in outputs], _contexts(before)
    rows = [row for batch in batches for row in batch.ids]
    finishes = [
        output.batch[Column.FINISH].values
        if output.complete
        else torch.full((len(output.batch),), Finish.ABORTED)
        for output in outputs
    ]
    tensors = {
        "samples": torch.tensor(rows),
        "contexts": torch.tensor([contexts[row] for row in rows]),
        "finish": torch.cat(finishes).to(torch.int8),
        "lengths": torch.tensor([n for batch in batches for n in batch[Column.RESPONSE].lengths]),
    }
    for name in (Column.RESPONSE, Column.SAMPLING_LOGPROBS, Column.VERSIONS):
        tensors[name.value] = torch.cat([batch[name].values for batch in batches])
    if routes := [batch[Column.ROUTES].values for batch in batches if Column.ROUTES in batch]:
        sizes = (b[Column.ROUTES].lengths if Column.ROUTES in b else [0] * len(b) for b in batches)
        tensors |= {"routes": torch.cat(routes), "route_lengths": torch.tensor([*chain(*sizes)])}
    folder = job.id.folder(run / FOLDER, GENERATE.name)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"rank-{rank}.safetensors"
    path.write_bytes(save(tensors))
    for written in (path, folder, folder.parent):  # a checkpoint will count on it
        durable.flush(written)


def replay(context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
    folder = job.id.folder(Path(context.config.run.replay or "", FOLDER), GENERATE.name)
    wanted, group_of = _contexts(batch), dict(zip(batch.ids, batch.groups, strict=True))
    for path in sorted(folder.glob("rank-*.safetensors")):
        found = [(digest, saved) for digest, saved in _read(path) if saved.id in wanted]
        for digest, saved in found:
            about = f"run.replay: in {path}, sample {saved.id} (of group {group_of[saved.id]})"
            if digest != wanted.pop(saved.id):
                raise InputError(f"{about} continues another prompt or response than this run's")
            if saved.finish == Finish.ABORTED and not job.limits.may_pause:
                raise InputError(f"{about} is unfinished. With partial rollout, keep the saved run.steps")
            if max(saved.tokens, default=0) >= context.models[Role.ACTOR].spec.vocab_size:
                raise InputError(f"{about} has token ids that this model's tokenizer lacks")
        for complete in (True, False):
            if part := [saved for _, saved in found if (saved.finish != Finish.ABORTED) == complete]:
                yield output_of(part, group_of, complete=complete)
    if wanted:
        raise InputError(
            f"run.replay: {folder} lacks {len(wanted)} of the {len(batch)} samples that this run asks for,"
            f" first sample {min(wanted)}. The saved run drew or filtered other prompts, or a file is missing"
        )


def _contexts(batch: Batch) -> dict[int, int]:
    """For each sample, a digest of all that its next tokens follow from."""
    found = {}
    for place, row in enumerate(batch.ids):
        digest = hashlib.blake2b(digest_size=7)
        for name in (Column.SEED, Column.PROMPT, Column.RESPONSE):
            digest.update(batch[name][place].long().numpy().tobytes())
        found[row] = int.from_bytes(digest.digest())
    return found


def _read(path: Path) -> list[tuple[int, Completion]]:
    try:
        stored: dict[str, Tensor] = load_file(path)
        per_token = [
            Ragged(stored[name], stored["lengths"].tolist()).to_lists()
            for name in (Column.RESPONSE, Column.SAMPLING_LOGPROBS, Column.VERSIONS)
        ]
        per_sample = [stored[name].tolist() for name in ("samples", "contexts", "finish")]
        routes: Sequence[Tensor | None] = [None] * len(stored["samples"])
        if "routes" in stored:
            routes = Ragged(stored["routes"], stored["route_lengths"].tolist()).rows
        return [
            (
                digest,
                Completion(row, tuple(ids), tuple(logprobs), Finish(finish), max(versions, default=0), own),
            )
            for row, digest, finish, ids, logprobs, versions, own in zip(
                *per_sample, *per_token, routes, strict=True
            )
        ]
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"run.replay: {path} is damaged: {error}") from None


REPLAY = replace(GENERATE, work=replay, phase=None)  # one rank serves it all
