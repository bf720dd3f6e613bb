"""examples/from_trl: a TRL script and its port."""

import ast
import runpy
from pathlib import Path

from rl_core.testing import tiny_model
from rl_launch.run.record import read_record
from rl_launch.testing import FinishedRun

EXAMPLE = Path(__file__).parent.parent / "examples/from_trl"


def test_the_port_is_under_20_lines_with_the_originals_rewards_and_data():
    original, ported = (
        {ast.unparse(statement) for statement in ast.parse((EXAMPLE / name).read_text()).body}
        for name in ("original.py", "ported.py")
    )
    shared = sorted(text.split("(")[0].split(" =")[0] for text in original & ported)
    assert shared == ["data", "def brief", "def correct", "from datasets import Dataset", "rows"]
    assert len((EXAMPLE / "ported.py").read_text().splitlines()) < 20


def test_the_port_trains_on_both_rewards_and_stops_early(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model(model := tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct", "llama")  # found before the Hub's
    runpy.run_path(str(EXAMPLE / "ported.py"))
    run = FinishedRun(tmp_path / "runs/ported", model)

    samples = run.samples()
    assert any(sample["rewards"]["correct"] for sample in samples)
    for sample in samples:
        text = sample["response"]
        assert sample["rewards"] == {"correct": sample["answer"] in text, "brief": -len(text) / 100}
    assert set(run.series("eval/prompts")) == {16}
    assert any(change.any() for change in run.weight_changes().values())

    scores, record = run.series("eval/reward"), read_record(run.folder)
    first_stall = next(n for n in range(2, len(scores)) if max(scores[n - 1 : n + 1]) <= max(scores[: n - 1]))
    assert record.stopped.step == record.model.step == run.series("step")[-1] == 5 * first_stall < 100
