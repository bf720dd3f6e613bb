"""Run folders that the first format wrote. Every later version must resume them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rl_core import InputError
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


def test_a_megatron_run_of_format_1_branches_to_the_built_in_trainer(tmp_path):
    in_this_process(f"run.dir={tmp_path}", f"run.start_from={FIXTURE / 'megatron'}")
    assert_same_run(
        FinishedRun(tmp_path, FIXTURE / "model"), FinishedRun(FIXTURE / "expected", FIXTURE / "model")
    )


def test_a_run_of_format_1_takes_the_keys_that_it_could_not_have_had(tmp_path):
    run = FinishedRun(shutil.copytree(FIXTURE / "transformers", tmp_path / "run"), FIXTURE / "model")
    in_this_process(f"run.dir={run.folder}", "data={encoding: cp1252, ignore_columns: [system]}")
    assert_same_run(run, FinishedRun(FIXTURE / "expected", run.base))


def test_a_finished_run_of_format_1_is_left_as_it_is_and_can_be_continued(tmp_path):
    folder = shutil.copytree(FIXTURE / "transformers", tmp_path / "run")
    shutil.copytree(FIXTURE / "model", folder / "model")
    (folder / "model/README.md").write_text("mine")
    (config := folder / "config.yaml").write_text(config.read_text().replace("  steps: 5", "  steps: 2"))
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    in_this_process(f"run.dir={folder}", "run.steps=2")
    with pytest.raises(InputError, match=r"trainer\.lr was 0\.01, and is now 0\.1\nChoose"):
        in_this_process(f"run.dir={folder}", "run.steps=2", "trainer.lr=0.1")
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before

    in_this_process(f"run.dir={folder}")
    assert_same_run(
        FinishedRun(folder, FIXTURE / "model"), FinishedRun(FIXTURE / "expected", FIXTURE / "model")
    )
    assert (folder / "model/README.md").read_text() == "mine"
    earlier = folder / "kept/outdated-model-step-2/model.safetensors"  # nothing says whether it was edited
    assert earlier.read_bytes() == (FIXTURE / "model/model.safetensors").read_bytes()


def test_the_config_in_a_copy_of_a_run_of_format_1_means_the_copy(tmp_path):
    folder = shutil.copytree(FIXTURE / "transformers", tmp_path / "copy")
    assert load_config(folder / "config.yaml").run.dir == str(folder)
