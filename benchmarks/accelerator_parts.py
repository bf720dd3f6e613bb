"""The parts of accelerator.py that time one back end, each in a process of its own.

    accelerator_parts.py FOLDER decoding | transformers | megatron

FOLDER is a project of accelerator_workload.py. It prints lines of a Markdown list.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from ceilings import copy_rate, product_rate, seconds_of
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, GenerationConfig

from rl_core.algorithms import PolicyLoss
from rl_core.device import Device
from rl_core.flops import Work, costs_of
from rl_core.model import ModelSpec, load_model_spec
from rl_core.records import Batch, Column, Ragged, Request, Shard
from rl_core.sizing.estimates import Widths
from rl_launch import Config, load_config

_TOP_KERNELS, _PROFILED_TOKENS, _ROUNDS = 8, 33, 3


def decoding(config: Config, spec: ModelSpec, device: Device) -> Iterator[str]:
    """Both sides' times include the prompts' own pass."""
    batch, tokens = random_batch(config, spec), config.rollout.max_new_tokens
    prompts = torch.stack(batch[Column.PROMPT].rows).to(device.torch)
    model: Any = AutoModelForCausalLM.from_pretrained(spec.folder, dtype=spec.dtype)
    weights = model.to(device.torch).state_dict()
    engine = config.rollout.build(spec, device)
    engine.load([[Shard(region, weights[region.name]) for region in engine.wanted()]], 0)
    lists = [tuple(prompt) for prompt in batch[Column.PROMPT].to_lists()]

    def ours(count: int) -> None:
        engine.add([Request(number, prompt, count, seed=number) for number, prompt in enumerate(lists)])
        made = 0
        while engine.pending:
            made += sum(len(completion.tokens) for completion in engine.step())
        _check_count(made, len(batch) * count)

    def theirs(count: int) -> None:
        settings = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=count, pad_token_id=0)
        made = model.generate(prompts, settings, attention_mask=torch.ones_like(prompts))
        _check_count(made.numel() - prompts.numel(), len(batch) * count)

    for warming_up in (ours, theirs):
        warming_up(4)
    own = median(seconds_of(partial(ours, tokens), device) for _ in range(_ROUNDS))
    peer = seconds_of(partial(theirs, tokens), device)
    # Each step reads the weights, each prompt's keys once, and on average half of each response's.
    widths = Widths.of(model.config)
    cached = config.run.prompts_per_step * prompts.shape[1] + len(batch) * tokens / 2
    elements = model.num_parameters() + cached * widths.layers * widths.keys_and_values
    rate = copy_rate(device, 2**26 if device.kind == "cpu" else 2**30)
    limit = tokens * elements * spec.dtype.itemsize / rate
    yield (
        f"- Decoding: {own:.3g} s, or {len(batch) * tokens / own:,.0f} tokens a second."
        f" `generate` takes {peer:.3g} s, which is {peer / own:.2f}x as long."
        f" The memory's {rate / 1e9:,.0f} GB/s allow {limit:.3g} s, and ours is {own / limit:.1f}x that."
    )
    yield from top_kernels(partial(ours, min(tokens, _PROFILED_TOKENS)), device)


def update(config: Config, spec: ModelSpec, device: Device) -> Iterator[str]:
    batch, trainer = random_batch(config, spec), config.trainer.build(spec, device)
    step = partial(trainer.step, batch, PolicyLoss(), lr=config.trainer.lr)
    if not (first := step()).applied:
        raise SystemExit(f"the gradient's norm is {first.grad_norm}")
    seconds = median(seconds_of(step, device) for _ in range(_ROUNDS))
    if (costs := costs_of(spec.text_config())) is None:
        raise SystemExit("there is no formula for this model's FLOPs")
    reached = 3 * costs.forward(Work.of(batch, range(len(batch)), "lm")) / seconds
    best = product_rate(device, spec.dtype, 512 if device.kind == "cpu" else 8192)
    yield (
        f"- Update with `{config.trainer.backend}`: {seconds:.3g} s at {reached / 1e12:.3g} TFLOP/s,"
        f" which is {reached / best:.1%} of the {best / 1e12:.3g} of a large matrix product."
        f" Its first gradient norm is {first.grad_norm:.4g}."
    )
    yield from top_kernels(step, device)


def random_batch(config: Config, spec: ModelSpec) -> Batch:
    random, size = torch.Generator().manual_seed(0), config.algorithm.samples_per_prompt
    groups = [sample // size for sample in range(config.run.prompts_per_step * size)]

    def rows(count: int, length: int) -> Ragged:
        return Ragged(
            torch.randint(1, spec.vocab_size, (count * length,), generator=random), [length] * count
        )

    responses = rows(len(groups), config.rollout.max_new_tokens)
    columns: dict[str, Ragged] = {
        Column.PROMPT: rows(config.run.prompts_per_step, config.data.max_prompt_tokens).take(groups),
        Column.RESPONSE: responses,
        Column.LOSS_MASK: responses.like(torch.ones_like(responses.values, dtype=torch.bool)),
        Column.ADVANTAGES: responses.like(responses.spread(torch.randn(len(groups), generator=random))),
    }
    return Batch(range(len(groups)), groups, columns, frozenset({Column.PROMPT}))


def top_kernels(action: Callable[[], object], device: Device) -> Iterator[str]:
    """Without a GPU, the operators' time on the host."""
    on_gpu = device.kind == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as found:
        seconds = seconds_of(action, device)
    own = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    events = sorted(((getattr(e, own) / 1e6, e.count, e.key) for e in found.key_averages()), reverse=True)
    total = sum(time for time, _, _ in events)
    yield f"  Under the profiler, kernels take {total:.3g} s of {seconds:.3g} s:"
    for time, count, name in events[:_TOP_KERNELS]:
        yield f"  - {time / total:.1%} in {count:,} calls of `{name[:100]}`"


def _check_count(made: int, wanted: int) -> None:
    if made != wanted:
        raise SystemExit(f"one side made {made} tokens, and not {wanted}")


def main() -> None:
    folder, part = sys.argv[1:]
    config = load_config(Path(folder, "config.yaml"), [f"trainer.backend={part}"] * (part != "decoding"))
    device = Device.find(config.cluster.device)
    device.activate()
    spec, _ = load_model_spec(config.model, device)
    for line in (decoding if part == "decoding" else update)(config, spec, device):
        print(line, flush=True)


if __name__ == "__main__":
    main()
