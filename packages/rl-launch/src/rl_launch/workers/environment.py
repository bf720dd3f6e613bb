"""A worker's process state: environment variables, its device's index, kernels and global random seeds.

Only users' code and models draw from the global generators. They are seeded anew for each job, so a
checkpoint needs none of their state and fits any number of ranks.
"""

import gc
import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch

from rl_core import InputError
from rl_core.device import DeviceKind
from rl_core.seeds import seed_globally
from rl_launch.config import Config, Role
from rl_launch.config.cluster import ClusterConfig
from rl_launch.stages.stage import Job

_ALWAYS: dict[DeviceKind, dict[str, str]] = {
    "cpu": {},
    "cuda": {},
    # HCCL needs to see all of a node's NPUs.
    "npu": {"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1"},
}
_DETERMINISTIC: dict[DeviceKind, dict[str, str]] = {
    "cpu": {},
    "cuda": {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_ALGO": "Ring"},
    "npu": {"HCCL_DETERMINISTIC": "true", "LCCL_DETERMINISTIC": "1", "CLOSE_MATMUL_K_SHIFT": "1"},
}
# By default HCCL has one port for each NPU, and so one process.
_SHARED_NPU = {"HCCL_HOST_SOCKET_PORT_RANGE": "60000-60050", "HCCL_NPU_SOCKET_PORT_RANGE": "61000-61050"}
_HCCL_SECONDS = {"HCCL_CONNECT_TIMEOUT": (120, 7200), "HCCL_EXEC_TIMEOUT": (68, 17340)}  # what CANN accepts
_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
_START_UP_OBJECTS = 200_000


def device_environment(cluster: ClusterConfig, kind: DeviceKind) -> dict[str, str]:
    """`cluster.env` goes on top of these."""
    variables = _ALWAYS[kind] | (_DETERMINISTIC[kind] if cluster.deterministic else {})
    if kind == "npu":
        for name, (least, most) in _HCCL_SECONDS.items():
            variables[name] = str(min(max(math.ceil(cluster.timeout_seconds), least), most))
        if cluster.actor_share < 1:
            variables |= _SHARED_NPU
    return variables


def set_backend_environment(config: Config, roles: Collection[Role], kind: DeviceKind) -> None:
    """What the backends of these roles need, on top of `device_environment` and `cluster.env`."""
    for role, settings in config.models.items():
        if role in roles:
            settings.trainer.set_environment(kind)
    if Role.ROLLOUT in roles:
        config.rollout.set_environment(kind)


def device_index(kind: DeviceKind, assigned: Sequence[str]) -> int:
    """Ray names an accelerator as the node does, while torch counts the visible ones from 0.

    If the worker's list of visible ones is too short to hold its own, Ray assigns it that whole list.
    """
    visible = os.environ.get(variable := _VISIBLE[kind])
    ids = [name.strip() for name in visible.split(",")] if visible else None
    if len(assigned) != 1 or (ids and assigned[0].strip() not in ids):
        raise InputError(
            f"Ray gave this worker {kind} device {' and '.join(sorted(assigned)) or 'none'}, but it needs one"
            f" of {variable}={visible}. Set that variable before Ray starts, not in cluster.env"
        )
    return ids.index(assigned[0].strip()) if ids else int(assigned[0])


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """For start-up. Imports make little garbage, yet collections take a quarter of their time."""
    before = gc.get_threshold()
    gc.set_threshold(_START_UP_OBJECTS, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def kernels_for(cluster: ClusterConfig) -> Iterator[None]:
    """With `cluster.deterministic`, an operation that has no deterministic kernel raises meanwhile."""
    if not cluster.deterministic or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def seed_start_up(config: Config) -> None:
    """Users' files are imported now: in a job, what they draw or seed on import would change that job."""
    for function in config.algorithm.user_functions.values():
        seed_globally(config.run.seed, "import")
        function.load()
    seed_globally(config.run.seed, "start-up")


def seed_job(config: Config, job: Job, replica: int) -> None:
    """The ranks of a replica compute one loss, so they must draw the same numbers."""
    seed_globally(config.run.seed, job.stage, job.step, job.epoch, replica, *job.groups)
