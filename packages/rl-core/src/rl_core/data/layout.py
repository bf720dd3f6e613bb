"""Detecting which columns hold the prompt, the gold answer and the chat template's other inputs."""

import ast
import json
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rl_core.data.config import DataConfig
from rl_core.errors import InputError

VERL_GOLD = "reward_model.ground_truth"
_PROMPTS = ("prompt", "question", "problem", "messages", "query", "instruction", "input")
_ANSWERS = ("answer", "ground_truth", "final_answer", "expected_answer", "gold", "target", "label")
# These often hold a worked solution, so they are used only if there is no other answer column.
_FALLBACK_ANSWERS = ("solution", "extra_info.answer")
SYSTEM_COLUMNS = ("system", "system_prompt")
_TEMPLATE_COLUMNS = (*SYSTEM_COLUMNS, "chat_template_kwargs", "tools")
_MAX_LITERAL_ITEMS = 200_000

_Rows = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Layout:
    prompt_key: str
    answer_key: str | None
    template_columns: Collection[str]
    """The columns that are passed to the chat template, in rows that have them."""


def detect_layout(rows: _Rows, config: DataConfig, name: str) -> Layout:
    """Check the configured keys against the first `rows` of the file `name`, and detect the unset ones."""
    for setting, key in (("prompt_key", config.prompt_key), ("answer_key", config.answer_key)):
        if key not in (None, "none") and not _keys_with_values(rows, [key]):
            raise InputError(f"data.{setting}: {name} has no values in {key!r}; {_list_columns(rows)}")
    prompt_key = config.prompt_key or _detect_prompt(rows, name)
    answer_key = config.answer_key or _detect_answer(rows, prompt_key, name)
    taken = {canonical(key or "") for key in (prompt_key, answer_key, *config.ignore_columns)}
    for_template = [column for column in _TEMPLATE_COLUMNS if canonical(column) not in taken]
    return Layout(prompt_key, None if answer_key == "none" else answer_key, for_template)


def prompt_columns(config: DataConfig) -> set[str]:
    """The canonical names of the columns that may hold the prompt."""
    key = config.prompt_key
    return set(map(canonical, (key, key.partition(".")[0]) if key else _PROMPTS))


def answer_columns(config: DataConfig) -> set[str]:
    """The canonical names of the columns that may hold the gold answer."""
    if config.answer_key == "none":
        return set()
    keys = [config.answer_key] if config.answer_key else [VERL_GOLD, *_ANSWERS, *_FALLBACK_ANSWERS]
    return set(map(canonical, keys))


@lru_cache(maxsize=1024)
def canonical(column: str) -> str:
    """Normalise a column name, so that `Final Answer`, `finalAnswer` and `final_answer` are equal."""
    return re.sub(r"[\s_-]+", "", column).casefold()


def look_up(value: Any, key: str) -> Any:
    """The value at a dotted path, or None. A column whose name contains the dots takes precedence."""
    value = unpacked(value)
    if isinstance(value, dict):
        if key in value:
            return value[key]
        wanted = canonical(key)
        for column in value:
            if isinstance(column, str) and canonical(column) == wanted:
                return value[column]
    elif isinstance(value, list) and key.isdecimal():
        return value[int(key)] if int(key) < len(value) else None
    first, _, rest = key.partition(".")
    return look_up(look_up(value, first), rest) if rest else None


def unpacked(value: Any) -> Any:
    """Parse a list or mapping that a text cell holds as JSON or a Python literal. Other values are kept."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        # Python's parser takes about a kilobyte for each item.
        few_items = value.count(",") <= _MAX_LITERAL_ITEMS
        for parse in (json.loads, ast.literal_eval) if few_items else (json.loads,):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _detect_prompt(rows: _Rows, name: str) -> str:
    found = _keys_with_values(rows, _PROMPTS)
    if not found:
        empty = _keys_present(rows, _PROMPTS)
        cause = f"the column {empty[0]!r} is empty" if empty else "found no prompt column"
        raise InputError(f"{name}: {cause}; {_list_columns(rows)}. Set data.prompt_key")
    # verl and TRL both require the name `prompt`, and keep the columns that it was built from.
    if "prompt" in found or _same_values(rows, found):
        return found[0]
    raise InputError(f"{name}: the prompt could be in {' or '.join(found)}. Set data.prompt_key")


def _detect_answer(rows: _Rows, prompt_key: str, name: str) -> str | None:
    tiers = ([VERL_GOLD], _ANSWERS, _FALLBACK_ANSWERS)
    for tier in tiers:
        if found := [key for key in _keys_with_values(rows, tier) if canonical(key) != canonical(prompt_key)]:
            # EasyR1's layout. One revision of it also has a `ground_truth` that is not the gold answer.
            if (prompt_key, found[0]) == ("problem", "answer") or _same_values(rows, found):
                return found[0]
            raise InputError(
                f"{name}: the answer could be in {' or '.join(found)}. "
                "Set data.answer_key to one of them, or to none if the rewards need no answer"
            )
    return None


def _keys_present(rows: _Rows, keys: Sequence[str]) -> list[str]:
    columns = {canonical(column) for column in {column for row in rows for column in row}}
    return [key for key in keys if {canonical(key), canonical(key.partition(".")[0])} & columns]


def _keys_with_values(rows: _Rows, keys: Sequence[str]) -> list[str]:
    return [key for key in _keys_present(rows, keys) if any(not is_blank(look_up(row, key)) for row in rows)]


def _same_values(rows: _Rows, keys: Sequence[str]) -> bool:
    return all(look_up(row, key) == look_up(row, keys[0]) for key in keys[1:] for row in rows)


def _list_columns(rows: _Rows) -> str:
    names = list(dict.fromkeys(column for row in rows for column in row))
    return "its columns are " + ", ".join(repr(name[:40]) for name in names[:20])
