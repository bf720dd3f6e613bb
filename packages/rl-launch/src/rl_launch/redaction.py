"""Keeping the keys that a config took from the environment out of messages."""

import os

SHORTEST_KEY = 8  # hiding a value such as `1` or `true` would garble every message

_variables: dict[str, str] = {}


def hide_variable(name: str) -> None:
    """Register an environment variable whose value `hidden` must replace."""
    value = os.environ.get(name, "").strip()
    if len(value) >= SHORTEST_KEY and not value.startswith("/"):
        _variables[value] = name


def known_keys() -> dict[str, str]:
    """For `hide_keys` in another process of the run."""
    return dict(_variables)


def hide_keys(keys: dict[str, str]) -> None:
    _variables.update(keys)


def hidden(text: str) -> str:
    """Replace the value of each registered variable with `${oc.env:NAME}`."""
    for value in sorted(_variables, key=len, reverse=True):
        text = text.replace(value, f"${{oc.env:{_variables[value]}}}")
    return text
