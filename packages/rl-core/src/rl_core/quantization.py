"""Finding a transformers model's weight matrices, and replacing them with 4-bit ones."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rl_core.errors import InputError
from rl_core.experts import is_stacked_experts, use_grouped_forward
from rl_core.records import Shard
from rl_core.weights.four_bit import BLOCK, FourBit
from rl_core.weights.shard_files import ShardFiles

MatrixKind = Literal["linear", "conv1d", "router", "experts", "unknown experts"]
"""`conv1d` is GPT-2's transposed linear layer. `experts` is a stack of one matrix for each expert."""

_ROUTER = re.compile(r"(.*)\.(gate|router|shared_expert_gate)(\.\w+)?")


def weight_matrices(root: Any) -> dict[str, MatrixKind]:
    """The parameters that activations are multiplied by, by name. Embeddings and heads are left out."""
    from transformers.pytorch_utils import Conv1D

    modules = dict(root.named_modules())
    body = set(getattr(root, "base_model", root).modules())
    body -= {root.get_output_embeddings()} if hasattr(root, "get_output_embeddings") else set()
    found: dict[str, MatrixKind] = {}
    for name, parameter in root.named_parameters():
        path, _, leaf = name.rpartition(".")
        if (module := modules[path]) not in body:
            continue
        if parameter.ndim == 3 and "experts" in path:
            found[name] = "experts" if is_stacked_experts(module) else "unknown experts"
        elif parameter.ndim == 2 and leaf == "weight":
            if (router := _ROUTER.fullmatch(path)) and hasattr(modules[router[1]], "experts"):
                found[name] = "router"
            elif isinstance(module, nn.Linear | Conv1D):
                found[name] = "linear" if isinstance(module, nn.Linear) else "conv1d"
    return found


def quantizable(model: nn.Module) -> list[str]:
    """The parameters that `model.quantization` applies to. Each expert's matrices must fill whole blocks."""

    def applies(name: str, kind: MatrixKind) -> bool:
        if kind == "experts":
            return math.prod(model.get_parameter(name).shape[1:]) % (2 * BLOCK) == 0
        return kind == "linear" and type(model.get_submodule(name.rpartition(".")[0])) is nn.Linear

    return [name for name, kind in weight_matrices(model).items() if applies(name, kind)]


def stored_in_four_bits(views: Sequence[Shard], shape: tuple[int, ...], files: ShardFiles) -> FourBit | None:
    """A parameter from the stored 4-bit matrices that make it up. None unless all of them are 4-bit."""
    ordered = sorted(views, key=lambda view: int(view.tensor.storage_offset()))
    names = [files.find(view.region.name) for view in ordered]
    if not all(
        view.tensor.is_contiguous() and n in files.four_bit for view, n in zip(ordered, names, strict=True)
    ):
        return None
    parts = [files.read_four_bit(str(name)) for name in names]
    for name, part, view in zip(names, parts, ordered, strict=True):
        if part.shape != view.region.size:
            raise InputError(f"{name} has shape {part.shape}, not {view.region.size}")
    if len(parts) == 1:
        return parts[0]
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    return FourBit(codes, scales, shape, parts[0].kind, parts[0].block)


def replace_weights(model: nn.Module, weights: Mapping[str, FourBit]) -> None:
    """Put each weight in its module's `packed`, in place of the parameter of that name."""
    for name, weight in weights.items():
        path, _, leaf = name.rpartition(".")
        module: Any = model.get_submodule(path)
        dtype = getattr(module, leaf).dtype
        delattr(module, leaf)
        module.packed = nn.ModuleDict({**getattr(module, "packed", {}), leaf: weight})
        if is_stacked_experts(module):
            use_grouped_forward(module)
        else:
            module.__class__, module.compute_dtype = FourBitLinear, dtype


def packed_tensors(model: nn.Module) -> list[Tensor]:
    return [tensor for part in model.modules() if isinstance(part, FourBit) for tensor in part.buffers()]


class FourBitLinear(nn.Linear):
    """Unlike bitsandbytes' own layer, which changes kernels in eval mode on a CPU, it has one code path."""

    packed: nn.ModuleDict
    compute_dtype: torch.dtype

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For a model that reads the weight and does not call the layer."""
        packed: Any = self.packed["weight"]
        dense: Tensor = packed.dense(self.compute_dtype)
        return dense

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.packed["weight"](input, self.bias)
        return output
