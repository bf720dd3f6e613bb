"""Reading and writing PEFT's adapter folders.

Experts have two forms there. One by one, they are what vLLM and transformers 4 expect, and PEFT stacks them
as it loads. Stacked, as PEFT writes them, A is [experts * rank, inputs] and B is [outputs, rank * experts].
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from rl_core.config import ADAPTER_CONFIG, refuse_peft_options
from rl_core.errors import InputError
from rl_core.lora.adapter import A, Adapter, B, Target, lora_scale
from rl_core.lora.matrices import Matrix
from rl_core.weights.shard_files import bare_name, save_tensors

WEIGHTS, _PICKLED_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_PREFIX, _INNER = "base_model.model.", ".base_layer"


def read_settings(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_CONFIG
    try:
        settings = dict(json.loads(path.read_bytes()))
        settings = {"r": 8, "lora_alpha": 8, **settings}  # PEFT's defaults
        for key in ("rank_pattern", "alpha_pattern"):
            settings[key] = {re.compile(rf"(.*\.)?({k})"): v for k, v in (settings.get(key) or {}).items()}
        numbers = [settings["r"], settings["lora_alpha"], *settings["alpha_pattern"].values()]
        if not all(0 < number < math.inf for number in numbers):
            raise ValueError("r and lora_alpha must be positive")
    except (OSError, ValueError, TypeError, AttributeError, re.error) as error:
        raise InputError(f"model.lora.path: cannot read {path}: {error}") from error
    refuse_peft_options(settings, f"model.lora.path: {path}")
    return settings


def weights_file(folder: Path) -> Path:
    return folder / (
        _PICKLED_WEIGHTS
        if (folder / _PICKLED_WEIGHTS).is_file() and not (folder / WEIGHTS).is_file()
        else WEIGHTS
    )


def read_adapter(folder: Path, matrices: Sequence[Matrix], hint: str = "") -> Adapter:
    """The targets follow from the stored tensors, since PEFT's versions read `target_modules` differently."""
    settings, targets, loaded = read_settings(folder), {}, {}
    rslora, index = bool(settings.get("use_rslora")), _MatrixIndex(matrices)
    for module, (a, b) in _read_pairs(weights_file(folder)).items():
        if not (found := index.find(module, a, b)):
            raise InputError(
                f"model.lora.path: {folder} adapts {module} ({a.shape[1]} inputs, {len(b)} outputs), and the"
                f" model has no such layer that takes an adapter{hint}"
            )
        first = found[0]
        stacked = len(found) > 1 or len(first.shape) == 3
        name = f"{module.removesuffix(_INNER)}.{first.parameter.rpartition('.')[2]}" if stacked else module
        names = [name, f"{name}.weight"] if first.kind == "router" else [name]
        rank, alpha = (
            _own(settings, *keys, names) for keys in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha"))
        )
        experts = (
            (first.shape[0] if len(first.shape) == 3 else len({m.expert for m in found})) if stacked else 1
        )
        if not len(a) == b.shape[1] == experts * rank:
            raise InputError(f"model.lora.path: in {folder}, {module} has not the rank {rank} of its config")
        if stacked:
            a, b = a.unflatten(0, (experts, rank)), b.unflatten(1, (rank, experts)).permute(2, 0, 1)
        leading = {matrix.expert: matrix for matrix in found if matrix.first_row == 0} if stacked else {}
        for matrix in found:
            shared = leading.get(matrix.expert, matrix).stem + A
            targets[matrix.name] = target = Target(matrix, rank, lora_scale(alpha, rank, rslora), shared)
            if stacked and matrix.expert is not None:
                loaded[target.a] = a[matrix.expert]
                loaded[target.b] = b[matrix.expert].narrow(0, matrix.first_row, matrix.outputs)
            else:
                loaded[target.a], loaded[target.b] = a, b
    ordered = {matrix.name: targets[matrix.name] for matrix in matrices if matrix.name in targets}
    return Adapter(ordered, settings["r"], settings["lora_alpha"], rslora, loaded=loaded)


def _own(settings: Mapping[str, Any], patterns: str, default: str, names: Sequence[str]) -> Any:
    matches = (value for pattern, value in settings[patterns].items() if any(map(pattern.fullmatch, names)))
    return next(matches, settings[default])


def _read_pairs(path: Path) -> dict[str, tuple[Tensor, Tensor]]:
    """Each module's A and B. They are copies, since a run may replace the folder that it began from."""
    try:
        tensors = load_file(path) if path.name == WEIGHTS else torch.load(path, "cpu", weights_only=True)
        tensors = {name.removeprefix(_PREFIX): tensor.clone() for name, tensor in tensors.items()}
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"model.lora.path: {path} is missing or damaged: {error}") from error
    modules = [
        name.removesuffix(A) for name in tensors if name.endswith(A) and name.removesuffix(A) + B in tensors
    ]
    pairs = {module: (tensors.pop(module + A), tensors.pop(module + B)) for module in modules}
    if odd := [*tensors, *(name for name, pair in pairs.items() if {t.ndim for t in pair} != {2})]:
        raise InputError(
            f"model.lora.path: {path} holds {min(odd)}, which is not of a linear layer's A and B"
        )
    if not pairs:
        raise InputError(f"model.lora.path: {path} holds no weights")
    return pairs


