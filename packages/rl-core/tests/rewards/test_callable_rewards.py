"""Rewards that are given as objects run in scorers, under the same limits as those in files."""

import asyncio
import importlib
import os
import sys
import threading
import time
from functools import partial

import pytest
from pydantic import ValidationError

from rl_core import InputError
from rl_core.rewards import Attempt, RewardConfig, ScoringConfig, ScoringPool

CELL = """
import re
FACTOR = 3
def digits(text): return len(re.findall(r"\\d", text))
def from_a_cell(response, answer): return FACTOR * digits(response)
"""


def pool_of(*functions, **settings):
    return ScoringPool(list(map(RewardConfig.model_validate, functions)), ScoringConfig(**settings))


def verdict(pool, response):
    return pool.score([[Attempt("question", response, answer="7")]])[0][0]


def test_every_kind_of_callable_with_every_signature():
    main, bonus = {"__name__": "__main__"}, 10
    exec(CELL, main)

    def closure(solution_str, ground_truth):
        return {"score": bonus + int(ground_truth), "pid": os.getpid()}

    async def awaiting(completions, **columns):
        await asyncio.sleep(0)
        return [len(text) for text in completions]

    def scaled(response, by):
        return by * len(response)

    class Counter:
        def __call__(self, response):
            return response.count("a")

    with pool_of(
        lambda response, answer: answer in response,
        main["from_a_cell"],
        closure,
        awaiting,
        partial(scaled, by=2),
        {"function": scaled, "kwargs": {"by": -1}, "label": "less", "weight": 0},
        Counter(),
    ) as pool:
        parts = verdict(pool, "a 17").parts
    assert parts.pop("closure/pid") != os.getpid()
    expected = {"from_a_cell": 6, "closure": 17, "awaiting": 4, "scaled": 8, "less": -4, "Counter": 1}
    assert parts == {"lambda": 1, **expected}


def test_a_scorer_that_overruns_or_dies_is_replaced_by_one_with_the_same_callable():
    state = {"value": 1}

    def moody(response):
        if response == "hang":
            time.sleep(600)
        return os._exit(3) if response == "die" else state["value"]

    with pool_of(moody, timeout_seconds=1) as pool:
        state["value"] = 2
        found = [verdict(pool, response) for response in ("hang", "a", "die", "b")]
    assert [(v.reward, v.failure) for v in found] == [
        (None, "timeout"),
        (1, None),
        (None, "error"),
        (1, None),
    ]
    assert "moody" in found[2].message


@pytest.fixture
def module(tmp_path, monkeypatch):
    def imported(source):
        (tmp_path / "mine_alone.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("mine_alone")

    yield imported
    del sys.modules["mine_alone"]


def test_a_modules_function_is_imported_even_from_a_folder_that_only_the_caller_searches(module, tmp_path):
    source = "import threading\nLOCK = threading.Lock()\ndef score(response):\n    with LOCK: return 5"
    packed = RewardConfig(function=module(source).score).pickled()
    sys.path.remove(str(tmp_path))
    with pool_of(packed) as pool:
        assert verdict(pool, "").reward == 5


def test_a_modules_function_reaches_a_scorer_that_lacks_the_module(module, tmp_path):
    mine = module("def twice(n): return 2 * n\ndef score(response): return twice(len(response))")
    (tmp_path / "mine_alone.py").unlink()
    with pool_of(mine.score) as pool:
        assert verdict(pool, "abc").reward == 6
    with pytest.raises(InputError, match="cannot load user: ModuleNotFoundError"):

        def user(response):
            return mine.twice(1)

        pool_of(user)


def test_what_cannot_be_a_reward_is_refused_by_name():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"lambda cannot be sent.*lock"):
        pool_of(lambda response: lock.locked())
    with pytest.raises(InputError, match=r"cannot call lambda.*it takes \(r, a\)"):
        pool_of(lambda r, a: 1)
    for settings, message in (
        ({"function": dict}, "dict is a class"),
        ({"function": len, "path": "a.py"}, "name and path take no effect"),
        ({"function": 3, "path": "a.py"}, "name or a callable, but is 3"),
    ):
        with pytest.raises(ValidationError, match=message):
            RewardConfig(**settings)


def test_a_saved_config_names_the_callable_and_asks_for_it_again():
    saved = RewardConfig(function=lambda response: 1).model_dump_json(exclude_defaults=True)
    assert saved == '{"path":"<python>","function":"lambda","label":"lambda"}'
    with pytest.raises(InputError, match=r"lambda was a callable.*Give it again"):
        pool_of(RewardConfig.model_validate_json(saved))
