"""Install the package first: the backend is looked up by its entry point, as in a run."""

import pytest

from rl_core import InputError
from rl_core.registry import rollout_config
from rl_core.testing import RolloutContract
from rl_launch.testing import TinyProject


class TestContract(RolloutContract):
    def config(self, **settings):
        return rollout_config("plain")(**settings)


def test_a_whole_run_samples_from_the_trainers_policy(tmp_path):
    project = TinyProject(tmp_path, tie_word_embeddings=True)
    run = project.train(tmp_path / "run", "rollout={backend: plain, batch_samples: 5}")
    assert all(change.any() for change in run.weight_changes().values())
    gaps = run.series("rollout/logprob_gap")
    assert len(gaps) == 3
    assert max(gaps) < 1e-5


def test_another_family_is_refused(tmp_path):
    with pytest.raises(InputError, match="and not qwen3_moe"):
        TinyProject(tmp_path, "qwen3_moe").train(tmp_path / "run", "rollout.backend=plain")
