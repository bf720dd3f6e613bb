"""The pool's handle on one scorer process, whose program is `scorer_main`."""

import pickle
import signal
from collections.abc import Mapping, Sequence
from typing import Any

from rl_core.errors import InputError
from rl_core.processes import KillableProcess, describe_exit
from rl_core.rewards.config import RewardConfig
from rl_core.rewards.records import Attempt, CallStyle, Failure, RewardOutcome
from rl_core.user_code import path_for_child

_STDERR = 2


class ScorerLost(Exception):
    """The process died or stalled outside a call, so no sample is to blame."""


class ScorerProcess(KillableProcess):
    """A process that loads some rewards, given by their index in the config, and runs one call at a time."""

    concurrent = False

    def __init__(self, rewards: Mapping[int, RewardConfig], example: Attempt, startup_seconds: float) -> None:
        setup = pickle.dumps((dict(rewards), example, self.concurrent))
        path = path_for_child()
        # It prints to standard error, since the parent's standard output may be JSON.
        super().__init__("rl_core.rewards.scorer_main", {"PYTHONPATH": path}, output=_STDERR)
        self._startup_seconds = startup_seconds
        self._styles: dict[int, CallStyle] | None = None
        self.send(setup)

    def wait_until_ready(self) -> dict[int, CallStyle]:
        """Return how each reward is called. Raises `InputError` if one cannot be loaded."""
        if self._styles is None:
            reply = self._receive_while_loading()
            if isinstance(reply, InputError):
                raise reply
            self._styles = reply
        return self._styles

    def call(self, index: int, attempts: Sequence[Attempt], seconds: float) -> list[RewardOutcome] | Failure:
        """Run one reward. A time-out or a crash leaves this process `closed`."""
        if isinstance(request := pickled_request((index, attempts)), Failure):
            return request
        self.wait_until_ready()
        self.send(request)
        begun: float | Failure = self._receive_while_loading()
        if isinstance(begun, Failure):
            return begun
        seconds += begun
        try:
            reply: list[RewardOutcome] | Failure = self.receive(seconds)
            return reply
        except TimeoutError:
            return Failure.timed_out(seconds)
        except EOFError:
            return self.crash

    @property
    def crash(self) -> Failure:
        """Once it is `closed`: the failure of the call that ended it."""
        return Failure("error", f"crashed its process, which {describe_exit(self.status)}")

    @property
    def was_signalled(self) -> bool:
        """Whether it died of a signal that usually comes from outside, such as from a scheduler."""
        return self.status in (-signal.SIGINT, -signal.SIGTERM, -signal.SIGKILL)

    def _receive_while_loading(self) -> Any:
        try:
            return self.receive(self._startup_seconds)
        except TimeoutError:
            cause = f"took more than {self._startup_seconds:g} s (startup_timeout_seconds)"
        except EOFError:
            cause = describe_exit(self.status)
        raise ScorerLost(cause)


def pickled_request(request: object) -> bytes | Failure:
    try:
        return pickle.dumps(request)
    except Exception as error:  # the exception depends on the type that cannot be pickled
        return Failure("error", f"cannot be sent the row: {error}")
