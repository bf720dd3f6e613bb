"""Trained tokens per second of each kind of rollout, when response lengths have a long tail.

    python benchmarks/long_tail.py

SmolLM2-135M answers arithmetic questions in a sentence, and one prompt in eight asks it for a story. The
learning rate is 0, so that every run samples one policy; the update still does all its work, and the reward
varies in every group, so that no sample is skipped. All steps count, the pipeline's filling and draining too.
"""

import argparse
import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
from training_runs import EXAMPLES, Measured, train

STEPS, MAX_NEW_TOKENS = 10, 256
TOPICS = ("a lighthouse", "a lost dog", "a long journey", "an old map", "a storm", "two friends", "a robot")
VARIANTS = {
    "cap": ["rollout={max_splits: 4, split: cap}"],
    "interrupt": ["rollout={max_splits: 4, split: interrupt}"],
    "asynchronous": ["rollout={asynchronous: true, max_staleness: 4}"],
}


def noise(response: str, answer: str) -> float:
    return zlib.crc32(response.encode()) / 2**32


def write_prompts(path: Path) -> None:
    rows = [json.loads(line) for line in (EXAMPLES / "arithmetic/train.jsonl").read_text().splitlines()]
    for number, row in enumerate(rows):
        story = f"Write a long story about {TOPICS[number % len(TOPICS)]}."
        row["prompt"] = story if number % 8 == 0 else f"{row['prompt']} Reply with only the number."
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def workload(scratch: Path, steps: int, max_new_tokens: int) -> list[str]:
    """Overrides of the quick start's config."""
    write_prompts(scratch / "prompts.jsonl")
    return [
        f"data={{train: {scratch}/prompts.jsonl, eval: null, shuffle: false}}",
        f"rewards=[{{path: {__file__}, function: noise}}]",
        f"rollout={{max_new_tokens: {max_new_tokens}, temperature: 0.7}}",
        f"run={{steps: {steps}, prompts_per_step: 8, save_every: 0}}",
        "algorithm.samples_per_prompt=2",
        "trainer.lr=0",
    ]


def trained_lengths(run: Measured) -> list[int]:
    lines = (line for path in run.folder.glob("samples/*.jsonl") for line in path.read_text().splitlines())
    return sorted(sample["tokens"] for sample in map(json.loads, lines) if "dropped" not in sample)


def distance(one: list[int], other: list[int]) -> float:
    """The Kolmogorov-Smirnov statistic of two sorted samples."""
    shares = [np.searchsorted(values, one + other, side="right") / len(values) for values in (one, other)]
    return float(np.abs(shares[0] - shares[1]).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--max-new-tokens", type=int, default=MAX_NEW_TOKENS)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = parser.parse_args()
    variants: dict[str, list[str]] = {"synchronous": []}
    variants |= {name: VARIANTS[name] for name in options.only}
    with tempfile.TemporaryDirectory() as scratch:
        settings = workload(Path(scratch), options.steps, options.max_new_tokens)
        first: tuple[float, list[int]] | None = None
        for name, overrides in variants.items():
            run = train(EXAMPLES / "quickstart.yaml", [*settings, *overrides], Path(scratch, name), {})
            lengths, seconds = trained_lengths(run), sum(run.series("time/step"))
            speed = sum(lengths) / seconds
            first = first or (speed, lengths)
            print(
                f"{name:14}{speed:5.0f} tokens/s, {speed / first[0]:.2f}x; generating took"
                f" {sum(run.series('time/generate')):.0f} of {seconds:.0f} s. {len(lengths)} samples, of mean"
                f" length {np.mean(lengths):.1f}, KS distance {distance(lengths, first[1]):.3f},"
                f" percentiles 50, 75, 90: {np.percentile(lengths, [50, 75, 90]).round()}."
                f" Updating took {sum(run.series('time/update')):.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
