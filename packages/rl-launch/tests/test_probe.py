"""The precision probe, and `rl-launch compare`."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from rl_core import InputError
from rl_core.records import Batch, Ragged
from rl_launch.cli import app
from rl_launch.observing.dump import WROTE, ProbeDump
from rl_launch.testing import assert_same_run
from rl_launch.tools.compare import compare

STEPS = ("run.steps=2", "trainer.max_grad_norm=0.01")
PROBED = (*STEPS, "probe={last_step: 2, layers: all, gradients: full}")


@pytest.fixture(scope="module")
def first(project, tmp_path_factory):
    return project.train(tmp_path_factory.mktemp("first"), *PROBED, "run.save_rollouts=true")


def command(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)


def test_the_probe_changes_nothing(first, train):
    assert_same_run(train(*STEPS), first, tolerance=0)


def test_nothing_is_found_between_runs_that_differ_in_micro_batches_and_recomputation(first, train):
    other = train(*PROBED, "trainer={micro_batch_tokens: 20, recompute: full}")
    result = command(first.folder, other.folder, "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["divergences"], found["unmatched"]) == (0, [], [])
    assert found["agreeing"] > 2 * (4 + 2 * 21)  # in each step, 2 layers' sides and 21 weights' gradients
    assert command(first.folder, other.folder, "--rtol=0", "--atol=0").exit_code == 1


@pytest.mark.parametrize(
    ("weight", "place"),
    [
        ("model.embed_tokens.weight", "layers/0/input"),
        ("model.layers.0.self_attn.v_proj.weight", "layers/0/output"),
        ("model.layers.1.mlp.down_proj.weight", "layers/1/output"),
        ("lm_head.weight", "head/logprobs"),
    ],
)
def test_a_change_that_is_planted_in_one_layer_is_found_there(weight, place, first, train, project, tmp_path):
    model = shutil.copytree(project.folder / "model", tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights[weight][:, 3] *= 1.01
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    changed = train(*PROBED, f"model.path={model}", f"run.replay={first.folder}")
    result = command(first.folder, changed.folder)
    assert result.exit_code == 1
    assert f"First divergence: step 1, update-1, {place}: " in result.stdout
    assert command(first.folder, changed.folder, "--rtol=0.5").exit_code == 0


def test_bfloat16_agrees_with_float32_and_a_large_change_is_still_found(first, train, project, tmp_path):
    half = (*PROBED, "run.steps=1", "probe.last_step=1", "model.dtype=bfloat16", f"run.replay={first.folder}")
    assert command(first.folder, train(*half).folder).exit_code == 0
    model = shutil.copytree(project.folder / "model", tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"] *= 2
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert (
        "update-1, layers/1/output: "
        in command(first.folder, train(*half, f"model.path={model}").folder).stdout
    )


def test_a_fault_in_a_backward_pass_shows_first_in_that_layers_gradients(first, train, monkeypatch):
    def load(*arguments, load=AutoModelForCausalLM.from_pretrained, **settings):
        model, report = load(*arguments, **settings)
        model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, out: 2 * out - out.detach())
        return model, report

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", load)
    found = compare(first.folder / "probe/step-000001", train(*PROBED).folder, every=True)
    assert found.divergences[0].tensor == "gradient/model.layers.0.mlp.gate_proj.weight"
    # The fault changes the factor by which all gradients are clipped.
    assert not any("layers.1" in one.tensor or "lm_head" in one.tensor for one in found.divergences)
    assert "step 2, update-1" in found.unmatched


@pytest.mark.parametrize(
    ("override", "place"),
    [
        ("run.seed=1", "generate-1, read/"),
        ("rollout.top_k=3", "generate-1, wrote/response_ids"),
        ("rewards.0.weight=2", "advantages-1, read/reward"),
        ("algorithm.advantage=group_mean", "advantages-1, wrote/advantages"),
    ],
)
def test_another_setting_shows_in_the_first_stage_that_it_touches(override, place, first, train):
    result = command(first.folder, train("run.steps=1", "probe={}", override).folder)
    assert f"First divergence: step 1, {place}" in result.stdout
    assert "In one dump only" in result.stdout


def test_the_dump_holds_the_runs_own_numbers(first):
    def stored(job, name):
        files = map(load_file, first.folder.glob(f"probe/step-000001/{job}/*.safetensors"))
        return {key: values for file in files for key, values in file.items() if key.startswith(name)}

    read = stored("advantages-1", "read/")
    rewards, keys = read["read/reward"], read["read/reward.keys"]
    assert rewards[keys[:, 1].argsort()].tolist() == [s["reward"] for s in first.samples() if s["step"] == 1]
    norms = torch.stack(list(stored("update-1", "gradient_norm/").values()))
    assert norms.norm().item() == pytest.approx(first.series("actor/grad_norm")[0], rel=1e-5)


@pytest.mark.parametrize(
    ("rows", "detail"),
    [
        ([[1, 1e-9], [torch.nan], [2]], None),
        ([[1, 0.01], [torch.nan], [2]], "first sample 0 at position 1: 0 in A, and 0.01 in B"),
        ([[1, 0], [3], [2]], "first sample 1 at position 0: nan in A, and 3 in B"),
        ([[1, 0], [torch.nan], [torch.inf]], "first sample 2"),
        ([[1, 0], [torch.nan], [2, 2]], "only B has sample 2 at position 1"),
        ([[1, 0], [torch.nan]], "only A has sample 2 at position 0"),
    ],
)
def test_one_odd_value_is_found_and_named(rows, detail, tmp_path):
    for name, values in (("a", [[1, 0], [torch.nan], [2]]), ("b", rows)):
        ids = range(len(values))
        batch = Batch(ids, ids, {"x": Ragged.from_lists(values, torch.float32)})
        ProbeDump(tmp_path / name / "step-1/job", 0, 1, False).columns(WROTE, [batch.take(ids[::-1])])
    found = compare(tmp_path / "a", tmp_path / "b").divergences
    assert detail in found[0].detail if detail else not found


def test_dumps_that_cannot_be_compared_give_status_2(first, tmp_path):
    def refusal(*folders):
        result = command(*folders)
        assert result.exit_code == 2
        return result.stderr

    assert "holds no probe dump" in refusal(first.folder, tmp_path / "nowhere")
    assert "no tensor in common" in refusal(*sorted(first.folder.glob("probe/step-*")))
    copy = shutil.copytree(first.folder / "probe", tmp_path / "copy")
    path = next(copy.glob("*/update-1/*.safetensors"))
    path.write_bytes(path.read_bytes()[:-1])
    assert f"{path} is damaged" in refusal(first.folder, copy)


def test_a_resume_replaces_the_dumps_of_the_steps_that_it_does_again(first, train):
    folder = train(*PROBED, "run.save_every=1", "trainer.micro_batch_tokens=20", at="run").folder
    for unsaved in ("checkpoints/step-2", "model"):
        shutil.rmtree(folder / unsaved)
    train(*PROBED, at="run")
    assert not (folder / "kept").exists()
    files = [sorted(p.name for p in run.glob("probe/step-000002/*/*")) for run in (folder, first.folder)]
    assert files[0] == files[1]
    assert not compare(folder, first.folder).divergences


@pytest.mark.skipif(find_spec("msprobe") is not None, reason="msprobe is installed")
def test_msprobe_is_refused_where_it_is_not_installed(train):
    with pytest.raises(InputError, match="pip install mindstudio-probe"):
        train("probe.msprobe={}")


@pytest.mark.skipif(find_spec("msprobe") is None, reason="needs mindstudio-probe")
@pytest.mark.parametrize(("level", "kind"), [("L0", "Module.1.mlp."), ("L1", "Functional.linear.")])
def test_msprobe_dumps_the_forward_and_backward_pass(level, kind, first, project, tmp_path):
    """In a process of its own, since msprobe changes torch for good."""
    start = [sys.executable, "-m", "rl_launch", "train", project.config_file, f"run.dir={tmp_path}"]
    subprocess.run([*start, *PROBED, f"probe.msprobe.level={level}"], check=True)
    for step in (1, 2):
        path = tmp_path / f"probe/step-{step:06}/update-1/msprobe-1/step{step}/rank0/dump.json"
        names = [name for name in json.loads(path.read_text())["data"] if name.startswith(kind)]
        assert {"forward", "backward"} <= {part for name in names for part in name.split(".")}
    assert not compare(tmp_path, first.folder).divergences
