"""A classifier's score, against plain transformers on the same conversation."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from rl_core.testing import tiny_model, tiny_tokenizer

# Special tokens leave no text, so they end a response here.
SPECIAL_IDS_STOP = "rollout.stop_ids=[0, 1, 3]"


def logits(folder, ids):
    with torch.no_grad():
        return AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("algorithm", ["grpo", "dapo", "ppo", "dpo"])
def test_with_the_policy_s_tokenizer_it_reads_the_token_ids(algorithm, train, tmp_path):
    judge = tiny_model(tmp_path / "judge", head="score", seed=1).folder
    run = train(
        f"reward_model={{model: {{path: {judge}}}, weight: 0.5}}",
        f"algorithm={{name: {algorithm}, overlong: null}}",
        SPECIAL_IDS_STOP,
        "run.steps=2",
    )
    whole = [sample for sample in run.samples() if len(sample["response"]) == sample["tokens"]]
    for sample in (whole[0], whole[-1]):
        score = logits(judge, tiny_tokenizer().encode(sample["prompt"] + sample["response"])).item()
        assert sample["rewards"]["reward_model"] == pytest.approx(score, abs=1e-5)
        assert sample["reward"] == pytest.approx(sample["rewards"]["lowercase"] + score / 2, abs=1e-5)


def test_with_its_own_chat_template_it_reads_the_conversation(project, train, tmp_path):
    judge = tiny_model(tmp_path / "judge", "qwen3", head="score", seed=1).folder
    (judge / "chat_template.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    run = train(
        f"reward_model.model.path={judge}",
        "rewards=[]",
        f"data={{eval: {project.folder}/test.jsonl, suffix: Be brief}}",
    )
    for sample in (run.samples()[0], run.samples()[-1], run.samples("evaluations")[-1]):
        question = sample["prompt"].removeprefix("<s>u:").removesuffix("\na:")
        ids = AutoTokenizer.from_pretrained(judge).encode(f"[{question}][{sample['response']}]")
        assert sample["reward"] == pytest.approx(logits(judge, ids).item(), abs=1e-5)


def test_an_encoder_with_two_labels_gives_log_odds_and_loses_the_start_of_a_long_text(train, tmp_path):
    judge, tokenizer = tmp_path / "judge", tiny_tokenizer()
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
    config = AutoConfig.for_model(
        "bert", vocab_size=100, max_position_embeddings=10, initializer_range=1.0, **sizes
    )
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(judge)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(judge)
    for sample in train(f"reward_model.model.path={judge}", "rewards=[]", "run.steps=1").samples()[::3]:
        question = sample["prompt"].removeprefix("<s>u:").removesuffix("\na:")
        no, yes = logits(judge, tokenizer.encode(f"{question}\n{sample['response']}")[-10:])
        assert sample["reward"] == pytest.approx(float(yes - no), abs=1e-4)
