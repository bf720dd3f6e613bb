"""Converts the data's settings, and looks into the data files where they are at hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rl_launch.tools.convert.equivalents import find_file
from rl_launch.tools.convert.keys import Heading
from rl_launch.tools.convert.output import ConvertedConfig
from rl_launch.tools.convert.verl.run import VerlRun, as_mapping, entries_of


def translate_data(run: VerlRun, target: ConvertedConfig) -> None:
    data = run.data
    run.put_path("data.train", data, "train_files")
    if contents := read_contents(run, files_of(run, "data.train")):
        run.rows = contents.rows
    if data.has("val_files"):
        run.put_path("data.eval", data, "val_files")
        if data["val_max_samples"] > 0:
            target.copy(data, val_max_samples="data.max_eval_prompts")
    if variables := entries_of(data, "apply_chat_template_kwargs"):
        target.put(
            "data.chat_template_kwargs", as_mapping(variables, "apply_chat_template_kwargs"), *variables
        )
    if run.actor.model.has("custom_chat_template"):
        target.copy(run.actor.model, custom_chat_template="data.chat_template")
    (_replies if run.is_sft else _prompts)(run, target)


def _prompts(run: VerlRun, target: ConvertedConfig) -> None:
    data, rollout = run.data, run.rollout
    for name in filter(data.has, ("prompt_key", "shuffle")):
        target.copy(data, **{name: f"data.{name}"})
    target.copy(
        data, max_prompt_length="data.max_prompt_tokens", max_response_length="rollout.max_new_tokens"
    )
    if rollout["response_length"] not in (None, data["max_response_length"]):
        target.copy(rollout, response_length="rollout.max_new_tokens")
    if data["truncation"] != "error" and not data["filter_overlong_prompts"]:
        reason = "a prompt over data.max_prompt_tokens is dropped and counted, and not cut"
        target.skip(data, "truncation", Heading.CHANGES, reason)
    if (rollout["max_model_len"] or run.sample_tokens) < run.sample_tokens:
        reason = "it cut responses to long prompts short; here each has all of rollout.max_new_tokens"
        target.skip(rollout, "max_model_len", Heading.CHANGES, reason)


def _replies(run: VerlRun, target: ConvertedConfig) -> None:
    data = run.data
    target.copy(data, max_length="data.max_tokens")
    if data["truncation"] == "right":
        target.put("data.too_long", "cut", *data.origin("truncation"))
    elif data["truncation"] == "error":
        target.skip(data, "truncation", Heading.NEEDLESS, "a row that is too long is dropped and counted")
    else:
        target.skip(data, "truncation", Heading.CHANGES, "a row that is too long is dropped and counted")
    if data.has("chat_template"):
        target.copy(data, chat_template="data.chat_template")
    if not run.is_fsdp_sft or data["multiturn.enable"]:
        if data[column := data.given("multiturn.messages_key", "messages_key")] != "messages":
            target.copy(data, **{column: "data.prompt_key"})
        target.skip(data, "multiturn.enable", Heading.NEEDLESS, "conversations are detected")
        return
    for name, key in (("prompt", "prompt_key"), ("response", "completion_key")):
        names = (f"{name}_key", *filter(data.has, [f"{name}_dict_keys"]))
        target.put(f"data.{key}", ".".join(part for n in names for part in data[n]), *data.origin(*names))
    target.put("data.text_as_messages", True)  # verl puts the prompt through the chat template


def files_of(run: VerlRun, key: str) -> list[str]:
    paths: Any = run.converted(key) or []
    return paths if isinstance(paths, list) else [paths]


@dataclass(frozen=True)
class Contents:
    rows: int
    sources: list[str]
    """The values of the column `data_source`."""


def read_contents(run: VerlRun, paths: Sequence[str]) -> Contents | None:
    """`None` unless all are Parquet files on this machine, and pyarrow is installed."""
    files = [find_file(path, run.source.path) if path.endswith(".parquet") else None for path in paths]
    if not all(files):
        return None
    rows, sources = 0, set()
    try:
        from pyarrow import parquet

        for file in files:
            with parquet.ParquetFile(file) as table:
                rows += table.metadata.num_rows
                if "data_source" in table.schema_arrow.names:
                    for batch in table.iter_batches(columns=["data_source"]):
                        sources |= set(batch.column(0).unique().to_pylist())
    except (ImportError, OSError, ValueError, NotImplementedError):  # `rl-launch check` says what is wrong
        return None
    return Contents(rows, sorted(source for source in sources if isinstance(source, str)))
