"""`run.epochs`, and each algorithm's default learning rate."""

from collections import Counter

import pytest

from rl_core import InputError
from rl_core.builtin import TransformersTrainerConfig
from rl_launch import Config, launch, load_config
from rl_launch.config.loading import as_config
from rl_launch.testing import TinyProject, assert_identical_runs

LEAST = {"model": {"path": "a/b"}, "data": {"train": "rows.jsonl"}}


def test_an_epoch_of_rl_trains_each_prompt_that_fits_once(train):
    """Eight of the 40 prompts have at most two characters, and the template adds six."""
    run = train("data.max_prompt_tokens=8", "run={epochs: 1, prompts_per_step: 2}")
    assert Counter(sample["answer"] for sample in run.samples()) == dict.fromkeys(
        ["0", "1", "7", "8", "14", "21", "28", "35"], 4
    )


def test_raising_the_epochs_continues_a_run_also_from_its_stored_config(tmp_path):
    project = TinyProject(tmp_path).on_dataset("sft")
    run = project.train(tmp_path / "run", "run.epochs=1")
    assert run.series("prompts/trained") == [4, 8, 12]
    stored, written = run.folder / "config.yaml", (run.folder / "model/config.json").stat().st_mtime_ns
    launch.train(load_config(stored))
    project.train(tmp_path / "run", "run.epochs=1")
    assert (run.folder / "model/config.json").stat().st_mtime_ns == written
    launch.train(load_config(stored, ["run.epochs=2"]))
    assert_identical_runs(run, project.train(tmp_path / "unbroken", "run.epochs=2"))
    assert list(Counter(sample["row"] for sample in run.samples()).values()) == [2] * 10


def test_the_schedule_spans_the_epochs(tmp_path):
    project = TinyProject(tmp_path).on_dataset("sft")
    run = project.train(tmp_path / "run", "run.epochs=1.6", "trainer.decay=linear")
    assert run.series("actor/lr") == pytest.approx([0.01, 0.0075, 0.005, 0.0025])


def test_steps_and_epochs_exclude_each_other_but_an_override_wins(project, tmp_path):
    with pytest.raises(InputError, match="run: set steps or epochs, not both"):
        project.config(tmp_path, "run.steps=100", "run.epochs=1")
    (tmp_path / "epochs.yaml").write_text(project.config_file.read_text().replace("steps: 3", "epochs: 2"))
    config = load_config(tmp_path / "epochs.yaml")
    assert Config.model_validate(config.model_dump()).run.epochs == 2
    run = load_config(tmp_path / "epochs.yaml", ["run.steps=7"]).run
    assert (run.steps, run.epochs) == (7, None)


@pytest.mark.parametrize(("name", "lr"), [("sft", 2e-5), ("offline_dpo", 1e-6), ("grpo", 1e-6)])
def test_an_algorithm_has_its_own_default_learning_rate(name, lr):
    given = {**LEAST, "algorithm": {"name": name}, "rewards": [{"name": "math"}] * (name == "grpo")}
    assert as_config(given).trainer.lr == lr
    assert as_config({**given, "trainer": TransformersTrainerConfig(eps=0.1)}).trainer.lr == lr
    assert as_config({**given, "model": {"path": "a/b", "lora": {}}}).trainer.lr == pytest.approx(10 * lr)
    assert as_config({**given, "trainer": {"lr": 1e-6}}).trainer.lr == 1e-6
