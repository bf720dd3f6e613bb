"""Export shards from any parallel layout to a Hugging Face folder, one file at a time."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rl_core.config import ModelConfig
from rl_core.errors import InputError, warn_once
from rl_core.hf_config import is_head
from rl_core.model import ModelSpec
from rl_core.records import Region, Shard
from rl_core.weights.collectives import Peers
from rl_core.weights.geometry import batches
from rl_core.weights.model_files import write_adapter_files, write_model_files
from rl_core.weights.shard_files import HF_INDEX, HF_WEIGHTS, ShardFiles, save_tensors
from rl_core.weights.transfer import BUCKET_BYTES, Transfer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from rl_core.weights.checkpoint_weights import CheckpointWeights

FILE_BYTES = 2 * 2**30

_NOTABLE_ROUNDING = 0.2
_LAYER = re.compile(r"(.*\.layers\.)\d+\.")


@dataclass(frozen=True)
class _MissingParts:
    """What the export must add or rename to match the model class in the base model's config."""

    untrained: Sequence[Shard] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    text_only: bool = False  # the other parts are unavailable, so export the language model alone


def export_model(
    folder: Path,
    shards: Sequence[Shard],
    model: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
    device: torch.device,
    *,
    file_bytes: int = FILE_BYTES,
) -> None:
    """Write a folder that plain transformers loads, replacing any model there. Collective.

    Rank 0 writes, holding about one file's weights on the host at a time. Each weight keeps its regions'
    dtype. A tower that no trainer holds is copied from the base model. `config.json` is written last, so a
    folder that has one is complete. Under LoRA the shards are the factors, which are merged into the base.
    """
    if folder.resolve() == model.folder.resolve():
        raise InputError(f"cannot export to {folder}: it is the folder that the model was loaded from")
    with _on_first_rank(shards, device, min(file_bytes, BUCKET_BYTES)) as (weights, arriving):
        if not weights:
            return
        _clear(folder)
        if model.lora:
            from rl_core.weights.checkpoint_weights import CheckpointWeights  # late: it imports this package

            merging = CheckpointWeights(model, _on_host(arriving), device)
            export_checkpoint(folder, merging, model, tokenizer, file_bytes=file_bytes)
        else:
            _write(folder, weights, arriving, model, tokenizer, _main_dtype(weights), file_bytes)


def export_adapter(
    folder: Path,
    shards: Sequence[Shard],
    model: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
    base: ModelConfig,
    device: torch.device,
) -> None:
    """Write a trainer's factors as a PEFT folder, which names `base` as its model. Collective."""
    with _on_first_rank(shards, device, BUCKET_BYTES) as (weights, arriving):
        if weights:
            export_factors(folder, _on_host(arriving), model, tokenizer, base)


def export_factors(
    folder: Path,
    factors: Mapping[str, Tensor],
    model: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
    base: ModelConfig,
) -> None:
    """Like `export_adapter`, but from whole factors, in one process."""
    from rl_core.lora import adapter_of  # late: it imports this package
    from rl_core.lora.peft_folder import write_adapter

    if (adapter := adapter_of(model)) is None:
        raise InputError("there is no adapter to export: the model was trained without model.lora")
    folder.mkdir(parents=True, exist_ok=True)
    write_adapter_files(folder, model, tokenizer)
    write_adapter(folder, adapter, factors, base.path, base.revision)


@contextmanager
def _on_first_rank(
    shards: Sequence[Shard], device: torch.device, bucket_bytes: int
) -> Iterator[tuple[list[Region], Iterator[Shard]]]:
    """The whole weights, and their values as they arrive. The other ranks get none."""
    peers, held = Peers(device), [shard.region for shard in shards]
    weights = _whole_weights(peers.gather_regions(held))
    wanted = weights if peers.rank == 0 else []
    transfer = Transfer(held, wanted, device, bucket_bytes=bucket_bytes)
    arriving = (shard for bucket in transfer.run(shards) for shard in bucket)
    yield wanted, arriving
    for _ in arriving:  # the other ranks do their sending here
        pass
    peers.gather(0)  # so that every rank can read the folder on return


def _on_host(shards: Iterable[Shard]) -> dict[str, Tensor]:
    return {shard.region.name: shard.tensor.cpu() for shard in shards}


