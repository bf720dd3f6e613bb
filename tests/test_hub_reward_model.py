"""A real classifier from the Hub as PPO's reward model. `hatch run test:all` downloads it first."""

import pytest
from huggingface_hub import try_to_load_from_cache
from transformers import pipeline

from rl_launch.testing import TinyProject

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.mark.skipif(not try_to_load_from_cache(SENTIMENT, "model.safetensors"), reason="not downloaded")
def test_ppo_is_rewarded_with_the_log_odds_of_a_positive_sentiment(tmp_path):
    run = TinyProject(tmp_path).train(
        tmp_path / "run", "algorithm.name=ppo", "rewards=[]", f"reward_model.model.path={SENTIMENT}"
    )
    classify = pipeline("text-classification", SENTIMENT, top_k=None, function_to_apply="none", device="cpu")
    for sample in run.samples()[::6]:
        question = sample["prompt"].removeprefix("<s>u:").removesuffix("\na:")
        logits = {item["label"]: item["score"] for item in classify([f"{question}\n{sample['response']}"])[0]}
        assert sample["reward"] == pytest.approx(logits["POSITIVE"] - logits["NEGATIVE"], abs=1e-3)
    assert min(run.series("actor/grad_norm") + run.series("critic/grad_norm")) > 0
