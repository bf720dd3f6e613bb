"""The examples of docs/extending.md."""

import ast
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from rl_core.builtin.trainer import TransformersTrainer
from rl_core.records import Column
from rl_launch.callbacks import LoopCallback
from rl_launch.testing import FinishedRun, TinyProject, assert_same_run

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_own_loop_is_short_uses_only_dock_and_losses_and_learns(capsys):
    source = (EXAMPLES / "own_loop.py").read_text()
    imported = {node.module for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)}
    assert len(source.splitlines()) < 80
    assert imported == {"torch", "rl_core.algorithms", "rl_core.dock", "rl_core.records"}
    dock = runpy.run_path(str(EXAMPLES / "own_loop.py"))["dock"]
    rewards = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    assert rewards[0] < 0.2  # a guess is right one time in ten
    assert fmean(rewards[-5:]) > 0.9
    assert len(dock) == 0


def installed(example, folder):
    """Install a copy of the example. Returns a function that runs a module where it is installed."""
    package, site = shutil.copytree(EXAMPLES / example, folder / "package"), folder / "site"

    def python(*arguments):
        path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": path, "PYTEST_ADDOPTS": ""}
        done = subprocess.run(
            [sys.executable, "-m", *arguments], cwd=package, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check")
    python("pip", "install", *offline, "--target", site, ".")
    return python


def test_the_outside_algorithm_is_short_and_trains_as_in_transformers_inline_and_on_two_workers(
    tmp_path, monkeypatch
):
    assert len((EXAMPLES / "algorithm_plugin/rejection_sampling.py").read_text().splitlines()) < 80
    python, project = installed("algorithm_plugin", tmp_path), TinyProject(tmp_path)
    (tmp_path / "package/rejection_sampling.py").unlink()
    settings = ("algorithm={name: rft, keep: 2}", "rollout={stop_ids: [], temperature: 1}", "run.steps=12")
    python("rl_launch", "train", project.config_file, *settings, "cluster.workers=2", "run.dir=on-ray")
    monkeypatch.syspath_prepend(tmp_path / "site")
    inline = project.train(tmp_path / "inline", *settings, callbacks=[first := FirstUpdate(monkeypatch)])
    assert_same_run(FinishedRun(tmp_path / "package/on-ray", inline.base), inline, tolerance=1e-3)
    rewards = inline.series("reward/mean")
    assert fmean(rewards[-2:]) > fmean(rewards[:2]) + 0.15

    # The first loss is plain transformers' cross-entropy on each group's two best responses.
    model, losses = AutoModelForCausalLM.from_pretrained(inline.base), []
    for members in first.batch.members().values():
        for index in sorted(members, key=lambda index: -first.rewards[first.batch.ids[index]])[:2]:
            prompt, response = (first.batch[name][index] for name in (Column.PROMPT, Column.RESPONSE))
            logits = model(torch.cat([prompt, response])[None]).logits[0, len(prompt) - 1 : -1, :100]
            losses.append(cross_entropy(logits, response, reduction="none"))
    assert inline.series("actor/loss")[0] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


class FirstUpdate(LoopCallback):
    """Keeps the tokens and the rewards of the first step."""

    def __init__(self, monkeypatch):
        def step(trainer, batch, *arguments, step=TransformersTrainer.step, **options):
            vars(self).setdefault("batch", batch)
            return step(trainer, batch, *arguments, **options)

        monkeypatch.setattr(TransformersTrainer, "step", step)

    def on_step_end(self, run, result):
        if result.step == 1:
            self.rewards = [sample.reward for sample in result.training.batch.samples]


def test_the_outside_package_installs_adds_its_backend_and_passes_its_tests(tmp_path):
    python = installed("sampler_plugin", tmp_path)
    shutil.rmtree(tmp_path / "package/src")
    assert "Samples in one pass through the model." in python("rl_launch", "schema")
    report = python("pytest", "-v", "--basetemp", tmp_path / "temporary")
    assert "TestContract::test_greedy_takes_the_likeliest_token PASSED" in report
    assert "skipped" not in report
