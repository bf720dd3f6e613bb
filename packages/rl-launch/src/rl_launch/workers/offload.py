"""Which role's memory is on the device, and what to advise when it runs out.

Nothing else offloads a trainer, puts an engine to sleep or syncs weights.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.distributed import ProcessGroup

from rl_core import RunError
from rl_core.device import Device
from rl_core.interfaces import Memory, Rollout, Trainer
from rl_core.stats import Stat
from rl_core.weights import Transfer
from rl_core.weights.checkpoint_weights import CheckpointWeights
from rl_launch.config import Role
from rl_launch.config.cluster import ClusterConfig
from rl_launch.stages.stage import Phase
from rl_launch.workers.jobs import WorkerReport


class OffloadManager:
    """Every transition frees before it fills, so the peak is that of the larger phase, not of both.

    The one exception is a weight sync, during which the actor's parameters and the engine are both there.
    `bridge` spans the actor's and the rollout's ranks when they are different processes.
    """

    def __init__(
        self,
        cluster: ClusterConfig,
        device: Device,
        roles: int,
        bridge: ProcessGroup | None,
        sleeps_on_cpu: bool = False,
    ) -> None:
        leaving = cluster.offload.parts(device.kind, roles, sleeps_on_cpu)
        self._movable = frozenset(part for part in Memory if part in leaving)
        self._sleeps = "rollout" in leaving
        self._device, self._bridge, self._bucket_bytes = device, bridge, cluster.bucket_bytes
        self._trainers: dict[Role, Trainer] = {}
        self._rollout: Rollout | None = None
        self._transfer: Transfer | None = None
        self._checkpoint: CheckpointWeights | None = None
        self._state: tuple[Phase, Role] | None = None
        self._version: int | None = None  # of the actor's weights; None once they have changed
        self._engine_loaded = False
        self._engine_shares = False
        self._holders: dict[Role, Role] = {}

    def add_trainer(self, role: Role, trainer: Trainer, *, shared_with_engine: bool = False) -> None:
        """Take over a role that was just built, and make room for building the next.

        If the engine shares the actor's frozen weights, the actor's parameters stay while it generates.
        """
        self._trainers[role] = trainer
        self._engine_shares |= shared_with_engine
        trainer.offload(self._movable - {Memory.PARAMETERS} if shared_with_engine else self._movable)

    def add_alias(self, role: Role, holder: Role) -> None:
        """A frozen role that has no memory of its own, but runs on that of `holder`."""
        self._holders[role] = holder

    def add_rollout(self, rollout: Rollout) -> None:
        self._rollout = rollout
        if self._sleeps:
            rollout.sleep()

    def use_checkpoint(self, weights: CheckpointWeights) -> None:
        """In place of an actor: whenever the engine wakes, this rank reads its own slices from files."""
        self._checkpoint = weights

    def use_bridge(self, bridge: ProcessGroup) -> None:
        """Sync over this group from now on. The transfer is planned anew."""
        self._bridge, self._transfer = bridge, None

    def enter(self, phase: Phase, role: Role) -> WorkerReport:
        """Put on the device what `role` needs for `phase`. Staying in a phase costs nothing."""
        report = WorkerReport()
        if (phase, role) != self._state:
            self._check(phase, role)
            with self._transition(phase, role, report):
                if phase == Phase.GENERATE:
                    self._wake_engine()
                else:
                    parts = {Memory.PARAMETERS} if phase == Phase.FORWARD else set(Memory)
                    self._wake_trainer(self._holders.get(role, role), parts)
            if (phase, role) == (Phase.TRAIN, Role.ACTOR):
                self._version = None
        return report

    def sync(self, version: int) -> WorkerReport:
        """Give the engine the actor's weights. Collective over the workers that hold either."""
        self._require_idle("sync weights")
        report = WorkerReport()
        self._version, self._engine_loaded = version, False
        with self._transition(Phase.GENERATE, Role.ROLLOUT, report):
            self._wake_engine()
        return report

    def _check(self, phase: Phase, role: Role) -> None:
        action = f"enter {phase} for the {role}"
        if phase == Phase.GENERATE:
            if role != Role.ROLLOUT or self._rollout is None:
                raise RunError(f"cannot {action}: this worker has no such engine")
            if self._version is None:
                raise RunError(f"cannot {action}: the actor's current weights have not been synced")
        elif self._holders.get(role, role) not in self._trainers:
            raise RunError(f"cannot {action}: this worker has no such model")
        elif phase != Phase.FORWARD and not role.trains:
            raise RunError(f"cannot {action}: it is frozen")
        self._require_idle(action)

    def _require_idle(self, action: str) -> None:
        if self._rollout is not None and self._rollout.pending:
            raise RunError(f"cannot {action} while {self._rollout.pending} requests are being generated")

    @contextmanager
    def _transition(self, phase: Phase, role: Role, report: WorkerReport) -> Iterator[None]:
        self._state = None
        with report.timing(f"enter_{phase}"):
            yield
            self._device.synchronize()
        report.add({f"memory/{phase}_bytes": Stat("max", self._device.used_bytes())})
        self._state = (phase, role)

    def _wake_trainer(self, role: Role, parts: set[Memory]) -> None:
        # The engine's kernels and graphs hold the addresses of weights, which an offload changes.
        loses_weights = self._engine_shares and role != Role.ACTOR and Memory.PARAMETERS in self._movable
        if self._rollout is not None and (self._sleeps or loses_weights) and self._engine_loaded:
            self._rollout.sleep()
            self._engine_loaded = False
        self._evict(but=role)
        self._trainers[role].onload(parts)

    def _wake_engine(self) -> None:
        if not self._engine_loaded:
            if self._checkpoint is None:
                self._reshard()
            else:
                self._read(self._checkpoint)
        if self._engine_shares:
            self._keep_only_actor_parameters()
        elif self._rollout is not None:
            self._evict()

    def _keep_only_actor_parameters(self) -> None:
        self._evict(but=Role.ACTOR)
        self._trainers[Role.ACTOR].offload(self._movable - {Memory.PARAMETERS})
        self._trainers[Role.ACTOR].onload({Memory.PARAMETERS})

    def _read(self, weights: CheckpointWeights) -> None:
        assert self._rollout is not None and self._version is not None
        self._evict()
        buckets = weights.buckets(self._rollout.wanted(), self._device.torch, self._bucket_bytes)
        self._rollout.load(buckets, self._version)
        self._engine_loaded = True

    def _reshard(self) -> None:
        actor, rollout, shards = self._trainers.get(Role.ACTOR), self._rollout, []
        if actor is not None:
            self._evict(but=Role.ACTOR)
            if rollout is not None:
                actor.offload(self._movable - {Memory.PARAMETERS})
            actor.onload({Memory.PARAMETERS})
            shards = actor.weights()
        self._transfer = self._transfer or Transfer(
            [shard.region for shard in shards],
            [] if rollout is None else rollout.wanted(),
            self._device.torch,
            bucket_bytes=self._bucket_bytes,
            group=self._bridge,
            reuse_memory=True,
        )
        buckets = self._transfer.run(shards)
        if rollout is not None and self._version is not None:
            rollout.load(buckets, self._version)
        deque(buckets, maxlen=0)  # a rank without an engine does its sending here
        self._engine_loaded = True

    def _evict(self, but: Role | None = None) -> None:
        for role, trainer in self._trainers.items():
            if role != but:
                trainer.offload(self._movable)


