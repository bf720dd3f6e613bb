"""Write the key reference in configuration.md, and config.schema.json, from the config classes.

It needs all five packages: `hatch run full:python docs/generate.py`.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_core.registry import rollout_config, trainer_config
from rl_launch.algorithms.offline_dpo import OfflineDpoConfig
from rl_launch.algorithms.presets import PRESETS, DistillConfig, PolicyGradientConfig
from rl_launch.algorithms.sft import SftConfig
from rl_launch.config.json_schema import Node, definitions, schema_text, target

DOCS = Path(__file__).parent
MARK = "<!-- docs/generate.py writes all below this line, from the fields' docstrings. -->\n"
BACKENDS = {
    "algorithm": dict.fromkeys(sorted(PRESETS), PolicyGradientConfig)
    | {"distill": DistillConfig, "sft": SftConfig, "offline_dpo": OfflineDpoConfig},
    "trainer": {name: trainer_config(name) for name in ("megatron", "transformers")},
    "rollout": {name: rollout_config(name) for name in ("transformers", "vllm")},
}
_NOUNS = {"algorithm": "algorithm", "trainer": "backend", "rollout": "backend"}
_TYPES = {"string": "text", "object": "mapping", "array": "list"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class Reference:
    def __init__(self) -> None:
        self._sections, self._backends = definitions(BACKENDS)
        self._titles: dict[str, str] = {}  # a class is described where it first appears

    def text(self) -> str:
        return "\n".join(self._table("Top level", "", self._sections["Config"], ""))

    def _table(self, title: str, key: str, section: Node, lead: str) -> Iterator[str]:
        inner = [
            found for name, field in section["properties"].items() for found in _classes_in(key, name, field)
        ]
        inner = [(name, path) for name, path in inner if "properties" in self._sections[name]]
        inner = [(name, path) for name, path in inner if self._titles.setdefault(name, path) == path]
        assert not (bare := [k for k, f in section["properties"].items() if "description" not in f]), (
            f"{title}: give {', '.join(bare)} a docstring"
        )
        yield f"### {title}\n"
        yield from [f"{_line(lead)}\n"] if lead else []
        yield "| Key | Type | Default | Meaning |\n|---|---|---|---|"
        for name, field in section["properties"].items():
            default = "required" if name in section.get("required", ()) else self._default(field)
            if key in ("reference", "critic", "reward_model") and name in ("model", "trainer"):
                default = "the actor's"
            elif name == "backend":
                default = "`transformers`"
            elif (title, name) == ("`algorithm`", "name"):
                default = "`grpo`"
            yield f"| `{name}` | {self._type(field)} | {default} | {_line(field['description'])} |"
        yield ""
        for name, path in inner:
            lead = self._sections[name]["description"]
            if path in BACKENDS:
                lead = f"These keys apply to every {_NOUNS[path]}."
            yield from self._table(f"`{path}`", path, self._sections[name], lead)
            for own, backend in {own: name for name, own in self._backends.get(path, {}).items()}.items():
                # A class that extends another of the manual's lists only what it adds to that one.
                parent = self._sections.get(BACKENDS[path][backend].__mro__[1].__name__, self._sections[name])
                shared, whole = parent["properties"], self._sections[own]
                added = {
                    k: f for k, f in whole["properties"].items() if k != "backend" and f != shared.get(k)
                }
                title = f"`{path}` with `{'name' if path == 'algorithm' else 'backend'}: {backend}`"
                if BACKENDS[path][backend] is PolicyGradientConfig:  # whose names share one class
                    title = "`algorithm` with a policy-gradient `name`"
                yield from self._table(title, path, {"properties": added}, whole["description"])

    def _type(self, field: Node) -> str:
        if "$ref" in field:
            if path := self._titles.get(target(field)):
                return f"[section](#{path.replace('.', '').lower()})"
            return self._type(self._sections[target(field)])
        if members := field.get("anyOf") or field.get("oneOf"):
            return " or ".join(map(self._type, members))
        if "enum" in field or "const" in field:
            return ", ".join(f"`{value}`" for value in field.get("enum") or [field["const"]])
        if "prefixItems" in field:
            return f"[{'; '.join(map(self._type, field['prefixItems']))}]"
        if field.get("items"):
            return f"list of {self._type(field['items'])}"
        if isinstance(values := field.get("additionalProperties"), dict):
            keys = self._type(field["propertyNames"]) if "propertyNames" in field else "text"
            return f"mapping of {keys} to {self._type(values)}"
        bounds = ", ".join(f"{sign} {field[key]:.10g}" for key, sign in _BOUNDS.items() if key in field)
        return f"{_TYPES.get(field['type'], field['type'])} {bounds}".strip()

    def _default(self, field: Node) -> str:
        if "$ref" in field and target(field) in self._titles:
            return ""
        value: Any = field.get("default", [] if field.get("type") == "array" else {})  # else a factory's
        text = value if isinstance(value, str) and value else json.dumps(value)
        return f"`{re.sub(r'(?<=[0-9]e-)0', '', text)}`"


def _classes_in(section: str, key: str, field: Node) -> Iterator[tuple[str, str]]:
    """The classes that a field refers to, each with the dotted key at which it stands."""
    path = f"{section}.{key}".lstrip(".")
    if "$ref" in field:
        yield target(field), path
    for member in field.get("anyOf") or field.get("oneOf", ()):
        yield from _classes_in(section, key, member)
    for within, place in (("items", "N"), ("additionalProperties", "ROLE")):
        if isinstance(field.get(within), dict):
            yield from _classes_in(path, place, field[within])


def _line(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def generated() -> dict[Path, str]:
    page = DOCS / "configuration.md"
    written, mark, _ = page.read_text("utf-8").partition(MARK)
    assert mark, f"{page} has lost the line {MARK}"
    return {
        page: f"{written}{MARK}\n{Reference().text()}",
        DOCS / "config.schema.json": schema_text(BACKENDS),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, "utf-8")
