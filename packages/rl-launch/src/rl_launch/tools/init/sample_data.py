"""The starters' data, as the contents of files by name. It is the same on every machine."""

import io
import json
import random
from collections.abc import Iterable
from typing import Any

from rl_launch.tools.init.files.calculator import calculate

Files = dict[str, bytes]
_Row = dict[str, Any]

# Each story's answer is `a OPERATOR b`.
_STORIES = {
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
_ASIDES = ["{name} lives in room {c}.", "{name} takes bus {c}.", "The shop is {c} metres away."]
_NAMES = ["Ana", "Ben", "Chen", "Dara", "Eva", "Omar", "Priya", "Sam", "Tom", "Yuki"]
_THINGS = ["apples", "books", "cards", "coins", "eggs", "pens", "shells", "stamps", "tiles", "toys"]
_PICTURE_SIDE, _CELLS = 512, 3
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")


def sums(*, solved: bool = False) -> Files:
    """Sums and differences without duplicates, so that no test row is also a training row."""
    numbers = range(1, 50)
    tasks = [(f"{a} + {b}", a + b) for a in numbers for b in numbers if a >= b]
    tasks += [(f"{a} - {b}", a - b) for a in numbers for b in numbers if a >= b]
    random.Random(0).shuffle(tasks)
    rows = []
    for task, value in tasks:
        solution = {"completion": f"{task} = {value}"} if solved else {}
        rows.append({"prompt": f"What is {task}?", **solution, "answer": str(value)})
    return {"train.jsonl": _json_lines(rows[:2000]), "test.jsonl": _json_lines(rows[2000:2100])}


def word_problems() -> Files:
    """Each problem has three numbers, of which one is beside the point. No two need the same calculation."""
    files, used = {}, set()
    for split, size in {"warm-up": 32, "train": 480, "validation": 60, "test": 240}.items():
        chance, rows = random.Random(split), list[_Row]()
        while len(rows) < size:
            sign = "+-*/"[len(rows) % 4]
            a, b = _operands(sign, chance)
            if (expression := f"{a} {sign} {b}") in used:
                continue
            used.add(expression)
            problem = _word_problem(a, sign, b, chance)
            if split == "warm-up":
                rows.append(_solved_with_tool(problem, expression))
            else:
                rows.append({"prompt": problem, "answer": calculate(expression)})
        files[f"{split.replace('-', '_')}.jsonl"] = _json_lines(rows)
    return files


def _operands(sign: str, chance: random.Random) -> tuple[int, int]:
    if sign in "+-":
        small, large = sorted(chance.sample(range(100, 1000), 2))
        return large, small
    first, second = chance.randint(101, 999), chance.randint(12, 99)
    return (first, second) if sign == "*" else (first * second, second)


def _word_problem(a: int, sign: str, b: int, chance: random.Random) -> str:
    sentences = chance.choice(_STORIES[sign]).split("|")
    sentences.insert(chance.choice((0, 2)), chance.choice(_ASIDES))
    words = {"name": chance.choice(_NAMES), "things": chance.choice(_THINGS), "c": chance.randint(12, 999)}
    return " ".join(sentences).format(a=a, b=b, **words)


def calculator_schema() -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    return get_json_schema(calculate)


def _solved_with_tool(problem: str, expression: str) -> _Row:
    result = calculate(expression)
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    messages = [
        {"role": "user", "content": problem},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculate", "content": result},
        {"role": "assistant", "content": f"The answer is {result}."},
    ]
    return {"messages": messages, "tools": [calculator_schema()]}


def shapes_to_count() -> Files:
    """White pictures with one to five coloured shapes, each in its own cell of a grid."""
    files = {}
    for split, size in {"train": 80, "test": 50}.items():
        chance, rows = random.Random(split), []
        for number in range(size):
            name, count = f"pictures/{split}-{number:03}.png", 1 + number % 5
            files[name] = _picture(count, chance)
            rows.append(
                {"prompt": "<image>How many items are there?", "images": [name], "answer": str(count)}
            )
        files[f"{split}.jsonl"] = _json_lines(rows)
    return files


def _picture(count: int, chance: random.Random) -> bytes:
    from PIL import Image, ImageDraw  # late: it comes with rl-multimodal

    image = Image.new("RGB", (_PICTURE_SIDE, _PICTURE_SIDE), "white")
    pen, cell = ImageDraw.Draw(image), _PICTURE_SIDE / _CELLS
    for place in chance.sample(range(_CELLS**2), count):
        x, y = ((index + 0.5) * cell + chance.uniform(-15, 15) for index in divmod(place, _CELLS))
        radius, colour = chance.uniform(35, 60), chance.choice(_COLOURS)
        if sides := chance.choice((0, 3, 4)):
            pen.regular_polygon((x, y, radius), sides, fill=colour)
        else:
            pen.circle((x, y), radius, fill=colour)
    image.save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def _json_lines(rows: Iterable[_Row]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
