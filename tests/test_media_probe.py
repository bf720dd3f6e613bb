"""The probe and the replay of rollouts, on a model with media."""

import yaml

from rl_launch import load_config, train
from rl_launch.tools.compare import compare
from rl_multimodal.testing import MediaCase


def test_a_replay_with_media_has_the_same_layers_and_gradients(tmp_path):
    MediaCase(tmp_path)
    (tmp_path / "rewards.py").write_text("def score(response, answer): return sum(map(ord, response)) % 7")
    settings = {
        "model": {"path": "./model", "dtype": "float32"},
        "data": {"train": "rows.jsonl"},
        "rewards": [{"path": "rewards.py", "function": "score"}],
        "algorithm": {"samples_per_prompt": 2},
        "rollout": {"max_new_tokens": 4},
        "cluster": {"device": "cpu"},
        "run": {"steps": 1, "prompts_per_step": 5},
        "probe": {"layers": "all"},
    }
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    first = train(load_config(config, [f"run.dir={tmp_path / 'first'}", "run.save_rollouts=true"]))
    replay = [f"run.dir={tmp_path / 'again'}", f"run.replay={first}", "trainer.micro_batch_tokens=30"]
    comparison = compare(first, train(load_config(config, replay)))
    assert (comparison.divergences, comparison.unmatched) == ([], [])
    assert comparison.agreeing > 30
