"""The health of a run's processes, and the first cause of a failure that they have passed among them."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray

from rl_core import RunError
from rl_core.dock.terms import DockFailed, DockTimeout
from rl_launch.cluster.calls import START_UP_SECONDS, ContactLost, Death, is_symptom, settled
from rl_launch.cluster.ray_dock import dock_hosts, stop_dock
from rl_launch.driver.restarts import ProcessLost
from rl_launch.workers.crew import Crew
from rl_launch.workers.shortage import advice

_PULSE_SECONDS = 2.0
_DOCK_SECONDS = 60.0  # half of what the dock's own callers allow, so that they do not report it first
_INQUEST_SECONDS = {False: 1.0, True: 5.0}  # by whether the failure looks like the symptom of another


@dataclass(frozen=True)
class Watched:
    actor: Any
    node: str


class Watch:
    """Calls on workers have deadlines. Waits in the dock rely on the dock for theirs, so this watches it."""

    def __init__(self, crew: Crew, workers: Mapping[str, Watched], timeout: float) -> None:
        self._crew, self._deadline = crew, min(timeout, _DOCK_SECONDS)
        self._dock = {name: Watched(host.actor, host.node) for name, host in dock_hosts(crew.dock).items()}
        self._all = {**workers, **self._dock}
        self._finding: RunError | None = None
        self._ended = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        """A failure that passes through comes out as its first cause. It stops the dock on the way out."""
        thread = threading.Thread(target=self._watch_dock, name="watch", daemon=True)
        thread.start()
        try:
            yield
        except RunError as error:
            if (cause := self._first_cause(error)) is error:
                raise
            raise cause from error
        finally:
            self._ended.set()
            stop_dock(self._crew.dock)
            thread.join(_DOCK_SECONDS)  # a Ray call after the shutdown would start a new Ray

    def _watch_dock(self) -> None:
        deadline = START_UP_SECONDS
        while not self._ended.wait(_PULSE_SECONDS):
            pulses = {name: host.actor.pulse.remote() for name, host in self._dock.items()}
            found = self._culprit(settled(pulses, "the run", deadline))
            if found and not self._ended.is_set():
                self._finding = found
                stop_dock(self._crew.dock)  # which ends every wait in it
                self._crew.fail(found)
                return
            deadline = self._deadline

    def _first_cause(self, error: RunError) -> RunError:
        found = self._finding or self._inquest(error)
        error = self._finding or found  # the inquest may have seen the dock being stopped for a finding
        if isinstance(error, Death) and (error.starved or self._ran_short(error.name)):
            return RunError(
                f"{error.name} was killed during {error.title}, as its machine was out of memory:"
                f" {self._advice(error.title)}"
            )
        return ContactLost(str(error)) if isinstance(error, DockFailed | DockTimeout) else error

    def _inquest(self, error: RunError) -> RunError:
        """Even an error that does not look like it may follow from a death."""
        if isinstance(error, Death):
            return error
        suspicious = is_symptom(error) or isinstance(error, ProcessLost)
        calls = {name: process.actor.__ray_ready__.remote() for name, process in self._all.items()}
        found = self._culprit(settled(calls, "the run", _INQUEST_SECONDS[suspicious]))
        return found if found and (suspicious or isinstance(found, Death)) else error

    def _culprit(self, answers: Mapping[str, Exception | None]) -> ProcessLost | None:
        """A dead process refuses a call at once. A sound worker may be busy, but the dock always answers."""
        if deaths := [failure for failure in answers.values() if isinstance(failure, Death)]:
            return deaths[0]
        silent = [name for name in self._dock if name not in answers]
        return ProcessLost(f"{', '.join(silent)} stopped answering") if silent else None

    def _ran_short(self, name: str) -> bool:
        """Whether the kernel has just killed for memory on that process's node."""
        node = self._all[name].node if name in self._all else None
        for host in self._dock.values():
            if host.node == node:
                with suppress(ray.exceptions.RayError):
                    return bool(ray.get(host.actor.pulse.remote(), timeout=_INQUEST_SECONDS[True]))
        return False

    def _advice(self, title: str) -> str:
        general = "put fewer workers on each machine, or turn off cluster.offload, which fills host memory"
        stage = self._crew.recipe.on_workers.get(title)
        if stage is None or stage.phase is None:
            return general
        return f"on CPUs, {advice(stage.phase, stage.role)}; otherwise {general}"
