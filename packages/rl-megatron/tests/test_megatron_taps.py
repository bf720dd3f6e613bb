import pytest

from rl_core.device import Device
from rl_core.taps import listening
from rl_core.testing import run_ranks, tiny_model
from rl_core.testing.oracle import assert_taps
from rl_core.testing.training import random_batch
from rl_megatron import MegatronTrainerConfig


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, {"tensor_parallel": 2, "context_parallel": 2}),
        (2, {"context_parallel": 2, "context_split": "ring"}),
        (2, {"pipeline_parallel": 2, "virtual_stages": 2}),
    ],
)
def test_the_ranks_together_tap_every_token_at_every_layer(ranks, layout, tmp_path):
    spec, batch = tiny_model(tmp_path, num_hidden_layers=4), random_batch()

    def tap():
        trainer, tapped = MegatronTrainerConfig(forward_batch_tokens=40, **layout).build(spec, Device()), []
        with listening(trainer.layers(), lambda *found: tapped.append(found)):
            trainer.forward(batch)
        return tapped

    assert_taps(spec, "lm", batch, [found for tapped in run_ranks(ranks, tap) for found in tapped])
