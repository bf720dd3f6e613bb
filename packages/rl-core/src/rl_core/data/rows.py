"""Detecting which columns hold the prompt and the gold answer, and validating each row."""

import ast
import base64
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from typing import Any

from rl_core.data.config import DataConfig
from rl_core.data.table import MAX_NESTING, MAX_ROW_CHARACTERS, OVERSIZED, TOO_DEEP, DataRow
from rl_core.errors import InputError, errors_at
from rl_core.text_template import fill_template

VERL_GOLD = "reward_model.ground_truth"
PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "query", "instruction", "input")
_ANSWERS = ("answer", "ground_truth", "final_answer", "expected_answer", "gold", "target", "label")
# These often hold a worked solution, so they are used only if there is no other answer column.
_FALLBACK_ANSWERS = ("solution", "extra_info.answer")
SYSTEM_COLUMNS = ("system", "system_prompt")
_TEMPLATE_COLUMNS = (*SYSTEM_COLUMNS, "chat_template_kwargs", "tools")
NO_PROMPT = "(no prompt column)"
TEMPLATED = "(prompt template)"
"""The column that holds what `data.prompt_template` makes of a row, until the row has been read."""
MEDIA_COLUMNS = {name: kind for kind in ("image", "video", "audio") for name in (kind, f"{kind}s")}
"""The kind of media (image, video or audio) for each column name."""
_MAX_LITERAL_ITEMS = 200_000

Rows = Sequence[dict[str, Any]]
Message = dict[str, Any]


@dataclass(frozen=True)
class Replies:
    """What a row of `sft` or `offline_dpo` holds after its prompt."""

    completions: tuple[str | list[Message], ...]
    """One for `sft`; the chosen and the rejected one for `offline_dpo`. Text follows the prompt as it is."""
    trained_context: int = 0
    """How many of the prompt's last messages are trained on too, where they are the assistant's."""

    @property
    def is_text(self) -> bool:
        return isinstance(self.completions[0], str)


@dataclass(frozen=True)
class ColumnLayout:
    prompt_key: str
    answer_key: str | None
    template_columns: Collection[str]
    """The columns that are passed to the chat template, in rows that have them."""
    needs_prompt: bool = field(default=True, kw_only=True)
    """If not, a row without a user's text gets an empty user message, and `prompt_key` may be `NO_PROMPT`."""
    prompt_template: str | None = field(default=None, kw_only=True)
    """With one, `prompt_key` is `TEMPLATED`."""

    def split(self, row: DataRow) -> tuple[DataRow, Replies | None]:
        """The row with only its prompt under `prompt_key`, and what follows the prompt, if that is read."""
        if self.prompt_template is None:
            return row, None
        # As a message, so that text which looks like JSON is not parsed.
        message = {"role": "user", "content": templated_prompt(self.prompt_template, row.columns)}
        return DataRow(row.origin, {**row.columns, TEMPLATED: [message]}), None


def templated_prompt(template: str, columns: Mapping[str, Any]) -> str:
    """A value reads the same from any kind of file, and a column of media stands for their markers."""
    values = {}
    for name, value in columns.items():
        if kind := MEDIA_COLUMNS.get(canonical(name)):
            media = parse_cell(value)
            is_list = isinstance(media, list) and canonical(name) != "video"  # that would be its frames
            values[name] = f"<{kind}>" * (0 if is_blank(media) else len(media) if is_list else 1)
        else:
            values[name] = without_nulls(json_value(value))
        if f"{{{name}}}" in template and look_up(values[name], "0.role") in ROLES and isinstance(value, list):
            raise InputError(
                f"data.prompt_template names {{{name}}}, which holds messages. For the first one's text,"
                f" write {{{name}.0.content}}. To add an instruction to a conversation, set data.suffix"
            )
    try:
        return fill_template(template, values)
    except InputError as error:
        raise InputError(f"data.prompt_template {error}") from None


def check_prompt_template(rows: Rows, template: str, name: str) -> None:
    """Refuse a template that fits none of the first rows, even if bad rows are only dropped."""
    for row in rows:
        with suppress(InputError):
            templated_prompt(template, row)
            return
    with errors_at(name):
        templated_prompt(template, next(filter(None, rows), {}))


def _named_in(template: str | None) -> list[str]:
    """What may be the names of columns in a prompt template."""
    return re.findall(r"\{([^{}.]+)[.}]", template or "")


def detect_layout(rows: Rows, config: DataConfig, name: str, *, needs_prompt: bool = True) -> ColumnLayout:
    """Check the configured keys against the first `rows` of the file `name`, and detect the unset ones."""
    check_named_columns(rows, config, name, ("prompt_key", "answer_key"))
    prompt_key = config.prompt_key
    if config.prompt_template:
        check_prompt_template(rows, config.prompt_template, name)
        prompt_key = TEMPLATED
    elif not needs_prompt and (
        prompt_key == "none" or not (prompt_key or keys_with_values(rows, PROMPT_COLUMNS))
    ):
        prompt_key = NO_PROMPT
    elif prompt_key is None:
        prompt_key = detect_prompt(rows, name)
    answer_key = config.answer_key or detect_answer(rows, prompt_key, name)
    for_template = template_columns(config, prompt_key, answer_key)
    return ColumnLayout(
        prompt_key,
        None if answer_key == "none" else answer_key,
        for_template,
        needs_prompt=needs_prompt,
        prompt_template=config.prompt_template,
    )


