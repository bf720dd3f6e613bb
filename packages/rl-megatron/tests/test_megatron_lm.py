"""Plain transformers, on a converted checkpoint, must give the log-probs of the GPTModel that saved it."""

import argparse
import json
import os
import pickle
import re
import runpy
import shutil
import weakref
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rl_core import InputError, RunError
from rl_core.config import ModelConfig
from rl_core.device import Device
from rl_core.errors import warn_once
from rl_core.model import load_model_spec, local_folder
from rl_core.testing import run_ranks, tiny_model
from rl_core.testing.ranks import run_apart
from rl_megatron.megatron_lm import folder as converting
from rl_megatron.megatron_lm import pickles

writer = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("megatron_lm_writer.py"))))

TP, PP = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
EP = {"expert_model_parallel_size": 2}
FOLDED = {**TP, "expert_model_parallel_size": 4, "expert_tensor_parallel_size": 1}
GROUPED = {"moe_grouped_gemm": True}
SINGLETONS = {"metadata": {"singleton_local_shards": True}}
MOE = {"family": "qwen3_moe", "num_experts": 8}
# Megatron ranks groups of experts by another rule, and gives its latent norms the model's epsilon.
DEEPSEEK = {"family": "deepseek_v3", "n_group": 1, "rms_norm_eps": 1e-6, "q_lora_rank": 24}
CASES = {
    "virtual stages": (
        {"family": "qwen2", "tie_word_embeddings": True, "num_hidden_layers": 4},
        {**TP, **PP, "virtual_pipeline_model_parallel_size": 2},
    ),
    "more ranks than kv heads": (
        {"family": "llama", "attention_bias": True, "mlp_bias": True},
        {"tensor_model_parallel_size": 4},
    ),
    "uneven stages": (
        {"family": "qwen3", "num_hidden_layers": 3, "head_dim": 16},
        {**PP, "num_layers_in_first_pipeline_stage": 2, **SINGLETONS},
    ),
    "split experts": (MOE, {**TP, **EP}),
    "split grouped experts": (MOE, {**TP, **EP, **GROUPED}),
    "whole grouped experts": (MOE, {**FOLDED, **GROUPED, **SINGLETONS}),
    "glm, pp x ep": ({"family": "glm4_moe", "n_group": 1, "topk_group": 1}, {**PP, **EP}),
    "latent attention": (DEEPSEEK, FOLDED),
    "no query rank": ({**DEEPSEEK, "q_lora_rank": None}, {**EP, **SINGLETONS}),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """For each case: its folder, with `hf/`, `torch/` and `torch_dist/`, and GPTModel's log-probs."""
    roots = {name: tmp_path_factory.mktemp("written") for name in CASES}
    configs = {name: tiny_model(roots[name] / "hf", **CASES[name][0]).hf_config() for name in CASES}
    for root in roots.values():
        (root / "hf/model.safetensors").unlink()
    logprobs = run_ranks(
        4, lambda: {n: writer.write(roots[n], configs[n], **CASES[n][1]) for n in CASES}, 250
    )[0]
    return {name: (roots[name], logprobs[name]) for name in CASES}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/dockrl/megatron-lm"


class Case:
    """A copy of a written checkpoint, which a test may change."""

    def __init__(self, written, tmp_path, name, kind="torch"):
        root, self.expected = written[name]
        self.path, self.hf = (shutil.copytree(root / part, tmp_path / part) for part in (kind, "hf"))
        self.iteration = self.path / "iter_0000020"

    def config(self, **settings):
        given = {"path": str(self.path), "megatron_hf_config": str(self.hf), "dtype": "float32"}
        return ModelConfig(**given | settings)

    def check(self, **settings):
        spec = load_model_spec(self.config(**settings), Device())[0]
        model, report = AutoModelForCausalLM.from_pretrained(
            spec.folder, config=spec.hf_config(), output_loading_info=True
        )
        assert not any(report.values()), report
        with torch.no_grad():
            found = model(writer.TOKENS).logits.log_softmax(-1)
        torch.testing.assert_close(found, self.expected, rtol=0, atol=2e-5)
        return spec

    def refuses(self, words, **settings):
        for weights in (False, True):
            with pytest.raises(InputError, match=words):
                local_folder(self.config(**settings), weights=weights)

    def edit_config(self, **fields):
        file = self.hf / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | fields))

    def files(self):
        paths = sorted(self.iteration.glob("*/model_optim_rng.pt"))
        return {path.parent.name: torch.load(path, weights_only=False) for path in paths}

    def rewrite(self, files):
        """In protocol 4, as MindSpeed-LLM's converters write."""
        shutil.rmtree(self.iteration)
        for name, state in files.items():
            (self.iteration / name).mkdir(parents=True)
            torch.save(state, self.iteration / name / "model_optim_rng.pt", pickle_protocol=4)

    def edit(self, change):
        """`change` gets each file's state."""
        files = self.files()
        for state in files.values():
            change(state)
        self.rewrite(files)


