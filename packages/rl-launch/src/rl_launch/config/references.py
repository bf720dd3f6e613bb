"""Keeps credentials out of what a run stores and shares.

Text from the environment may be an API key, so a run stores the reference `${oc.env:NAME}` in its place.
Numbers, choices and paths are stored as their resolved values.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from omegaconf import OmegaConf

from rl_launch.config.keys import entries
from rl_launch.config.limits import INTERPOLATION
from rl_launch.config.roles import INHERITING
from rl_launch.config.schema import Config, Reference
from rl_launch.safe_text import SHORTEST_KEY, register_secret_variable, secret_values

_VARIABLE = re.compile(r"""oc\.env\s*:\s*['"]?(\w+)""")
_MARK = re.compile("\uf8f0([0-9]+)\uf8f1")  # a placeholder, in Unicode's private-use characters
_KEY_VARIABLE = re.compile(r"(\w+_)?(API_?KEY|KEY|TOKEN|SECRET|PASSWORD)(_\w+)?", re.IGNORECASE)
_PRIVATE_SETTING = re.compile(
    r"(^|\.)(env|kwargs|headers)\.|[._](api_?key|token|secret|password)$|^agent\.tools\.\d+\.(url|command)"
)
_ONLY_A_REFERENCE = re.compile(r"\$\{oc\.env:\w+\}")
_URL_WITH_CREDENTIALS = re.compile(r"://([^/\s]*@|\S*\?)")
_TYPED_KEY = re.compile(
    r"""
    \b(sk-(?=[\w-]{0,99}\d)[\w-]{16} | hf_[A-Za-z0-9]{30} | gh[pousr]_\w{30} | AKIA[A-Z0-9]{16})
    | \b(AIza[\w-]{35} | github_pat_\w{30} | xox[abp]-\d{8} | eyJ[\w-]{16,999}\.eyJ)
    | PRIVATE[ ]KEY-----
    | \bBearer[ ](?=[\w.+/=-]{0,99}\d)[\w.+/=-]{16}
    | \w://[\w.%-]{0,99}:[^\s/@{}$<>"']{6,99}@  # a password in a URL
    | (?i:  # or a long text with letters and digits, which is assigned to a name such as API_KEY
        ((api|access|secret)_?key | \bkey | (?-i:_KEY) | token | secret | password) ["']?\]?[ ]*
        (((:[ ]*str[ ]*)?=|:)[ ]*["'] | :[ ]+ | (?<=["']),[ ]*["'])  # the last is a default of `getenv`
        (?=[\w+/=-]{0,99}\d) (?=[\w+/=-]{0,99}[a-z]) [\w+/=-]{16,}+ (["']|[ ]*$)
    )
    """,
    re.VERBOSE | re.MULTILINE,
)


def is_private(key: str) -> bool:
    """Whether this dotted key is a place where people put credentials."""
    return bool(_PRIVATE_SETTING.search(key))


def holds_key(text: str) -> bool:
    """Whether text, such as a file of code, has a key typed into it, as far as its look or value tells."""
    known = (*_key_variables().values(), *secret_values())
    return bool(_TYPED_KEY.search(text)) or any(value in text for value in known)


def may_show_key(override: str) -> bool:
    """Whether printing this `key=value`, which has been loaded, may print a credential."""
    parsed = leaves(OmegaConf.to_container(OmegaConf.from_dotlist([override])))
    private = (value for name, value in parsed if is_private(name))
    return bool(_URL_WITH_CREDENTIALS.search(override)) or any(map(_may_be_key, private))


def may_be_credential(key: str, value: object) -> bool:
    """Whether a setting's value must be hidden, because of where it is or how it looks."""
    if is_private(key) and _may_be_key(value):
        return True
    return bool(_URL_WITH_CREDENTIALS.search(str(value))) or holds_key(str(value))


def _may_be_key(value: object) -> bool:
    if isinstance(value, str):
        return not _ONLY_A_REFERENCE.fullmatch(value)
    return isinstance(value, int) and abs(value) >= 10**6


def _key_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if _KEY_VARIABLE.fullmatch(name) and len(value) >= SHORTEST_KEY
    }