def check_named_columns(rows: Rows, config: DataConfig, name: str, settings: Sequence[str]) -> None:
    for setting in settings:
        key = getattr(config, setting)
        if key not in (None, "none") and not keys_with_values(rows, [key]):
            raise InputError(f"data.{setting}: {name} has no values in {key!r}; {list_columns(rows)}")


def template_columns(config: DataConfig, *taken: str | None) -> list[str]:
    """The columns for the chat template, but for those that are `taken` for something else, or ignored."""
    excluded = {
        canonical(key or "") for key in (*taken, *config.ignore_columns, *_named_in(config.prompt_template))
    }
    return [column for column in _TEMPLATE_COLUMNS if canonical(column) not in excluded]


@dataclass(frozen=True)
class KnownColumns:
    """The canonical names of the columns that may hold each part of a row. They identify a table's header."""

    prompts: Set[str]
    answers: Set[str]
    replies: Set[str] = frozenset()


def known_columns(config: DataConfig) -> KnownColumns:
    key = config.prompt_key
    prompts = (key, key.partition(".")[0]) if key else _named_in(config.prompt_template) or PROMPT_COLUMNS
    answers = [config.answer_key] if config.answer_key else [VERL_GOLD, *_ANSWERS, *_FALLBACK_ANSWERS]
    return KnownColumns(
        set(map(canonical, prompts)), set() if config.answer_key == "none" else set(map(canonical, answers))
    )


@lru_cache(maxsize=1024)
def canonical(column: str) -> str:
    """Normalise a column name, so that `Final Answer`, `finalAnswer` and `final_answer` are equal."""
    return re.sub(r"[\s_-]+", "", column).casefold()


def look_up(value: Any, key: str) -> Any:
    """The value at a dotted path, or None. A column whose name contains the dots takes precedence."""
    value = parse_cell(value)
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


def parse_cell(value: Any) -> Any:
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


def detect_prompt(rows: Rows, name: str) -> str:
    found = keys_with_values(rows, PROMPT_COLUMNS)
    if not found:
        empty = keys_present(rows, PROMPT_COLUMNS)
        cause = f"the column {empty[0]!r} is empty" if empty else "found no prompt column"
        raise InputError(
            f"{name}: {cause}; {list_columns(rows)}. Set data.prompt_key, or data.prompt_template"
        )
    # verl and TRL both require the name `prompt`, and keep the columns that it was built from.
    if "prompt" in found or _same_values(rows, found):
        return found[0]
    raise InputError(f"{name}: the prompt could be in {' or '.join(found)}. Set data.prompt_key")


def detect_answer(rows: Rows, prompt_key: str, name: str) -> str | None:
    tiers = ([VERL_GOLD], _ANSWERS, _FALLBACK_ANSWERS)
    for tier in tiers:
        if found := [key for key in keys_with_values(rows, tier) if canonical(key) != canonical(prompt_key)]:
            # EasyR1's layout. One revision of it also has a `ground_truth` that is not the gold answer.
            if (prompt_key, found[0]) == ("problem", "answer") or _same_values(rows, found):
                return found[0]
            raise InputError(
                f"{name}: the answer could be in {' or '.join(found)}. "
                "Set data.answer_key to one of them, or to none if the rewards need no answer"
            )
    return None


def keys_present(rows: Rows, keys: Sequence[str]) -> list[str]:
    columns = {canonical(column) for column in {column for row in rows for column in row}}
    return [key for key in keys if {canonical(key), canonical(key.partition(".")[0])} & columns]


def keys_with_values(rows: Rows, keys: Sequence[str]) -> list[str]:
    return [key for key in keys_present(rows, keys) if any(not is_blank(look_up(row, key)) for row in rows)]


def _same_values(rows: Rows, keys: Sequence[str]) -> bool:
    return all(look_up(row, key) == look_up(row, keys[0]) for key in keys[1:] for row in rows)


def list_columns(rows: Rows) -> str:
    names = list(dict.fromkeys(column for row in rows for column in row))
    return "its columns are " + ", ".join(repr(name[:40]) for name in names[:20])


ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
_TOOL_KEYS = {"name", "function"}
_BROKEN_JSON = re.compile(r"\A\[|\{")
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
    replies: Replies | None


