"""The `data` section of a config."""

import codecs
import sys
from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    GetPydanticSchema,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import core_schema

from rl_core.config import IN_MEMORY, PATH, Section
from rl_core.errors import InputError

Split = Literal["train", "eval"]
NOT_READ = "<not read>"
"""`data.train` in an evaluation, which does not need those rows: they may be large, or gone."""


class MediaConfig(Section):
    """How a row's images, videos and audio are read."""

    min_pixels: int | None = Field(None, ge=1)
    """A smaller image is enlarged to this many pixels, before the model's processor applies its own
    limits."""
    max_pixels: int | None = Field(None, ge=1)
    """A larger image is shrunk to this many pixels, before the model's processor applies its own limits."""
    max_frame_pixels: int = Field(448 * 448, ge=1)
    """A larger frame of a video is shrunk to this many pixels."""
    limit_pixels: int = Field(80_000_000, ge=1)
    """An image or frame with more pixels than this in its file is refused before it is decoded."""
    limit_row_pixels: int = Field(500_000_000, ge=1)
    """A row whose images and sampled frames have more pixels than this in total is refused before any of them
    is decoded."""
    limit_bytes: int = Field(2**30, ge=1)
    """A media file with more bytes than this is refused before it is decoded, and so is a row whose media
    have more in total."""
    frames_per_second: float = Field(2.0, gt=0)
    """The rate at which frames are sampled from a video. They are evenly spaced."""
    max_frames: int = Field(32, ge=2)
    """The most frames to sample from one video. A longer video is sampled at a lower rate."""
    max_images: int | None = Field(None, ge=0)
    """A prompt with more images is dropped and counted."""
    max_videos: int | None = Field(None, ge=0)
    """A prompt with more videos is dropped and counted."""
    max_audios: int | None = Field(None, ge=0)
    """A prompt with more audio clips is dropped and counted."""
    allow_urls: bool = False
    """Download media that rows name by an http or https URL. They are downloaded again in each epoch."""
    thumbnails_per_step: int = Field(64, ge=0)
    """The most new thumbnails that a step or an evaluation saves for the run's report."""

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")
        return self


class InMemoryData:
    """A `datasets.Dataset` or a list of dicts, in place of a path.

    Only the driver reads rows. So in JSON and in a pickle, such as a worker gets, this is `IN_MEMORY`.
    """

    def __init__(self, rows: Any, key: str) -> None:
        """`key` is what an error calls them."""
        if not isinstance(rows, list | tuple) and not _is_of_datasets(rows, "Dataset"):
            raise InputError(f"{key} {_not_rows(rows)}")
        self.rows: Any = rows

    def __repr__(self) -> str:
        return IN_MEMORY

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (IN_MEMORY,)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _is_of_datasets(value: Any, *classes: str) -> bool:
    datasets = sys.modules.get("datasets")  # it is slow to import, and whoever has such an object has done so
    return datasets is not None and isinstance(value, tuple(getattr(datasets, name) for name in classes))


def _not_rows(given: Any) -> str:
    kind = type(given).__name__
    if _is_of_datasets(given, "DatasetDict", "IterableDatasetDict"):
        splits = list(map(str, given))
        return (
            f"is a {kind} with the splits {', '.join(splits)}. Give one, as in dataset[{[*splits, ''][0]!r}]"
        )
    if _is_of_datasets(given, "IterableDataset"):
        return (
            "is an IterableDataset, but shuffling and resuming need rows that can be read in any order."
            " Load it without streaming, or give a part of it, as in list(dataset.take(10_000))"
        )
    advice = {"DataFrame": 'Give frame.to_dict("records")', "dict": "Give Dataset.from_dict(columns)"}
    return f"should be a datasets.Dataset or a list of dicts, but is a {kind}. {advice.get(kind, '')}".strip()


_PathOrRows = Annotated[
    str | InMemoryData,
    GetPydanticSchema(
        lambda _, __: core_schema.no_info_wrap_validator_function(
            lambda given, as_text: given if isinstance(given, InMemoryData) else as_text(given),
            core_schema.str_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda path, info: str(path) if info.mode_is_json() else path, info_arg=True
            ),
        )
    ),
]


