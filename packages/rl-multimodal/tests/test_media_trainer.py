"""The built-in trainer on each family, against the whole model in plain transformers."""

import re
from dataclasses import replace
from itertools import product

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rl_core.builtin import TransformersTrainerConfig
from rl_core.device import Device
from rl_core.errors import InputError, RunError
from rl_core.media import Entry
from rl_core.model import load_model_spec
from rl_core.records import Column, Ragged
from rl_core.testing.oracle import assemble, assert_agree, copied
from rl_core.testing.training import TEST_SETTINGS, ProbeLoss
from rl_core.weights import ShardFiles, export_model
from rl_multimodal.testing import MediaCase
from rl_multimodal.testing.oracle import PLACES_VIDEOS, SHAPES, qwen_positions

TOWERS = [
    *product(["qwen2_5_vl", "qwen2_vl", "idefics3", "qwen2_audio"], [[]]),
    *product(["qwen2_5_vl", "qwen2_audio"], [["tower"]]),
    *(pytest.param(family, ["tower"], marks=pytest.mark.thorough) for family in ("qwen2_vl", "idefics3")),
    *product(["qwen3_vl", "qwen3_5_moe", "gemma3"], [["tower"]]),
    *product(["qwen3_vl_moe", "qwen3_5"], [[]]),
]


def config(**settings):
    return TransformersTrainerConfig(**{**TEST_SETTINGS, "micro_batch_tokens": 96, **settings})


@pytest.mark.parametrize("family", [family for family in SHAPES if not family.endswith("_moe")])
def test_ids_are_the_processors(tmp_path, family):
    case = MediaCase(tmp_path, family)
    expected = [inputs["input_ids"][0].tolist() for inputs in case.oracle().inputs]
    assert [list(prompt.ids) for prompt in case.prompts] == expected


@pytest.mark.parametrize(("family", "freeze"), TOWERS, ids=str)
def test_each_family_trains_as_in_plain_transformers(tmp_path, family, freeze):
    MediaCase(tmp_path, family, freeze=freeze).check_trainer(config())


@pytest.mark.parametrize(
    "model",
    [
        {"reuse_embeddings": False},
        {"freeze": ["tower", "projector"]},
        {"freeze": ["tower", "language"]},
        {"freeze": ["projector", "language"]},
        {"fields": {"tie_word_embeddings": True}},
    ],
    ids=str,
)
def test_any_parts_can_be_frozen(tmp_path, model):
    MediaCase(tmp_path, **model).check_trainer(config())


@pytest.mark.parametrize(
    "settings", [{"micro_batch_tokens": 1}, {"micro_batch_tokens": 4096, "recompute": "full"}], ids=str
)
def test_packing_and_recomputing_change_no_gradient(tmp_path, settings):
    MediaCase(tmp_path, freeze=[]).check_trainer(config(**settings))


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("qwen2_5_vl", "value"),
        pytest.param("qwen2_5_vl", "score", marks=pytest.mark.thorough),
        ("qwen3_vl", "score"),
        pytest.param("gemma3", "value", marks=pytest.mark.thorough),
        pytest.param("qwen3_5", "value", marks=pytest.mark.thorough),
    ],
)
def test_a_critic_and_a_reward_model_see_the_media(tmp_path, family, head):
    case = MediaCase(tmp_path, family)
    case.add_score_head()
    case.check_trainer(config(), head=head)


