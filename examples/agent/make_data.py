"""Write the example's data: word problems, of which a few are solved for the warm-up.

A problem has three numbers, of which one is beside the point. No two problems have the same sum.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

from calculator import calculate
from transformers.utils import get_json_schema

# Each story's answer is `a OPERATOR b`.
STORIES = {
    "+": [
        "{name} has {a} {things}.|{name} buys {b} more.|How many {things} does {name} have now?",
        "{name} sold {a} {things} on Monday.|On Tuesday {name} sold {b}.|How many were sold in total?",
        "{name} gave away {a} {things}.|{name} still has {b}.|How many {things} were there at first?",
    ],
    "-": [
        "{name} has {a} {things}.|{name} loses {b} of them.|How many {things} are left?",
        "{name} needs {a} {things}.|{name} already has {b}.|How many {things} are missing?",
        "{name} sold {b} {things}.|At first {name} had {a}.|How many {things} remain?",
    ],
    "*": [
        "{name} has {a} boxes.|Each box holds {b} {things}.|How many {things} are there?",
        "{name} makes {a} {things} a day.|{name} works for {b} days.|How many {things} is that?",
        "{name} buys {a} {things}.|They cost {b} dollars each.|How much does {name} pay?",
    ],
    "/": [
        "{name} has {a} {things}.|They are shared among {b} friends.|How many does each friend get?",
        "{name} paid {a} dollars.|That bought {b} {things}.|What did one of them cost?",
        "A bag holds {b} {things}.|{name} has {a} {things} to pack.|How many bags are needed?",
    ],
}
ASIDES = ["{name} lives in room {c}.", "{name} takes bus {c}.", "The shop is {c} metres away."]
NAMES = ["Ana", "Ben", "Chen", "Dara", "Eva", "Omar", "Priya", "Sam", "Tom", "Yuki"]
THINGS = ["apples", "books", "cards", "coins", "eggs", "pens", "shells", "stamps", "tiles", "toys"]
SIZES = {"warm-up": 32, "train": 480, "validation": 60, "test": 240}


def operands(sign: str, chance: random.Random) -> tuple[int, int]:
    if sign in "+-":
        small, large = sorted(chance.sample(range(100, 1000), 2))
        return large, small
    first, second = chance.randint(101, 999), chance.randint(12, 99)
    return (first, second) if sign == "*" else (first * second, second)


def solved(problem: str, expression: str) -> dict[str, Any]:
    result = calculate(expression)
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    messages = [
        {"role": "user", "content": problem},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculate", "content": result},
        {"role": "assistant", "content": f"The answer is {result}."},
    ]
    return {"messages": messages, "tools": [get_json_schema(calculate)]}


def word_problem(a: int, sign: str, b: int, chance: random.Random) -> str:
    sentences = chance.choice(STORIES[sign]).split("|")
    sentences.insert(chance.choice((0, 2)), chance.choice(ASIDES))
    words = {"name": chance.choice(NAMES), "things": chance.choice(THINGS), "c": chance.randint(12, 999)}
    return " ".join(sentences).format(a=a, b=b, **words)


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    used = set()
    for split, size in SIZES.items():
        chance, rows = random.Random(split), list[dict[str, Any]]()
        while len(rows) < size:
            sign = "+-*/"[len(rows) % 4]
            a, b = operands(sign, chance)
            if (expression := f"{a} {sign} {b}") in used:
                continue
            used.add(expression)
            problem = word_problem(a, sign, b, chance)
            if split == "warm-up":
                rows.append(solved(problem, expression))
            else:
                rows.append({"prompt": problem, "answer": calculate(expression)})
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", type=Path, default=Path(__file__).parent / "data")
    write(parser.parse_args().to)