class SourceConfig(Section):
    """An entry of `data.train` or `data.eval` with settings of its own."""

    path: Annotated[_PathOrRows, PATH]
    """A file or folder, local or at a URL, or a Hub dataset as `hf://OWNER/NAME:CONFIG:SPLIT`."""
    name: str | None = Field(None, min_length=1)
    """The `data_source` of this entry's rows. By default it is the rows' own `data_source` column, or else
    the file's name."""
    weight: float | None = Field(None, gt=0)
    """This entry's share of the training prompts, relative to the other entries. If any entry has a weight,
    the others default to 1. If none has, the rows of all entries are shuffled together."""
    prompt_key: str | None = Field(None, min_length=1)
    """Replaces `data.prompt_key` or `data.prompt_template` for this entry."""
    prompt_template: str | None = Field(None, min_length=1)
    """Replaces `data.prompt_template` or `data.prompt_key` for this entry."""
    answer_key: str | None = Field(None, min_length=1)
    """Replaces `data.answer_key` for this entry."""
    system_prompt: str | None = None
    """Replaces `data.system_prompt` for this entry. An empty string means no system prompt."""
    suffix: str | None = None
    """Replaces `data.suffix` for this entry. An empty string means no suffix."""

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if self.prompt_key and self.prompt_template:
            raise ValueError("set prompt_key or prompt_template, not both")
        return self


# With a tag, a mistake is reported once, for the form that was meant. Messages leave out tags with brackets.
def _form(given: Any) -> str:
    if isinstance(given, list):
        return "[list]"
    return "[source]" if isinstance(given, dict | SourceConfig) else "[path]"


_Path = Annotated[_PathOrRows, Tag("[path]")]
_Source = Annotated[SourceConfig, Tag("[source]")]
_List = Annotated[list[Annotated[_Path | _Source, Discriminator(_form)]], Tag("[list]")]
Sources = Annotated[_Path | _Source | _List, Discriminator(_form)]


def hold_in_memory(given: Any, key: str) -> Any:
    """A value of `data.train` or `data.eval`, with each Dataset or list of rows in it as `InMemoryData`."""
    if isinstance(given, list | tuple) and (not _has_rows(given) or any(map(_is_source, given))):
        return [hold_in_memory(entry, f"{key}.{place}") for place, entry in enumerate(given)]
    if isinstance(given, Mapping) and _has_rows(given.get("path")):
        return {**given, "path": InMemoryData(given["path"], f"{key}.path")}
    return InMemoryData(given, key) if _has_rows(given) else given


def _has_rows(given: Any) -> bool:
    """Also for the kinds that `InMemoryData` refuses, since it says what to give instead."""
    if isinstance(given, list | tuple):
        return bool(given) and isinstance(given[0], Mapping) and not _has_rows(given[0])
    kinds = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return _is_of_datasets(given, *kinds) or type(given).__name__ == "DataFrame"


def _is_source(item: Any) -> bool:
    """Whether an item of a list is a source with settings, and not a row."""
    if not isinstance(item, Mapping) or not item:
        return False
    return item.keys() <= SourceConfig.model_fields.keys() or _has_rows(item.get("path"))


class SkipSolvedConfig(Section):
    """Later epochs skip a prompt once every sample of its group has solved it."""

    metric: Annotated[str, Field(min_length=1)] | Annotated[list[str], Field(min_length=1)] | None = None
    """The reward that says whether a sample is right: its label, `LABEL/NAME` for an extra value that it
    returns, or a list of these. The default is the verifiers that check the answer, or else the only reward
    that is not a format check."""
    threshold: float | None = None
    """The lowest value of `metric`, before its weight, that counts as right. It defaults to 1 for a built-in
    verifier, and must be set for any other reward."""
    times: int = Field(1, ge=1, le=255)
    """How many consecutive times a prompt must be solved before it is skipped."""
    retry_every: int | None = Field(None, ge=2)
    """Try the solved prompts again once in this many epochs. Those that are then not solved return to
    training. By default they are never tried again."""


