"""The `agent` section of a run's config."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from rl_core.config import PATH, Section

ToolFormat = Literal["auto", "hermes", "qwen3_coder", "llama3", "glm", "gpt_oss"]


class ToolConfig(Section):
    """One source of tools."""

    path: Annotated[str | None, PATH] = Field(None, min_length=1)
    """A `.py` file, or the dotted name of a module."""
    function: str | None = None
    """The function in `path`. Its type hints and docstring describe it to the model."""


class EnvironmentConfig(Section):
    """The class of which each episode gets an object."""

    model_config = ConfigDict(serialize_by_alias=True)

    path: Annotated[str, PATH] = Field(min_length=1)
    """A `.py` file, or the dotted name of a module."""
    class_name: str = Field(alias="class", min_length=1)
    """The class in `path`, or a function that returns an environment."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for it."""


class ProgramConfig(Section):
    """Your own agent, which reaches the model through an OpenAI-compatible endpoint."""

    path: Annotated[str, PATH] = Field(min_length=1)
    """A `.py` file, or the dotted name of a module."""
    function: str = Field(min_length=1)
    """The function in `path`: `(row, base_url, api_key)`, sync or async. It returns the reward."""
    timeout_seconds: float = Field(600.0, gt=0, le=7 * 86400)
    """The longest that it may go on without asking the model or returning."""
    unfinished_reward: float = 0.0
    """The reward of a program that raises an error once it has run out of turns or tokens."""


class AgentConfig(Section):
    """Episodes of several turns. It needs `tools`, an `environment` or a `program`."""

    tools: list[ToolConfig] = Field(default_factory=list)
    """What the model may call."""
    environment: EnvironmentConfig | None = None
    """An object that answers the model, keeps an episode's state, and may give its reward."""
    program: ProgramConfig | None = None
    """Your own agent, in place of `tools` and `environment`."""
    max_turns: int = Field(8, ge=1, le=2**16)
    """The most turns of the model in an episode. The calls of the last one are not run."""
    tool_format: ToolFormat = "auto"
    """How the model writes its calls; by default as its chat template does."""
    timeout_seconds: float = Field(30.0, gt=0, le=7 * 86400)
    """The longest that one call of a tool or of the environment may take."""
    max_result_characters: int = Field(8000, ge=64, le=2**24)
    """A longer result or observation loses its middle, and says so."""
    on_failure: float | None = None
    """The reward of an episode whose environment or program fails. By default it has none, and is not
    trained. The failure is counted either way."""
    patience_seconds: float = Field(1.0, ge=0, le=86400)
    """How long the engine may wait in one pass, in all, so that turns reach it in a repeatable order. After
    that it takes them as they come. With `cluster.deterministic` it always waits."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if not (self.tools or self.environment or self.program):
            raise ValueError("set tools, environment or program")
        if self.program and (self.tools or self.environment):
            raise ValueError("a program runs its own tools, so tools and environment take no effect with it")
        return self

    @property
    def reward_label(self) -> str | None:
        """The name of the episode's own reward in metrics and samples."""
        return "program" if self.program else "environment" if self.environment else None
