"""The group that carries weights to separate rollout workers, as far as one device can show it."""

from datetime import timedelta

import torch

from rl_launch.cluster.bridge import Bridge


def test_its_collectives_finish_before_their_results_are_read(device, tmp_path):
    with device.in_world():
        bridge = Bridge(tmp_path / "store", device, timedelta(seconds=60), "alone", frozenset)
        group = bridge.connect(["alone"])
        sent = torch.arange(2**20, device=device.torch)
        received = torch.empty_like(sent)
        group.alltoall_base(received, sent, [len(sent)], [len(sent)]).wait()
        group.broadcast(received, 0).wait()
    assert received.cpu().equal(torch.arange(2**20))
