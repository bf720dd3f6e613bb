"""The built-in sampler on prompts with media, against the whole model in plain transformers."""

import pytest

from rl_core.builtin import TransformersRolloutConfig
from rl_core.device import Device
from rl_core.errors import RunError
from rl_core.testing.oracle import cut, load_weights
from rl_multimodal.testing import MediaCase
from rl_multimodal.testing.oracle import SHAPES


@pytest.mark.parametrize("family", SHAPES)
def test_each_family_samples_as_in_plain_transformers(tmp_path, family):
    case = MediaCase(tmp_path, family)
    engine, oracle = TransformersRolloutConfig().build(case.spec, Device()), case.oracle()
    load_weights(engine, oracle.weights())
    case.check_rollout(engine, oracle)


@pytest.mark.parametrize(
    ("family", "freeze", "changed"),
    [("qwen2_5_vl", ["tower"], "merger"), ("qwen2_5_vl", [], "blocks"), ("qwen3_vl", ["tower"], "deepstack")],
)
def test_the_engine_follows_a_change_of_vision_weights_alone(tmp_path, family, freeze, changed):
    case = MediaCase(tmp_path, family, freeze=freeze)
    case.check_follows(TransformersRolloutConfig().build(case.spec, Device()), changed)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_a_placeholder_is_never_sampled(tmp_path, family):
    case = MediaCase(tmp_path, family, {"tie_word_embeddings": False})
    case.check_bans_placeholders(TransformersRolloutConfig().build(case.spec, Device()))


def test_weights_without_the_projector_are_refused(tmp_path):
    case = MediaCase(tmp_path)
    engine = TransformersRolloutConfig().build(case.spec, Device())
    regions = [region for region in engine.wanted() if "merger" not in region.name]
    with pytest.raises(RunError, match=r"no weights for (model\.)?visual\.merger"):
        engine.load([cut(case.oracle().weights(), regions)], 0)
