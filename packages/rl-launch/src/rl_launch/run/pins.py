"""Values that a run fixes at its start: each Hub model's commit, and the chat template's date."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path

from rl_core import InputError
from rl_core.config import ModelConfig
from rl_core.model import hub_commit
from rl_launch.config import Config, Role
from rl_launch.config.roles import INHERITING
from rl_launch.run.parent import parent_folder
from rl_launch.run.record import RunRecord, read_record


class RunPins:
    """They come from the run in `run.dir`, or else from the run that it branches from or replays."""

    def __init__(self, config: Config) -> None:
        self._record = RunRecord({})
        parent = config.run.start_from and parent_folder(config.run.start_from)
        for run in filter(None, (config.run.schedule, config.run.replay, parent, config.run.dir)):
            with suppress(InputError):  # a new run, or a damaged one that is reported when it is opened
                record = read_record(Path(run))
                self._record = record if record.identity else self._record  # a branch that has yet to begin
        self._config = config

    def recorded(self) -> Config:
        """The config with the commits that the run began with."""
        return _with_revisions(self._config, self._record.revisions.get)

    def settled(
        self, folders: Mapping[Role, Path], templates: Iterable[object]
    ) -> tuple[Config, dict[str, str]]:
        """The config with every commit and the date filled in, and the commits by `NAME@REVISION`."""
        commits = {
            _name(own.model): hub_commit(own.model, folders[role])
            for role, own in self._config.models.items()
        }
        config = _with_revisions(self._config, commits.get)
        if config.data.template_date is None:
            day = self._record.identity.get("data.template_date")
            if day or any("strftime_now" in str(template) for template in templates):
                data = config.data.model_copy(
                    update={"template_date": date.fromisoformat(day) if day else date.today()}
                )
                config = config.model_copy(update={"data": data})
        return config, {name: commit for name, commit in commits.items() if commit}


def _name(model: ModelConfig) -> str:
    return f"{model.path}@{model.revision or 'main'}"


def _with_revisions(config: Config, commit_of: Callable[[str], str | None]) -> Config:
    def pinned(model: ModelConfig) -> ModelConfig:
        return model.model_copy(update={"revision": commit_of(_name(model)) or model.revision})

    roles = {
        role.value: own.model_copy(update={"model": pinned(own.model)})
        for role in INHERITING
        if (own := getattr(config, role))
    }
    return config.model_copy(update={"model": pinned(config.model), **roles})
