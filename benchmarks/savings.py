"""How many times less arithmetic each technique leaves, counted on the samples of a finished run."""

import json
from pathlib import Path
from statistics import fmean

from rl_core.device import Device
from rl_core.flops import Work, costs_of
from rl_core.model import load_model_spec
from rl_launch import load_config

TECHNIQUES = ("no padding", "a prompt once", "skipping")


def savings(folder: Path) -> dict[str, float]:
    """Each is on top of those before it. Without any, every sample is padded to its step's longest."""
    config = load_config(folder / "config.yaml")
    spec, tokenizer = load_model_spec(config.model, Device())
    costs, has_kl = costs_of(spec.text_config()), "reference" in config.models
    assert costs is not None
    passes = 5 if has_kl else 4  # generation, the reference, and three for the update

    def flops(prompt: int, responses: list[int]) -> int:
        work = Work(outputs=sum(responses))
        work.add_run(prompt)
        for length in responses:
            work.add_run(length - 1, prompt)
        return costs.forward(work)

    totals = [0.0] * (1 + len(TECHNIQUES))
    for file in folder.glob("samples/*.jsonl"):
        samples = [json.loads(line) for line in file.read_text().splitlines()]
        groups = [[s for s in samples if s["group"] == group] for group in {s["group"] for s in samples}]
        prompts = [len(tokenizer.encode(group[0]["prompt"], add_special_tokens=False)) for group in groups]
        totals[0] += passes * len(samples) * flops(max(prompts), [max(s["tokens"] for s in samples)])
        for prompt, group in zip(prompts, groups, strict=True):
            lengths, mean = [s["tokens"] for s in group], fmean(s["reward"] for s in group)
            teaching = [s["tokens"] for s in group if has_kl or s["reward"] != mean]
            totals[1] += passes * sum(flops(prompt, [length]) for length in lengths)
            totals[2] += passes * flops(prompt, lengths)
            totals[3] += flops(prompt, lengths) + ((passes - 1) * flops(prompt, teaching) if teaching else 0)
    return {name: totals[n] / totals[n + 1] for n, name in enumerate(TECHNIQUES)}
