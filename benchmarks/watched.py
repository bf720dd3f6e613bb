"""Run a Python program while intercepting torch's matrix products. Such a run's time means nothing.

    watched.py counted=FILE PROGRAM...   for `-m rl_launch train`: writes the FLOPs until each step's end
    watched.py widened PROGRAM...        computes those of bfloat16 in float32, for a CPU that lacks it

PROGRAM is a script, or `-m` and a module, and then its arguments.
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rl_core.builtin.cpu_kernels import CpuOperators
from rl_core.builtin.cpu_layers import CpuLayers
from rl_core.builtin.trainer import TransformersTrainer

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_}
WHOLE = {aten.linear, aten.matmul}  # inference mode shows these instead of their parts
BLOCK = 2048  # of each dimension, so that the float32 copies add little to the peak


class Counted(TorchDispatchMode):
    """Attention's own products are left out, which only lowers the limit."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops, self.by_step = 0, list[int]()
        multiply, step = CpuOperators.multiply, TransformersTrainer.step

        def counted_multiply(*arguments: Any, **keywords: Any) -> Tensor:
            _, features, _, _, inputs, *_ = arguments
            self.flops += 2 * features * inputs.numel()
            return multiply(*arguments, **keywords)

        def counted_step(*arguments: Any, **keywords: Any) -> Any:
            result = step(*arguments, **keywords)
            self.by_step.append(self.flops)
            return result

        CpuOperators.multiply = counted_multiply  # type: ignore[method-assign]
        CpuLayers.of = lambda *_: None  # type: ignore[method-assign]  # or their products would be hidden
        TransformersTrainer.step = counted_step  # type: ignore[method-assign]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in WHOLE:
            with self:
                return func.decompose(*args, **kwargs or {})
        if func.overloadpacket in PRODUCTS:
            left, right = args[-2:]
            self.flops += 2 * left.numel() * right.shape[-1]
        if func.overloadpacket == torch.ops.mkldnn._linear_pointwise:
            self.flops += 2 * args[0].numel() * len(args[1])
        return func(*args, **kwargs or {})


class Widened(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in WHOLE:
            with self:
                return func.decompose(*args, **kwargs or {})
        if func.overloadpacket == aten.mm and args[0].dtype == torch.bfloat16:
            return widened_product(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def widened_product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    out = left.new_empty(len(left), right.shape[1]) if out is None else out
    for rows, band in zip(left.split(BLOCK), out.split(BLOCK), strict=True):
        for columns, tile in zip(right.split(BLOCK, 1), band.split(BLOCK, 1), strict=True):
            pairs = zip(rows.split(BLOCK, 1), columns.split(BLOCK), strict=True)
            tile.copy_(torch.as_tensor(sum(a.float() @ b.float() for a, b in pairs)))
    return out


def main() -> None:
    (_, _, file), program = sys.argv[1].partition("="), sys.argv[2:]
    is_module = program[0] == "-m"
    sys.argv = program[is_module:]
    kind: Any = Counted if file else Widened
    mode = kind()
    try:
        with mode:
            (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    finally:
        if isinstance(mode, Counted):
            Path(file).write_text(json.dumps(mode.by_step))


if __name__ == "__main__":
    main()
