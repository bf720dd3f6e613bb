"""A classifier's score, against plain transformers on the same conversation."""

from statistics import fmean

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from rl_core.testing import tiny_model, tiny_tokenizer
from rl_launch.testing import TinyProject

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
        score = logits(judge, tiny_tokenizer().encode(sample["prompt"] + sample["response"] + "\n")).item()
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
    run, cut = train(f"reward_model.model.path={judge}", "rewards=[]", "run.steps=1"), []
    for sample in run.samples():
        question = sample["prompt"].removeprefix("<s>u:").removesuffix("\na:")
        ids = tokenizer.encode(f"{question}\n{sample['response']}")
        no, yes = logits(judge, ids[-10:])
        assert sample["reward"] == pytest.approx(float(yes - no), abs=1e-4)
        cut.append(len(ids) > 10)
    assert 0 < fmean(cut) < 1 and run.series("reward_model/cut_share") == [pytest.approx(fmean(cut))]


@pytest.mark.parametrize(
    ("ending", "fields"),
    [("</s>", {"pad_token_id": 2}), ("</s>\n", {}), ("</s>", {"max_position_embeddings": 16})],
    ids=["padded with its end token", "a line break after the end token", "few positions"],
)
def test_finished_and_truncated_responses_are_read_as_whole_turns(tmp_path, ending, fields):
    project = TinyProject(tmp_path)
    judge = tiny_model(tmp_path / "judge", head="score", seed=1, **fields).folder
    for folder in (judge, tmp_path / "model"):
        (folder / "chat_template.jinja").write_text(
            "{% for m in messages %}{{ m.role[0] }}:{{ m.content + " + repr(ending) + " }}{% endfor %}"
            "{% if add_generation_prompt %}a:{% endif %}"
        )
    settings = ["rewards=[]", SPECIAL_IDS_STOP, "algorithm.samples_per_prompt=16", "run.steps=1"]
    run = project.train(tmp_path / "run", f"reward_model.model.path={judge}", *settings)
    tokenizer, limit = AutoTokenizer.from_pretrained(judge), fields.get("max_position_embeddings", 512)
    samples, cut = run.samples(), []
    assert {sample["finish_reason"] for sample in samples} == {"stop", "length"}
    for sample in samples:
        turns = [("user", sample["prompt"][2:].partition("</s>")[0]), ("assistant", sample["response"])]
        ids = tokenizer.apply_chat_template([{"role": r, "content": c} for r, c in turns])["input_ids"]
        assert sample["reward"] == pytest.approx(logits(judge, ids[-limit:]).item(), abs=1e-5)
        cut.append(len(ids) > limit)
    assert any(cut) == (limit == 16) and run.series("reward_model/cut_share") == [pytest.approx(fmean(cut))]


def test_it_reads_its_own_template_though_the_run_uses_another(train, tmp_path):
    judge = tiny_model(tmp_path / "judge", head="score", seed=1).folder
    run = train(f"reward_model.model.path={judge}", "rewards=[]", "data.chat_template=none", "run.steps=1")
    for sample in run.samples()[::5]:
        ids = tiny_tokenizer().encode(f"<s>u:{sample['prompt']}\na:{sample['response']}\n")
        assert sample["reward"] == pytest.approx(logits(judge, ids).item(), abs=1e-5)
