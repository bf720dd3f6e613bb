"""Reading a model's turn: its reasoning, its answer, and its tool calls in each supported format.

transformers' response parsing is not used. It needs a response template that few tokenizers have, and
it gives up on a whole turn for one malformed call, where each call needs a result of its own.
"""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from rl_core.agents.records import ToolCall, ToolSchema
from rl_core.data.table import MAX_NESTING

REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
"""Those of most models, of Mistral's and of Gemma 4."""
_CALL, _END_CALL = "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_HARMONY_START = "<|start|>assistant"
_NAME = re.compile(r"[\w.:/-]{1,128}")
_JSON_NAME = re.compile(rf'"name"\s*:\s*"({_NAME.pattern})"')
_SPACE = re.compile(r"\s*")
# Models often write a line break inside a string as it is.
_JSON = json.JSONDecoder(strict=False)

Schemas = Mapping[str, Mapping[str, Any]]
"""Each tool's parameters, by the names of the tool and the parameter."""


@dataclass(frozen=True)
class ParsedTurn:
    content: str
    """The answer without the calls that could be read. Malformed ones stay in it."""
    reasoning: str
    calls: Sequence[ToolCall]
    """They have no ids yet."""
    answer_start: int
    """Where the text goes on after the reasoning."""


def parse_turn(
    text: str,
    call_format: str | None,
    tools: Sequence[ToolSchema],
    tags: tuple[str, str] | None = None,
    opening: str = "",
) -> ParsedTurn:
    """Read a turn without its end token. Without `tools`, nothing is a call.

    `tags` enclose the model's reasoning. The first may be in `opening`, the end of the prompt.
    """
    if call_format == "gpt_oss":
        return _harmony(text, with_calls=bool(tools))
    reasoning, start = "", 0
    if tags and (opening.rstrip().endswith(tags[0]) or text.lstrip().startswith(tags[0])):
        end = text.find(tags[1])
        if end >= 0:
            start = _skip_space(text, end + len(tags[1]))
        else:  # some models go from their reasoning straight to a call
            start = end = text.index(_CALL) if tools and _CALL in text else len(text)
        reasoning = text[:end].strip().removeprefix(tags[0]).strip()
    content, calls = text[start:], list[ToolCall]()
    if tools and call_format:
        content, calls = CALL_READERS[call_format](content, _parameters(tools))
    return ParsedTurn(content.strip() if calls else content, reasoning, calls, start)


def _parameters(tools: Sequence[ToolSchema]) -> Schemas:
    functions = (tool.get("function", tool) for tool in tools)
    return {f.get("name"): (f.get("parameters") or {}).get("properties") or {} for f in functions}


def _skip_space(text: str, start: int) -> int:
    return space.end() if (space := _SPACE.match(text, start)) else start


def _malformed(name: str, problem: str) -> ToolCall:
    return ToolCall("", name if _NAME.fullmatch(name) else "", {}, f"The tool call is malformed: {problem}")


def _call(name: Any, arguments: Any) -> ToolCall:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        return _malformed("", "it needs the name of a tool")
    if not isinstance(arguments, dict):
        return _malformed(name, "its arguments must be a JSON object")
    if not _is_strict_json(arguments):
        return _malformed(name, "its arguments are nested too deeply, or hold a value that JSON cannot")
    return ToolCall("", name, arguments)


def _is_strict_json(value: Any, depth: int = 0) -> bool:
    """Python also reads NaN and half a surrogate pair, which could not be logged or sent on."""
    if isinstance(value, dict):
        return all(isinstance(key, str) for key in value) and _is_strict_json(
            [*value, *value.values()], depth
        )
    if isinstance(value, list):
        return depth < MAX_NESTING // 2 and all(_is_strict_json(item, depth + 1) for item in value)
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError):
        return False
    return True


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """The JSON value at `start`, and its end. A `ValueError` says what is wrong in words for the model."""
    try:
        return _JSON.raw_decode(text, _skip_space(text, start))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise ValueError("its JSON is nested too deeply, or has too long a number") from None


