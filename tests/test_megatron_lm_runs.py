"""A Megatron-LM checkpoint is the base model of every role and tool."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

from rl_core import InputError
from rl_core.testing import run_ranks
from rl_launch import launch
from rl_launch.cli import app
from rl_launch.config import load_config
from rl_launch.run.export import export
from rl_launch.testing import FinishedRun, TinyProject, assert_same_run
from rl_launch.tools.convert import convert
from rl_megatron.devices import prepare

WRITER = Path(__file__).parents[1] / "packages/rl-megatron/tests/megatron_lm_writer.py"
PPO = ["algorithm={name: ppo, kl_coef: 0.1}", "run.steps=2"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """`model/` is the checkpoint's config, with other weights. `same/` is an export of its own."""
    prepare("cpu")
    writer = SimpleNamespace(**runpy.run_path(str(WRITER)))
    project = TinyProject(folder := tmp_path_factory.mktemp("project"), "qwen2")
    config = AutoConfig.from_pretrained(folder / "model")
    logprobs = run_ranks(2, lambda: writer.write(folder, config, tensor_model_parallel_size=2))[0]
    given = [f"model.path={folder / 'torch_dist'}", f"model.megatron_hf_config={folder / 'model'}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        project.train(folder / "still", *given, "trainer.lr=0", "run.steps=1")
        same = shutil.copytree(folder / "still/model", folder / "same")
        with torch.no_grad():
            found = AutoModelForCausalLM.from_pretrained(same)(writer.TOKENS).logits.log_softmax(-1)
        torch.testing.assert_close(found, logprobs, rtol=0, atol=2e-5)
        yield SimpleNamespace(project=project, folder=folder, given=given, same=same)


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_ppo_resumes_evaluates_and_exports_as_from_a_hugging_face_folder(saved, tmp_path):
    settings = [*PPO, f"data.eval={saved.folder / 'test.jsonl'}"]
    expected = saved.project.train(tmp_path / "plain", f"model.path={saved.same}", *settings)
    saved.project.train(run := tmp_path / "run", *saved.given, *settings, "run.steps=1")
    shutil.rmtree(saved.folder / "cache")  # as on another machine, which here has the other format too
    saved.project.train(run, *saved.given, *settings, f"model.path={saved.folder / 'torch'}")
    assert_same_run(FinishedRun(run, saved.same), expected, 0)

    def scores(folder, *options):
        found = json.loads(command("eval", folder, "--json", *options))
        return {key: value for key, value in found.items() if key.startswith("eval/")}

    assert scores(run, "--checkpoint=base") == scores(expected.folder, "--checkpoint=base") != {}
    export(run, tmp_path / "export")
    exported, final = (load_file(at / "model.safetensors") for at in (tmp_path / "export", run / "model"))
    torch.testing.assert_close(exported, final, rtol=0, atol=0)
    with pytest.raises(InputError, match="the content of model"):
        saved.project.train(
            run, *saved.given, *settings, "run.steps=3", f"model.path={saved.folder / 'model'}"
        )


def test_lora_on_megatron_and_vllm_has_it_as_the_frozen_base(saved, tmp_path):
    settings = ["model.lora.rank=4", "trainer.backend=megatron", "rollout.backend=vllm", "run.steps=2"]
    run_ranks(1, lambda: saved.project.train(tmp_path, *saved.given, *settings))
    run = FinishedRun(tmp_path, saved.same)
    assert max(run.series("rollout/logprob_gap")) < 1e-3
    changes = run.weight_changes()
    assert changes and all(name.endswith("_proj.weight") for name in changes)


def test_check_and_plan_convert_nothing_and_take_each_roles_own_checkpoint(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = [
        *saved.given,
        *PPO,
        f"reference.model.path={saved.folder / 'torch'}",
        f"run.dir={tmp_path}/run",
    ]
    for tool in ("check", "plan"):
        command(tool, saved.project.config_file, *settings)
    assert not (tmp_path / "dockrl/megatron-lm").exists()


def test_a_converted_config_starts_from_load(saved, tmp_path):
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "1?", "chosen": "yes", "rejected": "no"}\n' * 2)
    settings = {
        "stage": "dpo",
        "load": str(saved.folder / "torch"),
        "data_path": "pairs.jsonl",
        "bf16": False,
    }
    settings |= {"tokenizer_name_or_path": str(saved.folder / "model"), "seq_length": 64, "lr": 0.0}
    settings |= {"train_iters": 1, "global_batch_size": 2}
    (tmp_path / "theirs.yaml").write_text(json.dumps({"megatron_training": settings}))
    (tmp_path / "ours.yaml").write_text(convert(tmp_path / "theirs.yaml").text("theirs.yaml"))
    config = load_config(tmp_path / "ours.yaml", [f"run.dir={tmp_path / 'run'}", "cluster.device=cpu"])
    (run,) = run_ranks(1, lambda: launch.train(config))
    assert not any(change.any() for change in FinishedRun(run, saved.same).weight_changes().values())


def test_a_run_branches_and_is_exported_once_its_checkpoint_is_gone(saved, tmp_path):
    copy = shutil.copytree(saved.folder / "torch", tmp_path / "checkpoint")
    given = [*saved.given, f"model.path={copy}", "run.steps=1"]
    parent = saved.project.train(tmp_path / "parent", *given).folder
    adapted = [f"run.start_from={parent}", "model.lora.rank=4", "trainer.lr=0"]
    branch = saved.project.train(tmp_path / "branch", *given, *adapted).folder
    shutil.rmtree(copy)
    export(parent, tmp_path / "export")
    final = load_file(parent / "model/model.safetensors")
    for folder in (branch / "model", tmp_path / "export"):
        torch.testing.assert_close(load_file(folder / "model.safetensors"), final, rtol=0, atol=0)
