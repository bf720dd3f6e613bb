"""A rollout on workers of its own, which goes on when it loses a replica.

Replicas share no collective but the weight sync, and all that they have produced is in the dock. So the
others take a lost one's rows, and the sync's process group is formed again without it.
"""

import logging
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from rl_core.seeds import derive_seed
from rl_core.stats import Stat
from rl_launch.cluster.failures import (
    HealthMonitor,
    Stalled,
    WorkerDied,
    failure_of,
    is_symptom,
    likeliest_cause,
)
from rl_launch.cluster.ray_group import RayGroup
from rl_launch.config import Config, Role
from rl_launch.stages.stage import Job
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.pool import SYNC, Call, WorkerPool
from rl_launch.workers.worker import Worker

# How long an error waits for a death that would explain it, keyed by whether it looks like a symptom.
# By default, Ray takes about a minute to give up on a node.
_GRACE_SECONDS = {False: 2.0, True: 90.0}
_log = logging.getLogger(__name__)


def outlives_replicas(config: Config) -> bool:
    """Saved rollouts and a probe's dumps would lack what a lost replica had generated, so those restart.

    So does a run that follows a schedule, which gives each replica its groups.
    """
    placement = config.cluster.placement.get(Role.ROLLOUT)
    several = placement is not None and (placement.workers or 0) > 1
    needs_all = config.run.save_rollouts or config.probe or config.run.schedule
    return several and config.has_engine and not needs_all


