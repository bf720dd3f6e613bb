"""Ending a pass of generation from outside, at the same engine step on every rank of a replica."""

import threading
from concurrent.futures import Future
from contextlib import suppress

from rl_core.agents.service import PassClock, Rounds
from rl_core.dock import Dock, DockError
from rl_core.records import Batch
from rl_launch.stages.stage import Channel, GenerationLimits

_LISTEN_SECONDS = 60.0


class Interrupts:
    """Each rank of an engine has one. A replica's first rank listens, and tells the others."""

    def __init__(self, dock: Dock, channel: Channel, replica: int) -> None:
        self._dock, self._channel, self._replica = dock, channel, replica
        self.clock = PassClock()
        """Of the latest pass."""
        self._is_clocked = False

    def begin_pass(self, limits: GenerationLimits) -> None:
        recorded = None if limits.recorded is None else limits.recorded.get(self._replica, Rounds())
        self.clock, self._is_clocked = PassClock(recorded=recorded), limits.is_clocked
        if limits.signal is not None and self._channel.leads:
            arguments = (limits.signal, self.clock.interrupted)
            threading.Thread(target=self._listen, args=arguments, name="interrupts", daemon=True).start()

    def next_round(self) -> bool:
        """Count one more round, unless the pass is over. All ranks of the replica call it together."""
        if self._is_clocked and self._channel.share(None if self.clock.is_over else Batch([], [])) is None:
            return False
        self.clock.rounds.count += 1
        return True

    def rounds(self) -> dict[int, Rounds]:
        """Of the latest pass, by replica, for the driver to record."""
        return {self._replica: self.clock.rounds} if self._channel.leads else {}

    def _listen(self, signal: int, interrupted: Future[None]) -> None:
        with suppress(DockError):  # a dock that has failed ends the pass too
            while not self._dock.ledger.wait_for_signal(signal, _LISTEN_SECONDS):
                pass
        interrupted.set_result(None)
