"""A run's worker groups and their devices, as the config gives them. This module does not need Ray."""

from dataclasses import dataclass

from rl_launch.config import Config, Role


@dataclass(frozen=True)
class WorkerGroupSpec:
    """The roles and devices of one worker group, whose processes form one torch.distributed world."""

    roles: tuple[Role, ...]
    devices: range  # indices into the run's devices
    share: float  # the fraction of each device that it reserves

    @property
    def name(self) -> Role:
        return self.roles[0]


def group_specs(config: Config) -> list[WorkerGroupSpec]:
    """Return the run's worker groups, with the actor's first."""
    cluster = config.cluster
    colocated = tuple(role for role in config.roles if role not in cluster.placement)
    found = [WorkerGroupSpec(colocated, range(cluster.workers), cluster.actor_share)]
    for role, placement in cluster.placement.items():
        first = max(spec.devices.stop for spec in found)
        devices = range(first, first + placement.workers) if placement.workers else found[0].devices
        found.append(WorkerGroupSpec((role,), devices, placement.share or 1.0))
    return found


def devices_needed(config: Config) -> int:
    return max(spec.devices.stop for spec in group_specs(config))
