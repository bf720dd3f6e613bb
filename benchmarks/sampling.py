"""The built-in sampler beside transformers' `generate`: 8 of the quick start's prompts, 8 samples of each.

No token stops a response, so both sides make 64 x 64 tokens, from the whole vocabulary at temperature 1.
Each side first has a short run that is not timed. Ours gets its weights anew before each run, so that its
time includes packing or rounding them.
"""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from figures import Row, in_turns
from training_runs import EXAMPLES
from transformers import AutoModelForCausalLM, GenerationConfig

from rl_core.builtin import TransformersRolloutConfig
from rl_core.device import Device
from rl_core.interfaces import Rollout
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
        do_sample=True, top_k=0, num_return_sequences=SAMPLES, pad_token_id=0
    )
    exact, in_eight_bits = (
        TransformersRolloutConfig(quantization=q).build(spec, device) for q in (None, "int8")
    )
    weights = model.state_dict()

    def ours(engine: Rollout, seed: int, tokens: int = TOKENS, count: int = PROMPTS * SAMPLES) -> float:
        engine.load([[Shard(region, weights[region.name]) for region in engine.wanted()]], seed)
        start, made = time.perf_counter(), 0
        engine.add([Request(i, tuple(prompts[i // SAMPLES]), tokens, seed * count + i) for i in range(count)])
        while engine.pending:
            made += sum(len(completion.tokens) for completion in engine.step())
        return seconds_since(start, made, count * tokens)

    def theirs(seed: int, tokens: int = TOKENS) -> float:
        torch.manual_seed(seed)
        start = time.perf_counter()
        made = model.generate(**padded, max_new_tokens=tokens)[:, padded["input_ids"].shape[1] :]
        return seconds_since(start, made.numel(), PROMPTS * SAMPLES * tokens)

    sides: list[Callable[..., float]] = [partial(ours, exact), theirs, partial(ours, in_eight_bits)]
    in_turns([partial(side, tokens=2) for side in sides], 1)
    wide = in_turns(sides, rounds)
    yield Row("Built-in sampler, 64 x 64 tokens", "`generate`", "s", wide[0], wide[1], reach=3, aim=5)
    yield Row("The same with 8-bit weights", "exact weights", "s", wide[2], wide[0])
    few = in_turns([partial(ours, engine, tokens=128, count=4) for engine in (in_eight_bits, exact)], rounds)
    yield Row("4 x 128 tokens with 8-bit weights", "exact weights", "s", few[0], few[1])


def seconds_since(start: float, made: int, wanted: int) -> float:
    if made != wanted:
        raise SystemExit(f"one side made {made} tokens, and not {wanted}")
    return time.perf_counter() - start