class _MatrixIndex:
    """Finds what a stored pair adapts. Its key has the names of whichever transformers class it was on."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self._single: dict[str, Matrix] = {}
        self._stacks: dict[str, dict[str, list[Matrix]]] = defaultdict(lambda: defaultdict(list))
        for matrix in matrices:
            if matrix.kind == "experts":
                path = bare_name(matrix.peft_parameter).rpartition(".")[0]
                self._stacks[path][matrix.parameter].append(matrix)
            if len(matrix.shape) == 2:
                in_memory = [] if matrix.expert is not None else [matrix.parameter.removesuffix(".weight")]
                self._single |= dict.fromkeys([matrix.module, matrix.stem, *in_memory], matrix)

    def find(self, module: str, a: Tensor, b: Tensor) -> list[Matrix]:
        single = self._single.get(module) or self._single.get(bare_name(module))
        # PEFT nests a wrapper for each parameter of a module, so only the shapes say which one this is.
        stacks = self._stacks.get(bare_name(module.removesuffix(_INNER)), {}).values()
        for own in [[single]] if single else stacks:
            outputs = sum(matrix.outputs for matrix in own if matrix.expert == own[0].expert)
            if (own[0].inputs, outputs) == (a.shape[1], len(b)):
                return own
        return []


def write_adapter(
    folder: Path, adapter: Adapter, factors: Mapping[str, Tensor], base: str, revision: str | None
) -> None:
    """`base` is the path or Hub id of the model that it adapts. The config is written last."""
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if all(_is_plain(target) for target in adapter.targets.values()) else None,
        "base_model_name_or_path": base,
        "revision": revision,
        "inference_mode": True,
        "r": adapter.rank,
        "lora_alpha": _number(adapter.alpha),
        "use_rslora": adapter.rslora,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(target.matrix.kind == "conv1d" for target in adapter.targets.values()),
        "target_modules": [],
        "rank_pattern": {},
        "alpha_pattern": {},
    }

    def describe(name: str, rank: int, scale: float) -> None:
        if rank != adapter.rank:
            settings["rank_pattern"][re.escape(name)] = rank
        if not math.isclose(alpha := scale / lora_scale(1, rank, adapter.rslora), adapter.alpha):
            settings["alpha_pattern"][re.escape(name)] = _number(alpha)

    tensors = {}
    for target in adapter.targets.values():
        if (matrix := target.matrix).kind == "router":
            settings.setdefault("target_parameters", []).append(matrix.peft_parameter)
            describe(matrix.peft_parameter, target.rank, target.scale)
        elif matrix.kind != "experts":
            settings["target_modules"].append(matrix.module)
            describe(matrix.module, target.rank, target.scale)
        if matrix.kind != "experts":
            tensors[matrix.module] = factors[target.a], factors[target.b]
    for path, parameters in _expert_layers(adapter):
        # PEFT stacks single experts only if both parameters have them, each with an A of its own.
        every = [target for parts in parameters for part in parts for target in part]
        singly = len(parameters) == 2 and all(
            t.a == t.matrix.stem + A and len(t.matrix.shape) == 2 for t in every
        )
        for depth, parts in enumerate(parameters):
            first = parts[0][0]
            settings.setdefault("target_parameters", []).append(first.matrix.peft_parameter)
            describe(
                first.matrix.peft_parameter, first.rank * len({part[0].a for part in parts}), first.scale
            )
            if not singly:
                tensors[path + _INNER * (len(parameters) - 1 - depth)] = _stacked(parts, factors)
        for target in every if singly else ():
            describe(target.matrix.module, target.rank, target.scale)
            tensors[target.matrix.module] = factors[target.a], factors[target.b]
    folder.mkdir(parents=True, exist_ok=True)
    named = {_PREFIX + m + end: t for m, pair in tensors.items() for end, t in zip((A, B), pair, strict=True)}
    save_tensors(folder / WEIGHTS, named, {})
    (folder / WEIGHTS).chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")


def _is_plain(target: Target) -> bool:
    return target.matrix.language and target.matrix.peft_parameter == target.matrix.parameter


def _number(value: float) -> float:
    return int(value) if value == int(value) else value


def _expert_layers(adapter: Adapter) -> Iterator[tuple[str, list[list[list[Target]]]]]:
    """Each module of experts, with its adapted parameters in the order in which PEFT wraps them."""
    layers = defaultdict(list)
    for name, parts in sorted(adapter.by_parameter.items(), key=lambda item: item[0].endswith("down_proj")):
        if parts[0][0].matrix.kind == "experts":
            layers[parts[0][0].matrix.peft_parameter.removesuffix(name[name.rindex(".") :])].append(parts)
    yield from layers.items()


def _stacked(parts: Sequence[Sequence[Target]], factors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """One parameter's A and B in PEFT's layout. Parts with their own A make a block-diagonal B."""
    first = parts[0][0]
    if first.matrix.expert is None:
        a, b = factors[first.a], factors[first.b]
    else:
        experts = list(zip(*parts, strict=True))
        shared = len({part[0].a for part in parts}) == 1
        join: Any = torch.cat if shared else lambda blocks: torch.block_diag(*blocks)
        a = torch.stack(
            [torch.cat([factors[name] for name in dict.fromkeys(t.a for t in own)]) for own in experts]
        )
        b = torch.stack([join([factors[target.b] for target in own]) for own in experts])
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
