"""An export keeps the base model's files and tensors, for readers other than today's transformers."""

import json
import re
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from rl_core.builtin.config import TransformersTrainerConfig
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.lora import adapter_of
from rl_core.media import NoMedia
from rl_core.model import load_model_spec
from rl_core.records import Column
from rl_core.testing import tiny_model, tiny_tokenizer
from rl_core.testing.lora import with_lora, with_trained_adapter, written_by_peft
from rl_core.testing.models import use_old_spelling
from rl_core.testing.training import ProbeLoss, random_batch
from rl_core.weights import ShardFiles, export_model, write_shards
from rl_core.weights.checkpoint_weights import CheckpointWeights
from rl_core.weights.export import export_checkpoint

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"type": "linear", "factor": 2.0}


def read(path):
    return json.loads(path.read_text())


def change(path, **fields):
    path.write_text(json.dumps(read(path) | fields))


def load(folder, dtype="float32", **overrides):
    return load_model_spec(ModelConfig(path=str(folder), dtype=dtype, overrides=overrides), Device())


def exported(base, dtype="float32", **overrides):
    spec, tokenizer = load(base, dtype, **overrides)
    weights = TransformersTrainerConfig().build(spec, Device(), frozen=True).weights()
    export_model(out := base.with_name("out"), weights, spec, tokenizer, torch.device("cpu"))
    return out


@pytest.mark.parametrize(
    ("overrides", "changed"),
    [
        ({}, {}),
        ({"rope_theta": 5e4}, {"rope_theta": 5e4}),
        ({"rope_scaling": LINEAR}, {"rope_scaling": LINEAR}),
        ({"rope_scaling": None}, {"rope_scaling": None}),
        ({"rope_parameters": {"factor": 8.0}}, {"rope_scaling": {**YARN, "factor": 8.0}}),
        ({"max_position_embeddings": 77}, {"max_position_embeddings": 77}),
    ],
    ids=str,
)
def test_the_config_keeps_the_spelling_of_transformers_4(tmp_path, overrides, changed):
    base = tiny_model(tmp_path / "base", "qwen2", rope_parameters={**YARN, "rope_theta": 1e6}).folder
    use_old_spelling(base)
    out, before = exported(base, "bfloat16", **overrides), read(base / "config.json")
    assert before["rope_theta"] == 1e6 and "rope_parameters" not in before
    assert read(out / "config.json") == {**before, **changed, "torch_dtype": "bfloat16"}
    trained = load(base, **overrides)[0].hf_config()
    assert AutoConfig.from_pretrained(out).rope_parameters == trained.rope_parameters


def test_an_override_that_the_old_spelling_cannot_express_still_takes_effect(tmp_path):
    base = tiny_model(tmp_path / "base", "gpt_neox").folder
    use_old_spelling(base)
    change(base / "config.json", rotary_emb_base=500)  # this family's name for it
    assert AutoConfig.from_pretrained(exported(base, rope_theta=700.0)).rope_parameters["rope_theta"] == 700


def test_the_tokenizer_s_files_are_the_base_model_s(tmp_path):
    """transformers 5 would name a class that transformers 4 does not have."""
    base = tiny_model(tmp_path / "base").folder
    template = (base / "chat_template.jinja").read_text()
    (base / "chat_template.jinja").unlink()
    change(base / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", chat_template=template)
    (base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    kept = [
        {p.name: p.read_bytes() for p in f.glob("*.json") if p.name != "config.json"}
        for f in (base, exported(base))
    ]
    assert kept[0] == kept[1]


@pytest.mark.parametrize("has_file", [True, False])
def test_the_generation_config_stops_where_the_run_stopped(tmp_path, has_file):
    base = tiny_model(tmp_path / "base", eos_token_id=9).folder  # and the tokenizer's is 2
    if not has_file:
        (base / "generation_config.json").unlink()
    for overrides, expected in [({}, [9, 2]), ({"eos_token_id": 7}, [2, 7])]:
        found = GenerationConfig.from_pretrained(exported(base, **overrides))
        assert (sorted(found.eos_token_id), found.bos_token_id) == (sorted(expected), 1)


_TEXT = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
WITH_TOWER = {
    "qwen3_5": {
        "tie_word_embeddings": True,
        "text_config": _TEXT
        | {"layer_types": ["linear_attention", "full_attention"], "tie_word_embeddings": True}
        | {
            f"linear_{key}": 4
            for key in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")
        },
        "vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
    "qwen3_vl_moe": {
        "text_config": _TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
        "vision_config": _TOWER
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]},
    },
    "gemma3": {
        "text_config": _TEXT,
        "vision_config": _TOWER
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "llama4": {
        "text_config": _TEXT | {"intermediate_size_mlp": 32, "num_local_experts": 2},
        "vision_config": _TOWER
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
        | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
    },
}


def with_tower(folder, family):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **WITH_TOWER[family])
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def assert_gives_logprobs(auto, folder, trainer, batch):
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    prompt, response = batch[Column.PROMPT][0], batch[Column.RESPONSE][0]
    logits = model(torch.cat([prompt, response])[None]).logits[0, len(prompt) - 1 : -1, :100]
    expected = logits.log_softmax(1).gather(1, response[:, None])[:, 0]
    torch.testing.assert_close(trainer.forward(batch)[Column.LOGPROBS][0], expected)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "llama4"])
