"""Choosing targets, and PEFT's folders: what is read, what is refused, and what peft makes of ours."""

import json
import re
import shutil
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file

from rl_core import InputError
from rl_core.lora import adapter_of
from rl_core.lora.peft_folder import write_adapter
from rl_core.testing import Oracle, tiny_model, tiny_tokenizer
from rl_core.testing.lora import with_lora, with_trained_adapter, written_by_peft
from rl_core.weights.checkpoint_weights import CheckpointWeights
from rl_core.weights.export import export_checkpoint

IDS = torch.arange(4, 60)[None]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("deepseek"), "deepseek_v3")


@pytest.fixture
def folder(llama, tmp_path):
    written_by_peft(tmp_path, Oracle(llama).model)
    return tmp_path


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def adapted(spec, **keys):
    return {name.removeprefix("model.layers.") for name in adapter_of(with_lora(spec, **keys)).targets}


def test_all_linear_has_routed_shared_and_dense_experts_but_no_router_or_head(deepseek):
    stored = load_file(deepseek.folder / "model.safetensors")
    matrices = {
        name.removeprefix("model.layers.") for name, t in stored.items() if t.ndim == 2 and "layers" in name
    }
    assert adapted(deepseek) == matrices - {"1.mlp.gate.weight"}
    assert {
        f"{part}.up_proj.weight" for part in ("0.mlp", "1.mlp.shared_experts", "1.mlp.experts.7")
    } < adapted(deepseek)


def test_names_select_as_in_peft(llama, deepseek):
    for keys in (
        {"targets": ["q_proj", "0.mlp.up_proj"]},
        {"targets": r".*\.1\..*(k|o)_proj"},
        {"targets": ["q_proj"], "exclude": r".*\.0\..*"},
    ):
        config = peft.LoraConfig(target_modules=keys["targets"], exclude_modules=keys.get("exclude"))
        names = peft.get_peft_model(Oracle(llama).model, config).targeted_module_names
        assert adapted(llama, **keys) == {f"{name.removeprefix('model.layers.')}.weight" for name in names}
    assert not any(
        "experts." in name and "shared" not in name for name in adapted(deepseek, exclude=r".*\.experts\..*")
    )
    assert adapted(llama, exclude=["lm_head"]) == adapted(llama)
    fused = adapter_of(with_lora(deepseek, targets=["experts.gate_up_proj"], rank=2))
    assert fused.parameters == 8 * 2 * (32 + 2 * 16)  # one A for gate and up, as peft's target_parameters
    for targets in (["gate_proj"], ["experts.3.down_proj"]):
        with pytest.raises(InputError, match="routed experts are adapted all alike"):
            adapted(deepseek, targets=targets)


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"bias": "lora_only"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [5, 6]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"trainable_token_indices": [3]},
        {"peft_type": "IA3"},
        {"of_a_later_version": {"on": True}},
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(llama, folder, option):
    edit(folder, **option)
    with pytest.raises(InputError, match=rf"adapter_config\.json has {next(iter(option))}="):
        adapted(llama, path=str(folder))


def test_a_folder_that_does_not_fit_is_refused_with_the_cause(llama, folder, tmp_path_factory):
    def refused(message, spec=llama, path=folder, **keys):
        with pytest.raises(InputError, match=message):
            adapted(spec, path=str(path), **keys)

    assert len(adapted(llama, path=str(folder), rank=4, alpha=2, targets="all-linear")) == 14
    refused(r"model\.lora\.rank is 8, but .* has 4", rank=8)
    refused("select other layers", targets=["q_proj"])
    refused("is no PEFT folder", path=llama.folder)
    refused(
        r"mlp\.down_proj \(64 inputs, 32 outputs\)",
        tiny_model(tmp_path_factory.mktemp("other"), intermediate_size=48),
    )
    for target, message in (("lm_head", "adapts lm_head"), ("embed_tokens", "lora_embedding_A")):
        refused(
            message,
            path=written_by_peft(
                tmp_path_factory.mktemp(target), Oracle(llama).model, target_modules=[target]
            ),
        )
    edit(folder, r=8)
    refused("has not the rank 8")
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    refused(r"adapter_model\.safetensors is missing or damaged")
    (folder / "adapter_config.json").write_text("{")
    refused(r"cannot read .*adapter_config\.json")


