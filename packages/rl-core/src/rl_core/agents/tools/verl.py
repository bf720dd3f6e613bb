"""verl's tools: `BaseTool` classes that a YAML file lists, and functions marked with `@function_tool`."""

import hashlib
import importlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rl_core.agents.observations import finite_reward, with_images
from rl_core.agents.records import Observation, ToolSchema
from rl_core.errors import InputError
from rl_core.user_code import fingerprint, import_user_module, isolated_imports, local_module

_FORM = "verl's tool file has a list `tools`, each with a dotted class_name, a config and a tool_schema"


def class_modules(path: str) -> list[str]:
    """The files or installed modules with the classes that a YAML file lists. Nothing is imported."""
    return [_module_of(entry["class_name"], path) for entry in read_entries(path)]


def yaml_fingerprint(path: str) -> str:
    """A hash of the file's settings, before values from the environment are filled in, and of its classes."""
    return hashlib.sha256(
        repr([read_entries(path), *map(fingerprint, class_modules(path))]).encode()
    ).hexdigest()


def class_tools(path: str) -> Iterator[tuple[ToolSchema, str, Callable[[dict[str, Any], Any], Any]]]:
    """Each tool's schema, the file or module of its class, and the function that calls it."""
    for entry in read_entries(path, resolve=True):
        name, settings = entry["class_name"], entry.get("config") or {}
        if settings.get("type", "native") != "native":
            raise InputError(
                f"{name} in {path} has type {settings['type']!r}. List an MCP server in agent.tools itself,"
                " with its command or url"
            )
        module = _module_of(name, path)
        with isolated_imports(module):
            kind: Any = getattr(import_user_module(module), name.rpartition(".")[2], None)
            if not callable(kind):
                raise InputError(f"{path} names {name}, but {module} has no such class")
            schema = entry.get("tool_schema")
            if schema is not None:
                form = importlib.import_module("verl.tools.schemas").OpenAIFunctionToolSchema
                try:
                    schema = form.model_validate(schema)
                except ValueError as error:
                    raise InputError(f"the tool_schema of {name} in {path} is not valid: {error}") from None
            tool = kind(config=settings, tool_schema=schema)
        yield _plain(tool.tool_schema), module, partial(_execute, tool)


def marked_functions(path: str) -> list[tuple[Callable[..., Any], ToolSchema]]:
    """Those that the file registers or holds, in verl's order."""
    before = set(_registry())
    held = list(vars(import_user_module(path)).values())
    return [
        (entry.fn, _plain(entry.tool_schema))
        for name, entry in sorted(_registry().items())
        if name not in before or any(entry.fn is value for value in held)
    ]


def registered_schema(function: Callable[..., Any]) -> ToolSchema | None:
    return next((_plain(entry.tool_schema) for entry in _registry().values() if entry.fn is function), None)


def create_kwargs(row: Mapping[str, Any], name: str) -> Any:
    """What the row holds for this tool. Parquet fills a key that a row lacks with null."""
    found: Any = row
    for key in ("extra_info", "tools_kwargs", name, "create_kwargs"):
        found = found.get(key) if isinstance(found, Mapping) else None
    return found or {}


def observe(result: Any) -> Observation:
    """A response, or a tuple of response, reward and metrics."""
    parts = result if isinstance(result, tuple) else (result,)
    if not 1 <= len(parts) <= 3:
        raise TypeError(f"a tool's tuple is (response, reward, metrics), but this one has {len(parts)} items")
    response, reward = parts[0], parts[1] if len(parts) > 1 else None
    if all(hasattr(response, field) for field in ("text", "image", "video")):  # a ToolResponse
        if response.video:
            raise ValueError("a tool cannot return a video")
        shown = with_images(response.text or "", [i for i in response.image or () if i is not None])
    else:
        shown = Observation(
            json.dumps(response, ensure_ascii=False) if isinstance(response, dict) else str(response)
        )
    return replace(shown, reward=finite_reward(reward))


async def _execute(tool: Any, arguments: dict[str, Any], create_kwargs: Any) -> Any:
    """As in verl, an instance lasts for one call."""
    created = await _awaited(tool.create(create_kwargs=create_kwargs))
    instance = created[0] if isinstance(created, tuple) else created  # or only the id, as in MindSpeed-RL
    try:
        return await _awaited(tool.execute(instance, arguments))
    finally:
        await _awaited(tool.release(instance))


async def _awaited(result: Any) -> Any:
    """MindSpeed-RL's tools have the same methods, but not async."""
    return await result if inspect.isawaitable(result) else result


def _registry() -> Mapping[str, Any]:
    return getattr(sys.modules.get("verl.tools.function_tool"), "FUNCTION_TOOL_REGISTRY", {})


def _plain(schema: Any) -> ToolSchema:
    """As verl shows it to the model."""
    return dict(schema.model_dump(exclude_unset=True, exclude_none=True))


def read_entries(path: str, resolve: bool = False) -> list[dict[str, Any]]:
    """The file's list of tools. With `resolve`, values from the environment are filled in."""
    from omegaconf import OmegaConf

    try:
        content = OmegaConf.to_container(OmegaConf.load(Path(path).expanduser()), resolve=resolve)
    except Exception as error:  # of the file system, YAML or OmegaConf
        raise InputError(f"cannot read {path}: {error}") from None
    entries = content.get("tools") if isinstance(content, dict) else None
    if not (entries and isinstance(entries, list)):
        raise InputError(f"{path} lists no tools: {_FORM}")
    for place, entry in enumerate(entries):
        if not (
            isinstance(entry, dict)
            and "." in str(entry.get("class_name"))
            and isinstance(entry.get("config") or {}, dict)
        ):
            raise InputError(f"tools.{place} in {path} is not a tool: {_FORM}")
    return entries


def _module_of(class_name: str, path: str) -> str:
    """verl runs from a project's root, so the module may be beside the YAML file or in any folder above."""
    module = str(class_name).rpartition(".")[0]
    folders = (*Path(path).expanduser().resolve().parents, Path.cwd())
    if module.partition(".")[0] == "verl":
        return module
    return str(next(filter(None, (local_module(module, folder) for folder in folders)), module))