def find_references(written: Any, resolved: dict[str, Any]) -> dict[str, Reference]:
    """The values that come from the environment, directly or through another key, by dotted key.

    `written` and `resolved` are the config as plain values, before and after interpolation.
    """
    texts: list[str] = []

    def mark(key: str, value: Any) -> Any:
        if not (isinstance(value, str) and any(found["env"] for found in INTERPOLATION.finditer(value))):
            return value
        texts.append(INTERPOLATION.sub(lambda found: _made_absolute(found, key), value))
        return f"\uf8f0{len(texts) - 1}\uf8f1"

    marked = map_leaves(written, mark)
    if not texts:
        return {}
    # Resolving again copies each placeholder to every key that got the real value.
    carried, values = OmegaConf.to_container(OmegaConf.create(marked), resolve=True), dict(leaves(resolved))
    return {
        key: Reference(_MARK.sub(lambda found: texts[int(found[1])], escaped(text)), values[key])
        for key, text in leaves(carried)
        if isinstance(text, str) and _MARK.search(text) and key in values
    }


def _made_absolute(interpolation: re.Match[str], source: str) -> str:
    """A relative interpolation, such as `${.host}`, would name another key once its text is copied."""
    key = interpolation["key"] or ""
    if not (dots := len(key) - len(key.lstrip("."))):
        return interpolation[0]
    return interpolation[0].replace(key, ".".join([*source.split(".")[:-dots], key[dots:]]), 1)


def find_pasted_keys(raw: dict[str, Any]) -> dict[str, Reference]:
    """Credentials that a shell or `os.environ[...]` has expanded, found by a variable's name and value."""
    variables = _key_variables()
    return {
        key: Reference(f"${{oc.env:{name}}}".join(map(escaped, text.split(value))), text)
        for key, text in leaves(raw)
        if isinstance(text, str) and is_private(key)
        for name, value in variables.items()
        if text == value or text.endswith(f" {value}")  # as after "Bearer"
    }


def register_secrets(references: Mapping[str, Reference], raw: dict[str, Any]) -> dict[str, Reference]:
    """The references in free-text settings. Their values are redacted from all later messages."""
    plain = [entry for entry in entries(raw) if not entry.is_text and not entry.is_section]
    known = {key for entry in plain for key, _ in leaves(entry.section[entry.key], entry.name)}
    texts = {key: reference for key, reference in references.items() if key not in known}
    for reference in texts.values():
        for name in _VARIABLE.findall(reference.text):
            register_secret_variable(name)
    return texts


def references_of(config: Config) -> dict[str, Reference]:
    """The references whose value has not been replaced since loading, including those a role inherits."""
    found: dict[str, Reference] = {}
    for key, value in leaves(config.model_dump(mode="json")):
        section, _, rest = key.partition(".")
        for source in (key, rest) if section in INHERITING else (key,):
            if (reference := config._references.get(source)) and reference.value == value:
                found.setdefault(key, reference)
    return found


def as_stored(config: Config, *, escape: bool = False) -> dict[str, Any]:
    """The config as plain values, with references in place of secrets. `escape` makes it loadable again."""
    references = references_of(config)

    def stored(key: str, value: Any) -> Any:
        if key in references:
            return references[key].text
        return escaped(value) if escape and isinstance(value, str) else value

    return dict(map_leaves(config.model_dump(mode="json"), stored))


def escaped(text: str) -> str:
    """Escape `${`, so that OmegaConf loads the text literally."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def unescaped(text: str) -> str:
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """The scalar values of nested dicts and lists, by dotted key."""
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


_MAX_SHARED_KEYS, _MAX_SHARED_DEPTH, _MAX_SHARED_CHARACTERS = 500, 8, 200


def shareable(settings: Any) -> dict[str, Any]:
    """Settings for a tracker or a report, by dotted key. Credentials are hidden, and long text is cut."""
    return dict(islice(_shareable_leaves(settings, ()), _MAX_SHARED_KEYS))


def _shareable_leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    name = ".".join(path)[:_MAX_SHARED_CHARACTERS]
    if isinstance(value, dict | list):
        if not value:
            yield name, None
        elif len(path) == _MAX_SHARED_DEPTH or is_private(f"{name}."):
            yield name, "(not shown)"
        else:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _shareable_leaves(item, (*path, str(key)))
    elif value is None or isinstance(value, int | float):
        yield name, value
    elif is_private(name) or may_be_credential(name, value):
        yield name, "(not shown)"
    else:
        yield name, str(value)[:_MAX_SHARED_CHARACTERS] + "…" * (len(str(value)) > _MAX_SHARED_CHARACTERS)
