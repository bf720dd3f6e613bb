"""Stop strings in the built-in sampler's decoding forms. On a GPU, `auto` replays graphs."""

import pytest

from rl_core.builtin import TransformersRolloutConfig
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.oracle import load_weights
from rl_core.testing.stopping import check_stop_strings


@pytest.mark.parametrize("decoding", ["auto", "static"])
def test_a_response_ends_with_the_token_that_completes_a_stop_string(tmp_path, device, decoding):
    spec = tiny_model(tmp_path)
    engine = TransformersRolloutConfig(decoding=decoding).build(spec, device)
    load_weights(engine, Oracle(spec).weights())
    check_stop_strings(engine, spec)
