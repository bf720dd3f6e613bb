"""Validating one row, and extracting its prompt, gold answer and columns as JSON values."""

import base64
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from typing import Any

from rl_core.data.layout import SYSTEM_COLUMNS, VERL_GOLD, Layout, canonical, is_blank, look_up, unpacked
from rl_core.data.table import MAX_NESTING, MAX_ROW_CHARACTERS, OVERSIZED, TOO_DEEP, Row
from rl_core.errors import InputError

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE)!)")
_GSM8K_GOLD = re.compile(r"(?:^|\s)####(?!#)\s*(.*)\Z")


@dataclass(frozen=True)
class Example:
    """A validated row, before the chat template."""

    prompt: str | list[Message]
    messages: list[Message]
    """The prompt as a conversation whose contents are strings."""
    systems: list[str]
    """System prompts from the row's columns, except those that its messages already contain."""
    template_kwargs: dict[str, Any]
    answer: str | None
    fields: dict[str, Any]


def read_example(row: Row, layout: Layout) -> Example:
    with naming(row.origin):
        fields = _json_value(row.columns)
        prompt = _prompt(look_up(fields, layout.prompt_key), layout.prompt_key)
        messages = _conversation([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        answer = None if layout.answer_key is None else _answer(row.columns, layout.answer_key)
        filled = {canonical(column): value for column, value in fields.items() if not is_blank(value)}
        given = {
            name: filled[canonical(name)] for name in layout.template_columns if canonical(name) in filled
        }
        return Example(prompt, messages, _systems(given, messages), _template_kwargs(given), answer, fields)


def how_to_ignore(column: str) -> str:
    return f"If the column is not meant for the chat template, add {column} to data.ignore_columns"


@contextmanager
def naming(origin: str) -> Iterator[None]:
    """Prefix any `InputError` with `origin`, such as the file and row."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _json_value(value: Any, depth: int = 0) -> Any:
    """A copy of `value` that strict JSON can hold."""
    if depth > MAX_NESTING:
        raise InputError(TOO_DEEP)
    match value:
        case str() if len(value) > MAX_ROW_CHARACTERS:
            raise InputError(OVERSIZED)
        case str() if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise InputError("the text holds half of a Unicode surrogate pair; was an emoji cut in two?")
        case str() | int() | None:
            return value
        case dict():
            return {str(key): _json_value(item, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [_json_value(item, depth + 1) for item in value]
        case float() | Decimal():
            return float(value) if math.isfinite(value) else None
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return base64.b64encode(value).decode()
        case date() | time():
            return value.isoformat()
    return str(value)


def _prompt(value: Any, key: str) -> str | list[Message]:
    if is_blank(value):
        raise InputError(f"no prompt in {key!r}")
    if isinstance(value, str):
        if not _MESSAGES_AS_TEXT.match(value):
            return value
        value = _json_value(unpacked(value))
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise InputError(f"{key!r} must be text or a list of messages, not {value!r:.60}")
    # Parquet gives every message the keys of all the others, as nulls.
    messages = [{name: item for name, item in message.items() if item is not None} for message in value]
    return [{**message, "role": _role(message)} for message in messages]


def _role(message: Message) -> str:
    role = str(message.get("role")).strip().lower()
    if role not in _ROLES:
        raise InputError(f"a message needs a role out of {', '.join(_ROLES)}: {message!r:.60}")
    return role


def _conversation(messages: list[Message]) -> list[Message]:
    if messages[-1]["role"] == "assistant":
        raise InputError("the prompt ends with an assistant message; remove it, as the model writes that one")
    conversation = [{**message, "content": _content(message)} for message in messages]
    if not any(message["role"] == "user" and message["content"].strip() for message in conversation):
        raise InputError("the prompt has no user message with text")
    return conversation


def _content(message: Message) -> str:
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"a message needs text as its content: {message!r:.60}")
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise InputError(f"a message has the part {part!r:.60}, and the model takes only text prompts")
    return "".join(part["text"] for part in content)


def _systems(given: dict[str, Any], messages: list[Message]) -> list[str]:
    """The system columns that the messages do not repeat. Many datasets keep both."""
    systems, opening = [], messages[0]["content"]
    for column in SYSTEM_COLUMNS:
        if not isinstance(system := given.get(column, ""), str):
            raise InputError(f"{column!r} must be text, not {system!r:.60}. {how_to_ignore(column)}")
        is_repeated = (
            system.strip() in opening if messages[0]["role"] != "user" else opening.startswith(system.strip())
        )
        if not is_repeated and system not in systems:
            systems.append(system)
    return systems


def _template_kwargs(given: dict[str, Any]) -> dict[str, Any]:
    column = "chat_template_kwargs"
    if not isinstance(variables := unpacked(given.get(column, {})), dict):
        raise InputError(f"{column!r} must be a mapping, not {variables!r:.60}. {how_to_ignore(column)}")
    tools = unpacked(given.get("tools"))
    if isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools):  # not just names
        variables = {"tools": tools, **variables}
    found: dict[str, Any] = _without_nulls(_json_value(variables))
    return found


def _without_nulls(value: Any) -> Any:
    """Parquet gives every mapping the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _answer(columns: dict[str, Any], key: str) -> str:
    value = look_up(columns, key)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = "" if is_blank(value) else _as_text(value).strip()
    if key != VERL_GOLD and (gold := _GSM8K_GOLD.search(text)):
        text = gold[1]
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise InputError(f"{key!r} holds the spreadsheet error {text}")
    if not text:
        raise InputError(f"no answer in {key!r} (if the rewards need none, set data.answer_key to none)")
    return text


def _as_text(value: Any) -> str:
    if isinstance(value, float):
        if abs(value) > 2**53:
            raise InputError(f"the answer {value} is too large for a float to be exact; store it as text")
        value = Decimal(repr(value))
    if isinstance(value, Decimal):
        if abs(value.adjusted()) > 1000:
            return str(value)
        return re.sub(r"\.0+$", "", f"{value:f}")
    plain = _json_value(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