def _call_of_json(value: Any) -> ToolCall:
    if not isinstance(value, dict):
        return _malformed("", "it must be a JSON object with a name and arguments")
    name, arguments = value.get("name"), value.get("arguments", value.get("parameters"))
    if arguments is None and value.keys() - {"name", "type", "id", "arguments", "parameters"}:
        return _malformed(str(name or ""), 'its arguments must be an object under "arguments"')
    if isinstance(arguments, str):  # as in OpenAI's messages
        with suppress(ValueError, RecursionError):
            arguments = _JSON.decode(arguments)
    return _call(name, {} if arguments is None else arguments)


def _broken_json(text: str, problem: str) -> ToolCall:
    return _malformed(name[1] if (name := _JSON_NAME.search(text)) else "", problem)


_BlockReader = Callable[[str, int, Schemas], tuple[ToolCall, int]]
"""Reads the call that starts at an index, and gives the index at which it ends."""


def _tagged_calls(read: _BlockReader, text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
    """Calls in `<tool_call>` tags. The turn's last one may lack its closing tag."""
    content, calls, done = "", [], 0
    while (opening := text.find(_CALL, done)) >= 0:
        start = opening + len(_CALL)
        call, end = read(text, start, schemas)
        end = _skip_space(text, end)
        if not call.problem and end < len(text) and not text.startswith(_END_CALL, end):
            call = _malformed(call.name, f"{_END_CALL} must follow its arguments")
        if call.problem:
            end = _block_end(text, start)
        end += len(_END_CALL) * text.startswith(_END_CALL, end)
        content += text[done : end if call.problem else opening]
        calls.append(call)
        done = end
    return content + text[done:], calls


_CALL_TAG = re.compile(r"</?tool_call>|\Z")


def _block_end(text: str, start: int) -> int:
    return next(_CALL_TAG.finditer(text, start)).start()


def _hermes_block(text: str, start: int, schemas: Schemas) -> tuple[ToolCall, int]:
    try:
        value, end = _json_at(text, start)
    except ValueError as error:
        return _broken_json(text[start : _block_end(text, start)], str(error)), start
    return _call_of_json(value), end


_FUNCTION = re.compile(r"\s*<function=([^<>\n]*)>")
# A value that runs into the next parameter or call has lost its closing tag.
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?((?:(?!\n<parameter=).)*?)\n?</parameter>", re.DOTALL)
_END_FUNCTION = re.compile(r"\s*</function>")


def _xml_block(text: str, start: int, schemas: Schemas) -> tuple[ToolCall, int]:
    if not (function := _FUNCTION.match(text, start)):
        return _malformed("", "it must start with <function=NAME>"), start
    name = function[1].strip()
    arguments, end = _untyped_arguments(_PARAMETER, text, function.end(), schemas.get(name, {}))
    if not (closing := _END_FUNCTION.match(text, end)):
        return _malformed(name, "write <parameter=NAME>VALUE</parameter> for each, then </function>"), start
    return _call(name, arguments), closing.end()


_GLM_NAME = re.compile(r"\s*([^<\s]*)")
_GLM_ARGUMENT = re.compile(
    r"\s*<arg_key>([^<>]+)</arg_key>\s*<arg_value>((?:(?!<arg_key>).)*?)</arg_value>", re.DOTALL
)


def _glm_block(text: str, start: int, schemas: Schemas) -> tuple[ToolCall, int]:
    name = next(_GLM_NAME.finditer(text, start))
    arguments, end = _untyped_arguments(_GLM_ARGUMENT, text, name.end(), schemas.get(name[1], {}))
    # Unlike JSON, this has no end of its own, so a call that was cut off could pass for a whole one.
    if not text.startswith(_END_CALL, _skip_space(text, end)):
        form = f"write <arg_key>NAME</arg_key><arg_value>VALUE</arg_value> for each, then {_END_CALL}"
        return _malformed(name[1], form), start
    return _call(name[1], arguments), end


def _untyped_arguments(
    pattern: re.Pattern[str], text: str, start: int, parameters: Mapping[str, Any]
) -> tuple[dict[str, Any], int]:
    arguments = {}
    while found := pattern.match(text, start):
        name, start = found[1].strip(), found.end()
        arguments[name] = _cast(found[2], _types(parameters.get(name)))
    return arguments, start


_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def _types(schema: Any) -> set[str]:
    """The JSON types that a parameter takes. "any" stands for those that its schema does not name."""
    if not isinstance(schema, Mapping):
        return {"any"}
    named = schema.get("type") or []
    types = {str(name) for name in (named if isinstance(named, list) else [named])}
    types.update(_JSON_TYPES.get(type(value), "any") for value in schema.get("enum") or ())
    for option in (*(schema.get("anyOf") or ()), *(schema.get("oneOf") or ())):
        types |= _types(option)
    return (types or {"any"}) | ({"null"} if schema.get("nullable") else set())


def _cast(text: str, types: set[str]) -> Any:
    """The value that `text` stands for. If that has none of the `types`, the tool gets the text."""
    if types == {"string"}:
        return text
    # Templates write Python's True and None, so models do too.
    for read in (_JSON.decode, _python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text.strip())
            kind = _JSON_TYPES.get(type(value))
            if kind in (None, "string") or not _is_strict_json(value):
                break
            if types & {kind, "any"} or (kind == "integer" and "number" in types):
                return value
            if kind == "number" and "integer" in types and value.is_integer():
                return int(value)
            break
    return text


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)


