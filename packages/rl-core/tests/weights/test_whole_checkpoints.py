"""All of a checkpoint is read, and no trained weight ever comes from the base model in its place."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rl_core import InputError
from rl_core.builtin import TransformersRolloutConfig, TransformersTrainerConfig
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.records import Column, Region, Shard
from rl_core.testing import run_ranks, tiny_model
from rl_core.testing.oracle import assemble, assert_agree
from rl_core.testing.training import ProbeLoss, random_batch
from rl_core.weights import ShardFiles, write_shards
from rl_core.weights.checkpoint_weights import CheckpointWeights
from rl_core.weights.shard_files import bare_name

NORM = "model.norm.weight"


def trained(spec, folder):
    trainer = TransformersTrainerConfig().build(spec, Device())
    trainer.step(random_batch((2,)), ProbeLoss(), lr=0.05)
    trainer.save(folder)
    return trainer, ShardFiles(folder).shards()


def whole(tensors):
    return [Shard(Region.whole(name, own.shape, own.dtype), own) for name, own in tensors.items()]


def read_by_a_sampler(spec, folder):
    weights, engine = CheckpointWeights(spec, ShardFiles(folder)), TransformersRolloutConfig()
    return assemble(weights.buckets(engine.build(spec, Device()).wanted(), torch.device("cpu"), 2**20))


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_version_0_1_on_transformers_5_5_added_a_prefix_that_the_base_model_lacks(tmp_path, family):
    path = tiny_model(base := tmp_path / "base", family).folder / "model.safetensors"
    save_file({bare_name(n): t.clone() for n, t in load_file(path).items()}, path, {"format": "pt"})
    spec = load_model_spec(ModelConfig(path=base, dtype="float32"), Device())[0]
    earlier, shards = trained(spec, tmp_path / "written")
    prefixed = [s.renamed(s.region.name.replace("/model.", "/model.language_model.")) for s in shards]
    write_shards(saved := tmp_path / "saved", prefixed)

    assert_agree(read_by_a_sampler(spec, saved), assemble([earlier.weights()]), 0)
    assert {r.name for r in CheckpointWeights(spec, ShardFiles(saved)).regions()} == load_file(path).keys()
    resumed, batch = TransformersTrainerConfig().build(spec, Device()), random_batch((2,))
    resumed.load(saved)
    assert torch.equal(*(own.forward(batch)[Column.LOGPROBS].values for own in (resumed, earlier)))


def test_version_0_1_saved_each_expert_of_a_stacked_base_model_by_itself(tmp_path):
    path = tiny_model(base := tmp_path / "base", "qwen3_5_moe_text").folder / "model.safetensors"
    stacked = AutoModelForCausalLM.from_pretrained(base).state_dict()
    save_file({name: tensor.clone() for name, tensor in stacked.items()}, path, {"format": "pt"})
    spec = load_model_spec(ModelConfig(path=base, dtype="float32"), Device())[0]
    _, shards = trained(spec, tmp_path / "written")
    expected, separate = assemble([shards]), {}
    for name, tensor in expected.items():
        experts, found, stack = name.partition(".experts.")
        sides = stack.split("_")[:-1]
        for number, matrix in enumerate(tensor if found else ()):
            for side, part in zip(sides, matrix.chunk(len(sides)), strict=True):
                separate[f"{experts}{found}{number}.{side}_proj.weight"] = part
        separate |= {} if found else {name: tensor}
    write_shards(saved := tmp_path / "saved", whole(separate))

    def resume():  # three ranks hold unequal numbers of the four experts
        (resumed := TransformersTrainerConfig().build(spec, Device())).load(saved)
        resumed.save(tmp_path / "again")

    run_ranks(3, resume)
    assert len(separate) > len(expected)
    assert_agree(assemble([ShardFiles(tmp_path / "again").shards()]), expected, 0)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    across = Region(name, (4, 32, 32), (1, 9, 5), (2, 13, 20), torch.float32)  # the gate's rows end at 16
    found = CheckpointWeights(spec, ShardFiles(saved)).read(across, torch.device("cpu")).tensor
    assert torch.equal(found, expected[f"master/{name}"][1:3, 9:22, 5:25])


def test_version_0_1_on_transformers_5_5_gave_a_critic_two_outputs(tmp_path):
    spec, batch = tiny_model(tmp_path / "base", "qwen3_5_text", head="value"), random_batch((2,))
    earlier, resumed = (TransformersTrainerConfig().build(spec, Device(), head="value") for _ in range(2))
    earlier.step(batch, ProbeLoss(), lr=0.05)
    earlier.save(tmp_path / "written")
    expected = assemble([ShardFiles(tmp_path / "written").shards()])
    master, mean, square = (expected[f"{kind}/score.weight"] for kind in ("master", "exp_avg", "exp_avg_sq"))
    rows = {"master": [-master / 2, master / 2], "exp_avg": [-mean, mean], "exp_avg_sq": [square, square]}
    doubled = {f"{kind}/score.weight": torch.cat(both) for kind, both in rows.items()}
    write_shards(tmp_path / "saved", whole(expected | doubled))
    resumed.load(tmp_path / "saved")
    resumed.save(tmp_path / "again")
    assert_agree(assemble([ShardFiles(tmp_path / "again").shards()]), expected, 0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The model has a router's bias, which is never trained."""
    spec = tiny_model(tmp_path_factory.mktemp("base"), "deepseek_v3")
    return spec, *trained(spec, tmp_path_factory.mktemp("saved"))


def test_what_is_never_trained_comes_from_the_base_model(run, tmp_path):
    spec, trainer, shards = run
    write_shards(tmp_path, shards)
    assert not any("correction_bias" in shard.region.name for shard in shards)
    assert_agree(read_by_a_sampler(spec, tmp_path), assemble([trainer.weights()]), 0)


@pytest.mark.parametrize(
    ("names", "evaluating", "resuming"),
    [
        ([], f"differ in {NORM}", f"has no tensor master/{NORM}"),
        (["model.last.weight"], f"lacks the trained weight {NORM}", f"has no tensor master/{NORM}"),
        ([NORM, "model.last.weight"], "differ in model.last.weight", "and this model trains"),
    ],
    ids=["missing", "renamed", "unread"],
)
def test_a_checkpoint_with_other_weights_is_refused(run, tmp_path, names, evaluating, resuming):
    spec, trainer, shards = run
    (norm,) = (shard for shard in shards if shard.region.name == f"master/{NORM}")
    others = [shard for shard in shards if shard is not norm]
    write_shards(tmp_path, [*others, *(norm.renamed(f"master/{name}") for name in names)])
    with pytest.raises(InputError, match=evaluating):
        read_by_a_sampler(spec, tmp_path)
    with pytest.raises(InputError, match=resuming):
        trainer.load(tmp_path)
