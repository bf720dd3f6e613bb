"""Each recipe's model has its published size, and its plan fits the devices that it names."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from typer.testing import CliRunner

from rl_launch import load_config
from rl_launch.cli import app
from rl_launch.config import Role
from rl_launch.tools.plan.plan import make_plan

ROOT = Path(__file__).parent.parent
RECIPES = {path.stem: path for path in sorted(ROOT.glob("examples/recipes/*.yaml"))}
# The elements of each published checkpoint, with the routers' biases. Layers for multi-token prediction
# and the scales of FP8 and MXFP4 weights are left out.
PUBLISHED = {
    "Qwen/Qwen2.5-7B-Instruct": 7_615_616_512,
    "Qwen/Qwen2.5-32B-Instruct": 32_763_876_352,
    "Qwen/Qwen3-8B": 8_190_735_360,
    "Qwen/Qwen3-30B-A3B": 30_532_122_624,
    "deepseek-ai/DeepSeek-V3": 671_026_419_200,
    "Qwen/Qwen2.5-VL-3B-Instruct": 3_754_622_976,
    "Qwen/Qwen2.5-VL-7B-Instruct": 8_292_166_656,
    "mistralai/Mistral-7B-Instruct-v0.3": 7_248_023_552,
    "google/gemma-3-12b-it": 12_187_325_040,
    "openai/gpt-oss-20b": 20_914_757_184,
    "zai-org/GLM-4.5-Air": 106_852_251_264,
    "Qwen/Qwen3-VL-8B-Instruct": 8_767_123_696,
    "Qwen/Qwen3-VL-30B-A3B-Instruct": 31_070_754_032,
    "Qwen/Qwen3.5-9B": 9_409_813_744,
    "Qwen/Qwen3.5-35B-A3B": 35_107_181_936,
}


def dimensions(model):
    return ROOT / "examples/recipes/dimensions" / model.partition("/")[2]


def offline(recipe):
    return f"model.path={dimensions(load_config(RECIPES[recipe]).model.path)}"


def test_every_model_has_a_recipe():
    assert {load_config(path).model.path for path in RECIPES.values()} == PUBLISHED.keys()


@pytest.mark.parametrize("model", PUBLISHED)
def test_a_model_builds_with_its_published_parameter_count(model):
    config = transformers.AutoConfig.from_pretrained(dimensions(model))
    with torch.device("meta"):
        built = getattr(transformers, config.architectures[0])(config)
    tensors = {id(tensor): tensor for tensor in built.state_dict(keep_vars=True).values()}
    assert sum(tensor.numel() for tensor in tensors.values()) == PUBLISHED[model]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_fits_its_devices(recipe):
    named, plan = load_config(RECIPES[recipe]), make_plan(load_config(RECIPES[recipe], [offline(recipe)]))
    assert (plan.fits, list(plan.notes())) == (True, [])
    assert plan.peak_bytes < 0.9 * named.cluster.device_memory_gib * 2**30
    assert plan.parameters(Role.ACTOR) == PUBLISHED[named.model.path]
    assert "planned, not run" in RECIPES[recipe].read_text()

    # The manual's table gives each one's peaks.
    peaks = [plan.peak_bytes, max(phase.host_bytes for phase in plan.phases)]
    row = next(line for line in (ROOT / "docs/planning.md").read_text().splitlines() if f"[{recipe}]" in line)
    assert row.endswith(" | ".join(f"{size / 2**30:,.0f}" for size in peaks) + " |")


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("qwen2.5-32b-ppo", ["trainer.tensor_parallel=1", "rollout.tensor_parallel=1"]),
        ("qwen3-30b-a3b-dapo", ["trainer.expert_parallel=1", "rollout.memory_fraction=0.1"]),
    ],
)
def test_when_neither_backend_fits_both_are_changed(recipe, changes):
    def plan(*further):
        arguments = ["plan", str(RECIPES[recipe]), offline(recipe), *changes, *further, "--json"]
        return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)

    found = plan()
    assert (found["fits"], len(found["suggestions"])) == (False, 3)
    overrides = found["suggestions"][0]["overrides"]
    assert {override.partition(".")[0] for override in overrides} == {"trainer", "rollout"}
    assert make_plan(load_config(RECIPES[recipe], [offline(recipe), *changes, *overrides])).fits


def test_a_model_of_1_5b_trains_in_full_on_24_gb_with_its_optimiser_on_the_host(tmp_path):
    config = json.loads((dimensions("Qwen/Qwen2.5-7B-Instruct") / "config.json").read_text())
    config |= {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12}
    config |= {"num_key_value_heads": 2, "vocab_size": 151936, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    card = "cluster={device: cuda, device_memory_gib: 22}"
    settings = [str(ROOT / "examples/quickstart.yaml"), f"model.path={tmp_path}", card]
    settings += ["trainer.micro_batch_tokens=2048", "rollout.max_new_tokens=1024", "run.prompts_per_step=64"]
    found = json.loads(CliRunner().invoke(app, ["plan", *settings, "--json"], catch_exceptions=False).stdout)
    assert (found["roles"]["actor"]["parameter_count"], found["fits"]) == (1_543_714_304, False)
    assert found["suggestions"][0]["overrides"] == ["trainer.optimizer_on_host=true"]
    plan = make_plan(load_config(settings[0], [*settings[1:], "trainer.optimizer_on_host=true"]))
    host = max(phase.host_bytes for phase in plan.phases)
    assert plan.fits and f"about {host / 2**30:.0f} GiB on the host" in (ROOT / "docs/gpu.md").read_text()
