"""All that users may rely on stands in public_surface.txt, so that no change to it goes unseen.

After a change that is meant, write the file again: `hatch run test:python tests/test_public_surface.py`.
"""

import ast
import contextlib
import io
import json
import tomllib
from functools import cache
from pathlib import Path
from typing import get_args

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from rl_core.config import RolloutConfig, TrainerConfig
from rl_core.registry import rollout_config, trainer_config
from rl_launch import Config
from rl_launch.cli import app
from rl_vllm.experts.command import main as balance

ROOT = Path(__file__).parent.parent
PINNED = Path(__file__).with_name("public_surface.txt")
HEADER = """\
What DockRL keeps for good. A line may be added; to change or remove one breaks its users.
To write this file again: hatch run test:python tests/test_public_surface.py
"""
SOURCES = {
    ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): path
    for source in ROOT.glob("packages/*/src")
    for path in source.rglob("*.py")
}


@cache
def tree(module):
    """Signatures come from the source: they then read as written, under any version of any library."""
    return ast.parse(SOURCES[module].read_text())


def assigned(node):
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
    return getattr(target, "id", None)


def exported(module):
    return next(
        (ast.literal_eval(node.value) for node in tree(module).body if assigned(node) == "__all__"), []
    )


def definition(module, name):
    """The module and the statement that define it, by way of imports. None if it is not ours."""
    for node in tree(module).body:
        if name in (getattr(node, "name", None), assigned(node)):
            return module, node
    for node in ast.walk(tree(module)):
        if isinstance(node, ast.ImportFrom) and node.module in SOURCES:
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return definition(node.module, alias.name)
    return None


def declaration(module, node):
    if isinstance(node, ast.Assign | ast.AnnAssign):
        yield ast.unparse(node)
        return
    marks = "".join(f"@{ast.unparse(mark)} " for mark in node.decorator_list)
    if isinstance(node, ast.FunctionDef):
        yield f"{marks}def {node.name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"
        return
    bases = [ast.unparse(base) for base in node.bases]
    yield f"{marks}class {node.name}({', '.join(bases)})".removesuffix("()")
    yield from (f"    {line}" for line in members(module, node))


def members(module, node):
    """With those of its bases that are not public themselves. A contract suite's tests are its own affair."""
    for base in node.bases:
        if (found := definition(module, ast.unparse(base))) and found[1].name not in public_names():
            yield from members(*found)
    for member in node.body:
        if node.name == "Config" and isinstance(member, ast.FunctionDef):
            continue  # its keys are public; what the launcher derives from them is not
        name = getattr(member, "name", None) or assigned(member)
        special = name and name.endswith("__") and name != "__post_init__"
        if special or (name and not name.startswith(("_", "test_", "model_config", "model_post_init"))):
            yield from declaration(module, member)


@cache
def public_names():
    return {name for module in SOURCES for name in exported(module)}


def python_names():
    for module in sorted(filter(exported, SOURCES)):
        yield f"\n[{module}]"
        for name in sorted(exported(module)):
            yield from declaration(*definition(module, name))


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from sections_in(inner)


def keys(section, prefix, seen):
    """A section's keys stand where it first appears."""
    for name, field in section.model_fields.items():
        inner = list(sections_in(field.annotation))
        if field.is_required():
            yield f"{prefix}{name}, required"
        elif not isinstance(default := field.get_default(call_default_factory=True), BaseModel):
            yield f"{prefix}{name} = {json.dumps(to_jsonable_python(default))}"
        for one in inner:
            if (first := seen.setdefault(one, f"{prefix}{name}")) == f"{prefix}{name}":
                yield from keys(one, f"{first}.", seen)
            else:
                yield f"{prefix}{name}.* as {first}.*"


def config_keys():
    seen = {TrainerConfig: "trainer", RolloutConfig: "rollout"}
    yield "\n[config keys]"
    yield from keys(Config, "", seen)
    for side, backend in [
        ("trainer", "megatron"),
        ("trainer", "transformers"),
        ("rollout", "transformers"),
        ("rollout", "vllm"),
    ]:
        look_up, base = (
            (trainer_config, TrainerConfig) if side == "trainer" else (rollout_config, RolloutConfig)
        )
        shared = set(keys(base, f"{side}.", dict(seen)))
        yield f"\n[config keys with {side}.backend: {backend}]"
        yield from (line for line in keys(look_up(backend), f"{side}.", dict(seen)) if line not in shared)


def commands():
    yield "\n[commands]"
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield f"rl-launch {name}"
        for one in command.params:
            label = "/".join([*one.opts, *one.secondary_opts]) if one.opts[0][0] == "-" else one.name.upper()
            default = "" if one.default in (None, False) else f" = {one.default}"
            many = "..." * (one.nargs < 0 or one.multiple)
            yield f"    {label}{many}{', required' * one.required}{default}"
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        balance(["--help"])
    yield " ".join(text.getvalue().partition("\n\n")[0].split()[1:])


def packaging():
    yield "\n[extras and entry points]"
    for path in sorted(ROOT.glob("packages/*/pyproject.toml")):
        project = tomllib.loads(path.read_text())["project"]
        yield f"{project['name']}[{', '.join(sorted(project['optional-dependencies']))}]"
        for group, names in sorted(project.get("entry-points", {}).items()):
            yield f"    {group}: {', '.join(sorted(names))}"


def surface():
    return HEADER + "".join(
        f"{line}\n" for part in (commands, packaging, config_keys, python_names) for line in part()
    )


def test_the_public_surface_is_as_pinned():
    assert surface().splitlines() == PINNED.read_text().splitlines(), HEADER


if __name__ == "__main__":
    PINNED.write_text(surface())
