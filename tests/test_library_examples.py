"""The two examples of docs/extending.md."""

import ast
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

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


def test_the_outside_package_installs_adds_its_backend_and_passes_its_tests(tmp_path):
    package, site = shutil.copytree(EXAMPLES / "sampler_plugin", tmp_path / "package"), tmp_path / "site"

    def python(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(site), "PYTEST_ADDOPTS": ""}
        done = subprocess.run(
            [sys.executable, "-m", *arguments], cwd=package, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check")
    python("pip", "install", *offline, "--target", site, ".")
    shutil.rmtree(package / "src")
    assert "Samples in one pass through the model." in python("rl_launch", "schema")
    report = python("pytest", "-v", "--basetemp", tmp_path / "temporary")
    assert "TestContract::test_greedy_takes_the_likeliest_token PASSED" in report
    assert "skipped" not in report
