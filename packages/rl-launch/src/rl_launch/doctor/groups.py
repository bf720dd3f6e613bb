"""The process groups that a run forms outside its world: one for each model-parallel role, and the bridge
between trainer and engine. They connect at their first use, which in a run may come after hours.
"""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.device import Device
from rl_core.weights.peers import Peers
from rl_launch.cluster.rendezvous import Rendezvous
from rl_launch.doctor.bench import Bench
from rl_launch.doctor.records import Outcome

_GROUP_NAMES = ("actor", "reference", "bridge")


def groups_carry_tensors(bench: Bench) -> Outcome:
    """Test process groups like those that a run creates for model-parallel roles and for weight sync.

    They connect at their first use, which in a run may come only after hours.
    """
    faults = [fault for found in bench.on_workers(_use_groups) for fault in found]
    if faults:
        return Outcome("failed", faults[0])
    collectives = "broadcasts and all-to-alls" if bench.check.workers > 1 else "broadcasts"
    return Outcome("passed", f"{len(_GROUP_NAMES)} groups beside the world carried {collectives}")


def _use_groups(bench: Bench, device: Device) -> list[str]:
    """Open all groups at once, each with a different rank order, and return the faults found."""
    me, size, faults = dist.get_rank(), dist.get_world_size(), []
    rendezvous = Rendezvous(bench.folder / "groups", device, timedelta(seconds=2 * bench.seconds))
    orders = {name: [(shift + n) % size for n in range(size)] for shift, name in enumerate(_GROUP_NAMES)}
    groups = {name: rendezvous.group(name, members, me) for name, members in orders.items()}
    for name, group in groups.items():
        members = orders[name]
        group.broadcast(shared := _message(me, 0).to(device.torch), 0).wait()
        if not torch.equal(shared.cpu(), _message(members[0], 0)):
            faults.append(f"a broadcast in the {name} group gave rank {me} wrong bytes")
        if size > 1:
            outgoing, expected = [_message(me, to) for to in members], [_message(by, me) for by in members]
            incoming = Peers(device.torch, group).all_to_all(
                torch.cat(outgoing).to(device.torch), list(map(len, outgoing)), list(map(len, expected))
            )
            if not torch.equal(incoming.cpu(), torch.cat(expected)):
                faults.append(f"an all-to-all in the {name} group gave rank {me} wrong bytes")
    return faults


def _message(sender: int, receiver: int) -> Tensor:
    """Seeded random bytes. Their number depends on the receiver, as in weight sync."""
    generator = torch.Generator().manual_seed(sender << 16 | receiver)
    return torch.randint(256, (4096 * (1 + receiver),), dtype=torch.uint8, generator=generator)