@pytest.mark.parametrize(
    ("family", "freeze", "recompute"),
    [
        ("qwen2_5_vl", ["tower"], "none"),
        ("qwen2_5_vl", ["language"], "none"),
        pytest.param("qwen2_5_vl", [], "none", marks=pytest.mark.thorough),
        ("qwen3_vl", [], "full"),
        pytest.param("gemma3", [], "full", marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_a_rank_with_only_text_joins_the_others(tmp_path, family, freeze, recompute):
    """Every third sample goes to the second of two ranks."""
    case = MediaCase(tmp_path, family, freeze=freeze)
    batch = case.batch()
    text = [place for place, group in enumerate(batch.groups) if group == 0]
    media = [place for place, group in enumerate(batch.groups) if group != 0]
    order = [place for i in range(3) for place in (*media[2 * i : 2 * i + 2], text[i])]
    case.check_trainer(config(recompute=recompute), 2, batch=batch.take(order))


@pytest.mark.parametrize("fault", ["swapped images", "one axis"])
def test_the_check_fails_on_a_planted_fault(tmp_path, fault):
    case = MediaCase(tmp_path)
    if fault == "swapped images":
        case.embeds[1], case.embeds[4] = case.embeds[4], case.embeds[1]
    batch = case.batch()
    if fault == "one axis":
        positions = batch[Column.POSITIONS]
        batch = batch.with_columns({Column.POSITIONS: positions.like(positions.values[:, :1].expand(-1, 3))})
    with pytest.raises(AssertionError, match="is off by"):
        case.check_trainer(config(), batch=batch)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_it_shows_if_images_enter_as_input_embeddings_alone(tmp_path, family):
    case = MediaCase(tmp_path, family)
    trainer, batch = config().build(case.spec, Device()), case.batch([1])
    expected = case.oracle().outputs(batch)[Column.LOGPROBS].values
    embedder = trainer._network.embedder
    embedder.entry = Entry()
    embedder.register_forward_hook(lambda _, cells, features: features[:, :32])
    assert (trainer.forward(batch)[Column.LOGPROBS].values - expected).abs().max() > 0.01


def test_a_model_that_runs_unpacked_is_given_no_two_way_images(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    overrides = {
        "text_config": {"rope_parameters": dict.fromkeys(["full_attention", "sliding_attention"], rope)}
    }
    case = MediaCase(tmp_path, "gemma3", overrides=overrides)
    with pytest.raises(InputError, match="runs unpacked, and so can be given no media"):
        config().build(case.spec, Device()).forward(case.batch())


def test_features_that_do_not_match_the_placeholders_are_refused(tmp_path):
    case = MediaCase(tmp_path)
    batch = case.batch([1])
    wrong = batch.with_columns({Column.EMBEDS: Ragged.from_rows([case.embeds[2]] * len(batch))})
    with pytest.raises(RunError, match="14 embeddings for 10 placeholder tokens"):
        config().build(case.spec, Device()).forward(wrong)


def test_a_group_computes_its_image_tokens_once(tmp_path):
    case, seen = MediaCase(tmp_path), []
    batch = case.batch([2])
    trainer = config(micro_batch_tokens=4096).build(case.spec, Device())
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, inputs, output: (
            seen.append(output.shape[1]) if "MLP" in type(module).__name__ else None
        )
    ):
        trainer.forward(batch)
    responses = [row.tolist() for row in batch[Column.RESPONSE]]
    beginnings = {tuple(row[:end]) for row in responses for end in range(1, len(row))}
    assert len(responses) > 1 and set(seen) == {len(case.prompts[2].ids) + len(beginnings)}


@pytest.mark.parametrize("freeze", [["tower"], ["language"]], ids=str)
def test_trained_parts_are_saved(tmp_path, freeze):
    case = MediaCase(tmp_path, freeze=freeze)
    unbroken, resumed = (config().build(case.spec, Device()) for _ in range(2))
    unbroken.step(case.batch(), ProbeLoss(), lr=0.05)
    unbroken.save(tmp_path / "saved")
    resumed.load(tmp_path / "saved")
    for trainer in (unbroken, resumed):
        trainer.step(case.batch(), ProbeLoss(), lr=0.05)
    assert_agree(assemble([resumed.weights()]), assemble([unbroken.weights()]), 0)


@pytest.mark.parametrize(
    ("family", "processor"),
    [
        ("qwen2_5_vl", {"max_pixels": 256}),
        ("idefics3", {"do_image_splitting": False}),
        ("qwen3_vl", {"max_pixels": 256}),
        *((family, {}) for family in ("qwen2_audio", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3")),
    ],
)
def test_an_export_loads_with_its_processor_in_plain_transformers(tmp_path, family, processor):
    case = MediaCase(tmp_path, family, processor=processor)
    trainer, batch = config().build(case.spec, Device()), case.batch([0, 1, 2])
    trainer.step(batch, ProbeLoss(), lr=0.05)
    export_model(
        tmp_path / "export", copied(trainer.weights()), case.spec, case.tokenizer, torch.device("cpu")
    )
    whole = getattr(transformers, case.spec.hf_config().architectures[0])
    assert not any(whole.from_pretrained(tmp_path / "export", output_loading_info=True)[1].values())

    case.spec = replace(case.spec, folder=tmp_path / "export")
    case.config = case.config.model_copy(update={"processor": {}})  # the export must carry them itself
    expected = case.oracle().outputs(batch)[Column.LOGPROBS].values
    torch.testing.assert_close(trainer.forward(batch)[Column.LOGPROBS].values, expected, rtol=1e-5, atol=1e-5)


def test_an_exports_videos_get_the_processors_settings_too(tmp_path):
    case = MediaCase(tmp_path)
    transformers.AutoProcessor.from_pretrained(case.spec.folder).save_pretrained(case.spec.folder)
    spec, tokenizer = load_model_spec(
        case.config.model_copy(update={"processor": {"max_pixels": 256}}), Device()
    )
    export_model(
        tmp_path / "export", config().build(spec, Device()).weights(), spec, tokenizer, torch.device("cpu")
    )
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "export")
    assert (
        processor.image_processor.size["longest_edge"]
        == processor.video_processor.size["longest_edge"]
        == 256
    )


@pytest.mark.parametrize("freeze", [["tower"], []], ids=str)
def test_bfloat16_differs_by_rounding_alone(tmp_path, freeze):
    """Swapped images would be several times as far off."""
    case = MediaCase(tmp_path, freeze=freeze, dtype="bfloat16")
    trainer, batch = config().build(case.spec, Device()), case.batch([1, 4])
    expected = case.oracle().outputs(batch)[Column.LOGPROBS].values.detach()
    case.embeds[1], case.embeds[4] = case.embeds[4], case.embeds[1]
    right, swapped = (
        (trainer.forward(b)[Column.LOGPROBS].values - expected).abs().mean()
        for b in (batch, case.batch([1, 4]))
    )
    assert right < 0.02 and 5 * right < swapped
    assert trainer.step(batch, ProbeLoss(), lr=0.05).applied
    assert all(shard.tensor.any() for shard in trainer.gradients() if "visual" in shard.region.name)


@pytest.mark.parametrize("freeze", [["tower"], []], ids=str)
@pytest.mark.parametrize(
    ("body", "tower"),
    [("model.", "visual."), ("model.language_model.", "model.visual."), ("model.", "model.visual.")],
    ids=["published", "as in memory", "saved by transformers 5.5"],
)
def test_a_checkpoint_is_read_and_exported_under_its_own_names(tmp_path, body, tower, freeze):
    case = MediaCase(tmp_path, freeze=freeze)
    expected = case.oracle().outputs(case.batch())[Column.LOGPROBS].values
    path = tmp_path / "model" / "model.safetensors"
    stored = {
        tower + name.partition("visual.")[2] if "visual." in name else name.replace("model.", body): t.clone()
        for name, t in load_file(path).items()
    }
    save_file(stored, path, {"format": "pt"})
    spec, tokenizer = load_model_spec(case.config, Device())
    trainer = config().build(spec, Device())
    torch.testing.assert_close(
        trainer.forward(case.batch())[Column.LOGPROBS].values, expected, rtol=1e-5, atol=1e-5
    )
    export_model(tmp_path / "export", copied(trainer.weights()), spec, tokenizer, torch.device("cpu"))
    assert_agree(assemble([ShardFiles(tmp_path / "export").shards()]), stored, 0)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe", "gemma3"])
def test_a_model_that_transformers_has_saved_again_keeps_its_names_and_layout(tmp_path, family):
    """A fresh model is saved unlike the published one: with other prefixes, or other tensors of experts."""
    case = MediaCase(tmp_path, family)
    published, oracle = ShardFiles(case.spec.folder).shapes, case.oracle()
    fresh = type(oracle.model)(oracle.model.config)
    fresh.load_state_dict(oracle.model.state_dict())
    fresh.save_pretrained(case.spec.folder)
    stored = assemble([ShardFiles(case.spec.folder).shards()])
    assert {name: tuple(tensor.shape) for name, tensor in stored.items()} != published
    spec, tokenizer = load_model_spec(case.config, Device())
    trainer, batch = config().build(spec, Device()), case.batch([2])
    expected = oracle.outputs(batch)[Column.LOGPROBS].values
    torch.testing.assert_close(trainer.forward(batch)[Column.LOGPROBS].values, expected, rtol=1e-5, atol=1e-5)
    export_model(tmp_path / "export", copied(trainer.weights()), spec, tokenizer, torch.device("cpu"))
    assert_agree(assemble([ShardFiles(tmp_path / "export").shards()]), stored, 0)


def test_a_qwen3_video_is_stamped_and_resized_as_by_its_own_processor(tmp_path, monkeypatch):
    """The first has a frame left over. The second is within an image's pixel bound, but not a video's."""
    monkeypatch.setitem(SHAPES, "qwen3_vl", [[(5, 16, 24)], [(8, 32, 48)]])
    case = MediaCase(tmp_path, "qwen3_vl")
    expected = [inputs["input_ids"][0].tolist() for inputs in case.oracle().inputs]
    assert [list(prompt.ids) for prompt in case.prompts] == expected
    assert "<1.3 seconds>" in case.tokenizer.decode(expected[0]) and expected[1].count(103) < 4 * 4 * 6


def test_qwen3_5_starts_on_the_host_where_kernels_for_cuda_are_installed(tmp_path, monkeypatch):
    """transformers 5.5 has these names, None if their packages are missing. Later ones choose by device."""
    case, module = MediaCase(tmp_path, "qwen3_5"), transformers.models.qwen3_5.modeling_qwen3_5
    oracle = case.oracle()

    def on_cuda(*args, **kwargs):
        raise RuntimeError("expected a CUDA tensor")

    for name in ("FusedRMSNormGated", "chunk_gated_delta_rule", "causal_conv1d_fn"):
        if getattr(module, name, on_cuda) is None:
            monkeypatch.setattr(module, name, on_cuda)
    before, batch = dict(vars(module)), case.batch([2])
    found = config().build(case.spec, Device()).forward(batch)[Column.LOGPROBS].values
    torch.testing.assert_close(found, oracle.outputs(batch)[Column.LOGPROBS].values, rtol=1e-5, atol=1e-5)
    assert vars(module) == before  # the user's own models keep them


def test_gemmas_pan_and_scan_is_refused(model):
    with pytest.raises(InputError, match=r"processor\.do_pan_and_scan: .* not supported"):
        model("gemma3", processor={"do_pan_and_scan": True})


def test_qwen2_audio_is_read_under_the_names_that_transformers_5_17_saves(tmp_path):
    case = MediaCase(tmp_path, "qwen2_audio")
    expected = case.oracle().outputs(case.batch())[Column.LOGPROBS].values
    path = tmp_path / "model" / "model.safetensors"
    stored = {
        re.sub(r"^language_model(\.model)+", "language_model.model.model", name): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(stored, path, {"format": "pt"})
    trainer = config().build(load_model_spec(case.config, Device())[0], Device())
    torch.testing.assert_close(
        trainer.forward(case.batch())[Column.LOGPROBS].values, expected, rtol=1e-5, atol=1e-5
    )
    assert {shard.region.name for shard in trainer.weights()} < stored.keys()


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen2_vl"])
def test_the_oracles_formula_for_positions_is_that_of_transformers(tmp_path, family):
    """The formula takes its place for videos, in the versions that misplace them."""
    oracle = MediaCase(tmp_path, family).oracle()
    for inputs in oracle.inputs[1:]:
        if PLACES_VIDEOS or "video_grid_thw" not in inputs:
            expected = oracle.model.model.get_rope_index(**inputs)[0]
            assert torch.equal(qwen_positions(oracle.model.config, inputs), expected)
