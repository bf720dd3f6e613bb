"""The workload of accelerator.py: random models of published shapes, and prompts of random letters."""

import json
from dataclasses import dataclass
from pathlib import Path
from random import Random
from string import ascii_letters
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Tokenizer
from transformers.utils import logging

from rl_core.device import Device

_FIELDS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
SHAPES = {
    "Qwen3-0.6B": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
    "Qwen2.5-1.5B": ("qwen2", 28, 1536, 8960, 12, 2, 128, 151936),
    "tiny": ("qwen2", 2, 32, 64, 4, 2, 8, 256),
}
_REWARD = '''
from zlib import crc32


def score(response, answer):
    """It differs from sample to sample, so that every one is trained on."""
    return crc32(response.encode()) / 2**32
'''


@dataclass(frozen=True)
class Sizes:
    """Of one step. Every prompt and every response has exactly these lengths."""

    prompts: int = 16
    samples_per_prompt: int = 8
    prompt_tokens: int = 256
    response_tokens: int = 256

    def __str__(self) -> str:
        return (
            f"{self.prompts} prompts of {self.prompt_tokens} tokens,"
            f" each with {self.samples_per_prompt} responses of {self.response_tokens}"
        )


TINY = Sizes(2, 4, 8, 12)


def write_project(
    folder: Path, shape: str, sizes: Sizes, device: Device, dtype: str, pass_samples: int
) -> None:
    """`model/`, `train.jsonl`, `reward.py` and `config.yaml`. A training pass has `pass_samples` samples."""
    fields: dict[str, Any] = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    config = AutoConfig.for_model(**fields, tie_word_embeddings=True, bos_token_id=None, eos_token_id=None)
    torch.manual_seed(0)
    logging.disable_progress_bar()
    with device.torch:
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    model.save_pretrained(folder / "model")
    _tokenizer(fields["vocab_size"]).save_pretrained(folder / "model")

    random = Random(0)
    prompts = (
        "".join(random.choices(ascii_letters, k=sizes.prompt_tokens)) for _ in range(8 * sizes.prompts)
    )
    rows = ({"prompt": prompt, "answer": "none"} for prompt in prompts)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(_REWARD)
    settings = {
        "model": {"path": "./model", "dtype": dtype},
        "data": {"train": "train.jsonl", "max_prompt_tokens": sizes.prompt_tokens, "shuffle": False},
        "rewards": [{"path": "reward.py", "function": "score"}],
        "algorithm": {"name": "grpo", "samples_per_prompt": sizes.samples_per_prompt, "kl_coef": 0.0},
        "rollout": {"max_new_tokens": sizes.response_tokens},
        "trainer": {"micro_batch_tokens": pass_samples * (sizes.prompt_tokens + sizes.response_tokens)},
        "cluster": {"device": device.kind},
        "run": {"dir": "run", "steps": 100, "prompts_per_step": sizes.prompts, "save_every": 0},
    }
    (folder / "config.yaml").write_text(json.dumps(settings))


def _tokenizer(rows: int) -> Qwen2Tokenizer:
    """A letter is a token. The end token has no row in the model, so that no response ends early."""
    tokens = ["<pad>", *ascii_letters, *(f"w{row}" for row in range(1 + len(ascii_letters), rows)), "<end>"]
    return Qwen2Tokenizer(
        vocab={token: number for number, token in enumerate(tokens)},
        merges=[],
        unk_token="<pad>",
        pad_token="<pad>",
        eos_token="<end>",
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    )