def test_an_older_folder_gives_the_same_adapter(llama, folder, tmp_path_factory):
    old = shutil.copytree(folder, tmp_path_factory.mktemp("old") / "adapter")
    torch.save(load_file(old / "adapter_model.safetensors"), old / "adapter_model.bin")
    (old / "adapter_model.safetensors").unlink()
    (old / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 2}), "utf-8-sig"
    )
    new, found = (adapter_of(with_lora(llama, path=str(path))) for path in (folder, old))
    assert found.targets == new.targets
    torch.testing.assert_close(found.loaded, new.loaded, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "fields", "options"),
    [
        ("qwen2", {"tie_word_embeddings": True}, None),
        ("gpt2", {}, None),
        ("deepseek_v3", {}, None),
        ("deepseek_v3", {}, {"rank_pattern": {"o_proj": 2}, "use_rslora": True}),
        ("gpt_oss", EXPERTS, None),
    ],
)
def test_peft_on_the_base_gives_the_merged_model_s_logits(tmp_path, family, fields, options):
    """With `options`, for an adapter that peft wrote and we wrote again."""
    base = tiny_model(tmp_path / "base", family, **fields)
    if options is None:
        spec = with_trained_adapter(tmp_path / "ours", base, rslora=True)
    else:
        spec = with_lora(base, path=written_by_peft(tmp_path / "theirs", Oracle(base).model, **options))
        write_adapter(tmp_path / "ours", adapter_of(spec), adapter_of(spec).loaded, str(base.folder), None)
    (tmp_path / "merged").mkdir()
    export_checkpoint(tmp_path / "merged", CheckpointWeights(spec), spec, tiny_tokenizer())
    merged = type(Oracle(base).model).from_pretrained(tmp_path / "merged")(IDS).logits
    for name in ("ours", "theirs")[: 1 + bool(options)]:
        found = peft.PeftModel.from_pretrained(Oracle(base).model, tmp_path / name)(IDS).logits
        torch.testing.assert_close(found, merged, rtol=0, atol=1e-4)
    assert (merged - Oracle(base).model(IDS).logits).abs().max() > 0.1


def test_stacked_experts_are_written_in_the_layout_of_peft_and_vllm(tmp_path):
    with_trained_adapter(tmp_path / "adapter", tiny_model(tmp_path, "gpt_oss", **EXPERTS), rank=3)
    stored = load_file(tmp_path / "adapter/adapter_model.safetensors")
    prefix = "base_model.model.model.layers.0.mlp.experts."
    shapes = {
        name.removeprefix(prefix): tuple(t.shape) for name, t in stored.items() if name.startswith(prefix)
    }
    assert shapes == {
        "base_layer.lora_A.weight": (3 * 4, 32),
        "base_layer.lora_B.weight": (2 * 64, 3 * 4),
        "lora_A.weight": (3 * 4, 64),
        "lora_B.weight": (32, 3 * 4),
    }


def test_the_layers_that_mamba_s_scan_reads_directly_are_left_out(tmp_path):
    base = tiny_model(tmp_path / "base", "mamba", state_size=4)
    spec = with_trained_adapter(tmp_path / "adapter", base)
    assert {name.split(".")[-2] for name in adapter_of(spec).targets} == {"in_proj", "x_proj"}
    peft.PeftModel.from_pretrained(Oracle(base).model, tmp_path / "adapter")  # which refuses out_proj


def test_a_merge_says_how_much_of_the_update_its_dtype_rounds(tmp_path, caplog):
    base = tiny_model(tmp_path / "base")
    Oracle(base).model.bfloat16().save_pretrained(base.folder)
    spec = replace(with_trained_adapter(tmp_path / "adapter", base, alpha=0.01), dtype=torch.bfloat16)
    (tmp_path / "merged").mkdir()
    export_checkpoint(tmp_path / "merged", CheckpointWeights(spec), spec, tiny_tokenizer())
    exact = peft.PeftModel.from_pretrained(Oracle(base).model, tmp_path / "adapter").merge_and_unload()
    exact, before = (torch.nn.utils.parameters_to_vector(m.parameters()) for m in (exact, Oracle(base).model))
    share = exact.dist(exact.bfloat16()) / exact.dist(before)
    assert re.search(f"to bfloat16 changed it by {share:.0%} of the adapter's update", caplog.text)
