"""Environments in both forms: what they return, how they fail, and that they are always closed."""

import asyncio
import sqlite3
import sys
import threading
from contextlib import closing

import numpy as np
import pytest
from transformers.utils import get_json_schema

from rl_core.agents.config import AgentConfig
from rl_core.agents.environment import Environments
from rl_core.agents.records import EpisodeFailed, Observation, ToolCall
from rl_core.errors import InputError


def load(kind, **settings):
    return closing(Environments(AgentConfig(environment=kind, **settings)))


def play(kind, episode, **settings):
    async def one(environments):
        async with environments.open({}) as environment:
            return await episode(environment)

    with load(kind, **settings) as environments:
        return asyncio.run(one(environments))


def stepping(act, closed=None):
    class Game:
        def reset(self, **row):
            return None

        def step(self, text):
            return act()

        def close(self):
            if closed is not None:
                closed.append(self)

    return Game


class Notes:
    """TRL's form, with an object that is bound to its thread."""

    limit = 3

    def __init__(self):
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table notes (text)")
        self._secret, self.scores, self.corpus = "s", np.arange(2), "x" * 2**20

    def reset(self, topic, **row):
        return f"Write on {topic}."

    def write(self, text: str) -> str:
        """Write a note.

        Args:
            text: The note.
        """
        if not text:
            raise ValueError("empty")
        self.db.execute("insert into notes values (?)", [text])
        return text

    async def ask(self) -> str:
        """Ask."""
        return threading.current_thread().name

    @property
    def count(self):
        return self.db.execute("select count(*) from notes").fetchone()[0]

    @property
    def broken(self):
        raise KeyError

    def get_reward(self):
        return np.float32(self.count)

    def close(self):
        self.db.close()


def test_trls_form():
    async def episode(notes):
        assert await notes.reset({"topic": "owls" * 50, "id": 1}) == Observation(f"Write on {'owls' * 50}.")
        assert await notes.call(ToolCall("", "write", {"text": "a"})) == Observation("a")
        assert (await notes.call(ToolCall("", "write", {"text": "a" * 101}))).cut
        assert await notes.call(ToolCall("", "write", {"text": ""})) == Observation(
            "{'error': 'empty'}", failure="error"
        )
        assert (await notes.call(ToolCall("", "get_reward", {}))).failure == "unknown"
        assert (await notes.call(ToolCall("", "write", {}, "bad"))).failure == "malformed"
        assert (await notes.call(ToolCall("", "ask", {}))).text == "environments"
        return await notes.reward(), await notes.state()

    state = {"count": 2, "limit": 3, "scores": [0, 1], "_secret": "s"}
    assert play(Notes, episode, max_result_characters=100) == (2.0, state)


@pytest.mark.parametrize("given", [Notes, lambda: Notes()])
def test_its_tools_are_the_public_methods(given):
    with load(given) as environments, closing(Notes()) as notes:
        form = environments.forms[None]
        assert form.schemas == [get_json_schema(notes.ask), get_json_schema(notes.write)]
        assert (form.steps, form.gives_reward) == (False, True)


def test_a_tool_may_be_named_step():
    class Maze:
        def reset(self): ...

        def step(self, direction: str) -> str:
            """Move.

            Args:
                direction: Where to.
            """

    with load(Maze) as environments:
        form = environments.forms[None]
        assert (form.steps, form.gives_reward, len(form.schemas)) == (False, False, 1)


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        (("higher", 0, False), Observation("higher", reward=0.0)),
        ((None, 1.5, True), Observation("", reward=1.5, done=True)),
        ((3, np.float64(1), np.True_, {}), Observation("3", reward=1.0, done=True)),
        (("a", -1, False, True, {}), Observation("a", reward=-1.0, done=True)),
    ],
)
def test_the_step_form(returned, expected):
    assert play(stepping(lambda: returned), lambda game: game.step("5")) == expected


def test_reset_gets_a_copy_of_the_columns_that_it_names(tmp_path):
    (path := tmp_path / "env.py").write_text(
        "class Deck:\n"
        "    def __init__(self, suit): self.suit = suit\n"
        "    async def reset(self, cards): return f'{cards.pop()} of {self.suit}', {}\n"
        "    async def step(self, text): return text, 1, True\n"
    )
    row, given = (
        {"cards": [1, 2], "prompt": "p"},
        {"path": path, "class": "Deck", "kwargs": {"suit": "clubs"}},
    )
    assert play(given, lambda deck: deck.reset(row)) == Observation("2 of clubs")
    assert row["cards"] == [1, 2]


def spin():
    while True:
        pass


async def exit_later():
    sys.exit(2)


async def cancel_itself():
    raise asyncio.CancelledError


