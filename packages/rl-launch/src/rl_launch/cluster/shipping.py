"""Taking the user's Python files to nodes that do not have them.

Ray's own way is a job-wide runtime environment, which would clash with that of `ray job submit`.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import ray

from rl_core.user_sources import Sources
from rl_launch.config import Config
from rl_launch.config.rewriting import user_files, with_paths


@dataclass(frozen=True)
class Shipment:
    """For each file that a config names: it and the user's own modules that it imports."""

    targets: Mapping[str, Path]
    """The file itself, since the name may be a link."""
    files: Mapping[str, Mapping[Path, bytes]]

    @classmethod
    def of(cls, config: Config) -> "Shipment":
        found = {name: Sources(Path(name)) for name in user_files(config) if Path(name).is_file()}
        return cls(
            {name: sources.file for name, sources in found.items()},
            {name: _with_packages(sources) for name, sources in found.items()},
        )

    def unpack(self, config: Config) -> Config:
        """The config for this node. Files that it has already are used in place, beside their data."""
        lacking = [
            name
            for name, files in self.files.items()
            if not (Path(name).exists() and all(_holds(path, data) for path, data in files.items()))
        ]
        if not lacking:
            return config
        folder = _written({path: data for name in lacking for path, data in self.files[name].items()})
        return with_paths(config, {name: str(_under(folder, self.targets[name])) for name in lacking})


def _with_packages(sources: Sources) -> dict[Path, bytes]:
    """A package goes whole, since it may import its modules by names that it computes."""
    packages = [home / top for top, home in sources.homes.items()]
    if sources.package and (sources.package / "__init__.py").is_file():
        packages.append(sources.package)
    files = (file for package in packages for file in package.glob("**/*.py") if file.is_file())
    return {file: file.read_bytes() for file in files} | sources.files


def _holds(path: Path, data: bytes) -> bool:
    try:
        return path.read_bytes() == data
    except OSError:
        return False


def _written(files: Mapping[Path, bytes]) -> Path:
    """Beside Ray's own files for this session: a worker is killed, and cannot clean up."""
    context = ray.get_runtime_context()
    folder = Path(tempfile.mkdtemp("", "dockrl-", Path(context.get_temp_dir(), context.get_session_name())))
    for path, data in files.items():
        _under(folder, path).parent.mkdir(parents=True, exist_ok=True)
        _under(folder, path).write_bytes(data)
    return folder


def _under(folder: Path, path: Path) -> Path:
    """With its whole path, so that each file finds the others where it did."""
    return folder / path.relative_to(path.anchor)