_LLAMA_CALL = re.compile(r'\{\s*("type"\s*:\s*"function"|"name"\s*:)')
_LLAMA_SEPARATOR = re.compile(r"[\s;]*")


def _llama_calls(text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
    """A turn of bare JSON objects. Other JSON is an answer, unless `<|python_tag|>` announces a call."""
    content, tagged, rest = text.partition(_PYTHON_TAG)
    if not tagged:
        content, rest = "", text
    calls: list[ToolCall] = []
    rest = rest.strip()
    while rest.startswith("{") or (tagged and not calls):
        try:
            value, end = _json_at(rest, 0)
        except ValueError as error:
            if tagged or _LLAMA_CALL.match(rest):
                calls.append(_broken_json(rest, str(error)))
            break
        if not (tagged or _is_llama_call(value, schemas)):
            break
        calls.append(_call_of_json(value))
        content += rest[:end] if calls[-1].problem else ""
        rest = rest[next(_LLAMA_SEPARATOR.finditer(rest, end)).end() :]
    return (content + rest, calls) if calls else (text, [])


def _is_llama_call(value: dict[str, Any], schemas: Schemas) -> bool:
    name = value.get("name")
    return isinstance(name, str) and (name in schemas or "parameters" in value or "arguments" in value)


_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]*)")


def _harmony(text: str, *, with_calls: bool) -> ParsedTurn:
    """gpt-oss's turn is several messages, each with a channel. The prompt opened the first."""
    thoughts, answers, calls = [], [], []
    position, answer_start = 0, len(text)
    for message in text.split(_HARMONY_START):
        header, has_body, body = message.removesuffix("<|end|>").partition("<|message|>")
        recipient = _RECIPIENT.search(header) if has_body or "<|channel|>" in header else None
        if "<|channel|>analysis" in header and not recipient:
            thoughts.append(body)
        else:
            answer_start = min(answer_start, position)
            call = _harmony_call(recipient[1], body) if recipient and with_calls else None
            calls += [call] if call else []
            if not call or call.problem:
                answers.append(body if has_body or "<|channel|>" in header else header)
        position += len(message) + len(_HARMONY_START)
    return ParsedTurn("\n".join(filter(None, answers)), "\n".join(thoughts).strip(), calls, answer_start)


def _harmony_call(name: str, body: str) -> ToolCall:
    try:
        arguments, end = _json_at(body, 0)
    except ValueError as error:
        return _malformed(name, str(error))
    return _malformed(name, "text follows its arguments") if body[end:].strip() else _call(name, arguments)


CALL_READERS: dict[str, Callable[[str, Schemas], tuple[str, list[ToolCall]]]] = {
    "hermes": partial(_tagged_calls, _hermes_block),
    "qwen3_coder": partial(_tagged_calls, _xml_block),
    "glm": partial(_tagged_calls, _glm_block),
    "llama3": _llama_calls,
}
"""Each splits an answer into its text and its calls. gpt-oss's calls are read with its channels."""
