"""The `cluster` section: where the work runs."""

from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from rl_core.config import Head, Section


class Role(StrEnum):
    """What a worker can hold."""

    head: Head
    """The output layer of its model."""
    trains: bool

    ACTOR = "actor", "lm", True
    ROLLOUT = "rollout"
    REFERENCE = "reference"
    CRITIC = "critic", "value", True
    REWARD_MODEL = "reward_model", "score"
    TEACHER = "teacher"
    ENCODER = "encoder"

    def __new__(cls, name: str, head: Head = "lm", trains: bool = False) -> Self:
        role = str.__new__(cls, name)
        role._value_, role.head, role.trains = name, head, trains
        return role

    @property
    def prefix(self) -> str:
        """Of the keys of its `model` and `trainer`."""
        return "" if self == Role.ACTOR else f"{self}."

    def worker_name(self, rank: int) -> str:
        """Of a worker in the group that this role leads. Messages, the timeline and the dock all use it."""
        return f"{self} rank {rank}"


class Placement(Section):
    """Where a role runs if it has processes of its own."""

    workers: int | None = Field(None, ge=1)
    """Give the role this many devices of its own, in addition to the actor's."""
    share: float | None = Field(None, ge=0.01, lt=1)
    """Run the role in a process beside each of the actor's workers, and reserve this fraction of the device
    for it."""

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if (self.workers is None) == (self.share is None):
            raise ValueError("set either workers or share")
        return self


class Offload(Section):
    """What is moved off the device while another role uses it. On accelerators, the default is everything."""

    parameters: bool | None = None
    """Offload a trainer's weights."""
    gradients: bool | None = None
    """Free a trainer's gradients."""
    optimizer: bool | None = None
    """Offload a trainer's optimiser state."""
    rollout: bool | None = None
    """Offload the engine's weights and cache. For the built-in sampler, this is on by default on a CPU
    too."""

    def parts(self, device: str, roles: int, sleeps_on_cpu: bool = False) -> frozenset[str]:
        """Those that leave a device of this kind, in a process that holds so many roles."""
        usual = {part: device != "cpu" or (part == "rollout" and sleeps_on_cpu) for part, _ in self}
        wanted = {part: usual[part] if switch is None else switch for part, switch in self}
        return frozenset(part for part, leaves in wanted.items() if leaves and roles > 1)


class ClusterConfig(Section):
    """The workers and devices, and how the roles are placed on them."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    workers: int = Field(1, ge=1)
    """The number of the actor's workers, one for each device. They also hold every role that is not in
    `placement`."""
    address: str | None = Field(None, min_length=1)
    """A running Ray cluster, as HOST:PORT or `auto`."""
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    """The kind of device; `auto` prefers an accelerator."""
    deterministic: bool = False
    """Use only kernels and collectives that give the same bits in every run. They are slower."""
    device_memory_gib: float | None = Field(None, gt=0, le=2**20)
    """One accelerator's memory. Only `rl-launch plan` reads it, and the default is this machine's."""
    devices_per_node: int | None = Field(None, ge=1)
    """The number of accelerators in a node. Only `rl-launch plan` reads it, and the default is this
    machine's."""
    host_memory_gib: float | None = Field(None, gt=0, le=2**20)
    """One node's memory. Only `rl-launch plan` reads it, and the default is this machine's."""
    placement: dict[Role, Placement] = Field(default_factory=dict)
    """The roles that run in processes of their own, instead of in the actor's workers."""
    offload: Offload = Offload()
    """What is moved off the device while another role uses it. On accelerators, the default is everything."""
    env: dict[str, str] = Field(default_factory=dict)
    """Environment variables for every worker."""
    threads: int | None = Field(None, ge=1)
    """The number of CPU threads for each worker. By default a node's threads are divided among its
    workers."""
    timeout_seconds: float = Field(3600.0, gt=0, le=7 * 86400)
    """The longest time that the run waits for a stage, for samples from another stage, or for the other ranks
    of a collective."""
    max_restarts: int = Field(3, ge=0)
    """How many times a run on Ray may restart from the same checkpoint after losing a process."""
    resource_wait_seconds: float = Field(0.0, ge=0)
    """How long to wait for a cluster that is still growing, until it has enough devices."""
    claim_prompts: dict[str, Annotated[int, Field(ge=1)]] = Field(default_factory=dict)
    """For each stage that you name, the number of prompts whose samples it takes from the dock at a time."""
    broadcast_bytes: int = Field(10_000_000, ge=0)
    """A batch of at least this size is sent to the ranks of a model-parallel group in a collective. A smaller
    batch is sent over ZeroMQ."""
    bucket_bytes: int = Field(256 * 2**20, ge=1)
    """How many bytes of weights a rank receives at a time in a weight sync."""

    @model_validator(mode="after")
    def _check_placement(self) -> Self:
        if Role.ACTOR in self.placement:
            raise ValueError("placement.actor: the actor is placed by cluster.workers")
        if Role.ROLLOUT in self.placement and self.placement[Role.ROLLOUT].share:
            raise ValueError(
                "placement.rollout takes workers, not share: weights cannot be sent between two processes"
                " on one device. Without a placement, rollout takes turns with the actor on its devices"
            )
        if self.device == "cpu" and self.device_memory_gib:
            raise ValueError("device_memory_gib is an accelerator's; for a CPU, set host_memory_gib")
        if self.actor_share < 0.01:
            raise ValueError("the shares in placement leave the actor no part of its device")
        if self.resource_wait_seconds and self.address is None:
            raise ValueError("resource_wait_seconds takes effect only with address")
        if self.resource_wait_seconds and self.device == "auto":
            raise ValueError("with resource_wait_seconds, set device: a growing cluster may show only CPUs")
        if self.address and "://" in self.address:
            raise ValueError("address is HOST:PORT or auto; from outside the cluster, use `ray job submit`")
        return self

    @property
    def actor_share(self) -> float:
        return round(1 - sum(placement.share or 0 for placement in self.placement.values()), 4)

    @property
    def inline(self) -> bool:
        """Whether the one worker lives in the driver's process, without Ray."""
        return self.workers == 1 and self.address is None and not self.placement

    def keeps_encoder(self, device: str) -> bool:
        """Whether the tower stays on such a device between jobs. On devices of its own, it does."""
        if Role.ENCODER in self.placement and self.placement[Role.ENCODER].workers:
            return True
        return device == "cpu" if self.offload.parameters is None else not self.offload.parameters

    def workers_of(self, role: Role) -> int:
        return (self.placement[role].workers if role in self.placement else None) or self.workers
