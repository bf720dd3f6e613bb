import os
import shutil
import subprocess
import sys

import pytest

from rl_core.rewards import RewardConfig

PROGRAM = """
import dataclasses, functools, re
from collections import Counter

WORDS = {"red", "green", "blue", "cyan"}
PATTERN = re.compile("a+")

@functools.cache
def size(text): return len(text) if text in {"x", "y", "z"} else size(text[1:])

@dataclasses.dataclass
class Judge:
    factor: float
    seen = Counter(a=1)
    @staticmethod
    def base(): return 100
    @property
    def twice(self): return 2 * self.factor
    def __call__(self, response): return self.twice + self.base()

def make(bonus):
    judge = Judge(0.5).__call__
    def score(response, floor=-1, scale=None):
        return max(floor, bonus + size(response) + judge(response) + any(PATTERN.match(w) for w in WORDS))
    return functools.partial(score, scale=7)

reward = make(3)
"""


def fingerprint(program):
    exec(program, names := {"__name__": "__main__"})
    return RewardConfig(function=names["reward"]).fingerprint()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"cyan"', '"pink"'),
        ("a+", "b+"),
        ("len(text)", "hash(text)"),
        ('"z"', '"w"'),
        ("100", "101"),
        ("2 * self", "2 + self"),
        ("0.5", "0.25"),
        ("a=1", "a=2"),
        ("floor=-1", "floor=-2"),
        ("scale=7", "scale=8"),
        ("make(3)", "make(4)"),
        ("max(", "min("),
    ],
)
def test_all_that_a_callable_reads_counts(old, new):
    assert fingerprint(PROGRAM.replace(old, new)) != fingerprint(PROGRAM)


def test_a_callable_is_the_same_in_another_process_at_other_lines_and_packed():
    show = "import rl_core.rewards as r\nprint(r.RewardConfig(function=reward).pickled().fingerprint())"
    for seed in "12":
        program = "# A note\nUNREAD = object()\n" * int(seed) + PROGRAM + show
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
        assert output.strip() == fingerprint(PROGRAM)


@pytest.mark.parametrize("top", ["import rates\n", ""])
def test_a_module_of_the_users_that_a_callable_imports_counts(tmp_path, monkeypatch, top):
    program = top + ("reward = lambda response: rates.A" if top else "def reward(response): import rates")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "rates.py").write_text("A = 1")
    before = fingerprint(program)
    (tmp_path / "rates.py").write_text("A = 2")
    after = fingerprint(program)
    sys.modules.pop("rates", None)
    assert after != before


def test_arrays_and_tensors_count_by_their_values():
    program = (
        "import numpy, torch\na, b = numpy.array([{}.]), torch.tensor([{}.])\nreward = lambda response: a * b"
    )
    same, again, *others = (fingerprint(program.format(*pair)) for pair in ("12", "12", "13", "32"))
    assert same == again and same not in others


@pytest.mark.parametrize("path", ["project/rules/reward.py", "rules.reward"])
def test_a_file_counts_with_what_it_imports_and_without_its_place_or_comments(tmp_path, monkeypatch, path):
    files = {
        "rules/reward.py": "import json, helper\nfrom . import near\nraise SystemExit",
        "rules/helper.py": "def late():\n    from shop.stock import PRICES",
        "rules/near.py": "",
        "shop/__init__.py": "",
        "shop/stock.py": "PRICES = 1",
    }
    for name, text in files.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "project")
    reward = RewardConfig(path=path, function="score")
    seen = [reward.fingerprint()]
    (tmp_path / "project/shop/unused.py").write_text("A = 1")
    (tmp_path / "project/shop/stock.py").write_bytes(b"# In euros\r\n\r\nPRICES=1\r\n")
    shutil.copytree(tmp_path / "project", tmp_path / "moved")
    assert RewardConfig(path="moved/rules/reward.py", function="score").fingerprint() == seen[0]
    for name, text in files.items():
        (tmp_path / "project" / name).write_text(text + "\nEDITED = True")
        assert reward.fingerprint() not in seen, name
        seen.append(reward.fingerprint())
