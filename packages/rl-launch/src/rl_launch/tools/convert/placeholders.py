"""Stand-ins, within text, for what a conversion does not know or must not copy.

A placeholder lies between two NULs, which no shell variable can hold. It has no space or punctuation, so it
passes unharmed through word splitting and Hydra's grammar.
"""

import re
from typing import Any

from rl_launch.config.references import escaped, holds_key, leaves

PLACEHOLDER = re.compile(r"\x00(\w+)\x00")
_UNKNOWN = "0x"  # no variable's name begins like this
_SECRET_NAME = re.compile(
    r"((api|access|secret|private|auth)[_-]?key|token|secret|passw(or)?d|authorization|credentials?)$",
    re.IGNORECASE,
)
_SPECIAL_TOKEN = re.compile(r"(bos|eos|pad|unk|stop|end|start|image|video|think)_token$", re.IGNORECASE)
_URL_WITH_CREDENTIALS = re.compile(r"://([^/\s@]{1,999}@|[^\s?]{1,999}\?)")
_SHORTEST_SECRET = 6


def variable(name: str) -> str:
    """The value of an environment variable, or of a script's argument such as `1`."""
    return f"\0{name}\0"


def unknown(cause: str) -> str:
    """Text that only running the script would tell. `cause` completes "it depends on"."""
    return f"\0{_UNKNOWN}{cause.encode().hex()}\0"


def cause_in(value: Any, *, variables: bool = True) -> str | None:
    """What the first placeholder in a value stands for. Environment variables count only with `variables`."""
    for _, leaf in leaves(value):
        for name in PLACEHOLDER.findall(leaf) if isinstance(leaf, str) else ():
            if name.startswith(_UNKNOWN):
                return bytes.fromhex(name.removeprefix(_UNKNOWN)).decode()
            if name.isdigit():
                return f"the script's argument ${name}"
            if variables:
                return f"the variable {name}, which is not set"
    return None


def advice(cause: str) -> str:
    return (
        f"it depends on {cause}. After the file's name, give the script's arguments, the key as KEY=VALUE, or"
        " a variable as --env NAME=VALUE"
    )


def shown(text: str) -> str:
    """The text for a message or a comment."""
    return PLACEHOLDER.sub(lambda found: "$(...)" if found[1].startswith(_UNKNOWN) else f"${found[1]}", text)


def as_interpolations(text: str) -> str:
    """The text for a config: a variable is read when that is loaded, and any other `${` stays text."""
    parts = PLACEHOLDER.split(text)
    written = ""
    for before, name in zip(parts[::2], parts[1::2], strict=False):
        backslashes = len(before) - len(before.rstrip("\\"))  # they would escape the interpolation
        written += escaped(before) + "\\" * backslashes + f"${{oc.env:{name}}}"
    return written + escaped(parts[-1])


def holds_secret(name: str, value: Any) -> bool:
    """Whether the value of a key or a variable is a credential, as far as its name or its look tells."""
    texts = [PLACEHOLDER.sub("", leaf) for _, leaf in leaves(value) if isinstance(leaf, str)]
    is_named = bool(_SECRET_NAME.search(name)) and not _SPECIAL_TOKEN.search(name)
    return any(
        (is_named and not text.isdigit() and text != "Bearer ")
        or holds_key(f'{name}="{text}"')
        or _URL_WITH_CREDENTIALS.search(text)
        for text in texts
        if len(text) >= _SHORTEST_SECRET
    )
