"""Exported folders, as plain transformers sees them."""

import json
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl_core.errors import InputError
from rl_core.testing import run_ranks, tiny_model, tiny_tokenizer
from rl_core.weights import ShardFiles, export_model, write_shards
from rl_core.weights.coordinates import Coordinates

CPU = torch.device("cpu")


def trained(folder, family="llama", **fields):
    """A saved model's spec, and that model with every weight changed since."""
    spec = tiny_model(folder, family, **fields)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for parameter in model.parameters():
        parameter.mul_(1.5)
    return spec, model


def shards_of(model, rank=0, ranks=1):
    """Matrices are cut by rows, and every rank has all the vectors."""
    coordinates, state, shards = Coordinates(model), model.state_dict(), []
    for name in coordinates.names:
        tensor = state[name]
        first, end = (len(tensor) * edge // ranks for edge in (rank, rank + 1))
        part = (tensor[first:end], first) if tensor.ndim > 1 else (tensor, 0)
        shards += coordinates.shards(name, *part)
    return shards


def assert_loads_as(folder, model):
    loaded, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    tokens = torch.arange(4, 20)[None]
    torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)
    return loaded


@pytest.mark.parametrize(
    ("family", "tied", "ranks", "file_bytes"),
    [
        ("llama", False, 1, 2**20),
        ("llama", True, 2, 2**20),
        ("qwen3_moe", True, 3, 20_000),
        ("deepseek_v3", False, 3, 20_000),
    ],
)
def test_an_export_loads_in_plain_transformers(tmp_path, family, tied, ranks, file_bytes):
    spec, model = trained(tmp_path / "base", family, tie_word_embeddings=tied)
    folder = tmp_path / "out"

    def work():
        shards = shards_of(model, dist.get_rank(), ranks)
        export_model(folder, shards, spec, tiny_tokenizer(), CPU, file_bytes=file_bytes)
        assert (folder / "config.json").is_file()

    run_ranks(ranks, work)
    loaded = assert_loads_as(folder, model)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    files = [load_file(path) for path in folder.glob("*.safetensors")]
    assert (len(files) > 1) == (file_bytes == 20_000)
    assert all(sum(tensor.nbytes for tensor in file.values()) <= file_bytes for file in files)
    stored = load_file(spec.folder / "model.safetensors")
    assert sorted(name for file in files for name in file) == sorted(stored)


def test_the_comparison_notices_a_shard_in_the_wrong_place(tmp_path):
    spec, model = trained(tmp_path / "base")
    first, second = shards_of(model, 0, 2), shards_of(model, 1, 2)
    at = next(at for at, shard in enumerate(first) if "q_proj" in shard.region.name)
    first[at] = replace(first[at], tensor=second[at].tensor)
    export_model(tmp_path / "out", first + second, spec, tiny_tokenizer(), CPU)
    with pytest.raises(AssertionError, match="q_proj"):
        assert_loads_as(tmp_path / "out", model)


def test_written_shards_export_without_a_model_and_replace_an_earlier_export(tmp_path):
    spec, model = trained(tmp_path / "base")
    run_ranks(2, lambda: write_shards(tmp_path / "saved", shards_of(model, dist.get_rank(), 2)))
    export_model(tmp_path / "out", ShardFiles(spec.folder).shards(), spec, tiny_tokenizer(), CPU)
    saved = ShardFiles(tmp_path / "saved").shards()
    export_model(tmp_path / "out", saved, spec, tiny_tokenizer(), CPU, file_bytes=20_000)
    assert_loads_as(tmp_path / "out", model)


def test_the_folder_describes_the_weights_that_it_holds(tmp_path):
    spec, model = trained(tmp_path / "base")
    config = json.loads((spec.folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8"}
    (spec.folder / "config.json").write_text(json.dumps(config))
    (spec.folder / "generation_config.json").write_text('{"eos_token_id": [2, 9]}')
    spec = replace(spec, overrides={"max_position_embeddings": 77})
    export_model(tmp_path / "out", shards_of(model.bfloat16()), spec, tiny_tokenizer(), CPU)

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (loaded.dtype, loaded.config.max_position_embeddings) == (torch.bfloat16, 77)
    assert not hasattr(loaded.config, "quantization_config")
    assert loaded.generation_config.eos_token_id == [2, 9]
    chat = [{"role": "user", "content": "hi"}]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<s>u:hi\n"


def test_a_refused_export_leaves_the_folder_as_it_was(tmp_path):
    spec, model = trained(tmp_path / "base")
    with pytest.raises(InputError, match="the folder that the model was loaded from"):
        export_model(spec.folder, shards_of(model), spec, tiny_tokenizer(), CPU)
    export_model(tmp_path / "out", shards_of(model), spec, tiny_tokenizer(), CPU)
    with pytest.raises(ValueError, match="no rank holds"):
        export_model(tmp_path / "out", shards_of(model, 0, 2), spec, tiny_tokenizer(), CPU)
    assert_loads_as(tmp_path / "out", model)