# The CPU allocator, torch_npu and the CUDA libraries raise a plain RuntimeError.
_OOM_MESSAGES = ("can't allocate memory", "out of memory", "alloc_failed")


def oom_advice(phase: Phase | None, role: Role) -> str:
    """The settings that lower the need. Without a phase, for building the role."""
    trainer = f"{role.prefix}trainer"
    if role == Role.ROLLOUT:
        smaller = "rollout.max_new_tokens" if phase else "give it workers in cluster.placement.rollout"
        return f"lower the rollout's cache or memory setting, or {smaller}"
    if phase == Phase.ENCODE:
        return "lower encoder.batch_media, encoder.cache_bytes or data.media.max_pixels"
    if phase == Phase.FORWARD:
        return f"lower {trainer}.forward_batch_tokens"
    if phase == Phase.TRAIN:
        return f"lower {trainer}.micro_batch_tokens, or set {trainer}.recompute"
    elsewhere = "raise cluster.workers, turn on cluster.offload, or move a role with cluster.placement"
    if role.trains:  # offloading makes room only for other roles
        smaller = f"set {role.prefix}model.lora; with the built-in trainer, set {trainer}.optimizer_on_host"
        return f"{smaller}; or {elsewhere}"
    return elsewhere


@contextmanager
def explaining_oom(phase: Phase | None, role: Role) -> Iterator[None]:
    """Without a phase, the role is being built."""
    try:
        yield
    except RunError:
        raise
    except (RuntimeError, MemoryError) as error:
        text = str(error).lower()
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
            sign in text for sign in _OOM_MESSAGES
        ):
            place = f"in the {role}'s {phase} phase" if phase else f"while building the {role}"
            raise RunError(f"out of memory {place}: {oom_advice(phase, role)}") from error
        raise
