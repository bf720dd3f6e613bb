"""The operators of a decoding step as C kernels for x86 processors, compiled when first needed and cached.

A decoding step multiplies a few rows by large weights, for which the BLAS libraries are not made.
"""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from rl_core.attention import Options
from rl_core.builtin.operators import Operators, Product
from rl_core.cache_folder import cache_folder
from rl_core.errors import warn_once

_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ("-O2", "-mavx2", "-mfma", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC")
_ELEMENTS = {torch.float32: "-DFLOAT32", torch.bfloat16: "-DBFLOAT16"}
_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float}
_PARAMETERS = {  # pointers, integers and floats, as the C file declares them
    "pack": "i pp ii",
    "pack_rounded": "i pppp ii",
    "linear": "i ppppp iiii i",
    "rms_norm": "ppp ii f",
    "swiglu": "i pp ii",
    "rotate": "ppp iiii",
    "attend": "i ppp iii ppi ppi ppi p iiiii f",
    "layers": "i ppi pppp pp ppi ii iii",  # only in float32
}
PANEL = 16
NO_WINDOW = 2**62


@dataclass(frozen=True)
class Matrix:
    """A product with a float32 weight, laid out as `CpuOperators.multiply` takes it."""

    operators: "CpuOperators"
    features: int
    weight: Tensor
    scales: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.operators.multiply(self.features, self.weight, self.scales, inputs)


