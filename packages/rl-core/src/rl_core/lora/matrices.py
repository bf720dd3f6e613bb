"""The matrices of a checkpoint that can take an adapter, each with its names in memory and in PEFT."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from rl_core.config import Head
from rl_core.errors import InputError
from rl_core.model import ModelSpec
from rl_core.pretrained import empty_model, loads_language_part
from rl_core.quantization import MatrixKind, quantizable, weight_matrices
from rl_core.weights.coordinates import Coordinates


@dataclass(frozen=True)
class Matrix:
    """A stored tensor: one matrix, or a stack of one for each expert."""

    name: str
    shape: tuple[int, ...]
    kind: MatrixKind
    parameter: str
    """The parameter that holds it: of the language model, or in `Embedder.stored`."""
    peft_parameter: str
    """That parameter's name in the whole transformers model, which PEFT goes by."""
    language: bool = True
    quantizable: bool = False
    transposed: bool = False
    """Whether it is stored as [..., inputs, outputs]."""
    flipped: bool = False
    """Whether its last two axes are swapped in memory."""
    expert: int | None = None
    """Its index in the parameter, if experts are stored one by one."""
    first_row: int = 0
    """Where it begins among that expert's outputs, since gate and up are one parameter."""
    bypassed: bool = False
    """Whether the model reads the weight without calling its layer, so that an adapter would be ignored."""

    @property
    def outputs(self) -> int:
        return self.shape[-1 if self.transposed else -2]

    @property
    def inputs(self) -> int:
        return self.shape[-2 if self.transposed else -1]

    @property
    def stem(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def module(self) -> str:
        """What PEFT calls it. A single expert has the name that it had as a module in transformers 4."""
        if self.expert is None:
            return self.peft_parameter.removesuffix(".weight")
        _, layers, inner = self.stem.partition(".layers.")
        return self.peft_parameter.partition(layers)[0] + layers + inner if layers else self.stem


def model_matrices(spec: ModelSpec, head: Head = "lm") -> list[Matrix]:
    """Those of the language model, and those of the media parts that are not frozen."""
    try:
        model = empty_model(spec, head)
    except Exception as error:  # each model class fails in its own way
        cause = str(error).partition("\n")[0]
        raise InputError(f"model.path: cannot build the model in {spec.folder}: {cause}") from error
    language = list(_language_matrices(model, Coordinates(model, spec.media.naming)))
    if not (prefixes := spec.media.naming.media):
        is_part = loads_language_part(spec.hf_config())  # TRL and vLLM build the whole model
        return _named_as_in(_whole_parameters(spec), language, "model.") if is_part else language
    with torch.device("meta"):
        embedder, whole = spec.media.embedder(spec.dtype), _whole_parameters(spec)
    kinds = {embedder.get_parameter(name): kind for name, kind in weight_matrices(embedder).items()}
    found, taken = _named_as_in(whole, language, "model."), set[str]()
    for prefix in sorted(prefixes, key=len, reverse=True):  # a projector may lie within the tower
        own = [
            Matrix(name, tuple(p.shape), kinds[p], name, name, language=False)
            for name, p in embedder.stored().items()
            if name.startswith(prefix) and name not in taken and p.requires_grad and kinds.get(p) == "linear"
        ]
        taken.update(matrix.name for matrix in own)
        found += _named_as_in(whole, own, prefix)
    return found


def _language_matrices(model: nn.Module, coordinates: Coordinates) -> Iterator[Matrix]:
    packable = set(quantizable(model))
    for name, kind in weight_matrices(model).items():
        parameter, module = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
        in_memory_transposed = kind == "conv1d" or (kind == "experts" and bool(module.is_transposed))
        for view in coordinates.shards(name, parameter) if name in coordinates.names else ():
            region, flipped = view.region, view.tensor.stride(-1) != 1
            transposed = in_memory_transposed != flipped
            matrix = Matrix(
                region.name, region.shape, kind, name, name, True, name in packable, transposed, flipped
            )
            if region.size == region.shape and view.tensor.numel() == parameter.numel():
                yield replace(matrix, bypassed=_is_bypassed(model, name))
            elif region.size == region.shape and parameter.ndim == 3 and not (transposed or flipped):
                expert, within = divmod(int(view.tensor.storage_offset()), parameter[0].numel())
                yield replace(matrix, expert=expert, first_row=within // parameter.shape[2])
            else:
                raise InputError(
                    f"model: LoRA and 4-bit weights are not supported for {type(model).__name__}, whose"
                    f" {name} is cut from {region.name} on loading"
                )


def _is_bypassed(model: nn.Module, parameter: str) -> bool:
    """Mamba's scan takes two of its layers' weights as arguments. `A_log` and `D` mark such a mixer."""
    path, _, layer = parameter.removesuffix(".weight").rpartition(".")
    return layer in ("dt_proj", "out_proj") and all(
        hasattr(model.get_submodule(path), n) for n in ("A_log", "D")
    )


def _whole_parameters(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """The parameters of a multimodal model as transformers builds it. Empty if it has no such class."""
    import transformers

    config = spec.hf_config()
    whole: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if whole is None:
        return {}
    with torch.device("meta"):
        return {name: tuple(p.shape) for name, p in whole._from_config(config).named_parameters()}


def _named_as_in(whole: Mapping[str, tuple[int, ...]], part: Sequence[Matrix], prefix: str) -> list[Matrix]:
    """Find the prefix under which the whole model has this part, since it differs from the stored one."""
    inner = [matrix.parameter.removeprefix(prefix) for matrix in part]
    for start in (name.removesuffix(inner[0]) for name in whole if inner and name.endswith(f".{inner[0]}")):
        if all(start + name in whole for name in inner):
            return [replace(m, peft_parameter=start + name) for m, name in zip(part, inner, strict=True)]
    return [replace(matrix, peft_parameter=matrix.name) for matrix in part]
