"""One scorer on each node. A scorer has no state, so one that dies is replaced, and its rows go to any."""

import logging
import threading
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_launch.cluster.calls import START_UP_SECONDS, Death, gather
from rl_launch.cluster.hosts import Briefing, ScorerHost
from rl_launch.workers.pool import WorkerPool

_MAX_REPLACEMENTS = 10
_JOIN_SECONDS = 30
_log = logging.getLogger(__name__)


class RemoteScorer:
    """One node's scorer actor. It is stateless, so if it dies it is replaced and its rows are scored again.

    The process starts at once, so that its imports overlap with those of the workers.
    """

    def __init__(self, name: str, node: str, environment: Mapping[str, str]) -> None:
        self._name = name
        host: Any = ray.remote(ScorerHost)
        self._actor_class = host.options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True),
            runtime_env={"env_vars": {**environment, "OMP_NUM_THREADS": "1"}},
        )
        self._lock = threading.Lock()  # no replacement starts once it is stopped
        self._stopped = False
        self._supervisor: threading.Thread | None = None
        self._actor = self._actor_class.remote()

    def start(self, briefing: Briefing, pool: WorkerPool) -> Any:
        """Start scoring. Returns the call that loads the rewards, for the caller to wait on."""
        built = self._actor.build.remote(briefing)
        self._supervisor = threading.Thread(target=self._supervise, args=(briefing, pool, built), daemon=True)
        self._supervisor.start()
        return built

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            ray.kill(self._actor)
        if self._supervisor:  # a Ray call after the shutdown would start a new Ray
            self._supervisor.join(_JOIN_SECONDS)

    def _supervise(self, briefing: Briefing, pool: WorkerPool, built: Any) -> None:
        timeout = max(briefing.config.cluster.timeout_seconds, START_UP_SECONDS)
        try:
            for restarts in range(_MAX_REPLACEMENTS + 1):
                holder = f"{self._name}, life {restarts + 1}" if restarts else self._name
                try:
                    gather({holder: built}, "start-up", timeout)
                    gather({holder: self._actor.serve.remote(holder)}, "scoring", None)
                except Death as lost:
                    with self._lock:
                        if self._stopped or restarts == _MAX_REPLACEMENTS:
                            raise
                        _log.warning("%s. It is being replaced", lost)
                        pool.dock.revoke(holder)
                        ray.kill(self._actor)
                        self._actor = self._actor_class.remote()
                        built = self._actor.build.remote(briefing)
        except Exception as error:
            if not self._stopped:
                pool.fail(error)