class RolloutReplicas:
    """A `SeparateRollout`. `replica_of` has the replica of each of the `group`'s workers, by name."""

    def __init__(
        self,
        group: RayGroup,
        replica_of: Mapping[str, int],
        trainers: RayGroup,
        pool: WorkerPool,
        monitor: HealthMonitor,
        timeout: float,
    ) -> None:
        self._group, self._replica_of, self._trainers = group, replica_of, trainers
        self._pool, self._monitor, self._timeout = pool, monitor, timeout
        self._count = len(pool.replicas)
        self._bridged = pool.replicas
        monitor.excuse(replica_of)

    def submit(self, call: Call, title: str) -> Future[WorkerReport]:
        return self._group.in_turn(partial(self._call, call, title))

    def start(self, job: Job) -> Future[WorkerReport]:
        return self._group.in_turn(partial(self._run, self._on_survivors(job)))

    def sync(self, sending: Call, receiving: Call) -> Future[WorkerReport]:
        done = self._group.in_turn(partial(self._sync, sending, receiving))
        self._trainers.in_turn(done.result)  # no update may come between two attempts
        return done

    def _on_survivors(self, job: Job) -> Job:
        """The job with keys that name living replicas. A group moves only when its own replica is lost."""
        living = self._pool.replicas
        keys = [
            key % self._count if key % self._count in living else max(living, key=partial(derive_seed, group))
            for group, key in zip(job.groups, job.affinity_keys, strict=False)
        ]
        return replace(job, affinity_keys=keys)

    def _run(self, job: Job) -> WorkerReport:
        dock, stages, limits = self._pool.dock, self._pool.stages, job.limits
        consumer, rows = stages.on_workers[job.stage].consumer(job.epoch).name, stages.rows(job.groups)
        is_capped = limits.pause_after_tokens is not None
        is_timed = limits.may_pause and not is_capped  # so a pause may come anywhere, even at once
        before = dock.progress(consumer, rows) if is_capped else {}
        living = {*self._pool.replicas, *job.affinity_keys}
        report = self._attempt(job)
        while living != {*self._pool.replicas}:
            living = {*self._pool.replicas}
            dock.reclaim(consumer)
            unfinished = dock.progress(consumer, rows)
            # In a capped pass, a row that has grown has had its turn.
            undone = [row for row, length in unfinished.items() if not is_capped or length == before[row]]
            if undone and not is_timed:
                report = WorkerReport.of_jobs([report, self._attempt(self._on_survivors(job), undone)])
                unfinished = dock.progress(consumer, rows)
            report.paused_groups = Counter(
                group for group in job.groups for row in stages.rows([group]) if row in unfinished
            )
        return report

    def _attempt(self, job: Job, only_rows: Sequence[int] | None = None) -> WorkerReport:
        run = partial(Worker.run, job=job, replicas=self._pool.replicas, only_rows=only_rows)
        return self._call(partial(Worker.observed, call=run, name=job.stage, job_id=job.id), job.stage)

    def _sync(self, sending: Call, receiving: Call) -> WorkerReport:
        """An engine whose load was broken off takes the same weights again, from the start."""
        trainers = self._trainers.actors
        # Find those that were lost while idle, before a collective waits for them.
        self._gather({name: actor.__ray_ready__.remote() for name, actor in self._group.actors.items()}, SYNC)
        while True:
            living, members = self._pool.replicas, {**trainers, **self._group.actors}
            if self._bridged != living:
                calls = {name: actor.rebuild_bridge.remote(list(members)) for name, actor in members.items()}
                self._gather(calls, SYNC, together=True)
                self._bridged = living
            if self._pool.replicas != living:
                continue
            calls = {
                name: actor.call.remote(sending if name in trainers else receiving)
                for name, actor in members.items()
            }
            reports = self._gather(calls, SYNC, together=True)
            if self._pool.replicas == living:
                sent = WorkerReport.of_ranks(reports[name] for name in trainers)
                return WorkerReport.of_jobs([sent, self._report(reports)])

    def _call(self, call: Call, title: str) -> WorkerReport:
        calls = {name: actor.call.remote(call) for name, actor in self._group.actors.items()}
        return self._report(self._gather(calls, title))

    def _report(self, reports: Mapping[str, WorkerReport]) -> WorkerReport:
        report = WorkerReport.of_ranks(reports[name] for name in self._group.actors)
        if lost := self._count - len(self._pool.replicas):
            report.add({"rollout/replicas_lost": Stat("max", lost)})
        return report

    def _gather(self, calls: Mapping[str, Any], title: str, *, together: bool = False) -> dict[str, Any]:
        """Wait for these calls, and return by name the results of those that succeeded.

        A replica is given up when one of its ranks dies, which explains the errors of its other ranks. If the
        calls share a collective (`together`), it explains everyone's lost connections too.
        """
        living, deadline = self._pool.replicas, time.monotonic() + self._timeout
        waiting = {reference: name for name, reference in calls.items()}
        results: dict[str, Any] = {}
        failures: dict[str, tuple[Exception, float]] = {}  # each with the end of its grace
        while waiting:
            end = min([deadline, *(until for _, until in failures.values())])
            done, _ = ray.wait(list(waiting), timeout=max(0.0, end - time.monotonic()))
            if not done:
                break
            name = waiting.pop(done[0])
            if (failure := failure_of(done[0], name, title)) is None:
                results[name] = ray.get(done[0])
            elif isinstance(failure, WorkerDied) and name in self._replica_of:
                gone = self._give_up(failure)
                waiting = {reference: other for reference, other in waiting.items() if other not in gone}
                failures = {other: found for other, found in failures.items() if other not in gone}
            else:
                failures[name] = failure, time.monotonic() + _GRACE_SECONDS[is_symptom(failure)]
            if together and self._pool.replicas != living:
                failures = {other: found for other, found in failures.items() if not is_symptom(found[0])}
        causes = [failure for failure, _ in failures.values()]
        causes += [Stalled(waiting.values(), title, self._timeout)] if end >= deadline and waiting else []
        if causes:
            raise likeliest_cause(causes)
        return results

    def _give_up(self, death: WorkerDied) -> Collection[str]:
        """End the rest of that worker's replica, and return the names of all its ranks."""
        pool, group, replica = self._pool, self._group, self._replica_of[death.name]
        # With more work each, the others would run out of memory too.
        if group.stopped or len(pool.replicas) == 1 or self._monitor.ran_out_of_memory(death):
            raise death
        gone = {name: actor for name, actor in group.actors.items() if self._replica_of[name] == replica}
        group.actors = {name: actor for name, actor in group.actors.items() if name not in gone}
        pool.replicas = [other for other in pool.replicas if other != replica]
        pool.dock.give_up(gone)
        for actor in gone.values():
            ray.kill(actor)
        _log.warning("%s. The rollout goes on with %d of %d replicas", death, len(pool.replicas), self._count)
        return gone
