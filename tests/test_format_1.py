"""Run folders that the first format wrote. Every later version must resume them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rl_launch import launch, load_config
from rl_launch.testing import FinishedRun, assert_same_run

FIXTURE = Path(__file__).parent / "format_1"


def in_this_process(*overrides):
    launch.train(load_config(FIXTURE / "config.yaml", overrides))


def on_one_megatron_worker(*overrides):
    """In another process, since Megatron's state is global and other tests fork this one."""
    layout = ["trainer.backend=megatron"]
    command = [sys.executable, "-m", "rl_launch", "train", FIXTURE / "config.yaml", *layout, *overrides]
    subprocess.run(command, check=True)


@pytest.mark.parametrize(
    ("backend", "resume"), [("transformers", in_this_process), ("megatron", on_one_megatron_worker)]
)
def test_a_run_of_format_1_goes_on_in_another_layout(backend, resume, tmp_path):
    run = FinishedRun(shutil.copytree(FIXTURE / backend, tmp_path / "run"), FIXTURE / "model")
    dock = json.loads((run.folder / "checkpoints/step-2/dock/dock.json").read_text())
    assert any(cell["length"] and not cell["complete"] for cell in dock["columns"]["response_ids"]["cells"])
    seconds = run.series("time/step")

    resume(f"run.dir={run.folder}")

    assert run.series("step") == [1, 2, 3, 4, 5]
    kept = [ours == theirs for ours, theirs in zip(run.series("time/step"), seconds, strict=False)]
    assert kept == [True, True, False]  # the third step had not been saved
    expected = FinishedRun(FIXTURE / "expected", run.base)
    assert_same_run(run, expected)
    assert run.series("actor/kl_coef") == pytest.approx(expected.series("actor/kl_coef"))
