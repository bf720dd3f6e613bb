"""Reward files as parts of a project: their helpers, their packages and the processes that they start."""

import textwrap

import pytest

from rl_core.rewards import Attempt, RewardConfig, ScoringConfig, ScoringPool
from rl_core.user_code import import_user_module


@pytest.fixture
def write(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))

    return write


@pytest.fixture
def verdicts(tmp_path):
    def verdicts(paths, responses=("a", "b")):
        rewards = [
            RewardConfig(path=tmp_path / path, function="score", label=str(place))
            for place, path in enumerate(paths)
        ]
        with ScoringPool(rewards, ScoringConfig(timeout_seconds=60)) as pool:
            return pool.score([[Attempt("?", text) for text in responses]])[0]

    return verdicts


SCORE = "\ndef score(response): return helper.VALUE"
LIB = "import os, sys\nsys.path.append(os.path.join(os.path.dirname(__file__), 'lib'))\n"
WAYS = {
    "plain": ("import helper" + SCORE, "helper.py"),
    "in the call": ("def score(response):\n import helper\n return helper.VALUE", "helper.py"),
    "computed": ("def score(response): return __import__('HELPER'.lower()).VALUE", "helper.py"),
    "relative": ("from . import helper" + SCORE, "helper.py"),
    "package": ("import helper" + SCORE, "helper/__init__.py"),
    "folder": ("from tools import helper" + SCORE, "tools/helper.py"),
    "own path": (LIB + "import helper" + SCORE, "lib/helper.py"),
}


def test_each_file_gets_its_own_helper_however_it_imports_it(write, verdicts):
    paths = []
    for reward, helper in [*WAYS.values()] * 2:
        folder = f"v1.{len(paths)}"
        write({f"{folder}/reward.py": reward, f"{folder}/{helper}": f"VALUE = {len(paths)}"})
        paths.append(f"{folder}/reward.py")
    for verdict in verdicts(paths):
        assert (list(verdict.parts.values()), verdict.message) == (list(range(len(paths))), "")


def test_a_file_that_this_process_imported_hides_no_helper_in_a_scorer(write, verdicts, tmp_path):
    reward, helper = WAYS["folder"]
    write({"agent/tools.py": "", "own/reward.py": reward, f"own/{helper}": "VALUE = 3"})
    import_user_module(str(tmp_path / "agent/tools.py"))
    assert [verdict.reward for verdict in verdicts(["own/reward.py"])] == [3, 3]


def test_a_helper_goes_before_one_of_the_calling_program_but_not_before_an_installed_module(
    write, verdicts, tmp_path, monkeypatch
):
    write({"program/helper.py": "VALUE = 1", "mine/helper.py": "VALUE = 2", "mine/colorsys.py": "1 / 0"})
    write({"mine/reward.py": "import colorsys, helper" + SCORE})
    monkeypatch.syspath_prepend(tmp_path / "program")
    assert verdicts(["mine/reward.py"])[0].reward == 2


def test_files_in_a_package_or_below_one(write, verdicts):
    write(
        {
            "shop/__init__.py": "from shop.stock import PRICES\nPRICES.append(3)",
            "shop/stock.py": "PRICES = []",
            "shop/rules/__init__.py": "",
            "shop/rules/relative.py": "from ..stock import PRICES\ndef score(response): return sum(PRICES)",
            "shop/rules/absolute.py": "import shop.stock\ndef score(response): return sum(shop.PRICES)",
            "rewards/below.py": "from shop import PRICES\ndef score(response): return sum(PRICES)",
            "my-rules/common.py": "VALUE = 4",
            "my-rules/inner/up.py": "from ..common import VALUE\ndef score(response): return VALUE",
            "heavy/__init__.py": "import a_module_that_is_absent",
            "heavy/alone.py": "def score(response): return 5",
        }
    )
    paths = ["shop/rules/relative.py", "shop/rules/absolute.py", "rewards/below.py", "my-rules/inner/up.py"]
    assert list(verdicts([*paths, "heavy/alone.py"])[0].parts.values()) == [3, 3, 3, 4, 5]


def test_process_pools_of_each_kind_run_the_files_own_functions(write, verdicts):
    reward = """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        {}

        def work(text):
            return len(text) * helper.value()

        def score(response):
            with ProcessPoolExecutor(1, multiprocessing.get_context(response)) as pool:
                return pool.submit(work, "ten chars!").result() + pool.submit(helper.value).result()
    """
    write({"a/reward.py": reward.format("import helper"), "a/helper.py": "def value(): return 1"})
    write({"b/reward.py": reward.format("from . import helper"), "b/helper.py": "def value(): return 2"})
    found = verdicts(["a/reward.py", "b/reward.py"], ["spawn", "fork"])
    assert [(v.parts, v.message) for v in found] == [({"0": 11, "1": 22}, "")] * 2


def test_a_forked_child_ends_as_a_program_would_and_answers_for_no_sample(write, verdicts):
    reward = """
        import os, signal, sys

        def score(response):
            if not (child := os.fork()):
                signal.alarm(20)
                return eval(response)
            return 10 + os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    """
    write({"reward.py": reward})
    found = verdicts(["reward.py"], ["1 / 0", "sys.exit(7)", "99", "sys.exit()", "sys.exit('no')"])
    assert [v.reward for v in found] == [11, 17, 10, 10, 11]


def test_a_child_that_outlives_its_scorer_does_not_hide_the_crash(write, verdicts):
    write(
        {"reward.py": "import os, time\ndef score(response): os._exit(3) if os.fork() else time.sleep(100)"}
    )
    assert "exited with status 3" in verdicts(["reward.py"], ["a"])[0].message
