import math

import pytest
import torch

from rl_core import offload
from rl_core.device import Device
from rl_core.interfaces import Memory
from rl_core.offload import Offloadable, TrainerMemory


def test_storage_is_freed_and_every_view_comes_back_with_its_latest_values():
    base = torch.arange(12.0)
    views = [base[2:5], base.view(3, 4).T, torch.ones(3, dtype=torch.bfloat16), torch.empty(0)]
    memory = Offloadable(views)
    for _ in range(2):
        base += 1
        expected = [view.tolist() for view in views]
        memory.offload()
        memory.offload()
        held = [view.untyped_storage().nbytes() for view in views]
        memory.onload()
        assert held == [0] * 4
        assert [view.tolist() for view in views] == expected


def test_onloading_again_does_not_bring_back_old_values():
    tensor = torch.zeros(3)
    memory = Offloadable([tensor])
    memory.offload()
    memory.onload()
    tensor += 1
    memory.onload()
    assert tensor.tolist() == [1, 1, 1]


def test_dropped_storage_comes_back_shared_by_its_views():
    base = torch.zeros(4)
    view = base[2:]
    memory = Offloadable([base, view])
    memory.offload(keep=False)
    away = (memory.on_device, base.untyped_storage().nbytes())
    memory.onload()
    base.fill_(7)
    assert (away, memory.on_device, view.tolist()) == ((False, 0), True, [7, 7])


def test_a_storage_moves_in_pieces(monkeypatch):
    monkeypatch.setattr(offload, "_PIECE_BYTES", 16)
    tensors = [torch.arange(11.0), torch.arange(3, dtype=torch.int8)]
    memory = Offloadable(tensors)
    memory.offload()
    memory.onload()
    assert [tensor.tolist() for tensor in tensors] == [list(range(11)), [0, 1, 2]]


def test_frozen_weights_are_copied_once_and_gradients_never(monkeypatch):
    sizes, copy = [], torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda to, x, **k: sizes.append(len(x)) or copy(to, x, **k))
    trained, gradient, frozen = (torch.ones(size, dtype=torch.uint8) for size in (3, 5, 7))
    memory = TrainerMemory({Memory.PARAMETERS: [trained], Memory.GRADIENTS: [gradient]}, [frozen], Device())
    moves = []
    for move in (memory.offload, memory.onload) * 2:
        move(set(Memory))
        moves.append(sorted(sizes))
        sizes.clear()
    assert moves == [[3, 7], [3, 7], [3], [3, 7]]
    assert frozen.tolist() == [1] * 7


def qwen_tensors(layers, hidden, kv_width, mlp, vocabulary, tied):
    attention = [hidden * hidden] * 2 + [hidden * kv_width] * 2 + [hidden, kv_width, kv_width]
    layer = [*attention, *[hidden * mlp] * 3, hidden, hidden]
    return layer * layers + [hidden] + [hidden * vocabulary] * (2 - tied)


@pytest.mark.parametrize(
    "shape", [(28, 3584, 512, 18944, 152064, False), (28, 1536, 256, 8960, 151936, True)]
)
@pytest.mark.parametrize("itemsizes", [[2], [4, 4, 4]])
@pytest.mark.parametrize("whole", [True, False])
def test_pinning_rounds_a_models_size_up_by_little(monkeypatch, shape, itemsizes, whole):
    """torch rounds each pinned allocation up to a power of two. Only an optimiser needs whole tensors."""
    sizes = [elements * itemsize for elements in qwen_tensors(*shape) for itemsize in itemsizes]
    if not whole:
        piece = offload._PIECE_BYTES
        sizes = [min(piece, size - start) for size in sizes for start in range(0, size, piece)]
    pinned, empty = [], torch.empty

    def allocate(size, *, pin_memory, device, **options):
        pinned.append(pin_memory * 2 ** math.ceil(math.log2(size)))
        return empty(size, device="meta", **options)

    monkeypatch.setattr(torch, "empty", allocate)
    assert [len(buffer) for buffer in offload.host_buffers(sizes, pinned=True)] == sizes
    assert 1 <= sum(pinned) / sum(sizes) < 1.02
