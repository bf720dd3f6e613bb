"""The program of a scorer process, which `ScoringPool` starts.

It receives the reward configs and an example attempt, and replies with each reward's `per_group` or with an
`InputError`. Then, for each (reward index, attempts) it receives, it sends the seconds to add to the time
limit when the call begins, and the outcomes when it ends.
"""

import os
import pickle
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

from rl_core.errors import InputError
from rl_core.processes import connect_to_parent
from rl_core.rewards.config import RewardConfig
from rl_core.rewards.records import Attempt, Failure, Reward, RewardOutcome
from rl_core.rewards.verifiers import Verifier


def serve(parent: Connection) -> None:
    try:
        configs, example = parent.recv()
        rewards = [_load(index, config, example) for index, config in enumerate(configs)]
    except InputError as error:
        parent.send(error)
        return
    parent.send([reward.per_group for reward in rewards])
    while True:
        parent.send(_call(rewards, parent.recv_bytes(), parent))


def _load(index: int, config: RewardConfig, example: Attempt) -> Reward:
    try:
        if config.name == "code":
            from rl_core.rewards.code.reward import CodeReward  # here, since rl_core.data is slow to import

            return CodeReward(config)
        if config.path is None:
            return Verifier(config)
        from rl_core.rewards.functions import UserReward  # here, since asyncio is slow to import

        with _exiting_forks():
            return UserReward(config, example)
    except InputError as error:
        raise InputError(f"rewards.{index}: {error}") from error


def _call(rewards: Sequence[Reward], request: bytes, parent: Connection) -> list[RewardOutcome] | Failure:
    try:
        index, attempts = pickle.loads(request)
        reward: Reward = rewards[index]
        parent.send(reward.prepare(attempts))
        with _exiting_forks():
            return reward.score(attempts)
    except BaseException as error:  # a reward may also call sys.exit, or be cancelled
        return Failure("error", f"raised {type(error).__name__}: {error}{_source_line(error)}")


@contextmanager
def _exiting_forks() -> Iterator[None]:
    """If a reward forks, make the child exit as a normal program would, instead of serving as a scorer."""
    scorer, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        if os.getpid() == scorer:
            raise
        cause = error.__cause__ if isinstance(error, InputError) else error
        if isinstance(cause, SystemExit) and isinstance(cause.code, int | None):
            status = cause.code or 0
        else:
            status = 1
            with suppress(OSError, ValueError):  # it may have closed standard error
                traceback.print_exc()
    if os.getpid() != scorer:
        os._exit(status)


def _source_line(error: BaseException) -> str:
    """The file and line in the user's reward that led to the error."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__package__") not in (__package__, "asyncio"):
            return f" ({frame.f_code.co_filename}, line {line})"
    return ""


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the parent is gone
        serve(connect_to_parent())
