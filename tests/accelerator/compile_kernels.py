"""Compiles the Triton kernels for a compute capability, and prints the most shared memory that each needs."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from rl_core.attention import Options
from rl_core.gpu import cached_attention, eight_bits, layers, logits

# dtype, slots in a row, width of keys, width of values, whether with every option
ATTENTION = [
    (torch.bfloat16, 1, 128, 128, False),
    (torch.bfloat16, 64, 128, 128, True),
    (torch.bfloat16, 64, 64, 64, False),
    (torch.bfloat16, 64, 192, 128, False),
    (torch.bfloat16, 64, 512, 512, False),
    (torch.float32, 64, 128, 128, False),
    (torch.float32, 64, 256, 256, False),
]
shared, launch = {}, JITFunction.run


def compile_only(kernel, *arguments, warmup, **options):
    needed = launch(kernel, *arguments, warmup=True, **options).metadata.shared
    shared[kernel.__name__] = max(needed, shared.get(kernel.__name__, 0))


def attend(dtype, slots, dim, value_dim, optional):
    integers = torch.zeros(slots, dtype=torch.int64)
    readers = cached_attention.Readers(integers[:1], integers, integers, integers)
    step = cached_attention.Step(
        readers, readers, integers, integers, integers[:, None] if optional else None
    )
    states = [
        torch.zeros(slots, *size, dtype=dtype) for size in ((4, 1, dim), (2, 1, dim), (2, 1, value_dim))
    ]
    stored = [torch.zeros(1, 2, 256, width, dtype=dtype) for width in (dim, value_dim)]
    options = Options(None, 1, 2, torch.zeros(4)) if optional else Options()
    cached_attention.attend(states, stored, stored, step, options)


def main():
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    JITFunction.run, cached_attention._processors = compile_only, lambda _: 132

    for case in ATTENTION:
        attend(*case)
    states = torch.zeros(4, 16, 128, dtype=torch.bfloat16, requires_grad=True)
    table, floats, integers = states[:, 0].detach(), torch.zeros(4), torch.zeros(4, dtype=torch.int64)
    layers.swiglu(*states.flatten(1).chunk(2, 1)).sum().backward()
    for weight, cap, entropy in ((None, None, None), (table[0], 3, floats)):
        layers.rotated(states, table, table, weight, 1e-6).sum().backward()
        logits.statistics(table, integers, 0, cap, 1)
        logits.into_gradient(table, integers, 0, cap, 1, floats, floats, entropy, entropy)
    logits.draw(table.new_zeros(4, 151936)[:, :151669], 1, floats[:, None], integers)
    for dtype in (torch.bfloat16, torch.float32):
        for rows in (4, 128):
            weight = torch.zeros(64, 1024, dtype=torch.int8)
            eight_bits.product(torch.zeros(rows, 1024, dtype=dtype), weight, torch.zeros(64))
    print(json.dumps(shared))


if __name__ == "__main__":
    main()
