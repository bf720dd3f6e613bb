"""The JSON Schema of a config file, for editors.

pydantic's describes a loaded config. A file is looser: any value may be an interpolation, YAML readers differ
on what is a number, a role inherits from the actor, and the keys of a plugin depend on its name.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from typing import Any

from pydantic.json_schema import models_json_schema

from rl_core import InputError
from rl_core.config import Section
from rl_launch.config.loading import PROVENANCE
from rl_launch.config.roles import DEFAULT_BACKEND, INHERITING, PLUGINS, plugin_class
from rl_launch.config.schema import Config

Node = dict[str, Any]
Plugins = Mapping[str, Mapping[str, type[Section]]]
"""For `algorithm`, `trainer` and `rollout`, each registered config class by its name."""

_INTERPOLATION = r"\$\{"
_INTERPOLATED: Node = {"type": "string", "pattern": _INTERPOLATION}
_NUMBER = r"^\s*[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?\s*$"  # YAML 1.1 reads 1e-6 as text
_SWITCH = "^([Tt](rue)?|TRUE|[Ff](alse)?|FALSE|[Yy](es)?|YES|[Nn]o?|NO|[Oo]n|ON|[Oo]ff|OFF|0|1)$"
_AS_TEXT = {"integer": _NUMBER, "number": _NUMBER, "boolean": _SWITCH}

_log = logging.getLogger(__name__)


def installed_plugins() -> Plugins:
    """Those that load."""
    found: dict[str, dict[str, type[Section]]] = {kind.section: {} for kind in PLUGINS.values()}
    for base, kind in PLUGINS.items():
        for name in sorted(entry_points(group=kind.group).names):
            try:
                found[kind.section][name] = plugin_class(base, name)
            except InputError as error:
                _log.warning("%s. The schema leaves it out", error)
    return found


def definitions(plugins: Plugins) -> tuple[dict[str, Node], dict[str, dict[str, str]]]:
    """pydantic's own schema of every section, by name; and the name of each plugin's among them."""
    classes: list[type[Section]] = [Config, *(kind for kinds in plugins.values() for kind in kinds.values())]
    references, schema = models_json_schema(
        [(kind, "validation") for kind in dict.fromkeys(classes)], ref_template="#/definitions/{model}"
    )
    names = {
        section: {name: target(references[kind, "validation"]) for name, kind in kinds.items()}
        for section, kinds in plugins.items()
    }
    sections: dict[str, Node] = schema["$defs"]
    for field in (field for section in sections.values() for field in section.get("properties", {}).values()):
        if "$ref" in field and "description" in sections[target(field)]:  # pydantic does not repeat it
            field.setdefault("description", sections[target(field)]["description"])
    return sections, names


def target(reference: Node) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


def schema_text(plugins: Plugins) -> str:
    strict, names = definitions(plugins)
    for key in ("address", "env"):  # `cluster` takes numbers for text
        _take_numbers(strict["ClusterConfig"]["properties"][key])
    parts = {name: _loosened(node) for name, node in strict.items()}
    root = parts.pop("Config")
    for base, (section, selector, default) in PLUGINS.items():
        parts[base.__name__] = _by_name(names[section], selector)
        unnamed = _unless_named(_reference(names[section][default]), selector)
        root["properties"][section]["allOf"].append(unnamed)
    parts["ModelConfig"].pop("required")  # only the actor's needs a path
    root["properties"]["model"]["required"] = ["path"]
    for role in INHERITING:
        parts[target(strict["Config"]["properties"][role]["anyOf"][0])].pop(
            "required", None
        )  # two share a class
    for key, node in root["properties"].items():  # a heading with nothing under it
        root["properties"][key] = node if key in ("model", "data") else _or_null(node)
    root["properties"][PROVENANCE] = {"description": "What a run adds to its config.yaml. It is not read."}
    del root["pattern"]
    root |= {
        "type": "object",
        "required": ["model", "data"],
        "allOf": [_rewards_required(plugins["algorithm"])],
    }
    root["allOf"] += _inherited_backends(names["trainer"])
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "DockRL config"}
    return json.dumps({**heading, **root, "definitions": parts}, indent=1) + "\n"


def _rewards_required(algorithms: Mapping[str, type[Section]]) -> Node:
    """Unless there is a reward model, or the algorithm needs none."""
    names = [name for name, kind in algorithms.items() if not getattr(kind, "needs_rewards", True)]
    named = _named({"anyOf": [*({"const": name} for name in names), _INTERPOLATED]}, "name")
    without = {"required": ["algorithm"], "properties": {"algorithm": named}}
    return {"if": {"anyOf": [{"required": ["reward_model"]}, without]}, "else": {"required": ["rewards"]}}


def _loosened(strict: Node) -> Node:
    """In draft 7, which editors know best."""
    node = {key: value for key, value in strict.items() if key != "title"}
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "properties" in node:
        node["properties"] = {key: _loosened(inner) for key, inner in node["properties"].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            node[key] = _loosened(node[key])
    for key, renamed in (("anyOf", "anyOf"), ("oneOf", "anyOf"), ("prefixItems", "items")):
        if key in node:
            node[renamed] = list(map(_loosened, node.pop(key)))
    if "$ref" in node:  # draft 7 ignores whatever stands beside a reference
        node.pop("default", None)
        node["allOf"] = [{"$ref": node.pop("$ref")}]
    elif "enum" in node or "const" in node:
        node.pop("type", None)
        node["anyOf"] = [{"enum": node.pop("enum", None) or [node.pop("const")]}, _INTERPOLATED]
    elif isinstance(kind := node.get("type"), str) and kind not in ("string", "null"):
        node["type"] = [kind, "string"]
        node["pattern"] = "|".join(filter(None, (_INTERPOLATION, _AS_TEXT.get(kind))))
        if kind == "boolean":
            node |= {"type": [kind, "string", "integer"], "minimum": 0, "maximum": 1}
    return node


def _take_numbers(node: Node) -> None:
    for inner in node.get("anyOf") or [node["additionalProperties"]]:
        if inner["type"] == "string":
            inner["type"] = ["string", "number"]


def _or_null(node: Node) -> Node:
    if "anyOf" in node:
        return node
    described = {"description": node.pop("description")} if "description" in node else {}
    return {**described, "if": {"type": "null"}, "else": node}


def _reference(name: str) -> Node:
    return {"$ref": f"#/definitions/{name}"}


def _named(name: Node, selector: str = "backend") -> Node:
    return {"type": "object", "required": [selector], "properties": {selector: name}}


def _unless_named(keys: Node, selector: str = "backend") -> Node:
    return {"if": {"required": [selector]}, "else": keys}


def _cases(names: Mapping[str, str]) -> Iterator[tuple[Node, Node]]:
    """Each value that selects a plugin, and the keys that go with it."""
    yield from (({"const": plugin}, _reference(name)) for plugin, name in names.items())
    yield _INTERPOLATED, {"anyOf": list(map(_reference, dict.fromkeys(names.values())))}


def _by_name(names: Mapping[str, str], selector: str) -> Node:
    return {
        "type": ["object", "string"],
        "pattern": _INTERPOLATION,
        "properties": {selector: {"anyOf": [{"enum": list(names)}, _INTERPOLATED]}},
        "allOf": [{"if": _named(name, selector), "then": keys} for name, keys in _cases(names)],
    }


def _inherited_backends(names: Mapping[str, str]) -> Iterator[Node]:
    """A role's trainer that names no backend has the actor's."""

    def actor_has(backend: Node) -> Node:
        return {"required": ["trainer"], "properties": {"trainer": _named(backend)}}

    def roles_have(keys: Node) -> Node:
        return {"properties": {role: {"properties": {"trainer": _unless_named(keys)}} for role in INHERITING}}

    yield {"if": actor_has({}), "else": roles_have(_reference(names[DEFAULT_BACKEND]))}
    yield from ({"if": actor_has(backend), "then": roles_have(keys)} for backend, keys in _cases(names))
