"""A check's workers: one process per device, set up as a run sets them up."""

import faulthandler
import logging
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

from rl_core.config import RolloutConfig, TrainerConfig
from rl_core.device import Device
from rl_core.interfaces import Rollout, Trainer
from rl_core.model import ModelSpec
from rl_core.testing.generating import PROMPTS
from rl_core.testing.ranks import run_apart
from rl_launch.config.cluster import ClusterConfig
from rl_launch.doctor.records import Check, Invariant
from rl_launch.workers.environment import device_environment, kernels_for

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Bench:
    """A check's model and backends. It starts one worker process per device, set up as in a training run."""

    check: Check
    spec: ModelSpec
    trainer: TrainerConfig | None
    rollout: RolloutConfig | None
    folder: Path
    """A temporary folder for this check."""
    seconds: float

    @property
    def cluster(self) -> ClusterConfig:
        return ClusterConfig(deterministic=self.check.invariant == Invariant.DETERMINISTIC)

    def warnings(self) -> list[str]:
        """The warnings that DockRL logged on the workers, such as a fallback to a slower path."""
        log = self.folder / "warnings"
        return list(dict.fromkeys(log.read_text().splitlines())) if log.exists() else []

    def build_trainer(self, device: Device) -> Trainer:
        assert self.trainer is not None
        return self.trainer.build(self.spec, device)

    def build_rollout(self, device: Device) -> Rollout:
        assert self.rollout is not None
        return self.rollout.build(self.spec, device, max_prompt_tokens=max(map(len, PROMPTS)))

    def on_workers(self, work: Callable[["Bench", Device], _Result]) -> list[_Result]:
        """Run `work` on every rank, in new processes, and return each rank's result."""
        store = Path(tempfile.mkdtemp(dir=self.folder), "store")
        ranks = [partial(self._work, work, store, rank) for rank in range(self.check.workers)]
        return run_apart(ranks, self.seconds, self.environments())

    def environments(self) -> list[dict[str, str]] | None:
        """Each worker's environment variables. None on a CPU, where workers are forked instead of spawned."""
        kind: Any = self.check.device
        if kind == "cpu":
            return None
        common = device_environment(self.cluster, kind)
        if kind == "npu":
            return [common] * self.check.workers
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else map(str, range(self.check.workers))
        common |= {"TRITON_F32_DEFAULT": "ieee"}  # or Triton rounds float32 to TF32
        return [common | {"CUDA_VISIBLE_DEVICES": gpu.strip()} for gpu in gpus][: self.check.workers]

    def _work(self, work: Callable[["Bench", Device], _Result], store: Path, rank: int) -> _Result:
        faulthandler.enable()
        faulthandler.dump_traceback_later(0.8 * self.seconds)  # to show where a worker hangs
        (handler := logging.FileHandler(self.folder / "warnings")).setLevel(logging.WARNING)
        logging.getLogger("rl_core").addHandler(handler)
        kind: Any = self.check.device
        for backend in (self.trainer, self.rollout):
            if backend:
                backend.set_environment(kind)
        # A CUDA worker sees only its own GPU, but torch_npu needs to see all of a node's NPUs.
        device, size = Device.find(kind, rank if kind == "npu" else 0), self.check.workers
        device.activate()
        if self.rollout:
            self.rollout.check_device(device)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(device.index))
        dist.init_process_group(
            device.collective_backend,
            store=FileStore(str(store), size),
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=2 * self.seconds),  # our deadline comes first, and names the late ranks
        )
        with kernels_for(self.cluster):
            return work(self, device)