@pytest.fixture
def case(written, tmp_path):
    return partial(Case, written, tmp_path)


def rename(state, *patterns):
    for key in [key for key in state if key.startswith("model")]:
        for old, new in patterns:
            state[key] = {re.sub(old, new, name): value for name, value in state[key].items()}


@pytest.mark.parametrize("kind", ["torch", "torch_dist"])
@pytest.mark.parametrize("name", CASES)
def test_each_layout_in_each_format(case, name, kind):
    spec = case(name, kind).check()
    tied = "tie_word_embeddings" in CASES[name][0]
    assert ("lm_head.weight" in load_file(spec.folder / "model.safetensors")) != tied


def test_a_planted_swap_of_two_ranks_is_seen(case):
    swapped = case("split experts")
    files = swapped.files()
    files["mp_rank_00_000"], files["mp_rank_00_001"] = files["mp_rank_00_001"], files["mp_rank_00_000"]
    swapped.rewrite(files)
    with pytest.raises(AssertionError, match="not close"):
        swapped.check()


# Transformer Engine and MindSpeed do not run here. The next tests give megatron-core's files their forms.


def test_transformer_engines_names_and_replicated_down_projections(case):
    own = case("latent attention")
    files = own.files()
    for name in [name for name in files["mp_rank_00_000"]["model"] if name.endswith("down_proj.weight")]:
        whole = torch.cat([files[rank]["model"][name] for rank in ("mp_rank_00_000", "mp_rank_01_001")])
        for state in files.values():
            state["model"][name] = whole
    for state in files.values():
        rename(
            state,
            (r"(q|kv)_layernorm\.", r"linear_\1_up_proj.layer_norm_"),
            (r"0\.pre_mlp_layernorm\.", "0.mlp.linear_fc1.layer_norm_"),
            (r"local_experts\.(\d+)\.(linear_fc\d\.weight)", r"\2\1"),
        )
        state["model"]["decoder.layers.0.mlp.linear_fc1._extra_state"] = torch.zeros(4, dtype=torch.uint8)
    own.rewrite(files)
    own.check()


@pytest.mark.parametrize("split_by_head", [False, True])
def test_mindspeeds_latent_attention_and_prediction_layer(case, split_by_head):
    own = case("latent attention")
    files = own.files()
    for module in (f"decoder.layers.{number}.self_attention." for number in range(2)):
        downs = [f"{module}linear_{side}_down_proj.weight" for side in ("q", "kv")]
        fused = torch.cat([files[f"mp_rank_0{r}_00{r}"]["model"][name] for name in downs for r in (0, 1)])
        for model in (state["model"] for state in files.values()):
            model[f"{module}linear_qkv.weight"] = fused
            for name in downs:
                del model[name]
            for side, halves in (("q", ("qk_nope", "qk_rope")), ("kv", ("kv_nope", "v")))[
                : 2 * split_by_head
            ]:
                by_head = model.pop(f"{module}linear_{side}_up_proj.weight").unflatten(0, (2, 2, 8))
                for place, half in enumerate(halves):
                    model[f"{module}linear_{half}.weight"] = by_head[:, place].flatten(0, 1)
    for name, state in files.items():
        rename(
            state,
            (r"linear_(q|kv)_up_proj", r"linear_\1b"),
            ("kv_layernorm", "k_layernorm"),
            ("decoder.final", "final"),
        )
        files[name] = {
            "model": defaultdict(dict, state["model"], **{"mtp_layers.0.enorm.weight": torch.ones(32)})
        }
    own.rewrite(files)
    own.check()