def _from_switch(given: Any) -> Any:
    return ({} if given else None) if isinstance(given, bool) else given


class DataConfig(Section):
    """Where the prompts are, and how a row becomes model input."""

    train: Annotated[Sources, PATH]
    """The training data. It is a file or folder, local or at a URL; a Hub dataset, as
    `hf://OWNER/NAME:CONFIG:SPLIT`; an entry with settings of its own, such as `{path, name, weight}`; or a
    list of these."""
    eval: Annotated[Sources | None, PATH] = None
    """Held-out prompts, given in the same way as `train`, but without weights."""
    encoding: str | None = None
    """The encoding of text files that are not UTF-8, such as `cp1252` or `gb18030`. It applies to every data
    file that has no byte-order mark."""
    prompt_key: str | None = Field(None, min_length=1)
    """The prompt's column, or a dotted path such as `task.text`. By default it is detected. With an agent's
    environment or program, `none` means that rows have no prompt."""
    prompt_template: str | None = Field(None, min_length=1)
    """A template that builds the user's message from a row's columns, such as `Make {target} from {nums}.` It
    replaces `prompt_key`."""
    answer_key: str | None = Field(None, min_length=1)
    """The column, or dotted path, of the gold answer. By default it is detected. With `none`, no answers are
    read."""
    completion_key: str | None = Field(None, min_length=1)
    """For `sft`: the column, or dotted path, of the reply to the prompt. By default it is detected."""
    text_as_messages: bool = False
    """For `sft` and `offline_dpo`: put a `prompt` column's text and its completions through the chat
    template, as a user's and an assistant's message. By default they are joined as they are, as in TRL."""
    max_tokens: int = Field(2048, ge=2)
    """For `sft` and `offline_dpo`: the maximum length of a row in tokens, including its prompt and media."""
    too_long: Literal["drop", "cut"] = "drop"
    """Whether a row that is longer than `max_tokens` is dropped and counted, or cut to that length. An image
    is never cut in two."""
    max_prompt_tokens: int = Field(512, ge=1)
    """The maximum length of a prompt, after the chat template. A longer prompt is dropped and counted, never
    cut."""
    system_prompt: str | None = Field(None, min_length=1)
    """A system message for every prompt. It goes in front of the text of a row's own system message."""
    suffix: str | None = Field(None, min_length=1)
    """Text to append to the last user message. A space is put before it, unless it starts with white
    space."""
    chat_template: str = "auto"
    """`auto` uses the model's own chat template if it has one, and `none` uses prompts as raw text. Any other
    value is a Jinja template."""
    chat_template_file: Annotated[str | None, PATH] = None
    """A file that holds the Jinja template."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`. A variable that the template never reads is
    refused."""
    ignore_columns: list[Literal["system", "system_prompt", "chat_template_kwargs", "tools"]] = Field(
        default_factory=list
    )
    """Columns that would go to the chat template because of their names, but mean something else in your
    data. Rewards still get them."""
    template_date: date | None = None
    """The date, such as `2025-03-01`, that a chat template gets when it asks for today's. By default it is
    today, and a resumed run keeps the date on which it began."""
    shuffle: bool = True
    """Draw training prompts in a new seeded order each epoch, rather than in file order."""
    skip_solved: Annotated[
        SkipSolvedConfig | None,
        BeforeValidator(_from_switch, json_schema_input_type=SkipSolvedConfig | bool | None),
    ] = None
    """Skip the prompts that the model always solves. `true` turns it on with the defaults."""
    bad_rows: Literal["stop", "drop"] = "stop"
    """Whether a row that cannot be read stops the run, or is dropped and counted as `bad_row`. The log names
    the first ten rows that are dropped."""
    doubtful_cells: Literal["stop", "keep"] = "stop"
    """What to do if a CSV or TSV file has an answer that may be a spreadsheet's number format, such as `2,5`
    or `(7)`, or a last row named `Total`. `stop` refuses the file, and `keep` takes these cells as typed."""
    max_eval_prompts: int | None = Field(None, ge=1)
    """Evaluate on only this many prompts: the first ones that fit the length limit."""
    media: MediaConfig = MediaConfig()
    """How a row's images, videos and audio are read."""

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _hold_in_memory(cls, given: Any, info: ValidationInfo) -> Any:
        return hold_in_memory(given, str(info.field_name))

    @field_validator("train", "eval")
    @classmethod
    def _check_sources(cls, given: Sources | None, info: ValidationInfo) -> Sources | None:
        sources = _as_sources(given)
        if given is not None and not (sources and all(source.path for source in sources)):
            raise ValueError("name at least one file, folder or Hub dataset, and leave no name empty")
        names = [source.name for source in sources if source.name]
        if doubled := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two sources have the name {doubled!r}; give each its own")
        if info.field_name == "eval" and any(source.weight for source in sources):
            raise ValueError("a weight takes no effect here, since every held-out prompt is evaluated once")
        return given

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        if encoding is None:
            return None
        try:
            "a".encode(encoding, "replace")  # unlike codecs.lookup, this refuses codecs such as base64
        except (LookupError, ValueError):
            raise ValueError(f"{encoding!r} is no text encoding; examples are cp1252 and gb18030") from None
        return codecs.lookup(encoding).name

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
        if self.prompt_key and self.prompt_template:
            raise ValueError("set prompt_key or prompt_template, not both")
        system_prompt = self.system_prompt or any(source.system_prompt for source in self._all_sources())
        if self.chat_template == "none" and (system_prompt or self.chat_template_kwargs):
            raise ValueError("system_prompt and chat_template_kwargs take no effect with chat_template: none")
        if self.chat_template == "none" and self.text_as_messages:
            raise ValueError("text_as_messages takes no effect with chat_template: none")
        if self.max_eval_prompts is not None and self.eval is None:
            raise ValueError("max_eval_prompts takes effect only with eval")
        return self

    def sources(self, split: Split) -> list[SourceConfig]:
        """The entries of `train` or `eval`, in whichever form they were given."""
        return _as_sources(self.train if split == "train" else self.eval)

    def _all_sources(self) -> list[SourceConfig]:
        return [*self.sources("train"), *self.sources("eval")]

    def for_source(self, source: SourceConfig) -> Self:
        """The settings with which that source's rows are read."""
        own = {key: getattr(source, key) for key in ("answer_key", "system_prompt", "suffix")}
        changes = {key: value or None for key, value in own.items() if value is not None}
        if source.prompt_key or source.prompt_template:
            changes |= {"prompt_key": source.prompt_key, "prompt_template": source.prompt_template}
        return self.model_copy(update=changes) if changes else self

    def check_keys(self, rows: Literal["prompts", "sft", "preference"], *, generates: bool) -> None:
        """Raise `ValueError` for a key that has no effect in a run that trains on such rows."""
        unused = {} if rows == "sft" else {"completion_key": "only sft reads it"}
        if rows == "prompts":
            keys = ("max_tokens", "too_long", "text_as_messages")
            unused |= dict.fromkeys(keys, "only sft and offline_dpo read it")
        elif not generates:
            reason = "the run generates nothing without data.eval and rewards"
            unused |= dict.fromkeys(("answer_key", "doubtful_cells"), reason)
            unused["max_prompt_tokens"] = f"{reason}. The limit on a row is data.max_tokens"
        for key, reason in unused.items():
            if getattr(self, key) != DataConfig.model_fields[key].default:
                raise ValueError(f"data.{key} takes no effect: {reason}")
        if (reason := unused.get("answer_key", "")) and any(own.answer_key for own in self._all_sources()):
            raise ValueError(f"data: a source's answer_key takes no effect: {reason}")


def _as_sources(given: Sources | None) -> list[SourceConfig]:
    entries = [] if given is None else given if isinstance(given, list) else [given]
    return [entry if isinstance(entry, SourceConfig) else SourceConfig(path=entry) for entry in entries]
