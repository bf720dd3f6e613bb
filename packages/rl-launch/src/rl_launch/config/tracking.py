"""The `tracking` section."""

from typing import Literal, Self

from pydantic import Field, model_validator

from rl_core.config import Section


class TrackingConfig(Section):
    """Where metrics go besides `metrics.jsonl`."""

    trackers: list[Literal["tensorboard", "wandb", "swanlab"]] = Field(default_factory=list)
    """Each needs rl-launch's extra of the same name."""
    project: str = Field("dockrl", pattern=r"^[^/\\#?%:]{1,100}$")
    """The project in Weights & Biases or SwanLab."""
    name: str | None = Field(None, min_length=1, max_length=128)
    """The run's name there; by default that of `run.dir`."""
    team: str | None = Field(None, min_length=1)
    """The entity or workspace that owns the project; by default the account's own."""
    offline: bool = False
    """Only store in the run folder, for `wandb sync` or `swanlab sync`."""
    timeout_seconds: float = Field(120.0, gt=0, le=86_400)
    """After this long without an answer, a tracker is given up. A run's end waits no longer for it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.trackers)) < len(self.trackers):
            raise ValueError("trackers names one twice")
        for key in self.model_dump(exclude_defaults=True, exclude={"trackers"}):
            if not self.trackers:
                raise ValueError(
                    f"{key} takes effect only with trackers. To track nothing, set tracking=null"
                )
            if self.trackers == ["tensorboard"] and key != "timeout_seconds":
                raise ValueError(f"{key} takes effect only with wandb or swanlab among trackers")
        if "swanlab" in self.trackers and not all(
            c.isascii() and (c.isalnum() or c in "_-+.") for c in self.project
        ):
            raise ValueError("project: SwanLab takes only ASCII letters, digits and _ - + .")
        return self
