"""Dumps by msprobe, written against mindstudio-probe 26.2."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from torch import nn

from rl_core import InputError
from rl_launch.config.observing import MsprobeConfig


class Msprobe:
    """Dumps through msprobe, written against mindstudio-probe 26.2.

    It has one debugger per process, whose hooks are never removed. They are idle between passes.
    """

    def __init__(self, config: MsprobeConfig, folder: Path) -> None:
        try:
            debugger_class = import_module("msprobe.pytorch").PrecisionDebugger
        except ImportError as error:
            raise InputError(
                f"probe.msprobe: msprobe does not load ({error}). Run: pip install mindstudio-probe"
            ) from None
        self._debugger = debugger_class(task=config.task, level=config.level, dump_path=str(folder))
        active = self._debugger.config
        if (active.task, active.level) != (config.task, config.level):
            raise InputError(
                f"probe.msprobe: this process already runs it with task {active.task} at {active.level}"
            )

    @contextmanager
    def dumping(self, model: nn.Module, folder: Path, step: int, rank: int) -> Iterator[None]:
        # It keeps one dump for each step and rank, so each pass is given a folder of its own.
        self._debugger.service.config.dump_path = str(folder)
        self._debugger.set_init_step(step)
        self._debugger.start(model, rank_id=rank)
        try:
            yield
        finally:
            self._debugger.stop()
            self._debugger.step()
