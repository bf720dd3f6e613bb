"""examples/countdown, on a tiny model that writes sums in answer tags and never ends a response itself."""

import json
import operator
import re
import runpy
from pathlib import Path

import pytest

from rl_core.testing import tiny_model, tiny_tokenizer
from rl_core.testing.models import script_model
from rl_launch import launch, load_config
from rl_launch.testing import FinishedRun

EXAMPLE = Path(__file__).parent.parent / "examples/countdown"
SCRIPT = ["<answer>"], "12", "+*", "34", ["</"], ["answer"], [">."], [" and so on"]


def test_the_config_and_the_reward_take_under_twenty_lines():
    lines = [
        line for name in ("config.yaml", "reward.py") for line in (EXAMPLE / name).read_text().splitlines()
    ]
    assert sum(bool(line.strip()) and not line.startswith(("#", '"""')) for line in lines) < 20


def test_it_trains_from_raw_columns_and_stops_at_the_closing_tag(tmp_path):
    runpy.run_path(str(EXAMPLE / "make_data.py"))["write"](tmp_path, size=2, largest=4)
    rows = [json.loads(line) for line in (tmp_path / "train.jsonl").read_text().splitlines()]
    tiny_model(tmp_path / "model", vocab_size=112, max_position_embeddings=1024)
    script_model(tmp_path / "model", tiny_tokenizer(), [SCRIPT])
    paths = {"model.path": "model", "data.train": "train.jsonl", "data.eval": "test.jsonl", "run.dir": "run"}
    overrides = [f"{key}={tmp_path / name}" for key, name in paths.items()]
    overrides += ["run.steps=1", f"run.prompts_per_step={len(rows)}", "rollout.max_new_tokens=20"]
    config = load_config(EXAMPLE / "config.yaml", [*overrides, "model.dtype=float32", "cluster.device=cpu"])
    run = FinishedRun(launch.train(config), tmp_path / "model")

    for sample in run.samples():
        target, nums = map(
            json.loads, re.search(r"Make (\d+) from (\[.*?\]) with", sample["prompt"]).groups()
        )
        assert {"nums": nums, "target": target} in rows and sample["finish_reason"] == "stop"
        left, sign, right = re.fullmatch(r"<answer>(\d)(.)(\d)</answer>\.", sample["response"]).groups()
        made = {"+": operator.add, "*": operator.mul}[sign](int(left), int(right))
        assert sample["reward"] == ({int(left), int(right)} == set(nums)) * (1 if made == target else 0.1)
    assert {sample["reward"] for sample in run.samples()} == {0, 0.1, 1}
    assert run.series("actor/grad_norm")[0] > 0 and len(run.series("eval/reward")) == 2


@pytest.mark.parametrize(
    ("answer", "reward"),
    [
        ("8 / (3 - 8 / 3)", 1),  # 23.999999999999996 in floats
        ("\n(8/(3-(8/3)))\n", 1),
        ("8 + 8 + 3 + 3", 0.1),
        ("8 * 8 / (3 - 3)", 0.1),
        ("8 / (3 - 8 / 3))", 0.1),
        ("8 * 3", 0),
        ("24", 0),
        ("8 ** 8 ** 3 ** 3", 0),
        ("8(3) + 8 - 3", 0),
        ("exit(8 + 8 + 3 + 3)", 0),
    ],
)
def test_the_reward(answer, reward):
    countdown = runpy.run_path(str(EXAMPLE / "reward.py"))["countdown"]
    texts = [f"Hm. <answer>{answer}</answer>", answer]
    assert countdown(texts, [[3, 3, 8, 8]] * 2, [24] * 2) == [reward, 0]
