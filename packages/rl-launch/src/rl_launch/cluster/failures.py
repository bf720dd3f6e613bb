"""Waiting for Ray actors, checking their health, and finding the root cause of a failure.

When one process dies or stalls, its peers fail too. The error that is raised names the first one.
"""

import re
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from rl_core import InputError, RunError
from rl_core.dock.records import DockFailed, DockTimeout
from rl_launch.cluster.ray_dock import dock_hosts, stop_dock
from rl_launch.cluster.ray_dock.actor import HostedObject
from rl_launch.workers.offload import oom_advice
from rl_launch.workers.pool import ContactLost, ProcessLost, WorkerPool

START_UP_SECONDS = 600.0
"""The time allowed for imports and loading, even if `cluster.timeout_seconds` is less."""

_GRACE_SECONDS = 1.0
# Collectives raise a plain RuntimeError when a peer is gone or silent.
_TRANSPORT = re.compile("gloo|[nh]ccl|Dist(Backend|Network|Store)Error", re.IGNORECASE)
_BROKEN = re.compile(
    "connection (was likely )?(closed|reset|refused)|broken pipe|timed? ?out|remote process", re.IGNORECASE
)


class WorkerDied(ProcessLost):
    """A Ray actor died during the call that `title` names."""

    def __init__(self, name: str, title: str, error: RayError) -> None:
        what = "died" if isinstance(error, RayActorError) else "was lost"
        lines = [line for line in str(error).strip().splitlines() if "actor never ran" not in line]
        reason = lines[-1].partition(" Some common causes")[0].strip().rstrip(".")
        super().__init__(f"{name} {what} during {title}: {reason:.300}")
        self.name, self.title = name, title
        self.out_of_memory = isinstance(error, OutOfMemoryError)
        """Whether Ray killed it because its node ran out of memory."""


class Stalled(ProcessLost):
    """These processes did not finish the call that `title` names in time."""

    def __init__(self, names: Iterable[str], title: str, timeout: float | None) -> None:
        super().__init__(
            f"{', '.join(names)} did not finish {title} within cluster.timeout_seconds ({timeout:g})"
        )


def is_symptom(error: BaseException) -> bool:
    """Whether the error only shows that another process is dead or stalled."""
    if isinstance(error, RunError):
        return isinstance(error, ContactLost | DockFailed | DockTimeout)
    text = f"{type(error).__name__}: {error}"
    return isinstance(error, RuntimeError) and bool(_TRANSPORT.search(text) and _BROKEN.search(text))


def likeliest_cause(failures: Iterable[Exception]) -> Exception:
    """A death explains the other failures, and any error of its own explains the symptoms."""
    return min(failures, key=lambda failure: (not isinstance(failure, WorkerDied), is_symptom(failure)))


def gather(calls: Mapping[str, Any], title: str, timeout: float | None) -> list[Any]:
    """Wait for these calls, which are keyed by process name, and return their results in order."""
    names = {reference: name for name, reference in calls.items()}
    waiting, deadline = list(names), None if timeout is None else time.monotonic() + timeout
    while waiting:
        done, waiting = ray.wait(waiting, timeout=deadline and max(0.0, deadline - time.monotonic()))
        if not done or failure_of(done[0], names[done[0]], title):
            break
    else:
        return list(ray.get(list(names)))

    # Wait briefly for the other calls. A dead rank's peers may fail before Ray reports its death, and a
    # stalled rank's peers time out at about the same moment as this wait.
    ended = poll_failures(
        {names[reference]: reference for reference in (*done, *waiting)}, title, _GRACE_SECONDS
    )
    failures = [failure for failure in ended.values() if failure]
    if not done and (late := [name for name in calls if name not in ended and calls[name] in waiting]):
        failures.append(Stalled(late, title, timeout))
    if not failures:  # the late calls finished during the grace period
        return list(ray.get(list(names)))
    first = likeliest_cause(failures)
    if is_symptom(first):
        time.sleep(2 * _GRACE_SECONDS)  # let the thread that waits for the failed process report first
    raise first


def poll_failures(calls: Mapping[str, Any], title: str, seconds: float) -> dict[str, Exception | None]:
    """Wait up to `seconds`. For each call that has finished, return its error or None."""
    done = ray.wait(list(calls.values()), num_returns=len(calls), timeout=seconds)[0]
    return {
        name: failure_of(reference, name, title) for name, reference in calls.items() if reference in done
    }


def failure_of(reference: Any, name: str, title: str) -> Exception | None:
    """The error of a call that has finished, or None."""
    try:
        ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, InputError):
            return InputError(str(error.cause))
        kind = ContactLost if is_symptom(error.cause) else RunError
        if isinstance(error.cause, RunError):
            return kind(f"{name}, in {title}: {error.cause}")
        failure = kind(f"{name} failed in {title}: {type(error.cause).__name__}: {error.cause}")
        failure.add_note(str(error))  # its traceback
        return failure
    except RayError as error:
        return WorkerDied(name, title, error)
    return None