def test_an_adapter_of_the_language_part_is_named_for_the_whole_model(tmp_path, family):
    """That is the class which TRL and vLLM build. What peft wrote on either class loads."""
    with_tower(base := tmp_path / "base", family)
    ids, (spec, tokenizer) = torch.arange(4, 30)[None], load(base)
    adapted = with_trained_adapter(tmp_path / "ours", spec)
    (tmp_path / "merged").mkdir()
    export_checkpoint(tmp_path / "merged", CheckpointWeights(adapted), adapted, tokenizer)
    whole = AutoModelForImageTextToText.from_pretrained
    merged = whole(tmp_path / "merged")(ids).logits
    found = peft.PeftModel.from_pretrained(whole(base), tmp_path / "ours")(ids).logits
    torch.testing.assert_close(found, merged, rtol=0, atol=1e-4)
    assert (merged - whole(base)(ids).logits).abs().max() > 0.01
    for name, model in (("whole", whole(base)), ("part", AutoModelForCausalLM.from_pretrained(base))):
        path = written_by_peft(tmp_path / name, model, target_modules=r"(?!.*vis).*\.(up|down)_proj")
        assert len(adapter_of(with_lora(spec, path=path)).targets) == 4


@pytest.mark.parametrize("family", WITH_TOWER)
def test_a_model_that_was_trained_on_text_keeps_its_tower(tmp_path, family):
    before = with_tower(base := tmp_path / "base", family)
    if family == "qwen3_5":  # a copy of the tied head, which training makes stale
        copy = {"lm_head.weight": before["model.language_model.embed_tokens.weight"].clone()}
        save_file(before | copy, base / "model.safetensors", {"format": "pt"})
    (spec, tokenizer), batch = load(base), random_batch((2,))
    trainer = TransformersTrainerConfig().build(spec, Device())
    trainer.step(batch, ProbeLoss(), lr=0.05)
    trainer.save(tmp_path / "saved")
    export_model(tmp_path / "live", trainer.weights(), spec, tokenizer, torch.device("cpu"))
    stored_weights = CheckpointWeights(spec, TransformersTrainerConfig.open_checkpoint(tmp_path / "saved"))
    (tmp_path / "resting").mkdir()
    export_checkpoint(tmp_path / "resting", stored_weights, spec, tokenizer)
    for out in (tmp_path / "live", tmp_path / "resting"):
        after = load_file(out / "model.safetensors")
        assert after.keys() == before.keys()
        same = {name for name in before if torch.equal(after[name], before[name])}
        assert same == {name for name in before if "vis" in name or "projector" in name}
        assert_gives_logprobs(AutoModelForImageTextToText, out, trainer, batch)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_checkpoint_of_transformers_own_causal_class_resumes_and_exports(tmp_path, family):
    """Version 0.1 trained that class, which for Gemma 3 has the tower too."""
    with_tower(base := tmp_path / "base", family)
    (spec, tokenizer), batch = load(base), random_batch((2,))
    earlier, resumed = (
        TransformersTrainerConfig(eps=1e-2).build(own, Device())
        for own in (replace(spec, media=NoMedia()), spec)
    )
    earlier.step(batch, ProbeLoss(), lr=0.05)
    earlier.save(tmp_path / "written")
    # Under transformers 5.5, the names were not those of the published files.
    shards = ShardFiles(tmp_path / "written").shards()
    renamed = (
        s.renamed(re.sub(r"/(?=language_model\.model|vision|multi)", "/model.", s.region.name))
        for s in shards
    )
    write_shards(tmp_path / "saved", list(renamed))
    (tmp_path / "out").mkdir()
    stored = CheckpointWeights(spec, TransformersTrainerConfig.open_checkpoint(tmp_path / "saved"))
    export_checkpoint(tmp_path / "out", stored, spec, tokenizer)
    assert_gives_logprobs(AutoModelForImageTextToText, tmp_path / "out", earlier, batch)
    resumed.load(tmp_path / "saved")
    for trainer in (earlier, resumed):
        trainer.step(batch, ProbeLoss(), lr=0.05)
    torch.testing.assert_close(*(t.forward(batch)[Column.LOGPROBS].values for t in (resumed, earlier)))


def test_without_safetensors_to_take_the_tower_from_the_config_names_the_language_model(tmp_path):
    torch.save(with_tower(base := tmp_path / "base", "llama4"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    out, trainer = exported(base), TransformersTrainerConfig().build(load(base)[0], Device())
    assert read(out / "config.json")["architectures"] == ["Llama4ForCausalLM"]
    assert_gives_logprobs(AutoModelForCausalLM, out, trainer, random_batch((2,)))
