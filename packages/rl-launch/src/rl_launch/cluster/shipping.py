"""Taking the user's Python files to nodes that do not have them.

Ray's own way is a job-wide runtime environment, which would clash with that of `ray job submit`.
"""

import ast
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import ray

from rl_launch.config import Config
from rl_launch.config.rewriting import user_files, with_paths


@dataclass(frozen=True)
class Shipment:
    """For each file that a config names: it and the modules beside it that it imports, by relative path."""

    files: Mapping[str, Mapping[str, bytes]]

    @classmethod
    def of(cls, config: Config) -> "Shipment":
        return cls({name: _with_imports(Path(name)) for name in user_files(config) if Path(name).is_file()})

    def unpack(self, config: Config) -> Config:
        """The config for this node. Files that it has already are used in place, beside their data."""
        moved = {}
        for name, sources in self.files.items():
            if not all(_holds(Path(name).parent / relative, data) for relative, data in sources.items()):
                moved[name] = str(_written(sources) / Path(name).name)
        return with_paths(config, moved)


def _with_imports(file: Path) -> dict[str, bytes]:
    sources: dict[str, bytes] = {}
    waiting = [file]
    while waiting:
        path = waiting.pop()
        if (relative := str(path.relative_to(file.parent))) not in sources:
            sources[relative] = path.read_bytes()
            for name in _imported_names(sources[relative]):
                waiting += [*file.parent.glob(f"{name}.py"), *file.parent.glob(f"{name}/**/*.py")]
    return sources


def _imported_names(source: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # importing it will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _holds(path: Path, data: bytes) -> bool:
    try:
        return path.read_bytes() == data
    except OSError:
        return False


def _written(sources: Mapping[str, bytes]) -> Path:
    """Beside Ray's own files for this session: a worker is killed, and cannot clean up."""
    context = ray.get_runtime_context()
    folder = Path(tempfile.mkdtemp("", "dockrl-", Path(context.get_temp_dir(), context.get_session_name())))
    for relative, data in sources.items():
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        (folder / relative).write_bytes(data)
    return folder
