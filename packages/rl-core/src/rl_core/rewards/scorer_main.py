"""The program of a scorer process, which `ScoringPool` starts.

It receives the reward configs and an example attempt, and replies with each reward's `CallStyle` or with an
`InputError`. Then, for each (reward index, attempts) it receives, it sends the seconds to add to the time
limit when the call begins, and the outcomes when it ends. A concurrent scorer goes on in `event_loop`.
"""

import inspect
import os
import pickle
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import cast

from rl_core.errors import InputError
from rl_core.processes import connect_to_parent
from rl_core.rewards.config import RewardConfig
from rl_core.rewards.records import AsyncReward, Attempt, CallStyle, Failure, Reward, RewardOutcome
from rl_core.rewards.verifiers import Verifier
from rl_core.user_code import isolated_imports


def serve(parent: Connection) -> None:
    try:
        configs, example, concurrent = parent.recv()
        rewards = {index: _load(index, config, example) for index, config in configs.items()}
    except InputError as error:
        parent.send(error)
        return
    parent.send({i: CallStyle(r.per_group, inspect.iscoroutinefunction(r.score)) for i, r in rewards.items()})
    if concurrent:
        from rl_core.rewards.event_loop import serve_concurrently  # here, since asyncio is slow to import

        ((index, config),) = configs.items()
        score = partial(_call_async, cast(AsyncReward, rewards[index]))
        with isolated_imports(config.path) if config.path else nullcontext():
            serve_concurrently(parent, config, score)
    while True:
        parent.send(_call(cast(Mapping[int, Reward], rewards), parent.recv_bytes(), parent))


def _load(index: int, config: RewardConfig, example: Attempt) -> Reward | AsyncReward:
    try:
        if config.name == "code":
            from rl_core.rewards.code.reward import CodeReward  # here, since rl_core.data is slow to import

            return CodeReward(config)
        if config.name == "judge":
            from rl_core.rewards.judge.reward import JudgeReward  # here, since it needs openai

            return JudgeReward(config)
        if config.path is None:
            return Verifier(config)
        from rl_core.rewards.functions import load_user_reward  # here, since asyncio is slow to import

        with _exiting_forks():
            return load_user_reward(config, example)
    except InputError as error:
        raise InputError(f"rewards.{index}: {error}") from error


def _call(rewards: Mapping[int, Reward], request: bytes, parent: Connection) -> list[RewardOutcome] | Failure:
    try:
        index, attempts = pickle.loads(request)
        reward: Reward = rewards[index]
        parent.send(reward.prepare(attempts))
        with _exiting_forks():
            return reward.score(attempts)
    except BaseException as error:  # a reward may also call sys.exit, or be cancelled
        return _failure(error)


async def _call_async(reward: AsyncReward, request: bytes) -> list[RewardOutcome] | Failure:
    try:
        with _exiting_forks():
            return await reward.score(pickle.loads(request))
    except BaseException as error:
        return _failure(error)


def _failure(error: BaseException) -> Failure:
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