def test_experts_over_the_tensor_parallel_ranks_are_never_guessed(case, caplog):
    own = case("whole grouped experts")
    files = {
        f"mp_rank_0{rank % 2}_00{rank // 2}": own.files()[f"mp_rank_0{rank % 2}_00{rank}"]
        for rank in range(4)
    }
    own.rewrite(files)
    own.edit(lambda state: vars(state["args"]).update(moe_tp_extend_ep=True))
    own.check()
    with pytest.raises(AssertionError, match="not close"):
        own.check(megatron_tp_extend_ep=False)
    assert "records moe_tp_extend_ep=True" in caplog.text
    own.edit(lambda state: state.pop("args"))
    own.refuses("Set model.megatron_tp_extend_ep")
    own.check(megatron_tp_extend_ep=True)


def test_dualpipev_and_no_op_layers(case):
    own = case("virtual stages")
    files = own.files()
    for rank in range(2):
        first, last = files[f"mp_rank_0{rank}_000"], files[f"mp_rank_0{rank}_001"]
        first["model1"], last["model1"] = last["model1"], first["model1"]
        rename(
            first, (r"layers\.0", "layers.1"), (r"input_layernorm\.", "self_attention.linear_qkv.layer_norm_")
        )
    own.rewrite(files)
    own.check()


def test_a_reward_head_becomes_a_classifier_and_its_bias_is_named(case, caplog):
    own = case("more ranks than kv heads")
    lm = AutoModelForCausalLM.from_pretrained(own.check().folder)
    weight, files = torch.randn(1, 32), own.files()
    for state, part in zip(files.values(), weight.chunk(4, 1), strict=True):
        del state["model"]["output_layer.weight"]
        state["model"] |= {"rm_head.weight": part, "rm_head.bias": torch.tensor([0.25])}
    own.rewrite(files)
    warn_once.cache_clear()
    classifier = AutoModelForSequenceClassification.from_pretrained(local_folder(own.config()))
    tokens = writer.TOKENS[:1]
    torch.testing.assert_close(classifier(tokens).logits, lm.model(tokens)[0][:, -1] @ weight.T)
    assert "less by 0.25" in caplog.text