async def spin_later():
    spin()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: 1 / 0, r"step raised ZeroDivisionError: division by zero \(.*test_environment.py, line"),
        (lambda: next(iter(())), "step raised StopIteration"),
        (sys.exit, "step raised SystemExit"),
        (exit_later, "step raised SystemExit: 2"),
        (cancel_itself, "step raised .*CancelledError"),
        (lambda: "text", r"should be \(observation, reward, done\), but is 'text'"),
        (lambda: ("", float("nan"), True), "finite number, but is nan"),
        (lambda: ("", "1", True), "finite number, but is '1'"),
        (lambda: ("", 1, "no"), "done should be true or false"),
    ],
)
def test_a_failure_names_its_cause_and_the_object_is_closed(act, message):
    closed = []
    with pytest.raises(EpisodeFailed, match=f"the environment Game: .*{message}"):
        play(stepping(act, closed), lambda game: game.step(""))
    assert len(closed) == 1


@pytest.mark.parametrize("how", ["spins", "waits", "spins on the loop", "blocks the loop", "awaits"])
def test_a_hang_fails_only_its_episode(how):
    closed, release = [], threading.Event()

    async def block():
        release.wait()

    hangs = {"spins": spin, "waits": release.wait, "spins on the loop": spin_later, "blocks the loop": block}
    acts = iter([hangs.get(how, lambda: asyncio.sleep(60)), lambda: asyncio.sleep(0, ("fine", 1, True))])

    async def two(environments):
        with pytest.raises(EpisodeFailed, match=r"step took more than 0.5 s"):
            async with environments.open({}) as game:
                await game.step("")
        async with environments.open({}) as game:
            return await game.step("")

    with load(stepping(lambda: next(acts)(), closed), timeout_seconds=0.5) as environments:
        assert asyncio.run(two(environments)).text == "fine"
    release.set()
    assert len(closed) == 2
    assert all(frame.f_code is not spin.__code__ for frame in sys._current_frames().values())


@pytest.mark.parametrize("during", ["__init__", "step"])
def test_a_cancelled_episode_closes_its_object(during):
    began, release, closed = threading.Event(), threading.Event(), []

    def wait(*_):
        began.set()
        release.wait()

    async def cancelled(environments):
        async def episode():
            async with environments.open({}) as game:
                await game.step("")

        task = asyncio.create_task(episode())
        await asyncio.to_thread(began.wait)
        task.cancel()
        await asyncio.sleep(0.01)
        release.set()
        await asyncio.wait([task])
        assert task.cancelled()

    with load(type("Slow", (stepping(int, closed),), {during: wait})) as environments:
        asyncio.run(cancelled(environments))
    assert len(closed) == 1


def test_a_failure_to_close_keeps_the_result(caplog):
    kind = type("Leaky", (stepping(lambda: ("", 1, True)),), {"close": lambda self: 1 / 0})
    assert play(kind, lambda game: game.step("")).reward == 1
    assert "Leaky: close raised ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (type("A", (), {"step": lambda self, text: 0}), "A has no method reset"),
        (type("A", (), {"reset": lambda self: 0}), "A needs either step"),
        (type("A", (Notes,), {"helper": lambda self: 0}), "no docstring.*name it _helper"),
        ({"class": Notes, "kwargs": {"size": 1}}, "cannot be built with its kwargs.*size"),
        (type("A", (Notes,), {"step": lambda self, text, info: 0}), r"define it as step\(self, text\)"),
        ({"notes": Notes, "other": type("A", (), {})}, "'other' has no method reset"),
        (lambda: 1 / 0, "its constructor raised ZeroDivisionError"),
    ],
)
def test_a_class_of_neither_form_is_refused(given, message):
    with pytest.raises(InputError, match=f"agent.environment: .*{message}"):
        load(given)


def test_a_get_reward_that_returns_nothing_is_a_failure_and_not_a_zero():
    kind = type("Forgetful", (stepping(int),), {"get_reward": lambda self: None})
    with pytest.raises(EpisodeFailed, match=r"get_reward returned a bad value.*None"):
        play(kind, lambda game: game.reward())


def test_an_observation_may_be_a_user_message_and_no_other_messages():
    def seen(*roles):
        messages = [{"role": role, "content": "Again"} for role in roles]
        return play(stepping(lambda: (messages, 0, False, {})), lambda game: game.step("")).text

    assert (seen("user"), seen()) == ("Again", "")
    with pytest.raises(EpisodeFailed, match="one user message"):
        seen("system", "user")


def test_rewards_read_a_set_as_a_sorted_list():
    kind = type("Words", (stepping(int),), {"tried": {"b", "c", "a"}})
    assert play(kind, lambda game: game.state())["tried"] == ["a", "b", "c"]
