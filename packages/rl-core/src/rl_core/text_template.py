r"""Texts with `{column}` placeholders, such as a prompt template or a judge's rubric.

`str.format` would trip over the braces of JSON and LaTeX, which such texts are full of. Here `{name}` and
`{name.key}` are placeholders, `{{` and its `}}` stand for one brace each, and all other braces are text.
"""

import difflib
import json
import re
from collections.abc import Mapping
from typing import Any

from rl_core.errors import InputError

_BRACES = re.compile(r"\{\{|\{(?P<inside>[^{}]*)\}|[{}]")
_NAME = re.compile(r"[^\W\d]\w*(\.\w+)*")
_BEFORE_LATEX_ARGUMENT = re.compile(r"(\\[A-Za-z]+(\[[^\]]*\])?(\{[^{}]*\})*|\^|(?<!\})_)\Z")
_OTHER_SYNTAX = re.compile(r"\s*(?P<name>\w+)(\s*|[\[!:]\S+)")  # `{{ x }}`, `{x[0]}` or `{x:.2f}`
_LOOK_BACK = 200  # characters


def fill_template(template: str, row: Mapping[str, Any]) -> str:
    """Put the row's values in place of the placeholders. A value is never searched for placeholders.

    Raises `InputError` for a column that is missing or null. The message reads on from the template's name.
    """
    pieces, position = [], 0
    doubled: list[bool] = []  # for each open brace
    has_placeholder, escaped_column = False, None
    while found := _BRACES.search(template, position):
        pieces.append(template[position : found.start()])
        position, inside = found.end(), found["inside"]
        before = template[max(0, found.start() - _LOOK_BACK) : found.start()]
        if inside is not None:
            is_placeholder = _is_placeholder(inside, before, row)
            has_placeholder |= is_placeholder
            pieces.append(_as_text(_look_up(inside, row)) if is_placeholder else found[0])
        elif found[0] == "}":
            if doubled and doubled.pop() and template.startswith("}", position):
                position += 1
            pieces.append("}")
        else:
            doubled.append(found[0] == "{{")
            if doubled[-1]:
                _refuse_other_syntax(name := template[position:].partition("}")[0], row)
                if name.partition(".")[0] in row and not _BEFORE_LATEX_ARGUMENT.search(before):
                    escaped_column = name
            pieces.append("{")
    if escaped_column and not has_placeholder:  # it was written for Jinja, and would be the same for all rows
        raise InputError(
            f"has {{{{{escaped_column}}}}} and no placeholder. Write {{{escaped_column}}} for that column,"
            " with single braces"
        )
    return "".join([*pieces, template[position:]])


def _is_placeholder(inside: str, before: str, row: Mapping[str, Any]) -> bool:
    is_column = inside in row or inside.partition(".")[0] in row
    if latex := _BEFORE_LATEX_ARGUMENT.search(before):
        # Filling in `\boxed{answer}` could give the gold answer away, and not filling it in could lose it.
        if is_column and latex[0].startswith("\\"):
            raise InputError(
                f"has {latex[0]}{{{inside}}}, which could be LaTeX or the column {inside}. Write"
                f" {{{{{inside}}}}} for the text, {{{{{{{inside}}}}}}} for the value in braces, or put a"
                " space or a real line break before the placeholder"
            )
        return is_column
    _refuse_other_syntax(inside, row)
    return inside in row or bool(_NAME.fullmatch(inside))


def _refuse_other_syntax(inside: str, row: Mapping[str, Any]) -> None:
    """Jinja's and `str.format`'s ways to name a column would otherwise pass as text."""
    if inside not in row and (other := _OTHER_SYNTAX.fullmatch(inside)) and other["name"] in row:
        raise InputError(
            f"has {inside!r} in braces. Write {{{other['name']}}} for that column, with single braces and no"
            f" spaces or format, or {{{other['name']}.0}} for an item of it"
        )


def _look_up(name: str, row: Mapping[str, Any]) -> Any:
    value: Any = row
    reached = "the row"
    for key in [name] if name in row else name.split("."):
        value = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        entries = {str(k): entry for k, entry in value.items()} if isinstance(value, Mapping) else {}
        if key not in entries:
            close = difflib.get_close_matches(key, entries, n=1)
            raise InputError(
                f"names {{{name}}}, but {reached} has no {key!r}"
                + (f"; did you mean {close[0]!r}?" if close else ".")
                + f" It has {', '.join(entries) or 'no keys'}. For the text {{{name}}}, write {{{{{name}}}}}"
            )
        value, reached = entries[key], key
    if value is None:
        raise InputError(f"names {{{name}}}, which is null in the row")
    return value


def _as_text(value: Any) -> str:
    if isinstance(value, Mapping | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
