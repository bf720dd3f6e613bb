"""Same policy: after each update and weight sync, the engine samples with the trainer's log-probs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.device import Device
from rl_core.interfaces import Rollout, Trainer
from rl_core.records import Batch, Column, Completion, Ragged, Sampling
from rl_core.testing.generating import generate, some_requests
from rl_core.testing.samples import ProbeLoss, random_batch, replica_share
from rl_launch.config import Role
from rl_launch.config.cluster import ClusterConfig, Offload
from rl_launch.doctor.bench import Bench
from rl_launch.doctor.records import Outcome
from rl_launch.stages.stage import Phase
from rl_launch.workers.offload import OffloadManager

_TEMPERATURE, _LR, _UPDATES = 0.7, 0.1, 2
_REQUESTS = some_requests(Sampling(_TEMPERATURE))
_LOGPROB_LIMITS = {"float32": 1e-4, "bfloat16": 0.5}  # on one token's log-prob; see docs/doctor.md
_CLUSTER = ClusterConfig(offload=Offload(parameters=True, gradients=True, optimizer=True, rollout=True))


def same_policy(bench: Bench) -> Outcome:
    """After each update and weight sync, the engine's log-probs must match the trainer's."""
    results, limit = bench.on_workers(_follow_updates), _LOGPROB_LIMITS[bench.check.dtype]
    gaps = torch.tensor([gaps for gaps, _ in results]).amax(0)
    stale = float(torch.tensor([stale for _, stale in results]).min())
    for updates, gap in enumerate(gaps.tolist()):
        if not gap <= limit:
            cause = f"after {updates} update(s), a log-prob is {gap:.1e} from the trainer's (limit {limit:g})"
            return Outcome("failed", cause)
    if not stale > 2 * limit:
        return Outcome("failed", f"an update moved the trainer's log-probs by only {stale:.1e}")
    summary = f"log-probs within {gaps.max():.1e} (limit {limit:g}); stale weights give {stale:.1f}"
    return Outcome("passed", summary, {"gap": float(gaps.max()), "stale gap": stale})


def _follow_updates(bench: Bench, device: Device) -> tuple[list[float], list[float]]:
    """Return the log-prob gaps after each sync, and after each update that has not been synced yet."""
    gaps, stale = [], []
    for version, trainer, completions in sampling_rounds(bench, device):
        gaps.append(_gap(trainer, completions))
        if version < _UPDATES:
            update(trainer, version)
            stale.append(_gap(trainer, completions))
    return gaps, stale


def sampling_rounds(bench: Bench, device: Device) -> Iterator[tuple[int, Trainer, list[Completion]]]:
    """For each weight version: sync, sample, and yield with the trainer loaded. All offloading is on."""
    manager = OffloadManager(_CLUSTER, device, 2, None)
    manager.add_trainer(Role.ACTOR, trainer := bench.build_trainer(device))
    manager.add_rollout(engine := bench.build_rollout(device))
    for version in range(_UPDATES + 1):
        manager.sync(version)
        completions = _generate(engine, version)
        manager.enter(Phase.TRAIN, Role.ACTOR)
        yield version, trainer, completions


def update(trainer: Trainer, version: int) -> None:
    trainer.step(replica_share(random_batch(seed=version), trainer.topology), ProbeLoss(), lr=_LR)


def _generate(engine: Rollout, version: int) -> list[Completion]:
    """Run every request on every replica, and return the distinct completions on every rank."""
    own = generate(engine, _REQUESTS)
    for request, done in zip(_REQUESTS, own, strict=True):
        assert len(done.tokens) == request.max_new_tokens, f"request {request.id} got too few or many tokens"
        assert done.version == version, f"weight version {version} was synced, but {done.version} sampled"
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return list(dict.fromkeys(done for completions in everyone for done in completions))


def _gap(trainer: Trainer, completions: Sequence[Completion]) -> float:
    columns: dict[str, Ragged] = {
        Column.PROMPT: Ragged.from_rows(torch.tensor(_REQUESTS[done.id].prompt) for done in completions),
        Column.RESPONSE: Ragged.from_rows(torch.tensor(done.tokens) for done in completions),
    }
    ids = range(len(completions))
    found: Tensor = trainer.forward(Batch(ids, ids, columns), temperature=_TEMPERATURE)[
        Column.LOGPROBS
    ].values
    return float((found - torch.tensor([p for done in completions for p in done.logprobs])).abs().max())
