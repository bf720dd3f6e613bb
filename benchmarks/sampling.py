"""The built-in sampler beside transformers' `generate`: 8 of the quick start's prompts, 8 samples of each.

No token stops a response, so both sides make 64 x 64 tokens, from the whole vocabulary at temperature 1.
"""

import json
import time
from collections.abc import Iterator
from typing import Any

import torch
from figures import Row, in_turns
from training_runs import EXAMPLES
from transformers import AutoModelForCausalLM, GenerationConfig

from rl_core.builtin import TransformersRolloutConfig
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_core.records import Request, Shard
from rl_launch import load_config

PROMPTS, SAMPLES, TOKENS = 8, 8, 64


def rows(rounds: int) -> Iterator[Row]:
    device = Device()
    device.activate()  # the allocator settings, for both
    spec, tokenizer = load_model_spec(load_config(EXAMPLES / "quickstart.yaml").model, device)
    lines = (EXAMPLES / "arithmetic/train.jsonl").read_text().splitlines()[:PROMPTS]
    chats = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in lines]
    prompts: Any = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    padded = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")

    model: Any = AutoModelForCausalLM.from_pretrained(spec.folder, dtype=spec.dtype, trust_remote_code=False)
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=TOKENS, num_return_sequences=SAMPLES, pad_token_id=0
    )
    engine, weights = TransformersRolloutConfig().build(spec, device), model.state_dict()
    engine.load([[Shard(region, weights[region.name]) for region in engine.wanted()]], 0)

    def ours(seed: int) -> float:
        start, made, count = time.perf_counter(), 0, PROMPTS * SAMPLES
        engine.add([Request(i, tuple(prompts[i // SAMPLES]), TOKENS, seed * count + i) for i in range(count)])
        while engine.pending:
            made += sum(len(completion.tokens) for completion in engine.step())
        return seconds_since(start, made)

    def theirs(seed: int) -> float:
        torch.manual_seed(seed)
        start = time.perf_counter()
        return seconds_since(start, model.generate(**padded)[:, padded["input_ids"].shape[1] :].numel())

    sides = in_turns([ours, theirs], rounds)
    yield Row("Built-in sampler, 64 x 64 tokens", "`generate`", "s", sides[0], sides[1], reach=2.5, aim=4)


def seconds_since(start: float, tokens: int) -> float:
    if tokens != PROMPTS * SAMPLES * TOKENS:
        raise SystemExit(f"one side made {tokens} tokens")
    return time.perf_counter() - start
