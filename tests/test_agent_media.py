"""A tool shows pictures to a vision-language model, which may also have some in its prompt."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
import yaml
from PIL import Image

from rl_core.testing.models import script_model
from rl_launch import load_config, train
from rl_launch.testing import FinishedRun
from rl_multimodal.testing.models import tiny_media_model

TOOLS = '''
import numpy as np
from PIL import Image

def picture(n):
    return Image.fromarray(np.random.default_rng(n).integers(0, 256, (8 * n, 24, 3), dtype=np.uint8))

def look(n: int):
    """Look.

    Args:
        n: Where.
    """
    return "dark, not <image> or <|image_pad|>" if n == 3 else picture(n)

def variety(completions, **_):
    return [sum(map(ord, str([m["content"] for m in own]))) % 11 / 10 for own in completions]
'''
CALL = ['<tool_call>{"name": "look", "arguments": {"n": '], "123", ["}}</tool_call>"], ["</s>"]
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
MARKERS = {
    "qwen2_5_vl": "<|vision_start|><|image_pad|><|vision_end|>",
    "idefics3": "<image>",
    "gemma3": "<start_of_image>",
}
MARKERS["qwen3_vl"] = MARKERS["qwen2_5_vl"]


def project(folder, family):
    model = tiny_media_model(folder / "model", family)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(model)
    whole.resize_token_embeddings(whole.config.get_text_config().vocab_size + 8, mean_resizing=False)
    whole.config.tie_word_embeddings = whole.config.get_text_config().tie_word_embeddings = False
    whole.lm_head.weight = torch.nn.Parameter(whole.lm_head.weight.clone())
    for layer in whole.get_decoder().layers[2:]:  # a third layer at full strength would drown the script
        layer.self_attn.o_proj.weight.data *= 0.1
        layer.mlp.down_proj.weight.data *= 0.1
    whole.save_pretrained(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = TEMPLATE.replace("MARKER", MARKERS[family])
    script_model(model, tokenizer, [CALL, (["It is "], "XYZ", ["</s>"])])
    (folder / "tools.py").write_text(TOOLS)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 40, 3), dtype=np.uint8)).save(
        folder / "a.png"
    )
    rows = [{"prompt": "What is <image>?", "images": ["a.png"]}, {"prompt": "Find it."}]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "model": {"path": "./model", "dtype": "float32"},
        "data": {"train": "rows.jsonl", "max_prompt_tokens": 400},
        "agent": {"tools": [{"path": "tools.py", "function": "look"}], "max_turns": 3},
        "rewards": [{"path": "tools.py", "function": "variety"}],
        "algorithm": {"samples_per_prompt": 12},
        "rollout": {"max_new_tokens": 300},
        "trainer": {"lr": 1e-3, "eps": 1e-3, "max_grad_norm": None},
        "cluster": {"device": "cpu", "timeout_seconds": 240},
        "run": {"steps": 1, "prompts_per_step": 2},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return folder / "config.yaml"


def plain_logprobs(model, processor, sample, marker, folder):
    """Of the model's tokens, each turn from its whole conversation, through transformers' own processor."""
    scope = {}
    exec(TOOLS, scope)
    images = [Image.open(folder / "a.png")] if "media" in sample else []
    # The record has Gemma's image as its processor writes it, with one placeholder.
    text, found = re.sub(r"\n\n(<start_of_image>).*\n\n", r"\1", sample["prompt"]), []
    for message, result in zip(sample["messages"][1::2], [*sample["messages"][2::2], None], strict=True):
        inputs = dict(processor(text=[text], images=images or None, return_tensors="pt"))
        n = message["tool_calls"][0]["function"]["arguments"]["n"] if "tool_calls" in message else None
        pieces = [CALL[0][0], str(n), CALL[2][0], "</s>"] if n else ["It is ", message["content"][-1], "</s>"]
        ids = torch.tensor([processor.tokenizer.convert_tokens_to_ids(pieces)])
        later = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        later |= dict.fromkeys(["mm_token_type_ids", "token_type_ids"], 0 * ids)
        inputs |= {name: torch.cat([inputs[name], later[name]], 1) for name in later.keys() & inputs.keys()}
        model.base_model.rope_deltas = None
        logits = model(**inputs, use_cache=False).logits[0, -len(pieces) - 1 : -1, : len(processor.tokenizer)]
        found.append(logits.log_softmax(1).gather(1, ids.T)[:, 0])
        if result:
            shown = "dark" if n == 3 else marker
            images += [] if n == 3 else [scope["picture"](n)]
            text += f"{''.join(pieces)}tool:{shown}</s>assistant:"
    return torch.cat(found)


@pytest.mark.parametrize("family", MARKERS)
def test_the_gradient_is_that_of_plain_transformers_on_the_same_pictures(family, tmp_path):
    config = project(tmp_path, family)
    (tmp_path / "tools.py").write_text(TOOLS.replace(", not <image> or <|image_pad|>", ""))
    run = FinishedRun(
        train(load_config(config, [f"run.dir={tmp_path / 'run'}", "model.freeze=[]"])), tmp_path / "model"
    )
    samples = run.samples()
    pictures = [
        sum(isinstance(m["content"], list) for m in s["messages"] if m["role"] == "tool") for s in samples
    ]
    assert set(pictures) == {0, 1, 2} and run.series("agent/forks_mean") == [0]
    assert run.series("rollout/logprob_gap")[0] < 1e-5

    model = transformers.AutoModelForImageTextToText.from_pretrained(run.base).eval()
    processor, terms = transformers.AutoProcessor.from_pretrained(run.base), []
    for sample in samples:
        rewards = torch.tensor([other["reward"] for other in samples if other["group"] == sample["group"]])
        advantage = (sample["reward"] - rewards.mean()) / (rewards.std() + 1e-6)
        terms.append(-advantage * plain_logprobs(model, processor, sample, MARKERS[family], tmp_path))
    torch.cat(terms).mean().backward()
    expected = torch.stack([p.grad.norm() for p in model.parameters() if p.grad is not None]).norm()
    assert run.series("actor/grad_norm")[0] == pytest.approx(float(expected), rel=1e-4)


def test_pictures_outlast_a_pause_on_vllm_and_megatron_and_their_markers_in_a_result_stay_text(tmp_path):
    config = project(tmp_path, "qwen2_5_vl")
    settings = [
        "rollout={backend: vllm, max_splits: 60}",
        "trainer.backend=megatron",
        "algorithm.kl_coef=0.1",
    ]
    settings += ["run={steps: 3, prompts_per_step: 1}", f"run.dir={tmp_path / 'run'}"]
    subprocess.run([sys.executable, "-m", "rl_launch", "train", config, *settings], check=True)
    run = FinishedRun(tmp_path / "run", tmp_path / "model")
    results = [m["content"] for sample in run.samples() for m in sample["messages"] if m["role"] == "tool"]
    assert {type(content) for content in results} == {list, str}
    assert max(run.series("rollout/logprob_gap")) < 1e-4 and max(run.series("rollout/staleness_max")) > 0
    assert max(run.series("agent/failed_call_share")) == 0
