"""Health checks of a run's processes, and finding the root cause of a failure that has spread among them."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray

from rl_core import RunError
from rl_core.dock.terms import DockFailed, DockTimeout
from rl_launch.cluster.calls import START_UP_SECONDS, ContactLost, Death, is_symptom, poll_failures
from rl_launch.cluster.ray_dock import dock_hosts, stop_dock
from rl_launch.workers.offload import oom_advice
from rl_launch.workers.pool import ProcessLost, WorkerPool

_HEARTBEAT_SECONDS = 2.0
_DOCK_SECONDS = 60.0  # half of the dock's own reply time-out, so that this reports a stall first
_PING_SECONDS = {False: 1.0, True: 5.0}  # keyed by whether the error looks like a symptom


@dataclass(frozen=True)
class Watched:
    actor: Any
    node: str


class Watch:
    """Checks the dock's actors regularly. Calls on workers have time-outs, but the dock enforces its own."""

    def __init__(self, pool: WorkerPool, workers: Mapping[str, Watched], timeout: float) -> None:
        self._pool, self._deadline = pool, min(timeout, _DOCK_SECONDS)
        self._dock = {name: Watched(host.actor, host.node) for name, host in dock_hosts(pool.dock).items()}
        self._all = {**workers, **self._dock}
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
            thread.join(_DOCK_SECONDS)  # a Ray call after the shutdown would start a new Ray

    def _watch_dock(self) -> None:
        deadline = START_UP_SECONDS
        while not self._ended.wait(_HEARTBEAT_SECONDS):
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
        if isinstance(error, Death) and (error.out_of_memory or self._had_oom_kill(error.name)):
            return RunError(
                f"{error.name} was killed during {error.title}, as its machine was out of memory:"
                f" {self._memory_advice(error.title)}"
            )
        return ContactLost(str(error)) if isinstance(error, DockFailed | DockTimeout) else error

    def _find_root_cause(self, error: RunError) -> RunError:
        """Ping all processes, since even an error that looks unrelated may follow from a dead one."""
        if isinstance(error, Death):
            return error
        suspicious = is_symptom(error) or isinstance(error, ProcessLost)
        calls = {name: process.actor.__ray_ready__.remote() for name, process in self._all.items()}
        found = self._failed_process(poll_failures(calls, "the run", _PING_SECONDS[suspicious]))
        return found if found and (suspicious or isinstance(found, Death)) else error

    def _failed_process(self, answers: Mapping[str, Exception | None]) -> ProcessLost | None:
        """Return a dead process, or else a silent dock actor. A silent worker may only be busy."""
        if deaths := [failure for failure in answers.values() if isinstance(failure, Death)]:
            return deaths[0]
        silent = [name for name in self._dock if name not in answers]
        return ProcessLost(f"{', '.join(silent)} stopped answering") if silent else None

    def _had_oom_kill(self, name: str) -> bool:
        """Whether the kernel's OOM killer has just struck on that process's node."""
        node = self._all[name].node if name in self._all else None
        for host in self._dock.values():
            if host.node == node:
                with suppress(ray.exceptions.RayError):
                    return bool(ray.get(host.actor.heartbeat.remote(), timeout=_PING_SECONDS[True]))
        return False

    def _memory_advice(self, title: str) -> str:
        general = "put fewer workers on each machine, or turn off cluster.offload, which fills host memory"
        stage = self._pool.stages.on_workers.get(title)
        if stage is None or stage.phase is None:
            return general
        return f"on CPUs, {oom_advice(stage.phase, stage.role)}; otherwise {general}"