def read_example(row: DataRow, layout: ColumnLayout, replies: Replies | None) -> Example:
    with errors_at(row.origin):
        fields = json_value(row.columns)
        cell = look_up(fields, layout.prompt_key)
        prompt = "" if is_blank(cell) and not layout.needs_prompt else _prompt(cell, layout.prompt_key)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if layout.prompt_template is not None:  # rewards get text, and the row's own columns
            prompt = text_content(messages[0])
            del fields[TEMPLATED]
        messages = _conversation(messages, needs_prompt=layout.needs_prompt)
        answer = None if layout.answer_key is None else _answer(row.columns, layout.answer_key)
        filled = {canonical(column): value for column, value in fields.items() if not is_blank(value)}
        given = {
            name: filled[canonical(name)] for name in layout.template_columns if canonical(name) in filled
        }
        systems, variables = _systems(given, messages), _template_kwargs(given)
        return Example(prompt, messages, systems, variables, answer, fields, replies)


def how_to_ignore(column: str) -> str:
    return f"If the column is not meant for the chat template, add {column} to data.ignore_columns"


def json_value(value: Any, depth: int = 0) -> Any:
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
            return {str(key): json_value(item, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [json_value(item, depth + 1) for item in value]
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
        value = json_value(parse_cell(value))
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise InputError(f"{key!r} must be text or a list of messages, not {value!r:.60}")
    # Parquet gives every message the keys of all the others, as nulls.
    messages = [{name: item for name, item in message.items() if item is not None} for message in value]
    return [{**message, "role": role_of(message)} for message in messages]


def role_of(message: Message) -> str:
    role = str(message.get("role")).strip().lower()
    if role not in ROLES:
        raise InputError(f"a message needs a role out of {', '.join(ROLES)}: {message!r:.60}")
    return role


def _conversation(messages: list[Message], *, needs_prompt: bool) -> list[Message]:
    if messages[-1]["role"] == "assistant":
        raise InputError("the prompt ends with an assistant message; remove it, as the model writes that one")
    conversation = [{**message, "content": text_content(message)} for message in messages]
    if has_user_text(conversation):
        return conversation
    if needs_prompt:
        raise InputError("the prompt has no user message with text")
    return [
        *(message for message in conversation if message["role"] != "user"),
        {"role": "user", "content": ""},
    ]


def environment_name(columns: Mapping[str, Any], names: Collection[str]) -> str:
    """Which of several environments a row is for."""
    if (name := look_up(columns, "environment")) is None or str(name) not in names:
        raise InputError(f"its column 'environment' should be one of {', '.join(names)}, but is {name!r:.60}")
    return str(name)


def has_user_text(messages: list[Message]) -> bool:
    return any(message["role"] == "user" and message["content"].strip() for message in messages)


def text_content(message: Message) -> str:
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
    if not isinstance(variables := parse_cell(given.get(column, {})), dict):
        raise InputError(f"{column!r} must be a mapping, not {variables!r:.60}. {how_to_ignore(column)}")
    if tools := read_tools(given.get("tools")):
        variables = {"tools": tools, **variables}
    found: dict[str, Any] = without_nulls(json_value(variables))
    return found


def read_tools(value: Any, column: str = "tools") -> list[dict[str, Any]]:
    """The schemas in a cell, of which there are none if it only names tools."""
    tools = parse_items(value)
    if all(isinstance(tool, dict) for tool in tools):
        # A lone mapping might also hold several schemas by their names.
        if len(tools) != 1 or isinstance(_parse_padded(value), list) or _TOOL_KEYS & tools[0].keys():
            return tools
    elif not any(isinstance(tool, dict | list) or _BROKEN_JSON.search(str(tool)) for tool in tools):
        return []
    raise InputError(
        f"{column!r} must be a list of tool schemas, or valid JSON for one, not {value!r:.60}."
        f" {how_to_ignore('tools')}"
    )


def parse_items(value: Any) -> list[Any]:
    """A cell as a list. It may hold one item alone, and the list or each item may be JSON text."""
    if is_blank(value := _parse_padded(value)) or value == {}:
        return []
    return [_parse_padded(item) for item in value] if isinstance(value, list | tuple) else [value]


def _parse_padded(value: Any) -> Any:
    return parse_cell(value.strip()) if isinstance(value, str) else value


def without_nulls(value: Any) -> Any:
    """Parquet gives every mapping the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _answer(columns: dict[str, Any], key: str) -> str:
    value = look_up(columns, key)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = "" if is_blank(value) else as_text(value).strip()
    if key != VERL_GOLD and (gold := _GSM8K_GOLD.search(text)):
        text = gold[1]
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise InputError(f"{key!r} holds the spreadsheet error {text}")
    if not text:
        raise InputError(f"no answer in {key!r} (if the rewards need none, set data.answer_key to none)")
    return text


def as_text(value: Any) -> str:
    if isinstance(value, float):
        if abs(value) > 2**53:
            raise InputError(f"the answer {value} is too large for a float to be exact; store it as text")
        value = Decimal(repr(value))
    if isinstance(value, Decimal):
        if abs(value.adjusted()) > 1000:
            return str(value)
        return re.sub(r"\.0+$", "", f"{value:f}")
    plain = json_value(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
