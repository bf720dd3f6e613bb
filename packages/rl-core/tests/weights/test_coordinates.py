"""Coordinates against what `save_pretrained` really writes."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.core_model_loading import Interleave, Transpose, WeightConverter

from rl_core.errors import InputError
from rl_core.records import Region, Shard
from rl_core.testing import tiny_model
from rl_core.weights import ShardFiles, copy_overlap
from rl_core.weights.coordinates import Coordinates

CASES = [
    ("llama", "lm", {"tie_word_embeddings": False}),
    ("llama", "lm", {"tie_word_embeddings": True}),
    ("qwen2", "lm", {}),
    ("qwen3", "lm", {}),
    ("qwen3_moe", "lm", {}),
    ("deepseek_v3", "lm", {}),
    ("mixtral", "lm", {"num_local_experts": 4}),
    ("gpt2", "lm", {}),
    ("gpt_neox", "lm", {"tie_word_embeddings": False}),
    ("gpt_neox", "lm", {"tie_word_embeddings": True}),
    ("gemma2", "lm", {}),
    ("llama", "score", {"tie_word_embeddings": True}),
    ("qwen3_moe", "score", {}),
    ("gpt2", "score", {}),
]


def row_shards(coordinates, state, ranks):
    """Every rank's shards when each entry is cut along its first axis as FSDP2 cuts it."""
    for name in coordinates.names:
        rows = -(-len(state[name]) // ranks)
        for rank in range(ranks):
            yield from coordinates.shards(name, state[name][rank * rows : (rank + 1) * rows], rank * rows)


def assert_equal_to_saved(shards, folder):
    saved = load_file(folder / "model.safetensors")
    built = {name: torch.full_like(tensor, torch.nan) for name, tensor in saved.items()}
    copied = 0
    for shard in shards:
        tensor = built[shard.region.name]
        copied += copy_overlap(
            shard, Shard(Region.whole(shard.region.name, tensor.shape, tensor.dtype), tensor)
        )
    assert copied == sum(tensor.numel() for tensor in saved.values())
    torch.testing.assert_close(built, saved, rtol=0, atol=0)


@pytest.mark.parametrize(("family", "head", "fields"), CASES)
def test_shards_are_the_saved_tensors_and_writing_to_them_loads_the_model(tmp_path, family, head, fields):
    spec = tiny_model(tmp_path, family, head=head, **fields)
    auto = AutoModelForCausalLM if head == "lm" else AutoModelForSequenceClassification
    loaded = auto.from_pretrained(tmp_path)
    state = loaded.state_dict()
    with torch.device("meta"):
        empty = auto.from_config(spec.hf_config())
    for coordinates in (Coordinates(empty), Coordinates(loaded)):
        for ranks in (1, 3, 7):
            assert_equal_to_saved(row_shards(coordinates, state, ranks), tmp_path)

    coordinates, files = Coordinates(empty), ShardFiles(tmp_path)
    filled = {name: torch.full_like(state[name], torch.nan) for name in coordinates.names}
    for shard in row_shards(coordinates, filled, 3):
        files.read_into(shard)
    torch.testing.assert_close(filled, {name: state[name] for name in filled}, rtol=0, atol=0)


def test_entries_that_are_stored_as_one_tensor_are_boxes_of_it(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModel.from_config(AutoConfig.for_model("nomic_bert", vocab_size=11, **sizes))
    model.save_pretrained(tmp_path)
    shards = list(row_shards(Coordinates(model), model.state_dict(), 3))
    assert any("Wqkv" in shard.region.name for shard in shards)
    assert_equal_to_saved(shards, tmp_path)


@pytest.fixture
def llama(tmp_path):
    return AutoModelForCausalLM.from_config(tiny_model(tmp_path).hf_config())


def test_a_weight_that_is_stored_transposed_is_split_by_columns(llama, tmp_path):
    llama._weight_conversions = [WeightConverter("up.weight", "up_proj.weight", [Transpose()])]
    llama.save_pretrained(tmp_path)
    shards = list(row_shards(Coordinates(llama), llama.state_dict(), 2))
    assert [s.region.offset for s in shards if s.region.name.endswith("0.mlp.up.weight")] == [(0, 0), (0, 32)]
    assert_equal_to_saved(shards, tmp_path)


def test_a_weight_that_is_stored_reordered_is_refused(llama):
    llama._weight_conversions = [WeightConverter("up.weight", "up_proj.weight", [Interleave()])]
    with pytest.raises(InputError, match=r"LlamaForCausalLM is not supported.*mlp\.up\.weight"):
        Coordinates(llama)


def test_shards_of_a_parameter_are_writable_and_have_its_dtype(llama):
    weight = torch.nn.Parameter(torch.zeros(32, dtype=torch.bfloat16))
    (shard,) = Coordinates(llama).shards("model.norm.weight", weight)
    shard.tensor.fill_(2)
    assert shard.region == Region.whole("model.norm.weight", (32,), torch.bfloat16)
    assert weight.eq(2).all()


@pytest.mark.parametrize(
    ("tensor", "first_row"), [(torch.zeros(4, 31), 0), (torch.zeros(4, 32), 98), (torch.zeros(32, 4).T, 0)]
)
def test_a_tensor_that_is_not_rows_of_the_entry_is_refused(llama, tensor, first_row):
    with pytest.raises(ValueError, match=r"lm_head\.weight"):
        Coordinates(llama).shards("lm_head.weight", tensor, first_row)
