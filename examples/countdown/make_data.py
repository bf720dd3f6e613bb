"""Write Countdown puzzles that can be solved, as rows of `nums` and `target`. A tenth are held out."""

import argparse
import json
import random
from pathlib import Path


def puzzle(size: int, largest: int, chance: random.Random) -> tuple[tuple[int, ...], int]:
    """Combine two numbers at a time, through positive whole numbers, until the target is left."""
    nums = [chance.randint(1, largest) for _ in range(size)]
    left = list(nums)
    while len(left) > 1:
        chance.shuffle(left)
        small, large = sorted((left.pop(), left.pop()))
        results = [large + small, large * small, large - small, large // small if large % small == 0 else 0]
        left.append(chance.choice([result for result in results if result]))
    return tuple(sorted(nums)), left[0]


def write(folder: Path, size: int, largest: int) -> None:
    chance = random.Random(0)
    puzzles = list(dict.fromkeys(puzzle(size, largest, chance) for _ in range(2000)))
    chance.shuffle(puzzles)
    folder.mkdir(parents=True, exist_ok=True)
    held_out = len(puzzles) // 10
    for split, own in (("test", puzzles[:held_out]), ("train", puzzles[held_out:])):
        rows = ({"nums": chance.sample(nums, size), "target": target} for nums, target in own)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--size", type=int, default=3, help="numbers in a puzzle")
    parser.add_argument("--largest", type=int, default=20, help="the largest of those numbers")
    options = parser.parse_args()
    write(options.to, options.size, options.largest)
