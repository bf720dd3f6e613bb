"""The source of an asynchronous run, which records its schedule and can follow a recorded one.

The engines run one pass of generation for each version of the weights. It holds all admitted groups, and ends
when the next weights are ready. So nothing is in flight between two steps: unfinished responses wait in the
dock, where a checkpoint finds them, and the next pass computes their keys anew.
"""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rl_core import InputError, RunError
from rl_core.agents.service import Rounds
from rl_core.dock import Claim, DockTimeout
from rl_core.records import Batch
from rl_launch.config import Config, Role
from rl_launch.results import PromptCounts, SampleResult, TrainingBatch
from rl_launch.run.folder import RunFolder
from rl_launch.run.schedule import EVENT, SCHEDULE_FOLDER, Event, Generate, Pause, Score, Train, read_events
from rl_launch.sources.collector import SampleCollector
from rl_launch.sources.rollout import RolloutSource
from rl_launch.sources.splits import Datasets
from rl_launch.stages.generate import GENERATE
from rl_launch.stages.plan import GENERATED
from rl_launch.stages.stage import GenerationLimits, Job, Quota
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.pool import WorkerPool

_LOSS_CHECK_SECONDS = 1.0  # how often a wait for groups looks whether a replica was lost
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Unfinished:
    """A group whose responses had not all ended when its last pass did."""

    replica: int
    samples: int


@dataclass(frozen=True)
class _RunningPass:
    job: Future[WorkerReport]
    limits: GenerationLimits
    replicas: Sequence[int]


