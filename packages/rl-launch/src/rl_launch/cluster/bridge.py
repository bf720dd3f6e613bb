"""The process group that carries weights from the actor's workers to the rollout's.

A collective whose peer is cut off sees only silence, and would wait for all of `cluster.timeout_seconds`.
Here a wait ends as soon as the driver has given up a member, and the others can then connect without it.
"""

import threading
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch.distributed import ProcessGroup

from rl_core.device import Device
from rl_launch.cluster.rendezvous import Address, Rendezvous
from rl_launch.workers.pool import ContactLost

_CHECK_SECONDS = 1.0  # a wait asks for lost members only once it has lasted so long
_Result = TypeVar("_Result")


class Bridge:
    """One worker's end, with the collectives that a `Transfer` uses. `lost` gives the names given up."""

    def __init__(
        self,
        address: Address,
        device: Device,
        timeout: timedelta,
        name: str,
        lost: Callable[[], Collection[str]],
    ) -> None:
        self._address, self._device, self._timeout = address, device, timeout
        self._name, self._lost = name, lost
        self._members: Sequence[str] = ()
        self._groups: list[Any] = []  # earlier ones are kept: to destroy gloo's waits for its collectives

    def connect(self, members: Sequence[str]) -> ProcessGroup:
        """Collective over `members`, who must be fewer each time."""
        self._abort()
        self._members = members
        # A new connection to the store, since an abandoned attempt may still be waiting on the last.
        rendezvous = Rendezvous(self._address, self._device, self._timeout)
        join = partial(rendezvous.group, f"bridge/{len(members)}", members, self._name)
        # Only gloo connects at once.
        self._groups.append(self._unless_lost(join) if self._device.kind == "cpu" else join())
        return cast(ProcessGroup, self)

    def rank(self) -> int:
        return self._members.index(self._name)

    def size(self) -> int:
        return len(self._members)

    def alltoall_base(self, *arguments: Any) -> Any:
        return SimpleNamespace(wait=partial(self._wait, self._groups[-1].alltoall_base(*arguments)))

    def broadcast(self, *arguments: Any) -> Any:
        return SimpleNamespace(wait=partial(self._wait, self._groups[-1].broadcast(*arguments)))

    def _wait(self, work: Any) -> None:
        if self._device.kind == "cpu":
            self._unless_lost(work.wait)
            return
        work.wait()  # this makes the stream wait, and not the host
        done = torch.get_device_module(self._device.kind).Event()
        done.record()
        self._unless_lost(done.synchronize)

    def _unless_lost(self, block: Callable[[], _Result]) -> _Result:
        """Make a blocking call in a thread, which is left behind if a member is lost."""
        outcome: futures.Future[_Result] = futures.Future()

        def run() -> None:
            try:
                outcome.set_result(block())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="bridge", daemon=True).start()
        while not futures.wait([outcome], _CHECK_SECONDS).done:
            if gone := sorted(set(self._members).intersection(self._lost())):
                self._abort()
                raise ContactLost(f"the weight sync has lost {', '.join(gone)}")
        return outcome.result()

    def _abort(self) -> None:
        """End an accelerator's waiting kernels, and free the group's memory. gloo ignores this."""
        if self._groups:
            self._groups[-1].abort()
