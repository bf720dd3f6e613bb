"""A stored LoRA run must go on as it would have, and a stored adapter must load. Never regenerate them."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rl_launch import load_config, train

TESTS = Path(__file__).parent
WEIGHTS = "adapter/adapter_model.safetensors"


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(TESTS / "format_2_lora", tmp_path, dirs_exist_ok=True)
    shutil.copytree(TESTS / "format_1/model", tmp_path / "model")
    for name in ("train.jsonl", "rewards.py"):
        shutil.copy(TESTS / "format_1" / name, tmp_path)
    return tmp_path


def test_the_run_resumes_to_the_adapter_of_the_unbroken_one(folder):
    run = train(load_config(folder / "config.yaml", ["run.steps=4"]))
    assert (
        (run / "metrics.jsonl")
        .read_text()
        .startswith((TESTS / "format_2_lora/run/metrics.jsonl").read_text())
    )
    torch.testing.assert_close(load_file(run / WEIGHTS), load_file(folder / WEIGHTS), rtol=0, atol=1e-5)


def test_the_adapter_loads_whole(folder):
    settings = [
        f"model.lora.path={folder / 'adapter'}",
        f"run.dir={folder / 'next'}",
        "trainer.lr=0",
        "run.steps=1",
    ]
    run = train(load_config(folder / "config.yaml", settings))
    torch.testing.assert_close(load_file(run / WEIGHTS), load_file(folder / WEIGHTS), rtol=0, atol=0)
