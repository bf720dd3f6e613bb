"""From the rank that claims to the rest of its replica."""

import json
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from rl_core.device import Device
from rl_core.records import Batch, Ragged
from rl_core.testing import run_ranks
from rl_launch.cluster.channel import ReplicaChannel
from rl_launch.cluster.rendezvous import Rendezvous, interface_of


def batch_of(tokens):
    columns = {
        "prompt": Ragged.from_lists([[1, 2, 3], [4]], torch.int64).take([0, 1, 0]),
        "mask": Ragged.from_lists([[True], [], [False, True]], torch.bool),
        "embeds": Ragged(torch.arange(2.0 * tokens).bfloat16().view(-1, 2), [1, tokens - 1, 0]),
    }
    return Batch([5, 9, 6], [2, 3, 2], columns, frozenset({"prompt"}))


def described(batch):
    if batch is None:
        return None
    columns = {name: (c.values.dtype, c.to_lists()) for name, c in batch.columns.items()}
    return list(batch.ids), list(batch.groups), batch.shared, columns


BATCHES = [batch_of(3), None, batch_of(500), batch_of(3).take([]), batch_of(2)]


@pytest.mark.parametrize(("threshold", "collectives"), [(10**7, 0), (1000, 1), (0, 3)])
def test_every_rank_gets_every_batch_however_late_it_comes(threshold, collectives, tmp_path):
    def on_rank():
        rank, sent, broadcasts = dist.get_rank(), [], []
        rendezvous = Rendezvous(tmp_path / "store", Device(), timedelta(seconds=60))
        channel = ReplicaChannel(rendezvous, "replica", [0, 1, 2], rank, "127.0.0.1", threshold)
        socket, group = type(channel._sockets[0]), type(channel._group)
        send, broadcast = socket.send_multipart, group.broadcast
        socket.send_multipart = lambda self, frames: sent.append(frames) or send(self, frames)
        group.broadcast = lambda *arguments: broadcasts.append(1) or broadcast(*arguments)
        time.sleep(0.3 * (rank == 2))
        shared = [described(channel.share(batch if channel.leads else None)) for batch in BATCHES]
        dist.barrier()
        return shared, len(broadcasts), [[bytes(frame) for frame in frames] for frames in sent]

    results = run_ranks(3, on_rank)
    assert [result[:2] for result in results] == [([described(b) for b in BATCHES], collectives)] * 3
    header, body = results[0][2][0]
    assert json.loads(header)["ids"] == [5, 9, 6]
    if threshold:  # raw values, and a group's prompt once
        assert body[:64] == torch.tensor([1, 2, 3, 4]).numpy().tobytes().ljust(64, b"\0")


def test_the_interface_that_owns_an_address():
    assert interface_of("127.0.0.1") in ("lo", "lo0")
    assert interface_of("192.0.2.1") is None
