"""The prompts of one split, for a model to answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from rl_core.data.config import DataConfig
from rl_core.data.media import ExpandedPrompt, MediaReader, Preview, RowMedia
from rl_core.data.row_set import TOO_LONG, RowSet, Split, Subset
from rl_core.data.rows import (
    MEDIA_COLUMNS,
    NO_PROMPT,
    ColumnLayout,
    Example,
    KnownColumns,
    canonical,
    detect_layout,
    environment_name,
    has_user_text,
    is_blank,
    known_columns,
    look_up,
    parse_cell,
)
from rl_core.data.shapes import any_prompt_columns, detect_any_prompt_layout
from rl_core.data.table import DataRow, DataTable
from rl_core.data.template import TEMPLATE_WITH_TOOLS, Renderer
from rl_core.errors import InputError, errors_at

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    """Token ids with media placeholders expanded. Of a prompt far over the limit, only the start."""
    text: str
    """The text after the chat template, system prompt and suffix are applied."""
    prompt: str | list[dict[str, Any]]
    """The row's own string or messages."""
    messages: list[dict[str, Any]]
    """The messages that the chat template was given."""
    answer: str | None
    fields: dict[str, Any]
    """All of the row's columns, as JSON values."""
    data_source: str
    """Its source's name, or else the row's `data_source` column, or else the name of the file or dataset."""
    origin: str
    """The file and row, for error messages."""
    unfit: str | None = None
    """The reason to drop it, such as `too_long`."""
    cells: Mapping[str, Tensor] = field(default_factory=dict, compare=False)
    """The additional inputs of a multimodal model, by dock column."""
    previews: tuple[Preview, ...] = field(default=(), compare=False)
    """Thumbnails of its media, for logs."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """In an agent's run, the row's own variables for the chat template."""

    @property
    def tokens(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class AgentRows:
    """What an agent changes about its rows."""

    tools: Sequence[Mapping[str, Any]] = ()
    """The schemas with which prompts are rendered. A row's own are left out."""
    needs_prompt: bool = True
    """An environment or a program can write the question. A row without one then has only its system prompt
    as `messages`, and `ids` and `text` are those of an empty question."""
    environment_tools: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    """With several environments, the further tools of each. A row's `environment` column names one."""

    def tools_of(self, columns: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        by_name = self.environment_tools
        return [*self.tools, *(by_name[environment_name(columns, by_name)] if by_name else ())]

    @property
    def all_tools(self) -> list[Mapping[str, Any]]:
        return [*self.tools, *(tool for own in self.environment_tools.values() for tool in own)]


class PromptSet(RowSet[Prompt]):
    """The prompts of `data.train` or `data.eval`, over-long ones included."""

    noun, limit_key = "prompt", "max_prompt_tokens"

    def __init__(
        self,
        config: DataConfig,
        split: Split,
        tokenizer: PreTrainedTokenizerBase,
        media: MediaReader | None = None,
        agent: AgentRows | None = None,
    ) -> None:
        self.agent = agent
        super().__init__(config, split, tokenizer, media)

    def first_with_own_templating(self) -> str | None:
        """The origin of the first row that is rendered already, or has columns for the chat template."""
        for subset in self.subsets:
            for row in subset.table.rows(range(len(subset.table))):
                with suppress(InputError):  # a bad row is reported when it is drawn
                    if self._has_own_templating(subset, row):
                        return row.origin
        return None

    def _has_own_templating(self, subset: Subset, row: DataRow) -> bool:
        try:
            example = self._example(subset, row)[0]
        except InputError:  # it counts if only those columns make it a bad row
            self._example(replace(subset, layout=replace(subset.layout, template_columns=())), row)
            return True
        return bool(example.systems or example.template_kwargs or subset.renderer.is_rendered(example))

    def _new_renderer(self, config: DataConfig, tokenizer: PreTrainedTokenizerBase) -> Renderer:
        renderer = Renderer(config, tokenizer, self._media, prefer_tool_use=self.agent is not None)
        if self.agent and renderer.template is None:
            raise InputError("agent: the model has no chat template; set data.chat_template_file")
        if self.agent and self.agent.all_tools and not renderer.reads("tools"):
            raise InputError(f"the chat template does not show tools. {TEMPLATE_WITH_TOOLS}")
        return renderer

    def _known_columns(self, config: DataConfig) -> KnownColumns:
        return known_columns(config)

    def _layout(self, rows: Sequence[DataRow], table: DataTable, config: DataConfig) -> ColumnLayout:
        needs_prompt = self.agent is None or self.agent.needs_prompt
        layout = detect_layout([row.columns for row in rows], config, table.name, needs_prompt=needs_prompt)
        if self.agent is None:
            return layout
        return replace(layout, template_columns=[name for name in layout.template_columns if name != "tools"])

    def _example(self, subset: Subset, row: DataRow) -> tuple[Example, RowMedia]:
        if self.agent is None:
            return super()._example(subset, row)
        given = row if self.agent.needs_prompt else _with_place_for_media(row, subset.layout.prompt_key)
        example, media = super()._example(subset, given)
        bare = replace(example, systems=[], template_kwargs={})
        with errors_at(row.origin):
            if subset.renderer.is_rendered(bare):
                raise InputError(
                    "the prompt has been through the chat template already, and an agent needs messages to"
                    " add its turns to. Give the prompt as plain text or as messages"
                )
            if subset.config.suffix and not has_user_text(example.messages):
                raise InputError("the row has no prompt, so data.suffix cannot apply")
            schemas = self.agent.tools_of(example.fields)
        tools = {"tools": schemas} if schemas else {}
        fields = {key: value for key, value in example.fields.items() if key != NO_PROMPT}
        return replace(example, fields=fields, template_kwargs=_without_tools(example) | tools), media

    def _dropped(self, subset: Subset, origin: str, reason: str) -> Prompt:
        return Prompt((), "", "", [], None, {}, subset.data_source, origin, unfit=reason)

    def _tokenise(self, subset: Subset, origin: str, example: Example, media: RowMedia) -> Prompt:
        text, messages = subset.renderer.render(example, origin)
        with errors_at(origin):
            expanded = self._expanded(text, media)
        too_long = len(expanded.ids) > self.config.max_prompt_tokens
        return Prompt(
            ids=expanded.ids,
            text=text,
            prompt=example.prompt,
            messages=messages if has_user_text(example.messages) else messages[:-1],
            answer=example.answer,
            fields=example.fields,
            data_source=subset.source_of(example.fields),
            origin=origin,
            unfit=expanded.unfit or (TOO_LONG if too_long else None),
            cells=expanded.cells,
            previews=expanded.previews,
            variables=_without_tools(example) if self.agent else {},
        )

    def _expanded(self, text: str, media: RowMedia) -> ExpandedPrompt:
        ids, whole = self._renderer.encode_within(text, self.config.max_prompt_tokens)
        if not whole:
            return ExpandedPrompt(ids, unfit=TOO_LONG)
        if not ids:
            raise InputError(f"the model's tokenizer gives no tokens for the prompt {text!r:.60}")
        return media.expand(ids)


class AnyPromptSet(PromptSet):
    """It also takes the files of `sft`, and reads each of their rows up to its last reply."""

    def _known_columns(self, config: DataConfig) -> KnownColumns:
        return any_prompt_columns(config)

    def _layout(self, rows: Sequence[DataRow], table: DataTable, config: DataConfig) -> ColumnLayout:
        return detect_any_prompt_layout(
            [row.columns for row in rows],
            config,
            table.name,
            has_template=self.chat_template is not None,
            pads_with_nulls=table.pads_with_nulls,
        )


def _with_place_for_media(row: DataRow, prompt_key: str) -> DataRow:
    """Media go into the first user message, so a row that has media and no such message gets an empty one."""
    if all(is_blank(parse_cell(v)) for name, v in row.columns.items() if canonical(name) in MEDIA_COLUMNS):
        return row
    prompt = parse_cell(look_up(row.columns, prompt_key))
    if is_blank(prompt):
        prompt = ""
    elif isinstance(prompt, list) and all(look_up(message, "role") == "system" for message in prompt):
        prompt = [*prompt, {"role": "user", "content": ""}]
    else:
        return row
    return DataRow(row.origin, {**row.columns, prompt_key: prompt})


def _without_tools(example: Example) -> dict[str, Any]:
    return {name: value for name, value in example.template_kwargs.items() if name != "tools"}
