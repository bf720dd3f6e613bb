"""`rl-launch init`: writes a first project. `config.yaml` and `reward.py` are copied from this folder."""

import json
import os
import random
from importlib.resources import files
from pathlib import Path

from rl_core import InputError
from rl_launch.config.json_schema import installed_plugins, schema_text

CONFIG = "config.yaml"

_TRAIN_ROWS, _TEST_ROWS = 2000, 100


def write_project(folder: Path) -> list[str]:
    """Write all of the project's files, or none. Returns their names."""
    contents = {name: (files(__package__) / name).read_text("utf-8") for name in (CONFIG, "reward.py")}
    rows = _arithmetic()
    contents["train.jsonl"] = "".join(rows[:_TRAIN_ROWS])
    contents["test.jsonl"] = "".join(rows[_TRAIN_ROWS : _TRAIN_ROWS + _TEST_ROWS])
    contents["config.schema.json"] = schema_text(installed_plugins())
    if taken := [name for name in contents if os.path.lexists(folder / name)]:
        raise InputError(
            f"{folder.absolute()} already has {', '.join(taken)}, so nothing was written."
            " Name another folder, as in: rl-launch init my-task"
        )
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in contents.items():
            with (folder / name).open("x", encoding="utf-8") as file:
                written.append(name)
                file.write(text)
    except OSError as error:
        for name in written:
            (folder / name).unlink()
        cause = "it is not a folder" if folder.is_file() else error.strerror
        raise InputError(f"cannot write to {folder}: {cause}") from None
    return written


def _arithmetic() -> list[str]:
    """Sums and differences without duplicates, so that no test row is also a training row."""
    numbers = range(1, 50)
    tasks = [(f"{a} + {b}", a + b) for a in numbers for b in numbers if a >= b]
    tasks += [(f"{a} - {b}", a - b) for a in numbers for b in numbers if a >= b]
    random.Random(0).shuffle(tasks)
    return [json.dumps({"prompt": f"What is {task}?", "answer": str(value)}) + "\n" for task, value in tasks]
