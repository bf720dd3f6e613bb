"""Attention's options under each split of the context, against one rank that holds every token."""

import torch
import torch.distributed as dist

from rl_core.attention import Options, Segment, Segments, attend
from rl_core.testing import run_ranks
from rl_megatron.modules.context import Ring, Ulysses, Zigzag

# The ranks' chunks end at 9, 18 and 27: inside spans, and inside windows.
SHARED = [Segment(0, 20), Segment(20, 9, (range(20),)), Segment(29, 7, (range(20), range(20, 22)))]
UNSHARED = [Segment(0, 29), Segment(29, 7)]
SPANS = [range(1, 3), range(7, 19)]
# window, soft cap, sinks, spans
CASES = [(5, None, False, ()), (None, 0.7, True, ()), (None, None, False, SPANS), (5, 0.7, True, SPANS)]


def differences():
    """For each split and case, the largest error of the output and of each gradient."""
    random, group, cpu = torch.Generator().manual_seed(0), dist.group.WORLD, torch.device("cpu")
    *inputs, upstream = (
        torch.randn(*shape, generator=random, dtype=torch.float64, requires_grad=True)
        for shape in [(36, 4, 8), (36, 1, 8), (36, 1, 8), (4,), (36, 4, 8)]
    )
    found = {}
    for split in (Ulysses, Zigzag, Ring):
        for number, (window, softcap, sinks, spans) in enumerate(CASES):
            segments = Segments(UNSHARED if split is Ring else SHARED, spans)
            context = split(segments, group) if split is Ulysses else split(segments, group, cpu)
            options, learned = (
                Options(0.3, window, softcap, inputs[3] if sinks else None),
                inputs[: 3 + sinks],
            )
            whole = attend(*inputs[:3], segments, options)
            part = context.attend(*(states[context.held] for states in inputs[:3]), options)
            errors = [part - whole[context.held]]
            for ours, exact in zip(
                torch.autograd.grad(part, learned, upstream[context.held]),
                torch.autograd.grad(whole, learned, upstream),
                strict=True,
            ):
                dist.all_reduce(ours)
                errors.append(ours - exact)
            found[split.__name__, number] = torch.cat([e.flatten() for e in errors]).abs().max().item()
    return found


def test_every_split_takes_windows_caps_sinks_and_spans():
    for found in run_ranks(2, differences):
        assert not {case: error for case, error in found.items() if not error < 1e-10}