_HEARTBEAT_SECONDS = 2.0
_DOCK_SECONDS = 60.0  # half of the dock's own reply time-out, so that this reports a stall first
_PING_SECONDS = {False: 1.0, True: 5.0}  # keyed by whether the error looks like a symptom


@dataclass(frozen=True)
class MonitoredActor:
    actor: Any
    node: str


class HealthMonitor:
    """Checks the dock's actors regularly. Calls on workers have time-outs, but the dock enforces its own."""

    def __init__(self, pool: WorkerPool, workers: Mapping[str, MonitoredActor], timeout: float) -> None:
        self._pool, self._deadline = pool, min(timeout, _DOCK_SECONDS)
        self._dock = {
            name: MonitoredActor(host.actor, host.node) for name, host in dock_hosts(pool.dock).items()
        }
        self._all = {**workers, **self._dock}
        self._dispensable: Collection[str] = ()
        # The dock's actors also watch for OOM kills, so a node without one gets an actor that does only that.
        self._watchers = {host.node: host.actor for host in self._dock.values()}
        others = {worker.node for worker in workers.values()} - self._watchers.keys()
        self._own_watchers = {node: HostedObject(node, object).actor for node in others}
        self._watchers |= self._own_watchers
        self._dock_failure: RunError | None = None
        self._ended = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Monitor the block, and replace a `RunError` by its root cause. Stops the dock on exit."""
        thread = threading.Thread(target=self._watch_dock, name="watch", daemon=True)
        thread.start()
        try:
            yield
        except RunError as error:
            if (cause := self._explain(error)) is error:
                raise
            raise cause from error
        finally:
            self._ended.set()
            stop_dock(self._pool.dock)
            for watcher in self._own_watchers.values():
                ray.kill(watcher)
            thread.join(_DOCK_SECONDS)  # a Ray call after the shutdown would start a new Ray

    def excuse(self, names: Collection[str]) -> None:
        """The run can outlive these workers, so their death is never taken for the cause of another error."""
        self._dispensable = names

    def ran_out_of_memory(self, death: WorkerDied) -> bool:
        """Whether Ray killed it for memory, or the kernel's OOM killer has just struck on its node."""
        if death.out_of_memory or death.name not in self._all:
            return death.out_of_memory
        heartbeat = self._watchers[self._all[death.name].node].heartbeat.remote()
        with suppress(RayError):
            return bool(ray.get(heartbeat, timeout=_PING_SECONDS[True]))
        return False

    def _watch_dock(self) -> None:
        deadline = START_UP_SECONDS
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            for watcher in self._own_watchers.values():
                watcher.heartbeat.remote()  # which dates the kills that it finds
            heartbeats = {name: host.actor.heartbeat.remote() for name, host in self._dock.items()}
            found = self._failed_process(poll_failures(heartbeats, "the run", deadline))
            if found and not self._ended.is_set():
                self._dock_failure = found
                stop_dock(self._pool.dock)  # this ends every wait in the dock
                self._pool.fail(found)
                return
            deadline = self._deadline

    def _explain(self, error: RunError) -> RunError:
        found = self._dock_failure or self._find_root_cause(error)
        error = self._dock_failure or found  # the monitor thread may have stopped the dock meanwhile
        if isinstance(error, WorkerDied) and self.ran_out_of_memory(error):
            return RunError(
                f"{error.name} was killed during {error.title}, as its machine was out of memory:"
                f" {self._memory_advice(error.title)}"
            )
        return ContactLost(str(error)) if isinstance(error, DockFailed | DockTimeout) else error

    def _find_root_cause(self, error: RunError) -> RunError:
        """Ping all processes, since even an error that looks unrelated may follow from a dead one."""
        if isinstance(error, WorkerDied):
            return error
        suspicious = is_symptom(error) or isinstance(error, ProcessLost)
        calls = {
            name: process.actor.__ray_ready__.remote()
            for name, process in self._all.items()
            if name not in self._dispensable
        }
        found = self._failed_process(poll_failures(calls, "the run", _PING_SECONDS[suspicious]))
        return found if found and (suspicious or isinstance(found, WorkerDied)) else error

    def _failed_process(self, answers: Mapping[str, Exception | None]) -> ProcessLost | None:
        """Return a dead process, or else a silent dock actor. A silent worker may only be busy."""
        if deaths := [failure for failure in answers.values() if isinstance(failure, WorkerDied)]:
            return deaths[0]
        silent = [name for name in self._dock if name not in answers]
        return ProcessLost(f"{', '.join(silent)} stopped answering") if silent else None

    def _memory_advice(self, title: str) -> str:
        general = (
            "put fewer workers on each machine, or turn off run.save_in_background or cluster.offload,"
            " which fill host memory"
        )
        stage = self._pool.stages.on_workers.get(title)
        if stage is None or stage.phase is None:
            return general
        return f"on CPUs, {oom_advice(stage.phase, stage.role)}; otherwise {general}"