def test_bfloat16_parameters_in_one_buffer_keep_their_bits(case):
    """The distributed optimiser makes them views of one storage. Published configs may say FP8."""
    own = case("uneven stages")
    exact = load_file(own.check().folder / "model.safetensors")

    def into_one_buffer(state):
        tensors = {name: tensor for name, tensor in state["model"].items() if tensor is not None}
        buffer = torch.cat([tensor.flatten() for tensor in tensors.values()]).bfloat16()
        for (name, tensor), part in zip(
            tensors.items(), buffer.split([t.numel() for t in tensors.values()]), strict=True
        ):
            state["model"][name] = torch.nn.Parameter(part.view(tensor.shape))
            state["model"][name].allreduce = True

    own.edit(into_one_buffer)
    own.edit_config(quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    folder = local_folder(own.config())
    found = load_file(folder / "model.safetensors")
    torch.testing.assert_close(found, {name: t.bfloat16() for name, t in exact.items()}, rtol=0, atol=0)
    assert "quantization_config" not in (folder / "config.json").read_text()


def test_a_head_that_differs_from_a_tied_embedding_is_kept(case):
    own = case("uneven stages")
    own.edit_config(tie_word_embeddings=True)
    assert not own.check().hf_config().tie_word_embeddings


def test_the_tracker_file_chooses_and_an_iteration_can_be_named(case):
    own = case("virtual stages", "torch_dist")
    tracker = own.path / "latest_checkpointed_iteration.txt"
    for text, words in [("30\n", "names iter_0000030, which is not in"), ("", "must hold an iteration")]:
        tracker.write_text(text)
        own.refuses(words)
    own.check(path=str(own.iteration))
    own.iteration.rename(own.path / "release")
    tracker.write_text("\ufeffrelease\r\n")
    own.check()


MISMATCHES = {
    "layers": ("split experts", {"num_hidden_layers": 3}, "has 2 layers, and the config has 3"),
    "fewer layers": ("split experts", {"num_hidden_layers": 1}, "has 2 layers, and the config has 1"),
    "width": (
        "virtual stages",
        {"intermediate_size": 32},
        r"linear_fc1.weight is \(128, 32\), not \(64, 32\)",
    ),
    "experts' width": ("split experts", {"moe_intermediate_size": 8}, "other shapes"),
    "experts": (
        "split grouped experts",
        {"num_local_experts": 4, "num_experts": 4},
        "does not use|other shapes",
    ),
    "unused biases": ("more ranks than kv heads", {"mlp_bias": False}, "does not use: .*linear_fc1.bias"),
    "biases": ("uneven stages", {"attention_bias": True}, "lacks weights: .*linear_proj.bias"),
    "vocabulary": ("virtual stages", {"vocab_size": 200}, "set model.overrides.vocab_size=128"),
    "heads of equal shapes": (
        "more ranks than kv heads",
        {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
        "num_attention_heads=4, and the config has num_attention_heads=2",
    ),
    "rope": ("split experts", {"rope_parameters": {"rope_theta": 5e5}}, "Set model.overrides.rope_theta"),
    "routing": ("split experts", {"num_experts_per_tok": 3}, "moe_router_topk=2"),
    "rotated pairs": ("latent attention", {"rope_interleave": False}, "rope_interleave"),
    "family": ("uneven stages", {"model_type": "olmo2"}, "and not for olmo2"),
}


@pytest.mark.parametrize("kind", ["torch", "torch_dist"])
@pytest.mark.parametrize(("name", "fields", "words"), MISMATCHES.values(), ids=MISMATCHES)
def test_a_config_that_does_not_match_is_refused(case, cache, kind, name, fields, words):
    own = case(name, kind)
    own.edit_config(**fields)
    own.refuses(words)
    assert not list(cache.glob("*/"))


def test_overrides_describe_the_checkpoint_or_cut_it_short(case):
    own = case("more ranks than kv heads")
    cut = local_folder(own.config(overrides={"num_hidden_layers": 1}))
    assert not [name for name in load_file(cut / "model.safetensors") if ".layers.1." in name]
    own.edit_config(vocab_size=200, num_hidden_layers=30, rope_parameters={"rope_theta": 5e5})
    own.check(overrides={"vocab_size": 101, "num_hidden_layers": 2, "rope_theta": 1e4})


def test_a_converters_default_arguments_are_not_held_against_the_config(case):
    own = case("uneven stages")
    own.edit(lambda state: vars(state["args"]).update(rotary_base=7, consumed_train_samples=0))
    own.check()
    own.edit(lambda state: vars(state["args"]).update(apply_layernorm_1p=True))
    own.refuses("made with apply_layernorm_1p")


@pytest.mark.parametrize(
    ("name", "gone", "words"),
    [
        ("virtual stages", "mp_rank_01_000", "tensor-parallel rank 1 on pipeline rank 0"),
        ("virtual stages", "mp_rank_01_*", "other shapes"),
        ("uneven stages", "mp_rank_00_001", "has 2 layers"),
        ("split experts", "mp_rank_*_001", "lacks weights|other shapes"),
        ("split experts", "mp_rank_01_001", "other shapes"),
        ("split grouped experts", "mp_rank_*_001", "lacks weights|other shapes"),
        ("latent attention", "mp_rank_01_003", "lacks weights"),
    ],
)
def test_a_missing_rank_is_refused(case, name, gone, words):
    own = case(name)
    for folder in list(own.iteration.glob(gone)):
        shutil.rmtree(folder)
    own.refuses(words)


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [("torch", "*01_001/*.pt"), ("torch_dist", "__1_0.distcp"), ("torch_dist", ".metadata")],
)
def test_a_cut_file_is_named(case, kind, pattern):
    own = case("virtual stages", kind)
    (file,) = own.iteration.glob(pattern)
    os.truncate(file, file.stat().st_size // 2)
    own.refuses(f"{re.escape(str(file))} is missing or damaged")


def test_what_is_not_read_is_refused_by_name(case, tmp_path):
    own = case("uneven stages")
    own.refuses("Set model.megatron_hf_config", megatron_hf_config=None)
    own.refuses("model.megatron_hf_config: there is no folder", megatron_hf_config=str(tmp_path / "gone"))
    own.refuses("neither a Megatron-LM checkpoint nor", path=str(tmp_path))
    own.edit(lambda state: state.update(model={"language_model": {}}))
    own.refuses("legacy models")
    own.rewrite({})
    own.iteration.mkdir()
    own.refuses("zarr, torch_dcp and fsdp_dtensor are not read")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("kind", ["torch", "torch_dist"])
def test_a_checkpoints_code_is_not_run(case, tmp_path, kind):
    own, mark = case("uneven stages", kind), tmp_path / "ran"
    if kind == "torch":
        own.edit(lambda state: state.update(hook=Touches(mark)))
    else:
        torch.save({"args": argparse.Namespace(hook=Touches(mark))}, own.iteration / "common.pt")
        index = pickle.loads((own.iteration / ".metadata").read_bytes())
        index.planner_data = Touches(mark)
        (own.iteration / ".metadata").write_bytes(pickle.dumps(index))
    own.check()
    assert not mark.exists()
    pickle.loads(pickle.dumps(Touches(mark)))
    assert mark.exists()


def test_it_is_written_once_by_one_process_and_again_after_a_change(case, cache, tmp_path, monkeypatch):
    own, write = case("uneven stages"), converting.write_weights
    assert local_folder(own.config(), weights=False) == own.hf and not cache.exists()

    def counted(*arguments):
        (tmp_path / f"wrote-{os.getpid()}").touch()
        write(*arguments)

    monkeypatch.setattr(converting, "write_weights", counted)
    (folder,) = set(run_apart([lambda: local_folder(own.config())] * 3, 60))
    assert local_folder(own.config()) == folder and len(list(tmp_path.glob("wrote-*"))) == 1
    own.edit(lambda state: None)
    again = local_folder(own.config())
    assert again != folder
    assert (again / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_a_full_disk_is_named_and_leaves_nothing(case, cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(RunError, match=r"GB are free\. XDG_CACHE_HOME"):
        local_folder(case("uneven stages").config())
    assert not list(cache.glob("*/"))


@pytest.mark.parametrize("kind", ["torch", "torch_dist"])
def test_only_about_one_files_tensors_are_held(case, monkeypatch, kind):
    held, peaks = {}, []

    def watched(read):
        def call(*arguments, **options):
            tensor = read(*arguments, **options)
            held[key := object()] = tensor.nbytes
            weakref.finalize(tensor.untyped_storage(), held.pop, key)
            peaks.append(sum(held.values()))
            return tensor

        return call

    own = case("no query rank", kind)
    monkeypatch.setattr(pickles.FileTensor, "read", watched(pickles.FileTensor.read))
    monkeypatch.setattr(torch, "load", watched(torch.load))
    monkeypatch.setattr(converting, "FILE_BYTES", 16_000)
    files = list(own.check().folder.glob("*.safetensors"))
    assert len(files) > 5 and 0 < max(peaks) < sum(file.stat().st_size for file in files) / 3
