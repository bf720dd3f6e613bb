"""The `data` section of a config."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rl_core.config import PATH, Section


class MediaConfig(Section):
    """How a row's images, videos and sounds are read."""

    min_pixels: int | None = Field(None, ge=1)
    """A smaller image is enlarged to this, before the model's processor sees it."""
    max_pixels: int | None = Field(None, ge=1)
    """A larger image is shrunk to this."""
    max_frame_pixels: int = Field(448 * 448, ge=1)
    """The same for a video's frames."""
    limit_pixels: int = Field(80_000_000, ge=1)
    """An image or frame that is larger as it is stored is refused, and not decoded."""
    limit_bytes: int = Field(2**30, ge=1)
    """The same for the size of one file."""
    frames_per_second: float = Field(2.0, gt=0)
    """How densely a video is sampled."""
    max_frames: int = Field(32, ge=2)
    """A longer video is sampled less densely."""
    max_images: int | None = Field(None, ge=0)
    """A prompt with more is dropped and counted."""
    max_videos: int | None = Field(None, ge=0)
    max_audios: int | None = Field(None, ge=0)
    allow_urls: bool = False
    """Fetch the http and https addresses that rows name."""

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")
        return self


class DataConfig(Section):
    """Where the prompts are, and how a row becomes model input."""

    train: Annotated[str | list[str], PATH]
    """A file, a folder, a Hub dataset as `hf://OWNER/NAME:CONFIG:SPLIT`, or a list of these."""
    eval: Annotated[str | list[str] | None, PATH] = None
    """Held-out prompts, given in the same way."""
    prompt_key: str | None = Field(None, min_length=1)
    """The column, or dotted path, of the prompt; detected by default."""
    answer_key: str | None = Field(None, min_length=1)
    """The column, or dotted path, of the gold answer; detected by default; `none` to read no answers."""
    max_prompt_tokens: int = Field(512, ge=1)
    """Prompts that are longer after templating are dropped and counted."""
    system_prompt: str | None = Field(None, min_length=1)
    """A system message for every prompt. It goes in front of the text of a row's own system message."""
    suffix: str | None = Field(None, min_length=1)
    """An instruction added to the last user message, after a space unless it starts with white space."""
    chat_template: str = "auto"
    """`auto` for the model's own if it has one, `none` for raw text, or a Jinja template."""
    chat_template_file: Annotated[str | None, PATH] = None
    """A file that holds the Jinja template."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`."""
    shuffle: bool = True
    """Draw training prompts in a new seeded order each epoch, rather than in file order."""
    bad_rows: Literal["stop", "drop"] = "stop"
    """Whether a row that cannot be read stops the run, or is dropped and counted."""
    max_eval_prompts: int | None = Field(None, ge=1)
    """Evaluate on the first prompts that fit, rather than on all."""
    media: MediaConfig = MediaConfig()

    @field_validator("train", "eval")
    @classmethod
    def _check_sources(cls, sources: str | list[str] | None) -> str | list[str] | None:
        if sources is not None and not (sources and all(sources)):
            raise ValueError("name at least one file, folder or Hub dataset, and leave no name empty")
        return sources

    @field_validator("chat_template")
    @classmethod
    def _check_template(cls, template: str) -> str:
        if template not in ("auto", "none") and "{{" not in template:
            raise ValueError("expected auto, none or a Jinja template; a path goes in chat_template_file")
        return template

    @model_validator(mode="after")
    def _check_effects(self) -> Self:
        if self.chat_template_file is not None and self.chat_template != "auto":
            raise ValueError("set chat_template or chat_template_file, not both")
        if self.chat_template == "none" and (self.system_prompt or self.chat_template_kwargs):
            raise ValueError("system_prompt and chat_template_kwargs take no effect with chat_template: none")
        if self.max_eval_prompts is not None and self.eval is None:
            raise ValueError("max_eval_prompts takes effect only with eval")
        return self
