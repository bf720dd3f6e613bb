"""Runs with and without drafts, in float32: their responses must be equal, and their generation is timed.

    python benchmarks/drafts.py [PART ...] [--rounds N] [--gsm8k FILE]

long_tail is the synchronous run of long_tail.py. quickstart is the quick start without its evaluations, and
gsm8k the same on one prompt with four samples of up to 256 tokens, since a fuller batch leaves a CPU no room
for guesses; both train as usual. All steps count, since the drafter starts with an empty memory. The two
sides take turns, and each figure is the median of its runs. A part also fails if no draft was accepted.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import long_tail
from figures import HEADER, Row, in_turns
from training_runs import EXAMPLES, Measured, train

PARTS = ("quickstart", "gsm8k", "long_tail")


def workload(part: str, scratch: Path, options: argparse.Namespace) -> list[str]:
    if part == "long_tail":
        return long_tail.workload(scratch, options.steps or long_tail.STEPS, long_tail.MAX_NEW_TOKENS)
    settings = ["data.eval=null", "run.save_every=0"]
    if part == "quickstart":
        return [*settings, f"run.steps={options.steps or 20}"]
    with options.gsm8k.open(encoding="utf-8") as lines:
        problems = [json.loads(line) for line in islice(lines, 64)]
    rows = ({"prompt": p["question"], "answer": p["answer"].rpartition("#### ")[2]} for p in problems)
    (data := scratch / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = f"run={{steps: {options.steps or 8}, prompts_per_step: 1}}"
    return [
        *settings,
        f"data.train={data}",
        run,
        "algorithm.samples_per_prompt=4",
        "rollout.max_new_tokens=256",
    ]


def responses(run: Measured) -> list[tuple[str, int, str]]:
    files = sorted(run.folder.glob("samples/*.jsonl"))
    samples = (json.loads(line) for path in files for line in path.read_text().splitlines())
    return [(sample["response"], sample["tokens"], sample["finish_reason"]) for sample in samples]


def run_with(draft_tokens: int, settings: Sequence[str], scratch: Path, number: int) -> Measured:
    overrides = [*settings, "model.dtype=float32", f"rollout.draft_tokens={draft_tokens}"]
    return train(EXAMPLES / "quickstart.yaml", overrides, scratch / f"{draft_tokens}-{number}", {})


def compare(part: str, options: argparse.Namespace) -> tuple[Row, bool]:
    """The seconds of generation, and whether the check passed: drafts were accepted, and changed nothing."""
    with TemporaryDirectory() as scratch:
        settings = workload(part, Path(scratch), options)
        sides = [partial(run_with, most, settings, Path(scratch)) for most in (options.draft_tokens, 0)]
        ours, plain = in_turns(sides, options.rounds)
        expected = responses(plain[0])
        equal = min(sum(a == b for a, b in zip(responses(run), expected, strict=True)) for run in ours)
        keys = "rollout/tokens", "perf/drafted_tokens", "perf/accepted_tokens"
        tokens, drafted, accepted = (int(sum(ours[0].series(key))) for key in keys)
        seconds = ([sum(run.series("time/generate")) for run in side] for side in (ours, plain))
        note = (
            f"{equal} of {len(expected)} responses equal; {accepted} of {tokens} tokens"
            f" were accepted guesses, out of {drafted} guesses"
        )
        row = Row(
            f"Generating with drafts, {part}", "no drafts", "s", next(seconds), next(seconds), note=note
        )
    return row, equal == len(expected) and accepted > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="of each run; by default 20, 8 and 10 for the three parts")
    parser.add_argument("--draft-tokens", type=int, default=12)
    parser.add_argument("--gsm8k", type=Path, help="train.jsonl of openai/grade-school-math")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if min(options.rounds, options.draft_tokens) < 1:
        parser.error("--rounds and --draft-tokens must be at least 1")
    print(HEADER, flush=True)
    failed = []
    for part in options.parts or PARTS:
        if part == "gsm8k" and options.gsm8k is None:
            print("gsm8k is left out: give GSM8K's file with --gsm8k", file=sys.stderr)
            continue
        row, passed = compare(part, options)
        print(row.line(), flush=True)
        failed += [] if passed else [part]
    if failed:
        sys.exit(f"responses differ, or no draft was accepted: {', '.join(failed)}")


if __name__ == "__main__":
    main()
