"""Text that a config takes from the environment. It may be a key, so a run stores `${oc.env:NAME}` for it.

Numbers, choices and paths are no keys, and are stored as they were resolved.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from omegaconf import OmegaConf

from rl_launch.config.keys import entries
from rl_launch.config.limits import INTERPOLATION
from rl_launch.config.roles import INHERITING
from rl_launch.config.schema import Config, Reference
from rl_launch.redaction import SHORTEST_KEY, hide_variable

_VARIABLE = re.compile(r"""oc\.env\s*:\s*['"]?(\w+)""")
_MARK = re.compile("\uf8f0([0-9]+)\uf8f1")  # characters for private use
_KEY_VARIABLE = re.compile(r"(\w+_)?(API_?KEY|KEY|TOKEN|SECRET|PASSWORD)(_\w+)?", re.IGNORECASE)
_PRIVATE_SETTING = re.compile(r"(^|\.)(env|kwargs)\.|[._](api_?key|token|secret|password)$")


def is_private(key: str) -> bool:
    """Whether this dotted key is a place where people put credentials."""
    return bool(_PRIVATE_SETTING.search(key))


def find_references(written: Any, resolved: dict[str, Any]) -> dict[str, Reference]:
    """By dotted key, the values that read the environment, themselves or through another key.

    `written` and `resolved` are the config as plain values, before and after interpolation.
    """
    texts: list[str] = []

    def mark(key: str, value: Any) -> Any:
        if not (isinstance(value, str) and any(found["env"] for found in INTERPOLATION.finditer(value))):
            return value
        texts.append(INTERPOLATION.sub(lambda found: _from_the_top(found, key), value))
        return f"\uf8f0{len(texts) - 1}\uf8f1"

    marked = map_leaves(written, mark)
    if not texts:
        return {}
    # OmegaConf carries each mark to wherever it carried the value.
    carried, values = OmegaConf.to_container(OmegaConf.create(marked), resolve=True), dict(leaves(resolved))
    return {
        key: Reference(_MARK.sub(lambda found: texts[int(found[1])], escaped(text)), values[key])
        for key, text in leaves(carried)
        if isinstance(text, str) and _MARK.search(text) and key in values
    }


def _from_the_top(interpolation: re.Match[str], source: str) -> str:
    """A relative one, such as `${.host}`, would mean another key where the text is copied to."""
    key = interpolation["key"] or ""
    if not (dots := len(key) - len(key.lstrip("."))):
        return interpolation[0]
    return interpolation[0].replace(key, ".".join([*source.split(".")[:-dots], key[dots:]]), 1)


def find_pasted_keys(raw: dict[str, Any]) -> dict[str, Reference]:
    """Keys that a shell or `os.environ[...]` has already put in, found by their variable's name and value."""
    variables = {
        name: value
        for name, value in sorted(os.environ.items())
        if _KEY_VARIABLE.fullmatch(name) and len(value) >= SHORTEST_KEY
    }
    return {
        key: Reference(f"${{oc.env:{name}}}".join(map(escaped, text.split(value))), text)
        for key, text in leaves(raw)
        if isinstance(text, str) and is_private(key)
        for name, value in variables.items()
        if text == value or text.endswith(f" {value}")  # as after "Bearer"
    }


def among_texts(references: Mapping[str, Reference], raw: dict[str, Any]) -> dict[str, Reference]:
    """Those that are no number, choice or path. Messages leave out their values from now on."""
    plain = [entry for entry in entries(raw) if not entry.is_text and not entry.is_section]
    known = {key for entry in plain for key, _ in leaves(entry.section[entry.key], entry.name)}
    texts = {key: reference for key, reference in references.items() if key not in known}
    for reference in texts.values():
        for name in _VARIABLE.findall(reference.text):
            hide_variable(name)
    return texts


def references_of(config: Config) -> dict[str, Reference]:
    """Those whose value still stands, also where a role has inherited it."""
    found: dict[str, Reference] = {}
    for key, value in leaves(config.model_dump(mode="json")):
        section, _, rest = key.partition(".")
        for source in (key, rest) if section in INHERITING else (key,):
            if (reference := config._references.get(source)) and reference.value == value:
                found.setdefault(key, reference)
    return found


def as_stored(config: Config, *, escape: bool = False) -> dict[str, Any]:
    """Plain values, with references in place of what they gave. With `escape`, it loads as a config."""
    references = references_of(config)

    def stored(key: str, value: Any) -> Any:
        if key in references:
            return references[key].text
        return escaped(value) if escape and isinstance(value, str) else value

    return dict(map_leaves(config.model_dump(mode="json"), stored))


def escaped(text: str) -> str:
    """So that text which looks like an interpolation loads as it is."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def unescaped(text: str) -> str:
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """All that is no list or mapping, by dotted key."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def map_leaves(value: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    prefix = f"{key}." if key else ""
    if isinstance(value, dict):
        return {name: map_leaves(item, change, f"{prefix}{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change, f"{prefix}{place}") for place, item in enumerate(value)]
    return change(key, value)
