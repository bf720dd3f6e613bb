"""The `tracking`, `profile` and `probe` sections: what a run records besides its metrics and samples."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rl_core.config import Section


class TrackingConfig(Section):
    """Where metrics go besides `metrics.jsonl`."""

    trackers: list[Literal["tensorboard", "wandb", "swanlab", "mlflow"]] = Field(default_factory=list)
    """The trackers that get the metrics. Each needs rl-launch's extra of the same name."""
    project: str = Field("dockrl", pattern=r"^[^/\\#?%:]{1,100}$")
    """The project in Weights & Biases or SwanLab, or the experiment in MLflow."""
    name: str | None = Field(None, min_length=1, max_length=128)
    """The run's name there; by default that of `run.dir`."""
    team: str | None = Field(None, min_length=1)
    """The entity or workspace that owns the project in Weights & Biases or SwanLab; by default your own."""
    offline: bool = False
    """Contact no server. `wandb sync` or `swanlab sync` sends the run later. MLflow uses its local store."""
    samples: int = Field(0, ge=0, le=256)
    """The rows of each table of prompts, responses and rewards that trackers get. With 0, they get none."""
    samples_every: int = Field(10, ge=1)
    """Steps between the tables of training samples. Every evaluation gets a table of its own."""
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
            if key in ("project", "name", "offline") and self.trackers == ["tensorboard"]:
                raise ValueError(f"{key} takes effect only with wandb, swanlab or mlflow among trackers")
            if key == "team" and not {"wandb", "swanlab"}.intersection(self.trackers):
                raise ValueError("team takes effect only with wandb or swanlab among trackers")
            if key == "samples_every" and not self.samples:
                raise ValueError("samples_every takes effect only with samples above 0")
        if "swanlab" in self.trackers and not all(
            c.isascii() and (c.isalnum() or c in "_-+.") for c in self.project
        ):
            raise ValueError("project: SwanLab takes only ASCII letters, digits and _ - + .")
        return self


_Numbers = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]


class StepWindow(Section):
    """Some stages in a range of steps."""

    first_step: int = Field(1, ge=1)
    """The first step that is recorded. Step 1 also includes warm-up costs."""
    last_step: int | None = None
    """The last step that is recorded; by default `first_step`."""
    stages: Annotated[list[str], Field(min_length=1)] | None = None
    """The stages that are recorded, such as `generate` and `update`; by default all."""

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if self.last_step is not None and self.last_step < self.first_step:
            raise ValueError(f"last_step ({self.last_step}) is before first_step ({self.first_step})")
        return self

    def covers(self, step: int, stage: str) -> bool:
        in_range = self.first_step <= step <= (self.last_step or self.first_step)
        return in_range and (self.stages is None or stage in self.stages)


class TraceConfig(StepWindow):
    """A trace of operators and kernels, recorded by torch's profiler or torch_npu's."""

    ranks: _Numbers | None = Field([0])
    """The ranks that are traced, within each role's workers; null for all."""
    shapes: bool = False
    """Record each operator's input shapes."""
    memory: bool = False
    """Record allocations."""
    stacks: bool = False
    """Record Python calls."""
    npu_level: Literal[0, 1, 2] | None = None
    """torch_npu's profiler level; by default 1."""


class ProfileConfig(Section):
    """What a run records about where its time goes."""

    timeline: bool = False
    """Write `profile/timeline.json`, a timeline of the stages of all processes."""
    trace: TraceConfig | None = None
    """Record operators and kernels, through torch's profiler or torch_npu's. `{}` turns it on."""
    ranges: bool = False
    """Mark every stage with NVTX or mstx, for an external profiler. A `trace` has these marks anyway."""
    peak_tflops: float | None = Field(None, gt=0)
    """One device's peak TFLOP/s in the compute dtype, for the `mfu` metrics. By default it is looked up by
    the device's name."""


class MsprobeConfig(Section):
    """A dump of the trainers' passes by MindStudio's msprobe."""

    task: Literal["statistics", "tensor"] = "statistics"
    """Whether to dump each tensor's statistics, or the tensor itself."""
    level: Literal["L0", "L1", "mix"] = "L0"
    """What is dumped: modules (`L0`), operators (`L1`), or both."""


class ProbeConfig(StepWindow):
    """A dump of a step's tensors, for `rl-launch compare`."""

    layers: Literal["all"] | _Numbers | None = None
    """The layers whose inputs and outputs are dumped; by default none."""
    gradients: Literal["norms", "full"] = "norms"
    """Each weight's gradient norm, or its whole gradient as well."""
    msprobe: MsprobeConfig | None = None
    """Also dump the trainers' passes with MindStudio's msprobe. `{}` turns it on."""
