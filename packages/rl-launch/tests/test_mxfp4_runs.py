"""Each command takes gpt-oss in MXFP4, and gives what it gives for the dequantised model."""

import json

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from rl_core.testing.mxfp4 import tiny_mxfp4_model
from rl_launch.cli import app


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return [f"model.path={spec.folder}" for spec in tiny_mxfp4_model(tmp_path_factory.mktemp("models"))]


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_it_is_planned_as_expanded(project, paths, tmp_path):
    packed, plain = (
        json.loads(command("plan", project.config_file, path, f"run.dir={tmp_path}", "--json"))
        for path in paths
    )
    assert packed == plain


def test_it_is_evaluated(project, paths, tmp_path):
    files = [tmp_path / "packed.jsonl", tmp_path / "plain.jsonl"]
    for path, file in zip(paths, files, strict=True):
        data = f"data.eval={project.folder / 'test.jsonl'}"
        command("eval", project.config_file, path, data, f"run.dir={tmp_path / 'run'}", "--responses", file)
    packed, plain = ([json.loads(line)["response"] for line in f.read_text().splitlines()] for f in files)
    assert packed == plain
    assert any(plain)


def test_an_adapter_trains_on_it_and_is_exported(train, paths, tmp_path):
    packed, plain = (train(path, "model.lora={rank: 4}", "run.steps=2") for path in paths)
    command("export", packed.folder, "--to", tmp_path / "export")
    assert plain.weight_changes()
    for folder in (packed.folder / "model", tmp_path / "export"):
        assert "quantization_config" not in json.loads((folder / "config.json").read_text())
        found, expected = (load_file(f / "model.safetensors") for f in (folder, plain.folder / "model"))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
