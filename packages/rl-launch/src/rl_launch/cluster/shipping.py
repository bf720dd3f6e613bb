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
    """The files that a config names, and the user's own modules that they import."""

    named: Mapping[str, Path]
    """By the config's name for it, which may be a link."""
    files: Mapping[Path, bytes]

    @classmethod
    def of(cls, config: Config) -> "Shipment":
        found = {name: Sources(Path(name)) for name in user_files(config) if Path(name).is_file()}
        files = {path: data for sources in found.values() for path, data in _with_packages(sources).items()}
        return cls({name: sources.file for name, sources in found.items()}, files)

    def unpack(self, config: Config) -> Config:
        """The config for this node. If it has all the files, they are used in place, beside their data."""
        in_place = all(_holds(Path(name), self.files[file]) for name, file in self.named.items())
        if in_place and all(_holds(path, data) for path, data in self.files.items()):
            return config
        folder = _new_folder()
        # Under their whole paths, so that each finds the others where it did.
        copies = {path: folder / path.relative_to(path.anchor) for path in self.files}
        for path, copy in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(self.files[path])
        return with_paths(config, {name: str(copies[file]) for name, file in self.named.items()})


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


def _new_folder() -> Path:
    """Beside Ray's own files for this session: a worker is killed, and cannot clean up."""
    context = ray.get_runtime_context()
    return Path(tempfile.mkdtemp("", "dockrl-", Path(context.get_temp_dir(), context.get_session_name())))