class CpuOperators(Operators):
    """In bfloat16, the products stay with oneDNN, which uses the processor's instructions for it."""

    @classmethod
    def of(cls, dtype: torch.dtype, *, int8: bool = False) -> "CpuOperators | None":
        """The kernels, or None with a notice if this machine cannot have them."""
        if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
            obstacle = "they are written for Linux on x86 with AVX2"
        else:
            try:
                return cls(_library(os.environ.get("CC") or "cc", dtype), dtype, int8)
            except subprocess.CalledProcessError as error:
                obstacle = f"{error.cmd[0]} could not compile them: {error.stderr.strip()[:300]}"
            except OSError as error:
                obstacle = f"they need a C compiler, such as gcc, and a writable cache folder ({error})"
        warn_once(f"The sampler decodes without its faster CPU kernels: {obstacle}.")
        return None

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype, int8: bool) -> None:
        super().__init__(int8=int8)
        self.library, self.dtype = library, dtype
        self.batch_invariant = dtype == torch.float32

    def product(self, weight: Tensor) -> Product:
        if weight.dtype != torch.float32:
            return super().product(weight)
        weight, (features, width), threads = weight.contiguous(), weight.shape, torch.get_num_threads()
        shape = -(-features // PANEL), width, PANEL
        if self.int8:
            panels, scales = weight.new_empty(shape, dtype=torch.int8), weight.new_empty(shape[0], PANEL)
            scratch = weight.new_empty(threads, width, PANEL)
            self.library.pack_rounded(threads, *_addresses(weight, panels, scales, scratch), features, width)
            return Matrix(self, features, panels, scales)
        if not self.may_pack(weight):
            return Matrix(self, features, weight)
        panels = weight.new_empty(shape)
        self.library.pack(threads, *_addresses(weight, panels), features, width)
        return Matrix(self, features, panels)

    def linear(self, inputs: Tensor, weight: Tensor, add_to: Tensor | None = None) -> Tensor:
        if weight.dtype != torch.float32:
            return super().linear(inputs, weight, add_to)
        return self.multiply(len(weight), weight.contiguous(), None, inputs, add_to)

    def multiply(
        self,
        features: int,
        weight: Tensor,
        scales: Tensor | None,
        inputs: Tensor,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """`weight` is [features, width], or panels [panels, width, 16], which are in 8 bits with `scales`."""
        inputs, (rows, width), threads = inputs.contiguous(), inputs.shape, torch.get_num_threads()
        if width != weight.shape[1] or inputs.dtype != torch.float32:
            raise ValueError(
                f"a weight of width {weight.shape[1]} got {inputs.dtype} inputs of width {width}"
            )
        outputs = inputs.new_empty(rows, features) if add_to is None else add_to
        scratch = inputs.new_empty(threads, width, PANEL) if weight.ndim == 2 else None
        self.library.linear(
            threads,
            *_addresses(inputs, weight, scales, scratch, outputs),
            *(rows, width, features, outputs.stride(0)),
            add_to is not None,
        )
        return outputs

    def normed(self, states: Tensor, norm: Any) -> Tensor:
        states, width = states.contiguous(), states.shape[-1]
        outputs = torch.empty_like(states)
        self.library.rms_norm(
            *_addresses(states, norm.weight, outputs), states.numel() // width, width, norm.variance_epsilon
        )
        return outputs

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate_up, (rows, width) = gate_up.contiguous(), gate_up.shape
        outputs = gate_up.new_empty(rows, width // 2)
        self.library.swiglu(torch.get_num_threads(), *_addresses(gate_up, outputs), rows, width // 2)
        return outputs

    def rotated(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        states, cos, sin = _heads_side_by_side(states), cos.contiguous(), sin.contiguous()
        rows, heads, _, dim = states.shape
        self.library.rotate(*_addresses(states, cos, sin), rows, heads, dim, states.stride(0))
        return states

    def can_attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> bool:
        plain = options.softcap is None and options.sinks is None and key.shape[-1] == value.shape[-1]
        return plain and query.dtype == key.dtype == value.dtype == self.dtype

    def attend(
        self,
        states: tuple[Tensor, Tensor, Tensor],
        prompts: list[Tensor],
        responses: list[Tensor],
        places: Tensor,
        paths: Tensor,
        options: Options,
    ) -> Tensor:
        """Store each token's key and value in `responses`, and attend. Returns [tokens, 1, heads, dim].

        `states` are the query, key and value, each [tokens, heads, 1, dim]. `prompts` and `responses` are a
        layer's cached keys and values. `places` is int64 [tokens, 7], as `Place` in the C file, and `paths`
        is as in `DraftTrees`.
        """
        query, key, value = map(_heads_side_by_side, states)
        tokens, heads, _, dim = query.shape
        outputs = query.new_empty(tokens, 1, heads, dim)
        self.library.attend(
            torch.get_num_threads(),
            *_addresses(query, key, value),
            *(query.stride(0), key.stride(0), value.stride(0)),
            *(*_addresses(*prompts), prompts[0].shape[2]),
            *(*_addresses(*responses), responses[0].shape[2]),
            *(*_addresses(places, paths), paths.shape[1]),
            outputs.data_ptr(),
            *(tokens, heads, key.shape[1], dim, options.window or NO_WINDOW),
            options.scale_for(query),
        )
        return outputs


def _addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def _heads_side_by_side(states: Tensor) -> Tensor:
    """[tokens, heads, 1, dim], with any stride between the tokens."""
    _, head, _, element = states.stride()
    return states if (head, element) == (states.shape[3], 1) else states.contiguous()


@cache
def _library(compiler: str, dtype: torch.dtype) -> ctypes.CDLL:
    command = [*shlex.split(compiler), *_FLAGS, _ELEMENTS[dtype]]
    digest = hashlib.sha256(shlex.join(command).encode() + _SOURCE.read_bytes()).hexdigest()
    path = cache_folder("kernels") / f"{digest[:32]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as scratch:  # other workers may be compiling it too
            built = Path(scratch, path.name)
            subprocess.run(
                [*command, _SOURCE, "-o", built, "-lm"], check=True, capture_output=True, text=True
            )
            built.replace(path)
    library = ctypes.CDLL(str(path))
    for name, parameters in _PARAMETERS.items():
        if function := getattr(library, name, None):
            function.argtypes, function.restype = [_TYPES[kind] for kind in parameters.replace(" ", "")], None
    return library
