"""Repeating, continuing and copying a run: its record stays true, and the user's files stay."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import rl_launch
from rl_core import InputError
from rl_launch import launch, load_config
from rl_launch.callbacks import LoopCallback
from rl_launch.run.saved import SavedRun


class Crash(BaseException):
    pass


class CrashBefore(LoopCallback):
    """The run dies when the step before this one has ended."""

    def __init__(self, step):
        self.step = step

    def on_start(self, run):
        if run.step == self.step - 1:
            raise Crash

    def on_step_end(self, run, result):
        if run.step == self.step - 1:
            if run.config.run.save_every == 1:
                run.save()
            raise Crash


def state_of(folder):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()
    }


def changes_of(folder):
    return [tuple(change.values()) for change in json.loads((folder / "run.json").read_text())["changes"]]


@pytest.fixture(scope="module")
def original(project, tmp_path_factory):
    return project.train(tmp_path_factory.mktemp("finished") / "run", "run.save_every=1").folder


@pytest.fixture
def finished(original, tmp_path):
    """Three steps, at `run`."""
    return shutil.copytree(original, tmp_path / "run")


def test_repeating_a_finished_run_touches_nothing(finished, train, caplog):
    (finished / "model/README.md").write_text("mine")
    (finished / "model/generation_config.json").write_text("{}")
    before = state_of(finished)
    train("run.save_every=1", at="run")
    train("run.keep_checkpoints=1", "trainer.micro_batch_tokens=64", at="run")
    assert state_of(finished) == before
    assert "take no effect: run.keep_checkpoints, run.save_every, trainer.micro_batch_tokens" in caplog.text

    shutil.rmtree(finished / "checkpoints/step-3")
    before = state_of(finished)
    train(at="run")
    assert state_of(finished) == before


@pytest.mark.parametrize(
    "change",
    ["trainer.lr=0.1", "trainer.weight_decay=0.1", "model.dtype=bfloat16", "scoring.timeout_seconds=1.0"],
)
def test_a_finished_run_refuses_a_setting_that_affects_training(change, finished, train):
    before, (key, value) = state_of(finished), change.split("=")
    with pytest.raises(InputError, match=rf"(?s)has finished its 3 steps.*{key} was \S+, and is now {value}"):
        train(change, at="run")
    assert state_of(finished) == before


def test_an_edit_to_a_finished_runs_own_config_is_refused(finished):
    (path := finished / "config.yaml").write_text(path.read_text().replace("lr: 0.01", "lr: 0.1"))
    with pytest.raises(InputError, match=r"trainer\.lr was 0\.01, and is now 0\.1"):
        launch.train(load_config(path))


def test_a_finished_run_is_sent_to_a_tracker_that_is_added(finished, train):
    before = state_of(finished)
    train("tracking.trackers=[tensorboard]", at="run")
    (events,) = finished.glob("tracking/tensorboard/events.*")
    assert events.read_bytes().count(b"reward/mean") == 3
    assert {path: state for path, state in state_of(finished).items() if path in before} == before


def test_a_finished_run_refuses_an_edited_helper_or_loss(train, reward, tmp_path):
    (helper := tmp_path / "finished_helper.py").write_text("SCALE = 1")
    (loss := tmp_path / "loss.py").write_text("def loss(new, old, advantages): return -advantages * new")
    settings = (
        reward(
            "from finished_helper import SCALE\ndef score(response, answer): return SCALE * len(response)"
        ),
        f"algorithm.loss={{path: {loss}, function: loss}}",
        "run.steps=1",
    )
    train(*settings, at="run")
    helper.write_text("SCALE = 2")
    loss.write_text(loss.read_text() + " * 2")
    with pytest.raises(
        InputError, match=r"algorithm\.loss has changed\n  the code of rewards\.0 has changed"
    ):
        train(*settings, at="run")


def test_a_finished_run_refuses_another_lambda(project, tmp_path):
    config = project.config(tmp_path / "run", "run.steps=1")
    rl_launch.train(config, rewards=[lambda response: len(response)])
    rl_launch.train(config, rewards=[lambda response: len(response)])
    with pytest.raises(InputError, match=r"the code of rewards\.0 has changed"):
        rl_launch.train(config, rewards=[lambda response: -len(response)])


def test_a_continued_run_records_each_change_with_its_step(finished, train, caplog):
    train("run.save_every=1", "run.steps=4", "trainer.lr=0.1", at="run")
    assert "Changed after step 3: trainer.lr was 0.01, and is now 0.1" in caplog.text
    run = train("run.save_every=1", "run.steps=5", "trainer.lr=0.2", at="run")
    assert run.series("actor/lr") == [0.01, 0.01, 0.01, 0.1, 0.2]
    assert changes_of(finished) == [
        (3, "run.steps", 3, 4),
        (3, "trainer.lr", 0.01, 0.1),
        (4, "run.steps", 4, 5),
        (4, "trainer.lr", 0.1, 0.2),
    ]
    listed = yaml.safe_load((finished / "config.yaml").read_text())["provenance"]["changes"]
    assert listed[1] == "after step 3, trainer.lr was 0.01, and is now 0.1"


def test_a_change_that_trained_no_saved_step_leaves_no_record(finished, train, monkeypatch):
    with pytest.raises(Crash):
        train("run.steps=6", "trainer.lr=0.1", at="run", callbacks=[CrashBefore(5)])
    with pytest.raises(InputError, match=r"trainer\.lr was 0\.01, and is now 0\.1"):
        train("trainer.lr=0.1", at="run")
    assert train("run.save_every=1", at="run").series("step") == [1, 2, 3]
    assert changes_of(finished) == []
    assert load_config(finished / "config.yaml").trainer.lr == 0.01
    assert (finished / "model/model.safetensors").exists() and not list(finished.glob("outdated*"))


def test_a_stopped_continuation_leaves_no_stale_model(finished, original, train, monkeypatch):
    with pytest.raises(Crash):
        train("run.steps=5", "run.save_every=1", at="run", callbacks=[CrashBefore(5)])
    assert not (finished / "model").exists()
    earlier = load_file(finished / "outdated-model-step-3/model.safetensors")
    torch.testing.assert_close(earlier, load_file(original / "model/model.safetensors"), rtol=0, atol=0)

    continued = train("run.steps=5", at="run")
    torch.testing.assert_close(
        continued.weight_changes(), train("run.steps=5").weight_changes(), rtol=0, atol=0
    )
    assert not list(finished.glob("outdated*")) and not (finished / "kept").exists()


def test_a_continued_run_deletes_none_of_the_users_files(finished, train):
    mine = {
        "model/README.md": "model/README.md",
        "model/gguf/q4.gguf": "model/gguf/q4.gguf",
        "model/tokenizer_config.json": "kept/outdated-model-step-3/tokenizer_config.json",
        "checkpoints/step-2/actor/notes.txt": "kept/checkpoints/step-2/actor/notes.txt",
        "probe/step-000004/plot.png": "kept/probe/step-000004/plot.png",
        "samples/step-9.jsonl": "samples/step-9.jsonl",
        ".download.partial": ".download.partial",
    }
    for name in mine:
        (finished / name).parent.mkdir(parents=True, exist_ok=True)
        (finished / name).write_text(name)
    train("run.steps=4", at="run")
    assert {name: (finished / place).read_text() for name, place in mine.items()} == {
        name: name for name in mine
    }
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["step-3", "step-4"]
    assert json.loads((finished / "model/tokenizer_config.json").read_text())
    assert sum(path.is_file() for path in (finished / "kept").rglob("*")) == 3


def test_a_run_that_takes_over_an_untrained_folder_deletes_none_of_the_users_files(
    train, tmp_path, monkeypatch
):
    with pytest.raises(Crash):
        train(at="run", callbacks=[CrashBefore(1)])
    mine = [
        tmp_path / "run" / name for name in ("checkpoints/other.pt", "tracking/notes.txt", "model/card.md")
    ]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert train("run.seed=1", "run.steps=1", at="run").series("step") == [1]
    assert all(map(Path.exists, mine))


@pytest.mark.parametrize("name", ["config.yaml", "longer.yaml"])
def test_the_config_in_a_copied_folder_trains_the_copy(name, finished, original):
    before = state_of(original)
    (finished / "config.yaml").rename(finished / name)
    assert launch.train(load_config(finished / name, ["run.steps=4"])) == finished
    assert (finished / "checkpoints/step-4").exists()
    assert state_of(original) == before


def test_a_run_dir_that_the_user_chose_for_a_stored_config_stands(finished, tmp_path):
    path = finished / "config.yaml"
    assert load_config(path, [f"run.dir={tmp_path / 'a'}"]).run.dir == str(tmp_path / "a")
    stored = yaml.safe_load(path.read_text())
    stored["run"]["dir"] = str(tmp_path / "b")
    path.write_text(yaml.safe_dump(stored))
    assert load_config(path).run.dir == str(tmp_path / "b")


@pytest.mark.parametrize("changed", ["data.eval", "the reward", "nothing"])
def test_best_compares_only_scores_of_the_same_evaluation(changed, train, reward, tmp_path):
    def go_on(steps, answer, sign):
        (tmp_path / "held.jsonl").write_text(json.dumps({"prompt": "a", "answer": str(answer)}))
        source = reward(f"def score(response, answer): return {sign} * float(answer)")
        settings = (
            source,
            f"data.eval={tmp_path / 'held.jsonl'}",
            "run={eval_every: 1, keep_checkpoints: 1}",
        )
        return train(*settings, f"run.steps={steps}", at="run")

    go_on(1, 9, 1)
    run = go_on(3, 2 if changed == "data.eval" else 9, -1 if changed == "the reward" else 1)
    later = {"data.eval": 2, "the reward": -9, "nothing": 9}[changed]
    assert run.series("eval/reward") == [9, 9, later, later]
    assert SavedRun(run.folder).open("best")[0].step == 3
    assert (run.folder / "checkpoints/step-1").exists() == (
        changed != "nothing"
    )  # the earlier evaluation's best
