"""Every speed figure beside its peer or limit, as a Markdown table. Let nothing else run meanwhile.

    hatch run bench:speed [PART ...] [--rounds N] [--gsm8k FILE]

The sides take turns, and each figure is the median of its runs, with the least and the most.
"""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

from figures import HEADER

PARTS = {
    "quickstart": "beside_trl.quickstart",
    "kl": "beside_trl.with_kl",
    "lora": "beside_trl.with_lora",
    "gsm8k": "beside_trl.gsm8k",
    "episodes": "episodes.rows",
    "sft": "supervised.sft",
    "dpo": "supervised.dpo",
    "memory": "beside_trl.memory",
    "sampler": "sampling.rows",
    "counting": "beside_trl.counting",
    "dock": "dock.rows",
    "sync": "weight_sync.rows",
    "overhead": "overhead.rows",
    "growth": "growth.rows",
    "start": "start_up.rows",
}
ON_GSM8K = {"gsm8k", "sft", "dpo"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gsm8k", type=Path, help="train.jsonl of openai/grade-school-math")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.in_process:
        return print_rows(options.parts[0], options.rounds, options.gsm8k)

    print(HEADER, flush=True)
    # A process for each, since engines leave their threads, patches and memory behind.
    command = [sys.executable, __file__, "--in-process", f"--rounds={options.rounds}"]
    command += [f"--gsm8k={options.gsm8k}"] if options.gsm8k else []
    if failed := [part for part in options.parts or PARTS if subprocess.call([*command, part])]:
        sys.exit(f"failed: {', '.join(failed)}")
    return None


def print_rows(part: str, rounds: int, gsm8k: Path | None) -> None:
    if part in ON_GSM8K and gsm8k is None:
        print(f"{part} is left out: give GSM8K's file with --gsm8k", file=sys.stderr)
        return
    module, function = PARTS[part].split(".")
    for row in getattr(importlib.import_module(module), function)(rounds, *[gsm8k][: part in ON_GSM8K]):
        print(row.line(), flush=True)


if __name__ == "__main__":
    main()
