"""A frozen tower runs once for each medium, and its output is shared only where that is right."""

import pytest
import torch

from rl_core.config import EncoderConfig, ModelConfig
from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.model import load_model_spec
from rl_core.records import Column
from rl_core.testing import tiny_model
from rl_multimodal.encoder import Tower
from rl_multimodal.medium import from_cell
from rl_multimodal.testing import MediaCase, tiny_media_model


@pytest.fixture
def passes():
    """How many media each pass through a tower had."""
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, inputs, output: seen.append(len(output)) if isinstance(module, Tower) else None
    ):
        yield seen


def encoder_of(case, stays=True, **settings):
    return case.spec.media.encoder(
        EncoderConfig(**settings), case.data.media, case.spec.dtype, Device(), stays=stays
    )


def cells_of(case, *rows):
    return [case.prompts[row].cells[Column.MEDIA] for row in rows or range(len(case.prompts))]


def test_each_medium_passes_the_tower_once(tmp_path, passes):
    case = MediaCase(tmp_path, "idefics3")
    encoder = encoder_of(case)
    passes.clear()
    _, stats = encoder.encode(cells_of(case, 1, 0, 1, 2))
    assert (passes, stats["encoder/media"].value, stats["perf/tower_media"].value) == ([1, 1, 1], 4, 3)
    cells, _ = encoder.encode(cells_of(case))
    assert len(passes) == 4
    assert all(map(torch.equal, cells, case.embeds))


def test_the_cache_is_bounded_and_keeps_what_was_used_last(tmp_path, passes):
    case = MediaCase(tmp_path, "idefics3", processor={"do_image_splitting": False})
    size = from_cell(case.embeds[1])[0]["features"].nbytes
    encoder = encoder_of(case, cache_bytes=3 * size)
    runs = []
    for row in (1, 2, 1, 3, 1, 2):
        passes.clear()
        assert encoder.encode(cells_of(case, row))[1]["memory/encoder_cache_bytes"].value <= 3 * size
        runs.append(len(passes))
    assert runs == [1, 2, 0, 1, 0, 1]


@pytest.mark.parametrize(
    "family", ["qwen2_5_vl", "qwen2_vl", "idefics3", "qwen2_audio", "qwen3_vl", "gemma3"]
)
def test_the_batch_size_changes_no_feature(tmp_path, passes, family):
    case = MediaCase(tmp_path, family)
    passes.clear()
    cells, _ = encoder_of(case, batch_media=3).encode(cells_of(case))
    assert passes[0] == 3
    torch.testing.assert_close(list(map(from_cell, cells)), list(map(from_cell, case.embeds)))


def test_a_tower_that_shares_its_device_is_there_only_while_it_encodes(tmp_path):
    case = MediaCase(tmp_path)
    encoder = encoder_of(case, stays=False, cache_bytes=0)
    for _ in range(2):
        assert not sum(p.untyped_storage().nbytes() for p in encoder._tower.parameters())
        assert all(map(torch.equal, encoder.encode(cells_of(case))[0], case.embeds))


def test_a_trainable_tower_turns_reuse_off(tmp_path, passes):
    case = MediaCase(tmp_path, freeze=[])
    assert not passes and case.spec.media.encoder_parameters == 0
    with pytest.raises(
        InputError, match=r"encoder\.batch_media takes effect only where embeddings are reused"
    ):
        encoder_of(case, batch_media=2)


def test_another_model_reads_the_cells_only_if_they_are_right_for_it(model, tmp_path):
    def other(folder, **settings):
        return load_model_spec(ModelConfig(path=str(folder), **settings), Device())[0].media

    actor, same, retrained = (
        model()[0].media,
        tiny_media_model(tmp_path / "a"),
        tiny_media_model(tmp_path / "b", seed=1),
    )
    other(same).check_reads(actor)
    other(retrained, reuse_embeddings=False).check_reads(model(reuse_embeddings=False)[0].media)
    for media, message in [
        (other(retrained), "its tower differs"),
        (other(same, processor={"max_pixels": 256}), "its settings differ"),
        (other(same, freeze=[]), "all models reuse embeddings, or none"),
        (model("qwen2_vl")[0].media, "not of the actor's family"),
        (tiny_model(tmp_path / "text").media, "it reads only text"),
    ]:
        with pytest.raises(InputError, match=message):
            media.check_reads(actor)
