"""A worker group on Ray."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import ray

from rl_core import RunError
from rl_launch.cluster.actors import WorkerHost
from rl_launch.cluster.failures import gather
from rl_launch.cluster.placement import ReservedDevice
from rl_launch.cluster.worker_groups import WorkerGroupSpec
from rl_launch.config import Config, Role
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.pool import Call

_CLOSING_SECONDS = 15


class RayGroup:
    """A `WorkerGroup` of Ray actors. A thread in the driver hands them one call at a time."""

    def __init__(
        self,
        config: Config,
        spec: WorkerGroupSpec,
        slots: Sequence[ReservedDevice],
        environments: Mapping[str, dict[str, str]],
    ) -> None:
        self.spec, self._timeout = spec, config.cluster.timeout_seconds
        host: Any = ray.remote(WorkerHost)
        self.actors = {
            spec.name.worker_name(rank): host.options(
                **slots[device].options(spec.share),
                runtime_env={"env_vars": environments[slots[device].node]},
            ).remote()
            for rank, device in enumerate(spec.devices)
        }
        self.nodes = [slots[device].node for device in spec.devices]
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=spec.name)
        self._failed = self.stopped = False
        self._has_episodes = config.agent is not None and Role.ROLLOUT in spec.roles

    def submit(self, call: Call, title: str) -> Future[WorkerReport]:
        return self.in_turn(partial(self._call, call, title))

    def in_turn(self, work: Callable[[], WorkerReport]) -> Future[WorkerReport]:
        """Do this on the group's thread, after what was submitted before it."""
        return self._thread.submit(self._unless_failed, work)

    def stop(self) -> None:
        self.stopped = True
        if self._has_episodes:  # so that the environments of unfinished episodes are closed
            closing = [actor.close.remote() for actor in self.actors.values()]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        for actor in self.actors.values():
            ray.kill(actor)
        self._thread.shutdown(cancel_futures=True)

    def _unless_failed(self, work: Callable[[], WorkerReport]) -> WorkerReport:
        if self._failed:  # its ranks are out of step
            raise RunError(f"the {self.spec.name} workers have failed")
        self._failed = True
        report = work()
        self._failed = False
        return report

    def _call(self, call: Call, title: str) -> WorkerReport:
        calls = {name: actor.call.remote(call) for name, actor in self.actors.items()}
        return WorkerReport.of_ranks(gather(calls, title, self._timeout))
