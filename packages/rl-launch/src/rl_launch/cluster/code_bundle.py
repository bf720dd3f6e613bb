"""Copying the user's Python files to nodes that do not have them.

Ray's mechanism for this is a job-wide runtime environment, which would clash with that of `ray job submit`.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import ray

from rl_core.agents.tools.verl import class_modules
from rl_core.user_sources import UserSources
from rl_launch.config import Config
from rl_launch.config.keys import user_files, with_paths


@dataclass(frozen=True)
class UserCodeBundle:
    """The contents of each Python file and tool file that a config names, and of the modules they use."""

    targets: Mapping[str, Path]
    """Each name's resolved path, since it may be a symbolic link."""
    files: Mapping[str, Mapping[Path, bytes]]

    @classmethod
    def of(cls, config: Config) -> "UserCodeBundle":
        found = {name: UserSources(Path(name)) for name in user_files(config) if Path(name).is_file()}
        targets = {name: sources.file for name, sources in found.items()}
        files = {name: sources.with_packages() for name, sources in found.items()}
        for name in (
            str(tool.path) for tool in (config.agent.tools if config.agent else ()) if tool.is_verl_yaml
        ):
            targets[name] = Path(name).resolve()
            files[name] = {targets[name]: targets[name].read_bytes()}
            for module in class_modules(name):
                files[name] |= UserSources(Path(module)).with_packages() if module.endswith(".py") else {}
        return cls(targets, files)

    def unpack(self, config: Config) -> Config:
        """Write the files that this node lacks, and return the config with their new paths.

        Files that the node already has are used in place, next to their data.
        """
        missing = [
            name
            for name, files in self.files.items()
            if not (Path(name).exists() and all(_has_content(path, data) for path, data in files.items()))
        ]
        if not missing:
            return config
        folder = _write_files({path: data for name in missing for path, data in self.files[name].items()})
        return with_paths(config, {name: str(_under(folder, self.targets[name])) for name in missing})


def _has_content(path: Path, data: bytes) -> bool:
    try:
        return path.read_bytes() == data
    except OSError:
        return False


def _write_files(files: Mapping[Path, bytes]) -> Path:
    """Write the files to a new folder in Ray's session folder, since a killed worker cannot clean up."""
    context = ray.get_runtime_context()
    folder = Path(tempfile.mkdtemp("", "dockrl-", Path(context.get_temp_dir(), context.get_session_name())))
    for path, data in files.items():
        _under(folder, path).parent.mkdir(parents=True, exist_ok=True)
        _under(folder, path).write_bytes(data)
    return folder


def _under(folder: Path, path: Path) -> Path:
    """Keep the file's whole path under `folder`, so that paths between the files still hold."""
    return folder / path.relative_to(path.anchor)
