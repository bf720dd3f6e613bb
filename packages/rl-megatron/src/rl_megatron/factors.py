"""Which LoRA factors a rank holds for one of Megatron's weights. Nothing here needs Megatron.

Each stored matrix keeps its own A and B, as in PEFT, also where Megatron fuses several. The factor on the
side that tensor parallelism splits is split with the weight, and the other is replicated.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rl_core.lora import Adapter, Target
from rl_megatron.coordinates import fused_rows
from rl_megatron.expert_weights import Stack
from rl_megatron.weight_map import Weight


class LocalFactor(NamedTuple):
    weight: Weight
    shape: tuple[int, ...]
    first_row: int = 0


class LocalTarget(NamedTuple):
    target: Target
    a: LocalFactor
    b: LocalFactor
    rows: Sequence[slice]
    """The local weight's rows that are this matrix's, in order."""


def local_targets(weight: Weight, adapter: Adapter, rank: int, ranks: int) -> list[LocalTarget]:
    """The adapted matrices in shard `rank` of a weight."""
    found = []
    for target in (adapter.targets[name] for name in weight.stored if name in adapter.targets):
        matrix, shapes = target.matrix, target.shapes
        by_rows, by_columns = weight.split == "rows", weight.split == "columns"
        pieces = [(0, slice(0, matrix.outputs))]
        if by_rows:
            each = sum(shape[0] for shape in weight.stored.values()) // ranks
            own = fused_rows(weight, ranks, rank * each, each)
            pieces = [(first, rows) for name, first, rows in own if name == matrix.name]
        a = LocalFactor(
            Weight({target.a: shapes[target.a]}, "columns" if by_columns else None),
            (target.rank, matrix.inputs // (ranks if by_columns else 1)),
        )
        # With fewer key-value heads than ranks, the ranks hold unequal shares of a matrix, or none of it.
        b = LocalFactor(
            Weight({target.b: shapes[target.b]}, "rows" if by_rows else None),
            (sum(rows.stop - rows.start for _, rows in pieces), target.rank),
            pieces[0][0] if pieces else 0,
        )
        if weight.sections and matrix.name == next(iter(weight.stored)):  # B's rows are the matrix's
            cut = replace(b.weight, interleave=weight.interleave, sections=weight.sections)
            b = LocalFactor(cut, b.shape, rank * b.shape[0])
        found.append(LocalTarget(target, a, b, [rows for _, rows in pieces]))
    return found


def stack_factors(stack: Stack, adapter: Adapter) -> tuple[list[Stack], list[Stack], float] | None:
    """If these experts are adapted: an A for each part or one for all, a B for each part, and the scale."""
    if next(iter(stack.stored)) not in adapter.targets:
        return None
    parts = [[adapter.targets[name] for name in names] for names in stack.names_by_part()]

    def factor(names: Sequence[str], split: str, parts: int) -> Stack:
        return replace(
            stack,
            stored={name: adapter.shapes[name] for name in names},
            split=stack.split if stack.split == split else None,
            storage="separate" if stack.storage == "separate" else "stacked",
            parts=parts,
        )

    a = [factor(names, "columns", 1) for names in dict.fromkeys(tuple(t.a for t in part) for part in parts)]
    b = [factor([target.b for target in part], "rows", stack.parts // len(parts)) for part in parts]
    return a, b, parts[0][0].scale