def export_checkpoint(
    folder: Path,
    weights: CheckpointWeights,
    model: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
    *,
    file_bytes: int = FILE_BYTES,
) -> None:
    """Like `export_model`, but from checkpoint files, in one process, into an empty folder."""
    regions, host = weights.regions(), torch.device("cpu")
    arriving = (weights.merged(region, host) for region in regions)
    _write(folder, regions, arriving, model, tokenizer, model.dtype, file_bytes)
    if (error := weights.rounding_error) > _NOTABLE_ROUNDING:
        warn_once(
            f"Rounding the merged model to {str(model.dtype).removeprefix('torch.')} changed it by"
            f" {error:.0%} of the adapter's update. The adapter is exact, as is an export in float32."
        )


def _write(
    folder: Path,
    weights: list[Region],
    arriving: Iterator[Shard],
    model: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
    dtype: torch.dtype,
    file_bytes: int,
) -> None:
    rest = _missing_parts(model, {region.name for region in weights})
    regions = [replace(region, name=rest.renamed.get(region.name, region.name)) for region in weights]
    shards = (next(arriving).renamed(region.name) for region in regions)
    everything = [*regions, *(shard.region for shard in rest.untrained)]
    write_weights(folder, everything, chain(shards, rest.untrained), file_bytes)
    write_model_files(folder, model, tokenizer, dtype, text_only=rest.text_only)


def _whole_weights(held: Iterable[Sequence[Region]]) -> list[Region]:
    distinct = {id(regions): regions for regions in held}.values()
    by_name = {region.name: region for regions in distinct for region in regions}
    if not by_name:
        raise ValueError("there are no weights to export")
    return [Region.whole(name, by_name[name].shape, by_name[name].dtype) for name in sorted(by_name)]


def _missing_parts(model: ModelSpec, held: Collection[str]) -> _MissingParts:
    from rl_core.pretrained import loads_language_part  # imported late: it imports this package

    if prefixes := model.media.naming.media:
        return _MissingParts(
            ShardFiles(model.folder).shards(lambda n: n.startswith(prefixes) and n not in held)
        )
    if not loads_language_part(model.hf_config()):
        return _MissingParts()
    files = ShardFiles(model.folder) if any(model.folder.glob("*.safetensors")) else None
    renamed = {name: found for name in held if files and (found := files.find(name))}
    if files is None or len(renamed) < len(held):
        warn_once(
            f"{model.folder} does not hold the language model as safetensors under known names, so the export"
            " is the language model alone, without the parts that read media."
        )
        return _MissingParts(text_only=True)
    trained = set(renamed.values())
    layers = tuple({layer[1] for name in trained if (layer := _LAYER.match(name))})
    # Skip a stored copy of a tied head, which is now stale, and layers that an override removed.
    rest = {
        name for name in files.shapes.keys() - trained if not is_head(name) and not name.startswith(layers)
    }
    return _MissingParts(files.shards(rest.__contains__), renamed)


def _main_dtype(weights: Iterable[Region]) -> torch.dtype:
    """The dtype of most weights; a few, such as a router's bias, may be kept in float32."""
    sizes: Counter[torch.dtype] = Counter()
    for region in weights:
        sizes[region.dtype] += region.nbytes // region.dtype.itemsize
    return sizes.most_common(1)[0][0]


def _clear(folder: Path) -> None:
    """Delete an earlier export's weights: a stale single file would take precedence over a new index."""
    folder.mkdir(parents=True, exist_ok=True)
    for pattern in ("config.json", HF_WEIGHTS, HF_INDEX, "model-*-of-*.safetensors"):
        for stale in list(folder.glob(pattern)):
            stale.unlink()


def write_weights(folder: Path, weights: list[Region], arriving: Iterator[Shard], file_bytes: int) -> None:
    """Write whole tensors, which arrive in the order of `weights`. One file's are held at a time."""
    files = batches((region.nbytes for region in weights), file_bytes)
    weight_map: dict[str, str] = {}
    for number, indices in enumerate(files, start=1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else HF_WEIGHTS
        save_tensors(
            folder / name, {s.region.name: s.tensor.cpu() for s in islice(arriving, len(indices))}, {}
        )
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it
        weight_map.update((weights[place].name, name) for place in indices)
    if len(files) > 1:
        index = {"metadata": {"total_size": sum(r.nbytes for r in weights)}, "weight_map": weight_map}
        (folder / HF_INDEX).write_text(json.dumps(index, indent=2) + "\n")
