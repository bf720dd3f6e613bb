import json

import pytest
import torch
from transformers import Gemma3Config, LlavaConfig

from rl_core import InputError
from rl_core.builtin import TransformersTrainerConfig
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.testing import Oracle, run_ranks, tiny_model, tiny_tokenizer
from rl_core.testing.training import random_batch

CUSTOM_MODEL = """
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

class DoublingConfig(LlamaConfig):
    model_type = "doubling"

class DoublingModel(LlamaForCausalLM):
    config_class = DoublingConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = 2 * output.logits
        return output

AutoConfig.register("doubling", DoublingConfig)
AutoModelForCausalLM.register(DoublingConfig, DoublingModel)
"""
LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.fixture
def folder(tmp_path):
    return tiny_model(tmp_path / "model").folder


def load(folder, **settings):
    return load_model_spec(ModelConfig(path=folder, **{"dtype": "float32", **settings}), Device())[0]


def edit(path, *removed, **fields):
    stored = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps({**stored, **fields}))


def test_the_vocabulary_is_what_both_the_tokenizer_and_the_model_have(folder):
    assert load(folder).vocab_size == 100
    assert load(folder, overrides={"vocab_size": 60}).vocab_size == 60


def test_the_dtype_is_the_one_asked_for_or_the_hardwares(folder):
    best = torch.bfloat16 if Device().has_bfloat16 else torch.float32
    found = [load(folder, dtype=dtype).dtype for dtype in ("float32", "bfloat16", "auto")]
    assert found == [torch.float32, torch.bfloat16, best]


@pytest.mark.parametrize(
    ("listed", "overrides", "expected"),
    [([9, 0], {}, {0, 2, 9}), (0, {}, {0, 2}), (None, {}, {2, 5}), (9, {"eos_token_id": 7}, {2, 7})],
)
def test_stop_ids_are_the_tokenizers_and_the_models(folder, listed, overrides, expected):
    edit(folder / "config.json", eos_token_id=5)
    edit(folder / "generation_config.json", eos_token_id=listed)
    assert load(folder, overrides=overrides).stop_ids == expected


def test_a_multimodal_config_names_stop_ids_outside_its_text_config_or_within(folder):
    (folder / "generation_config.json").unlink()
    Gemma3Config(text_config={"eos_token_id": 5}).save_pretrained(folder)
    assert load(folder).stop_ids == {2, 5}
    edit(folder / "config.json", eos_token_id=[5, 9])  # as Gemma 3 is published
    assert load(folder).stop_ids == {2, 5, 9}
    assert load(folder, overrides={"eos_token_id": 7}).stop_ids == {2, 7}


def test_a_path_may_start_in_the_home_folder(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert load("~/model").folder == folder


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "cannot read .*config.json"),
        ("config.json", '{"model_type": "llama", "hidden_size": "a"}', "cannot read .*config.json"),
        ("generation_config.json", "{", "cannot read .*generation_config.json"),
        ("tokenizer*", None, "tokenizer"),
        ("tokenizer.json", "{}", "tokenizer"),
        ("model.safetensors", "cut short", "cannot load the weights"),
    ],
)
def test_a_damaged_folder_names_the_key(folder, pattern, content, message):
    for path in folder.glob(pattern):
        path.unlink() if content is None else path.write_text(content)
    with pytest.raises(InputError, match=rf"model\.path: .*{message}"):
        TransformersTrainerConfig().build(load(folder), Device())


def test_a_missing_folder_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(InputError, match=r"model\.path: there is no folder"):
        load(tmp_path / "absent")


def test_overrides_reach_the_trained_model(folder, tmp_path):
    changes = {"rms_norm_eps": 0.5, "hidden_act": "relu"}
    overridden, edited = load(folder, overrides=changes), tiny_model(tmp_path / "edited", **changes)
    assert [getattr(overridden.hf_config(), key) for key in changes] == list(changes.values())

    def logprobs(spec):
        return TransformersTrainerConfig().build(spec, Device()).forward(random_batch())["logprobs"].values

    assert torch.equal(logprobs(overridden), logprobs(edited))
    assert not torch.allclose(logprobs(overridden), logprobs(load(folder)), atol=0.01)


def test_an_override_may_use_a_common_name_for_a_models_own(tmp_path):
    spec = load(tiny_model(tmp_path, "gpt2").folder, overrides={"num_hidden_layers": 1})
    assert spec.hf_config().n_layer == 1


@pytest.mark.parametrize(
    "stored",
    [{"rope_parameters": {**LINEAR, "rope_theta": 500.0}}, {"rope_scaling": LINEAR, "rope_theta": 500.0}],
    ids=["new file", "old file"],
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_theta": 7.0}, ("linear", 2, 7)),
        ({"rope_parameters": {"rope_theta": 7.0}}, ("linear", 2, 7)),
        ({"rope_parameters": {"factor": 4.0}}, ("linear", 4, 500)),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, ("yarn", 4, 500)),
        ({"rope_scaling": None}, ("default", None, 500)),
    ],
)
def test_rotary_settings_change_in_either_spelling(folder, stored, overrides, expected):
    edit(folder / "config.json", "rope_parameters", **stored)
    rope = load(folder, overrides=overrides).hf_config().rope_parameters
    assert (rope["rope_type"], rope.get("factor"), rope["rope_theta"]) == expected


def test_a_part_of_a_model_is_overridden_field_by_field(tmp_path):
    LlavaConfig(text_config={"model_type": "llama", "num_hidden_layers": 3}).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    text = load(tmp_path, overrides={"text_config": {"rope_theta": 7.0}}).hf_config().text_config
    assert (text.rope_parameters["rope_theta"], text.num_hidden_layers) == (7, 3)
    with pytest.raises(InputError, match="LlamaConfig has no field layers"):
        load(tmp_path, overrides={"text_config": {"layers": 1}})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"hiden_size": 8}, "no field hiden_size"),
        ({"hidden_size": "a"}, "hidden_size"),
        ({"rope_scaling": 2}, "mapping"),
    ],
)
def test_a_bad_override_is_refused(folder, overrides, message):
    with pytest.raises(InputError, match=rf"model\.overrides: .*{message}"):
        load(folder, overrides=overrides)


def test_an_import_registers_a_custom_model(folder, tmp_path):
    edit(folder / "config.json", model_type="doubling")
    (tmp_path / "doubling.py").write_text(CUSTOM_MODEL)
    with pytest.raises(InputError, match="doubling"):
        load(folder)

    def logprobs():  # in a process of its own, since a model cannot be unregistered
        spec = load(folder, imports=[tmp_path / "doubling.py"])
        return TransformersTrainerConfig().build(spec, Device()).forward(random_batch())["logprobs"].values

    expected = Oracle(tiny_model(tmp_path / "plain")).outputs(random_batch(), temperature=0.5)["logprobs"]
    torch.testing.assert_close(run_ranks(1, logprobs)[0], expected.values)


def test_an_import_that_fails_names_the_key(folder):
    with pytest.raises(InputError, match=r"model\.imports: cannot import absent_module"):
        load(folder, imports=["absent_module"])


def test_code_that_comes_with_a_model_runs_only_when_asked_for(folder, tmp_path):
    edit(folder / "config.json", model_type="shipped", auto_map={"AutoConfig": "shipped.Config"})
    (folder / "shipped.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(InputError, match="trust_remote_code"):
        load(folder)
    assert not (tmp_path / "ran").exists()
