"""The `torch` format: each model-parallel rank's state dict, in `mp_rank_TT[_PPP][_EEE]/model_optim_rng.pt`.

A rank numbers its own layers and experts from 0. The layout is told from the files, since converters record
no arguments, or only some.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rl_core.errors import InputError, warn_once
from rl_megatron.blocks import Experts
from rl_megatron.megatron_lm.contents import Contents, Piece, arguments_in, is_left_out
from rl_megatron.megatron_lm.pickles import FileTensor, read_archive, reading

FILE = "model_optim_rng.pt"

_RANK = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?")
_IN_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*)")
_EXPERTS = "mlp.experts."
_SEQUENTIAL = re.compile(r"local_experts\.(?P<local>\d+)\.(?P<name>.*)")
_TRANSFORMER_ENGINE = re.compile(r"(?P<name>linear_fc[12]\.(?:weight|bias))(?P<local>\d+)")

_StateDict = dict[str, FileTensor]
_ByRank = dict[tuple[int, int], _StateDict]  # by tensor-parallel and expert-parallel rank


def rank_folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _RANK.fullmatch(path.name))


def read_per_rank(folder: Path, experts: Experts | None, tp_extend_ep: bool | None) -> Contents:
    """`experts` are as the config has them. `tp_extend_ep` is MindSpeed's setting, if the user gives it."""
    files: dict[tuple[int, ...], list[_StateDict]] = {}
    arguments: Mapping[str, Any] = {}
    for own in rank_folders(folder):
        with reading(own / FILE):
            state = read_archive(own / FILE)
            files[tuple(map(int, own.name.split("_")[2:]))] = _virtual_stages(own / FILE, state)
            arguments = arguments or arguments_in(state)
    recorded = arguments.get("moe_tp_extend_ep")
    if tp_extend_ep is None and arguments:
        tp_extend_ep = bool(recorded)
    elif isinstance(recorded, bool) and recorded != tp_extend_ep:
        warn_once(
            f"{folder} records moe_tp_extend_ep={recorded}, and model.megatron_tp_extend_ep says otherwise."
            " The setting is followed. If it is wrong, grouped experts are scrambled"
        )
    tensors: dict[str, list[Piece]] = {}
    layers = 0
    for stage in _stages(_by_axis(folder, files)):
        parts: dict[int, _ByRank] = defaultdict(lambda: defaultdict(dict))  # -1 is what no layer holds
        for rank, state_dict in stage.items():
            for name, tensor in state_dict.items():
                number, within = found.groups() if (found := _IN_LAYER.fullmatch(name)) else (-1, name)
                parts[int(number)][rank][within] = tensor
        # A later stage may hold a copy of the embedding.
        tensors = _dense(parts.pop(-1, {})) | tensors
        for _, layer in sorted(parts.items()):  # MindSpeed's no-op layers leave gaps
            own_tensors = _dense(layer) | dict(_routed(folder, layer, experts, tp_extend_ep))
            tensors |= {f"decoder.layers.{layers}.{name}": pieces for name, pieces in own_tensors.items()}
            layers += 1
    return Contents(tensors, arguments)


def _virtual_stages(path: Path, state: Mapping[str, Any]) -> list[_StateDict]:
    keys = ["model"] if "model" in state else [f"model{n}" for n in range(len(state)) if f"model{n}" in state]
    if not keys:
        raise InputError(f"model.path: {path} holds no model")
    stages = []
    for key in keys:
        if "language_model" in state[key]:
            raise InputError(
                f"model.path: {path} holds one of Megatron-LM's legacy models. Only those of megatron-core"
                " are read: convert it with Megatron-LM's tools/checkpoint/convert.py"
            )
        own = {name.removeprefix("module."): value for name, value in state[key].items()}
        own = {name: value for name, value in own.items() if value is not None and not is_left_out(name)}
        for name in (name for name, value in own.items() if not isinstance(value, FileTensor)):
            raise InputError(f"model.path: {name} in {path} is not float32, bfloat16 or float16")
        stages.append(own)
    return stages


def _by_axis(
    folder: Path, files: dict[tuple[int, ...], list[_StateDict]]
) -> dict[tuple[int, ...], list[_StateDict]]:
    """By tensor-, pipeline- and expert-parallel rank."""
    if len(lengths := set(map(len, files))) > 1 or len(set(map(len, files.values()))) > 1:
        raise InputError(f"model.path: the mp_rank folders in {folder} are of more than one layout")
    # A second number alone is either. Expert-parallel ranks hold the same names, and pipeline stages do not.
    alike = len({frozenset(stages[0]) for stages in files.values()}) == 1
    if lengths == {2} and alike:
        files = {(tensor, 0, expert): stages for (tensor, expert), stages in files.items()}
    files = {(*rank, 0, 0)[:3]: stages for rank, stages in files.items()}
    present = {(tensor, pipeline) for tensor, pipeline, _ in files}
    for pipeline in range(max(pipeline for _, pipeline in present) + 1):
        for tensor in range(max(tensor for tensor, _ in present) + 1):
            if (tensor, pipeline) not in present:
                raise InputError(
                    f"model.path: {folder} lacks the mp_rank folder of tensor-parallel rank {tensor} on"
                    f" pipeline rank {pipeline}"
                )
    return files