class AsynchronousSource(RolloutSource):
    """It admits only as many groups as can be trained within `max_staleness`, so none is dropped as stale."""

    def __init__(
        self,
        config: Config,
        data: Datasets,
        workers: WorkerPool,
        collector: SampleCollector,
        folder: RunFolder,
    ) -> None:
        super().__init__(config, data, workers, collector)
        self._folder = folder
        given = config.run.schedule or config.run.replay
        self._recorded_run = Path(given) if given else None
        self._unfinished: dict[int, _Unfinished] = {}
        self._events: list[Event] = []  # of the step in hand
        self._running: _RunningPass | None = None
        self._signals = 0
        self._waited_seconds = 0.0

    def prefetch(self, step: int) -> None:
        """Let the engines generate until the update has ended."""
        if self._running:
            self._workers.wait_for(Role.ACTOR)
            self._pause(step - 1)

    def finish_step(self, report: WorkerReport) -> PromptCounts:
        report.seconds["wait_for_groups"] = self._waited_seconds
        self._events = []
        return super().finish_step(report)

    def save_state(self, folder: Path) -> dict[str, Any]:
        return super().save_state(folder) | {
            "unfinished": [[group, own.replica, own.samples] for group, own in self._unfinished.items()],
            "events": [event.model_dump(mode="json") for event in self._events],
        }

    def load_state(self, folder: Path, state: Any) -> None:
        """A branch may have left its parent's groups behind, and its parent may be synchronous."""
        super().load_state(folder, state)
        pending = {group.id for group in self._pending}
        saved = state.get("unfinished", ())
        self._unfinished = {group: _Unfinished(*own) for group, *own in saved if group in pending}
        self._events = [EVENT.validate_python(event) for event in state.get("events", ())]

    def _fill(self, step: int, version: int) -> bool:
        if self._has_own_workers and self._workers.stages.has_engine:  # later, the pass would be in its way
            self._collector.check_gap(self._data.first, step)
        start = time.perf_counter()
        is_filled = self._follow_record(step) or self._fill_live(step)
        self._waited_seconds = time.perf_counter() - start
        return is_filled

    def _before_update(self, batch: TrainingBatch) -> None:
        self._record(batch.step, Train(groups=list(batch.groups)))
        if not self._has_own_workers:
            super()._before_update(batch)

    # Deciding as the groups come.

    def _fill_live(self, step: int) -> bool:
        """Returns False if the filter has dropped `max_rounds` batches' worth of groups."""
        rules = self._config.algorithm.filter
        while quotas := self._quotas(step):
            self._rounds = len({sample.group for sample in self._dropped_samples}) // self._size
            if rules and self._rounds >= rules.max_rounds:
                self._pause(step)
                return False
            self._keep_generating(step, quotas)
            if groups := self._wait_for_groups(step, quotas):
                self._score(step, groups)
        self._keep_generating(step, [])
        return True

    def _quotas(self, step: int) -> list[Quota]:
        """How many more of the oldest groups this step needs, so that later steps can train the rest in time.

        The last quota is that of the batch itself, and covers groups that have yet to be admitted too.
        """
        last_step, quotas, scored = self._config.run.steps, [], 0
        for count, group in enumerate(self._pending, start=1):
            scored += group.samples is not None
            due = min(self._size, count - self._size * (min(group.deadline, last_step) - step))
            if due > scored and (
                count == len(self._pending) or self._pending[count].deadline > group.deadline
            ):
                quotas.append(Quota(group.id, due - scored))
        if scored < self._size:
            quotas.append(Quota(self._next_group + max(0, self._room(step)), self._size - scored))
        return quotas

    def _keep_generating(self, step: int, quotas: Sequence[Quota]) -> None:
        """Start a pass where one is of use. Starting one anew costs the prefill of all that is unfinished."""
        if self._running:
            has_room = self._room(step) >= (1 if self._running.job.done() else self._size)
            if not (has_room or self._choose(self._unscored(), quotas) is None or self._has_lost_replica()):
                return
            self._pause(step)
        if not self._has_own_workers and self._choose(self._generated(), quotas) is not None:
            return  # the trainer needs the devices
        admitted = self._draw(count, step - 1) if (count := self._room(step)) > 0 else []
        self._place(admitted)
        if not self._unfinished:
            return
        if self._has_own_workers or len(self._workers.replicas) > 1:
            self._signals += 1
            limits = GenerationLimits(signal=self._signals)
        else:  # the one replica sees all the groups, so it knows by itself when to stop
            generated = self._generated()
            limits = GenerationLimits(quotas=[quota.after(generated) for quota in self._awaited(quotas)])
        self._generate(step, admitted, limits)

    def _awaited(self, quotas: Sequence[Quota]) -> Sequence[Quota]:
        """An engine that must pause for the update goes on while its batch is wide: that is when it is fast,
        and when a pause leaves the most to prefill again."""
        surplus = len(self._unscored()) - self._size
        return (
            quotas if self._has_own_workers or surplus <= 0 else [*quotas, Quota(self._next_group, surplus)]
        )

    def _place(self, admitted: Sequence[int]) -> None:
        """Give each new group to the replica with the fewest unfinished samples. Older groups stay."""
        load = Counter(dict.fromkeys(self._workers.replicas, 0))
        homeless = {group: own.samples for group, own in self._unfinished.items() if own.replica not in load}
        for own in self._unfinished.values():
            if own.replica in load:
                load[own.replica] += own.samples
        size = self._config.algorithm.samples_per_prompt
        for group, samples in (homeless | dict.fromkeys(admitted, size)).items():
            replica = min(load, key=load.__getitem__)
            load[replica] += samples
            self._unfinished[group] = _Unfinished(replica, samples)

    def _wait_for_groups(self, step: int, quotas: Sequence[Quota]) -> list[int]:
        """Groups that meet the quotas, as they finish. There may be none if a replica is lost."""
        ended: set[int] = set()
        if self._running and self._running.limits.signal is not None:
            for last, count in self._awaited(quotas):
                if claim := self._claim([group for group in self._unscored() if group <= last], count):
                    ended.update(claim.groups)
                    self._workers.dock.release(claim)
        if not self._has_own_workers:
            self._pause(step)
        return self._choose(sorted(ended.union(self._generated())), quotas) or []

    def _unscored(self) -> list[int]:
        return [group.id for group in self._pending if group.samples is None]

    def _generated(self) -> list[int]:
        """The unscored groups that had finished when the last pass ended."""
        return [group for group in self._unscored() if group not in self._unfinished]

    @staticmethod
    def _choose(groups: Sequence[int], quotas: Sequence[Quota]) -> list[int] | None:
        """The oldest of `groups` that meet the quotas, or None if they cannot."""
        if not all(quota.is_met_by(groups) for quota in quotas):
            return None
        return list(groups[: max((quota.groups for quota in quotas), default=0)])

    def _has_lost_replica(self) -> bool:
        return bool(self._running and not set(self._running.replicas) <= set(self._workers.replicas))

    # Following a recorded schedule.

    def _follow_record(self, step: int) -> bool:
        """Do what the record has of this step, up to its update. Returns whether it reached that far."""
        if self._recorded_run is None:
            return False
        events = read_events(self._recorded_run, step)
        for place, event in list(enumerate(events))[len(self._events) :]:
            if isinstance(event, Generate):
                pause = next((later for later in events[place:] if isinstance(later, Pause)), None)
                self._generate_as_recorded(step, event, pause.replicas if pause else None)
            elif isinstance(event, Pause):
                self._pause(step)
            elif isinstance(event, Score):
                paused = (
                    self._workers.wait(self._running.job).paused_groups if self._running else self._unfinished
                )
                waiting = set(self._unscored())
                self._require(
                    waiting.difference(paused).issuperset(event.groups), step, "other groups have ended"
                )
                self._score(step, event.groups)
                self._require(self._events[-1] == event, step, f"groups {event.groups} have other responses")
            else:
                batch = [group.id for group in self._finished()[: self._size]]
                self._require(batch == event.groups, step, "the filter has kept other groups")
                return True
        _log.warning(
            "The schedule in %s ends in step %d. From here on, timing decides", self._recorded_run, step
        )
        self._recorded_run = None
        self._pause(step)
        return False

    def _generate_as_recorded(self, step: int, event: Generate, rounds: Mapping[int, Rounds] | None) -> None:
        """Without `rounds`, the recorded run ended during this pass."""
        if self._workers.stages.has_engine:
            if missing := event.replicas.keys() - set(self._workers.replicas):
                raise InputError(
                    f"run.schedule: the engine had at least {max(missing) + 1} replicas in step {step}, and"
                    f" here it has {len(self._workers.replicas)}. Give the rollout the recorded run's workers"
                )
            if rounds is not None and event.replicas.keys() - rounds.keys():
                raise RunError(f"run.schedule: a replica was lost in step {step}, which cannot be repeated")
        admitted = self._draw(len(event.admitted), step - 1) if event.admitted else []
        samples = {group: own.samples for group, own in self._unfinished.items()}
        samples |= dict.fromkeys(admitted, self._config.algorithm.samples_per_prompt)
        places = {group: replica for replica, groups in event.replicas.items() for group in groups}
        self._require(samples.keys() == places.keys(), step, "other groups are unfinished")
        self._unfinished = {group: _Unfinished(places[group], count) for group, count in samples.items()}
        self._generate(step, admitted, GenerationLimits(recorded=rounds))

    def _require(self, holds: bool, step: int, difference: str) -> None:
        if not holds:
            raise RunError(
                f"in step {step} this run has left the schedule of {self._recorded_run}: {difference}."
                " A replay needs the same settings, layout and devices, and cluster.deterministic in both"
            )

    # The events themselves.

    def _generate(self, step: int, admitted: list[int], limits: GenerationLimits) -> None:
        replicas: dict[int, list[int]] = {}
        for group, own in self._unfinished.items():
            replicas.setdefault(own.replica, []).append(group)
        self._record(step, Generate(version=step - 1, admitted=admitted, replicas=replicas))
        keys = [own.replica for own in self._unfinished.values()]
        job = Job(GENERATE.name, list(self._unfinished), limits=limits, affinity_keys=keys)
        self._running = _RunningPass(self._workers.start(job), limits, list(replicas))

    def _pause(self, step: int) -> None:
        """End the pass, if one is running."""
        running, self._running = self._running, None
        if running is None:
            return
        if running.limits.signal is not None:
            self._workers.dock.ledger.signal(running.limits.signal)
        report = self._workers.wait(running.job)
        self._unfinished = {
            group: replace(own, samples=report.paused_groups[group])
            for group, own in self._unfinished.items()
            if group in report.paused_groups
        }
        # Saved rollouts are served without an engine, and so report no rounds.
        self._record(step, Pause(replicas=report.rounds or dict(running.limits.recorded or {})))

    def _claim(self, among: Sequence[int], count: int) -> Claim | None:
        """Wait for so many of these groups to finish, unless a replica is lost."""
        rows = self._workers.stages.rows(among)
        claim = partial(self._workers.dock.claim, GENERATED.name, "the driver", size=count, groups=True)
        while True:
            try:
                return claim(among=rows, timeout=_LOSS_CHECK_SECONDS)
            except DockTimeout:  # the pass has a time limit of its own
                if self._has_lost_replica():
                    return None

    def _score(self, step: int, groups: list[int]) -> None:
        """These groups have finished."""
        if claim := self._claim(groups, len(groups)):
            self._workers.dock.write(claim, Batch(claim.ids, claim.groups))
        scored = self._collector.score(groups)
        self._record(step, Score(groups=groups, digest=_digest([s for g in groups for s in scored[g]])))
        self._take(scored)

    def _record(self, step: int, event: Event) -> None:
        self._events.append(event)
        self._folder.log_samples(SCHEDULE_FOLDER, step, [own.model_dump(mode="json") for own in self._events])


def _digest(samples: Sequence[SampleResult]) -> str:
    responses = [(sample.response, sample.tokens, sample.version) for sample in samples]
    return hashlib.blake2b(ascii(responses).encode(), digest_size=8).hexdigest()
