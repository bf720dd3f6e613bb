"""Which processes a run has, and on which of its devices. Nothing here needs Ray."""

from dataclasses import dataclass

from rl_launch.config import Config, Role


@dataclass(frozen=True)
class Team:
    """The processes of one worker group. They form one torch.distributed world."""

    roles: tuple[Role, ...]
    devices: range  # among all of the run's
    share: float  # of each of them

    @property
    def name(self) -> Role:
        return self.roles[0]


def teams(config: Config) -> list[Team]:
    """The actor's first."""
    cluster = config.cluster
    together = tuple(role for role in config.roles if role not in cluster.placement)
    found = [Team(together, range(cluster.workers), cluster.actor_share)]
    for role, placement in cluster.placement.items():
        first = max(team.devices.stop for team in found)
        devices = range(first, first + placement.workers) if placement.workers else found[0].devices
        found.append(Team((role,), devices, placement.share or 1.0))
    return found


def devices_needed(config: Config) -> int:
    return max(team.devices.stop for team in teams(config))