def _stages(files: dict[tuple[int, ...], list[_StateDict]]) -> Iterator[_ByRank]:
    """From the embedding's stage to the head's."""
    pipeline = range(max(rank[1] for rank in files) + 1)
    first = files[min(files)]
    # In DualPipeV the second stages run back to the first rank, which so holds both ends of the model.
    returns = len(first) == 2 and any(name.endswith("final_layernorm.weight") for name in first[1])
    for virtual in range(len(first)):
        for own in reversed(pipeline) if returns and virtual else pipeline:
            yield {(t, e): stages[virtual] for (t, p, e), stages in sorted(files.items()) if p == own}


def _piece(tensor: FileTensor) -> Piece:
    return Piece(tensor.shape, tensor.dtype, tensor.read)


def _dense(ranks: _ByRank) -> dict[str, list[Piece]]:
    """Every expert-parallel rank holds the same."""
    by_name: dict[str, dict[int, Piece]] = defaultdict(dict)
    for (rank, _), tensors in sorted(ranks.items()):
        for name, tensor in tensors.items():
            if not name.startswith(_EXPERTS):
                by_name[name].setdefault(rank, _piece(tensor))
    return {name: list(pieces.values()) for name, pieces in by_name.items()}


def _routed(
    folder: Path, ranks: _ByRank, experts: Experts | None, tp_extend_ep: bool | None
) -> Iterator[tuple[str, list[Piece]]]:
    """A layer's routed experts."""
    tensor_ranks, expert_ranks = (max(rank[axis] for rank in ranks) + 1 for axis in (0, 1))
    by_name: dict[str, dict[int, Piece]] = defaultdict(dict)
    copies: list[tuple[Piece, Piece]] = []
    for (tensor_rank, expert_rank), tensors in sorted(ranks.items()):
        own = {name.removeprefix(_EXPERTS): t for name, t in tensors.items() if name.startswith(_EXPERTS)}
        if not own:
            continue
        if experts is None:
            raise InputError(f"model.path: {folder} has experts, and the config's model has none")
        if own.keys() == {"weight1", "weight2"}:
            if tp_extend_ep is None and tensor_ranks > 1:
                raise InputError(
                    f"model.path: {folder} records no arguments, and its grouped experts have the same shapes"
                    " with and without MindSpeed's moe_tp_extend_ep. Set model.megatron_tp_extend_ep to"
                    " true or false, as the checkpoint was made"
                )
            count = experts.count // expert_ranks // (tensor_ranks if tp_extend_ep else 1)
            held = _ungrouped(folder, own["weight1"], own["weight2"], count, experts)
        else:
            held = _numbered(folder, own)
        with reading(folder):  # how many ranks share each expert's matrices
            sharing = max(1, experts.width // held[0]["linear_fc2.weight"].shape[1])
        # With moe_tp_extend_ep, the tensor-parallel ranks hold different experts, each whole.
        extends = sharing == 1 and len(held) * expert_ranks * tensor_ranks == experts.count
        holder = expert_rank * tensor_ranks + tensor_rank if extends else expert_rank
        for local, pieces in held.items():
            for name, piece in pieces.items():
                found = by_name[f"{_EXPERTS}{holder * len(held) + local}.{name}"]
                if (first := found.setdefault(tensor_rank % sharing, piece)) is not piece:
                    copies.append((first, piece))
    # Ranks that the config makes replicas must hold the same, or a part of the experts would be dropped.
    if experts and copies and not torch.equal(copies[0][0].read(), copies[0][1].read()):
        raise InputError(
            f"model.path: the experts in {folder} have other shapes than the config's {experts.count} of"
            f" width {experts.width}"
        )
    yield from ((name, [pieces[rank] for rank in sorted(pieces)]) for name, pieces in by_name.items())


def _numbered(folder: Path, tensors: _StateDict) -> dict[int, dict[str, Piece]]:
    """Experts that are modules of their own, or parameters of Transformer Engine's grouped layers."""
    held: dict[int, dict[str, Piece]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if not (found := _SEQUENTIAL.fullmatch(name) or _TRANSFORMER_ENGINE.fullmatch(name)):
            raise InputError(f"model.path: {folder} has experts in an unknown form: {_EXPERTS}{name}")
        held[int(found["local"])][found["name"]] = _piece(tensor)
    return held


def _ungrouped(
    folder: Path, first: FileTensor, second: FileTensor, count: int, experts: Experts
) -> dict[int, dict[str, Piece]]:
    """`GroupedMLP`'s two matrices. Whatever their shapes, their memory is [experts, inputs, outputs]."""
    hidden, rows = experts.hidden, second.shape[0] if second.shape else 0
    if not count or rows % count or (first.shape, second.shape) != ((hidden, 2 * rows), (rows, hidden)):
        raise InputError(
            f"model.path: the grouped experts in {folder} have the shapes {first.shape} and {second.shape} on"
            f" a rank, which do not fit the config's {experts.count} experts and hidden size of {hidden}"
        )

    def read(tensor: FileTensor, local: int, inputs: int, outputs: int) -> Tensor:
        if tensor.strides != (tensor.shape[1], 1):
            return tensor.read().reshape(count, inputs, outputs)[local].T
        start = tensor.start + local * inputs * outputs * tensor.dtype.itemsize
        return replace(tensor, start=start, shape=(outputs, inputs), strides=(1, outputs)).read()

    def one(tensor: FileTensor, local: int, inputs: int, outputs: int) -> Piece:
        return Piece((outputs, inputs), tensor.dtype, partial(read, tensor, local, inputs, outputs))

    width = rows // count
    return {
        local: {
            "linear_fc1.weight": one(first, local, hidden, 2 * width),
            "linear_fc2.weight": one(second, local, width, hidden),
        }
        for local in range(count)
    }
