"""Makes text safe to print or store: escapes terminal controls, and redacts keys from the environment."""

import os
import re

# Control characters except tab and line feed, marks that reorder text, and halves of surrogate pairs.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Escape the characters that a terminal would interpret, as in `\\x1b`."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


SHORTEST_KEY = 8  # hiding a value such as `1` or `true` would garble every message

_variables: dict[str, str] = {}


def register_secret_variable(name: str) -> None:
    """Register an environment variable whose value `redact` must replace."""
    value = os.environ.get(name, "").strip()
    if len(value) >= SHORTEST_KEY and not value.startswith("/"):
        _variables[value] = name


def secret_values() -> dict[str, str]:
    """For `register_secret_values` in another process of the run."""
    return dict(_variables)


def register_secret_values(keys: dict[str, str]) -> None:
    _variables.update(keys)


def redact(text: str) -> str:
    """Replace the value of each registered variable with `${oc.env:NAME}`."""
    for value in sorted(_variables, key=len, reverse=True):
        text = text.replace(value, f"${{oc.env:{_variables[value]}}}")
    return text
