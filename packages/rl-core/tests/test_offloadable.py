import torch

from rl_core.offload import Offloadable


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
