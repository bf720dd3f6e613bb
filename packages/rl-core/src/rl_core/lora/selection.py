"""From `model.lora` to an `Adapter`: the matrices that its names select, or those of a PEFT folder."""

import re
from collections import Counter
from collections.abc import Sequence

from rl_core.config import ALL_LINEAR, Head, LoraConfig
from rl_core.errors import InputError, warn_once
from rl_core.lora.adapter import A, Adapter, Target, lora_scale
from rl_core.lora.matrices import Matrix, model_matrices
from rl_core.lora.peft_folder import read_adapter
from rl_core.model import ModelSpec, adapter_folder


def adapter_of(spec: ModelSpec, head: Head = "lm") -> Adapter | None:
    if spec.lora is None:
        return None
    if head not in spec.adapters:
        spec.adapters[head] = _resolved(spec, spec.lora, head)
    adapter: Adapter = spec.adapters[head]
    return adapter


def _resolved(spec: ModelSpec, config: LoraConfig, head: Head) -> Adapter:
    everything = model_matrices(spec, head)
    matrices = [m for m in everything if not m.bypassed and (spec.media.trains_language or not m.language)]
    hint = ". Only the parts that model.freeze leaves out are adapted" if spec.media.kinds else ""
    if config.path:
        adapter = read_adapter(adapter_folder(config.path), matrices, hint)
        _check_agrees(config, adapter, matrices, hint)
    else:
        assert config.rank and config.alpha, "the config's validation fills these in"
        scale = lora_scale(config.alpha, config.rank, bool(config.rslora))
        chosen = _select(config, matrices, hint).items()
        targets = {matrix.name: Target(matrix, config.rank, scale, a) for matrix, a in chosen}
        adapter = Adapter(targets, config.rank, config.alpha, bool(config.rslora), spec.seed)
    _check_whole_stacks(adapter, everything)
    return adapter


def _select(config: LoraConfig, matrices: Sequence[Matrix], hint: str) -> dict[Matrix, str]:
    """The chosen matrices, each with the name of its A."""
    known = [matrix for matrix in matrices if matrix.kind != "unknown experts"]
    if config.targets in (ALL_LINEAR, [ALL_LINEAR], None):
        if len(known) < len(matrices):
            warn_once("model.lora: this model's routed experts are of a form that takes no adapter.")
        chosen = {matrix: False for matrix in known if matrix.kind != "router"}
    else:
        chosen = _matching(config.targets or (), known, "targets", hint)
    for matrix in _matching(config.exclude or (), known, "exclude", hint):
        chosen.pop(matrix, None)
    if not chosen:
        raise InputError(f"model.lora leaves no layer to adapt{hint}")
    first = {(matrix.parameter, matrix.expert): matrix for matrix in known if matrix.first_row == 0}
    return {
        matrix: (first[matrix.parameter, matrix.expert] if chosen[matrix] else matrix).stem + A
        for matrix in known
        if matrix in chosen
    }


def _matching(
    patterns: str | Sequence[str], matrices: Sequence[Matrix], key: str, hint: str
) -> dict[Matrix, bool]:
    """As in PEFT, a list holds the ends of names, and a lone string may be a regular expression.

    Each matrix comes with whether it was named only as part of a stacked parameter, such as `gate_up_proj`.
    """
    found: dict[Matrix, bool] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        either = rf"(.*\.)?{re.escape(pattern)}"
        expressions = [re.compile(either), *([re.compile(pattern)] if isinstance(patterns, str) else [])]
        own = {
            m: False for m in matrices if any(e.fullmatch(n) for e in expressions for n in (m.module, m.stem))
        }
        stacked = {m: True for m in matrices if any(e.fullmatch(m.peft_parameter) for e in expressions)}
        if not own and not stacked and key == "exclude":  # it often names what is left out anyway
            warn_once(f"model.lora.exclude: {pattern!r} matches no layer that would take an adapter.")
        elif not own and not stacked:
            names = ", ".join(sorted({matrix.module.rpartition(".")[2] for matrix in matrices}))
            raise InputError(
                f"model.lora.{key}: {pattern!r} matches no linear layer. The model has {names}{hint}"
            )
        found = stacked | found | own
    return found


def _check_agrees(config: LoraConfig, adapter: Adapter, matrices: Sequence[Matrix], hint: str) -> None:
    advice = "Leave that key out: a loaded adapter keeps its own"
    for key in ("rank", "alpha", "rslora"):
        if (given := getattr(config, key)) not in (None, stored := getattr(adapter, key)):
            raise InputError(f"model.lora.{key} is {given}, but {config.path} has {stored}. {advice}")
    if (config.targets or config.exclude) and {m.name for m in _select(config, matrices, hint)} != set(
        adapter.targets
    ):
        raise InputError(
            f"model.lora.targets and exclude select other layers than {config.path} has. {advice}"
        )


def _check_whole_stacks(adapter: Adapter, matrices: Sequence[Matrix]) -> None:
    """A layer's experts run as one product, and PEFT adapts them as one parameter."""
    sizes = Counter(matrix.parameter for matrix in matrices)
    for parameter, parts in adapter.by_parameter.items():
        targets = [target for part in parts for target in part]
        if len(targets) != sizes[parameter] or len({(t.rank, t.scale) for t in targets}) > 1:
            raise InputError(
                f"model.lora adapts {targets[0].matrix.module} differently from the rest of {parameter}."
                " A layer's routed experts are adapted all alike, and their gate and up projections together"
            )
