"""Time the built-in trainer's update of Gemma 3 and Qwen3.5 on one group, packed and unpacked.

Unpacked, each sample is a padded row with its own copy of the prompt, and transformers mixes the tokens.
The models are random. They have the proportions of Gemma 3 1B and Qwen3.5-0.8B at a quarter of the width, and
one period of their layer types. The vocabulary keeps about its share of the parameters.
"""

import argparse
import math
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from figures import HEADER, Row, in_turns

from rl_core.builtin import TransformersTrainerConfig
from rl_core.device import Device
from rl_core.interfaces import Trainer
from rl_core.records import Batch, Column, Ragged
from rl_core.testing import tiny_model
from rl_core.testing.training import ProbeLoss

PROMPT_TOKENS, RESPONSE_TOKENS, SAMPLES = 1024, 64, 8
_COMMON = {"max_position_embeddings": 4096, "tie_word_embeddings": True, "num_key_value_heads": 1}
MODELS: dict[str, dict[str, Any]] = {
    "gemma3_text": {
        "hidden_size": 288,
        "intermediate_size": 1728,
        "num_attention_heads": 4,
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
        "sliding_window": 512,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "vocab_size": 16384,
    },
    "qwen3_5_text": {
        "hidden_size": 256,
        "intermediate_size": 896,
        "num_attention_heads": 2,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "vocab_size": 10240,
    },
}


def group(prompt_tokens: int, vocabulary: int) -> Batch:
    """The responses differ from their first token on, and all have an advantage."""
    random = torch.Generator().manual_seed(0)
    responses = torch.randint(vocabulary, (SAMPLES, RESPONSE_TOKENS), generator=random)
    responses[:, 0] = torch.arange(SAMPLES)
    columns: dict[str, Ragged] = {
        Column.PROMPT: Ragged.from_rows(
            [torch.randint(vocabulary, (prompt_tokens,), generator=random)] * SAMPLES
        ),
        Column.RESPONSE: Ragged.from_rows(responses),
        Column.ADVANTAGES: Ragged.from_rows(torch.linspace(-1, 1, SAMPLES)[:, None].expand_as(responses)),
    }
    return Batch(range(SAMPLES), [0] * SAMPLES, columns)


def update(trainer: Trainer, batch: Batch, _: int) -> tuple[float, float]:
    """The seconds for the forward pass, the backward pass and the optimiser, and the gradient's norm."""
    start = time.perf_counter()
    norm = trainer.step(batch, ProbeLoss(), lr=1e-6).grad_norm
    return time.perf_counter() - start, norm


def compare(family: str, folder: Path, rounds: int) -> Row:
    fields = {**_COMMON, **MODELS[family]}
    spec = replace(tiny_model(folder, family, **fields), vocab_size=fields["vocab_size"])
    trainers = [TransformersTrainerConfig().build(spec, Device())]
    with mock.patch("rl_core.builtin.network.adopt_attention", return_value=False):
        trainers.append(TransformersTrainerConfig().build(spec, Device()))
    for trainer in trainers:
        update(trainer, group(1, spec.vocab_size), 0)  # to warm up
    batch = group(PROMPT_TOKENS, spec.vocab_size)
    packed, unpacked = in_turns([partial(update, trainer, batch) for trainer in trainers], rounds)
    for (_, ours), (_, theirs) in zip(packed, unpacked, strict=True):
        if not math.isclose(ours, theirs, rel_tol=1e-3):
            raise SystemExit(f"{family}: the gradient's norm is {ours} packed, and {theirs} unpacked")
    ours_seconds, their_seconds = ([seconds for seconds, _ in side] for side in (packed, unpacked))
    return Row(family, "unpacked", "s", ours_seconds, their_seconds, reach=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    Device().activate()
    print(HEADER)
    for family in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            print(compare(family, Path(folder), rounds).line(), flush=True)


if __name__ == "__main__":
    main()
