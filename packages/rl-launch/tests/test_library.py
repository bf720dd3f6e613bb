"""`rl_launch.train` in someone else's program."""

import asyncio
import copy
import json
import logging
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import yaml
from transformers.utils import logging as hub_logging

import rl_launch
from rl_core import InputError
from rl_launch.library import preserve_process_state
from rl_launch.signals import Stopped, catching_signals
from rl_launch.testing import FinishedRun, assert_identical_runs


@pytest.fixture
def settings(project, tmp_path, monkeypatch):
    """The project's config as a mapping, with a closure that does what its reward file does."""
    monkeypatch.chdir(project.folder)
    length = 8

    def lowercase(response, answer):
        return sum(map(str.islower, response)) / length

    given = yaml.safe_load(project.config_file.read_text())
    given["run"]["dir"] = tmp_path / "run"
    return given | {"rewards": [lowercase]}


def process_state():
    loggers = [logging.root, *map(logging.getLogger, ("rl_core", "rl_launch", "transformers", "other"))]
    return {
        "environment": dict(os.environ),
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "loggers": [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers],
        "bars": hub_logging.is_progress_bar_enabled(),
        "threads": torch.get_num_threads(),
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    }


def test_a_callable_trains_and_resumes_as_a_file_does_in_a_thread_and_in_an_event_loop(
    settings, project, train, tmp_path
):
    settings["run"]["steps"] = 1
    given = copy.deepcopy(settings)
    with ThreadPoolExecutor(1) as thread:
        folder = thread.submit(rl_launch.train, settings).result()
    assert (folder, settings) == (tmp_path / "run", given)

    saved = yaml.safe_load((folder / "config.yaml").read_text())["rewards"]
    assert [{key: value for key, value in reward.items() if value} for reward in saved] == [
        {"path": "<python>", "function": "lowercase", "weight": 1, "label": "lowercase"}
    ]
    longer = rl_launch.load_config(folder / "config.yaml", ["run.steps=3"])
    with pytest.raises(InputError, match=r"rewards.0: lowercase was a callable.*Give it again"):
        rl_launch.train(longer)
    with pytest.raises(InputError, match=r"rewards\.0\.function was lowercase, and is now lambda"):
        rl_launch.train(longer, rewards=[lambda response: 1])

    async def cell():
        with torch.no_grad():
            return rl_launch.train(longer, rewards=settings["rewards"])

    assert_identical_runs(FinishedRun(asyncio.run(cell()), project.folder / "model"), train())


def test_an_interrupt_saves_and_the_process_is_left_as_it_was(settings, tmp_path, monkeypatch):
    (tmp_path / "rude.py").write_text(
        "import logging, signal\n"
        "logging.root.addHandler(logging.NullHandler()), logging.getLogger('other').setLevel(3)\n"
        "signal.signal(signal.SIGUSR1, print)\n"
    )
    fuse, caller = tmp_path / "fuse", os.getpid()
    fuse.touch()

    def interrupting(response):
        if fuse.exists():
            fuse.unlink()
            os.kill(caller, signal.SIGINT)
        return len(response) * int(os.environ["FLAVOUR"])

    settings["model"]["imports"] = [tmp_path / "rude.py"]
    settings["cluster"] |= {"env": {"FLAVOUR": 2}, "threads": torch.get_num_threads() + 1}
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)  # which an earlier run in this process has set
    hub_logging.enable_progress_bar()
    before = process_state()
    with pytest.raises(KeyboardInterrupt, match="after step 1"):
        rl_launch.train(settings, rewards=[interrupting, lambda response: 1, lambda response: 2])
    assert process_state() == before
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-1"]
    sample = FinishedRun(tmp_path / "run", tmp_path).samples()[0]
    assert sample["rewards"] == {"interrupting": 2 * len(sample["response"]), "lambda": 1, "lambda_2": 2}


def test_a_second_interrupt_raises_rather_than_ends_the_process():
    with pytest.raises(Stopped), catching_signals(embedded=True) as stop, stop.deferred():
        signal.raise_signal(signal.SIGINT)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        signal.raise_signal(signal.SIGINT)


def test_a_path_is_read_as_the_command_reads_it_and_an_edited_loss_is_read_again(settings, project, tmp_path):
    text = f"model: {{path: {project.folder / 'model'}}}\ndata: {{train: missing.jsonl}}\n"
    (tmp_path / "mine.yaml").write_text(text + "algorithm: {loss: {path: loss.py, function: loss}}")
    for source, message in (
        ("def loss(only): ...", "loss must take"),
        ("def loss(new, old, advantages): ...", str(tmp_path / "missing.jsonl")),
    ):
        (tmp_path / "loss.py").write_text(source)
        with pytest.raises(InputError, match=message):
            rl_launch.train(tmp_path / "mine.yaml", rewards=settings["rewards"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trainer": {"lrr": 1}}, r"Did you mean trainer\.lr\?"),
        ({"run": {"steps": 0}}, r"run\.steps: should be greater"),
        ({"rewards": len}, "rewards: should be a valid list"),
        ({"rewards": ["math"]}, r"rewards\.0: should be a mapping"),
        ({"rewards": [{"name": "math"}, threading.Lock().locked]}, r"rewards\.1: locked cannot be sent"),
        ({"rewards": [{"function": len, "kwargs": {"judge": object()}}]}, r"rewards\.0\.kwargs: .*plain"),
    ],
)
def test_bad_input_names_its_key_before_anything_is_written(change, message, settings, tmp_path):
    with pytest.raises(InputError, match=message):
        rl_launch.train(settings | change)
    assert not (tmp_path / "run").exists()


def test_what_is_no_config_and_a_second_run_at_once_are_refused(settings):
    with pytest.raises(InputError, match="a Config, a mapping or a file's path, but this is 3"):
        rl_launch.train(3)
    with preserve_process_state({}), pytest.raises(InputError, match="training already"):
        rl_launch.train(settings)


def test_rows_from_memory_train_and_resume_as_their_files_do(settings, project, train):
    rows, held_out = (
        [json.loads(line) for line in (project.folder / f"{name}.jsonl").read_text().splitlines()]
        for name in ("train", "test")
    )
    settings["run"]["steps"] = 1
    del settings["data"]["train"]
    stopper = rl_launch.EarlyStopping(patience=9)
    folder = rl_launch.train(settings | {"callbacks": [stopper]}, train_dataset=rows, eval_dataset=held_out)
    assert stopper.state_dict()["last_step"] == 1

    longer = rl_launch.load_config(folder / "config.yaml", ["run.steps=3"])
    again = {"rewards": settings["rewards"], "eval_dataset": held_out}
    with pytest.raises(InputError, match="holds a different run"):
        rl_launch.train(longer, train_dataset=rows[::-1], **again)
    with pytest.raises(InputError, match="train_dataset should be a datasets"):
        rl_launch.train(longer, train_dataset="train.jsonl", **again)
    rl_launch.train(longer, train_dataset=rows, **again)
    found, expected = FinishedRun(folder, project.folder / "model"), train("data.eval=test.jsonl")
    assert [s | {"data_source": "train"} for s in found.samples()] == expected.samples()
    assert found.series("eval/reward")[-1] == expected.series("eval/reward")[-1]
