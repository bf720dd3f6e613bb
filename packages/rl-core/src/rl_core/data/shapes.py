"""The shapes of rows that hold replies: detecting them, and splitting off a row's prompt."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import pairwise
from typing import Any

from rl_core.data.config import DataConfig
from rl_core.data.rows import (
    PROMPT_COLUMNS,
    ROLES,
    TEMPLATED,
    ColumnLayout,
    KnownColumns,
    Message,
    Replies,
    Rows,
    as_text,
    canonical,
    check_named_columns,
    check_prompt_template,
    detect_answer,
    detect_layout,
    detect_prompt,
    is_blank,
    json_value,
    keys_present,
    keys_with_values,
    known_columns,
    list_columns,
    look_up,
    parse_cell,
    parse_items,
    read_tools,
    role_of,
    template_columns,
    templated_prompt,
    text_content,
    without_nulls,
)
from rl_core.data.table import DataRow
from rl_core.errors import InputError

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PAIR = ("chosen", "rejected")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_ALWAYS_TEXT = ("instruction", "input", "output", "text")
_SPEAKERS = (*ROLES, *_SHAREGPT_ROLES)
_MESSAGE_START = re.compile(r"""(\[\s*)?\{\s*["'](role|content|from|value)["']\s*:""")
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_SPEAKERS)})["']""")

_Turns = str | list[Message]


@dataclass(frozen=True)
class ReplyLayout(ColumnLayout):
    """The layout of a file whose rows hold what the model should say."""

    reply_keys: Sequence[str]
    """The completion's column, or `chosen` and `rejected`. Without any, `prompt_key` holds the whole row."""
    has_prompt: bool
    """False if the prompt is the start that `chosen` and `rejected` share."""
    text_as_messages: bool
    has_template: bool
    pads_with_nulls: bool
    """Whether a mapping has the keys of all others in its column, as nulls. Parquet does that."""
    reply_is_answer: bool = False

    def split(self, row: DataRow) -> tuple[DataRow, Replies | None]:
        prompt, replies = self._parts(row.columns)
        if not isinstance(prompt, str):
            _check_alternates([*prompt, *_as_messages(replies.completions[0], "assistant")[:1]])
        if not self.has_template and not replies.is_text:
            raise InputError("messages need a chat template, and none is in use; set data.chat_template")
        reply = _as_messages(replies.completions[0], "assistant")[-1]
        answer = {"answer": reply["content"]} if self.reply_is_answer else {}
        return self._with_prompt(row, prompt, answer), replies

    def _with_prompt(self, row: DataRow, prompt: _Turns, others: dict[str, Any]) -> DataRow:
        # Text that is a JSON list would be parsed as messages later, unless it is a message already.
        is_ambiguous = isinstance(prompt, str) and re.match(r"\[\s*\{", prompt)
        changed = {self.prompt_key: _as_messages(prompt, "user") if is_ambiguous else prompt, **others}
        if self.prompt_key in _CONVERSATIONS and "tools" in self.template_columns:
            # `functions` is OpenAI's older name.
            column = "functions" if is_blank(look_up(row.columns, "tools")) else "tools"
            is_bare = column == "functions" or self.prompt_key == "conversations"
            if is_bare and (tools := read_tools(look_up(row.columns, column), column)):
                changed["tools"] = [_as_function(tool) for tool in tools]
        replaced = set(map(canonical, changed))
        kept = {name: value for name, value in row.columns.items() if canonical(name) not in replaced}
        return DataRow(row.origin, kept | changed)

    def _parts(self, columns: dict[str, Any]) -> tuple[_Turns, Replies]:
        if not self.reply_keys:
            whole = self._read(columns, self.prompt_key)
            return (whole, Replies(("",))) if isinstance(whole, str) else _before_last_reply(whole, 0)
        replies = [self._read(columns, key) for key in self.reply_keys]
        if len({isinstance(reply, str) for reply in replies}) > 1:
            raise InputError("chosen and rejected must both be text, or both be messages")
        opens_with_prompt = isinstance(replies[0], list) and replies[0][0]["role"] != "assistant"
        if opens_with_prompt and self.prompt_template is not None:
            raise InputError(
                f"{self.reply_keys[0]!r} starts with a prompt of its own; remove data.prompt_template"
            )
        if len(replies) == 2 and (opens_with_prompt or not self.has_prompt):
            prompt, replies = _shared_start(replies[0], replies[1])
            # A prompt column then mostly repeats a part of that start. If not, it would be lost.
            if self.prompt_key == "prompt" and isinstance(_cell(columns, "prompt") or None, list):
                own = self._read(columns, "prompt")
                if any(message not in _compared(prompt) for message in _compared(own)):
                    raise InputError("chosen and rejected start with another prompt than the one in 'prompt'")
        else:
            prompt = self._prompt(columns)
        if isinstance(prompt, str) and isinstance(replies[0], str) and not self.text_as_messages:
            if canonical(self.prompt_key) != "prompt" and not prompt[-1].isspace():
                # Only TRL's own shape brings its separator along.
                replies = [reply if str(reply)[0].isspace() else f"\n{reply}" for reply in replies]
            return prompt, Replies(tuple(json_value(replies)))
        context, turns = _as_messages(prompt, "user"), [_as_messages(reply, "assistant") for reply in replies]
        for key, completion in zip(self.reply_keys, turns, strict=True):
            if completion[0]["role"] != "assistant":
                raise InputError(f"{key!r} must follow the prompt with an assistant message")
        if len(turns) == 1:
            return _before_last_reply(context + turns[0], len(context))
        return context, Replies(tuple(map(_with_text_only, turns)))

    def _prompt(self, columns: dict[str, Any]) -> _Turns:
        if self.prompt_template is not None:
            if is_blank(text := templated_prompt(self.prompt_template, columns)):
                raise InputError("data.prompt_template gives no text")
            return text
        if canonical(self.prompt_key) != "instruction":
            return self._read(columns, self.prompt_key)
        # Alpaca's columns, joined as LLaMA-Factory joins them.
        keys = [key for key in ("instruction", "input") if not is_blank(look_up(columns, key))]
        parts = [self._read(columns, key) for key in keys or ["instruction"]]
        if not isinstance(parts[0], str):
            return parts[0]
        text = "\n".join(map(as_text, parts))
        if is_blank(history := _cell(columns, "history")):
            return text
        if not isinstance(history, list) or any(not isinstance(p, list) or len(p) != 2 for p in history):
            raise InputError(f"'history' must be a list of [prompt, reply] pairs, not {history!r:.60}")
        earlier = [
            {"role": r, "content": pair[i]} for pair in history for i, r in enumerate(("user", "assistant"))
        ]
        return [*earlier, {"role": "user", "content": text}]

    def _read(self, columns: dict[str, Any], key: str) -> _Turns:
        value = look_up(columns, key)
        if is_blank(value):
            raise InputError(f"{key!r} is empty")
        if isinstance(value, int | float | Decimal):
            return as_text(value)
        if isinstance(value, bytes):
            value = json_value(value)
        if isinstance(value, str):
            if key not in _CONVERSATIONS and (canonical(key) in _ALWAYS_TEXT or not _holds_messages(value)):
                return value
            value = parse_cell(value.strip())
        messages = [value] if isinstance(value, dict) else value
        if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
            expected = "a list of messages" if key in _CONVERSATIONS else "text or a list of messages"
            raise InputError(f"{key!r} must be {expected}, not {value!r:.60}")
        return [self._message(message) for message in messages]

    def _message(self, given: Message) -> Message:
        """A message of TRL's or of ShareGPT's form, in TRL's."""
        message = {name: value for name, value in given.items() if value is not None}
        if "role" not in message and "from" in message:
            speaker = str(message.pop("from")).strip().lower()
            message["role"], value = _SHAREGPT_ROLES.get(speaker, speaker), message.pop("value", None)
            message["tool_calls" if speaker == "function_call" else "content"] = value
        # OpenAI's older form has a `function_call`, which a message of the role `function` answers.
        message["role"] = "tool" if message.get("role") == "function" else role_of(message)
        calls, older = (parse_items(message.pop(key, None)) for key in ("tool_calls", "function_call"))
        if calls and older:
            raise InputError("a message has both tool_calls and function_call; keep one of them")
        if calls or older:
            message["tool_calls"] = [self._call(call) for call in calls or older]
            message.setdefault("content", "")
        if message.get("weight", 1) not in (0, 1):
            raise InputError(f"a message's weight must be 0 or 1, not {message['weight']!r:.20}")
        return message

    def _call(self, given: Any) -> dict[str, Any]:
        call = _as_function(without_nulls(given) if self.pads_with_nulls else given)
        function = call.get("function") if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise InputError(f"a tool call needs the name of a function: {given!r:.60}")
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            raise InputError(f"a tool call's arguments are not valid JSON: {arguments!r:.60}") from None
        if not isinstance(arguments, dict):
            raise InputError(f"a tool call's arguments must be a mapping, not {arguments!r:.60}")
        return {"type": "function", **call, "function": {**function, "arguments": arguments}}


@dataclass(frozen=True)
class _PromptLayout(ReplyLayout):
    """Reads only the prompt of such a row, which need not have a reply."""

    def split(self, row: DataRow) -> tuple[DataRow, Replies | None]:
        prompt = self._prompt(row.columns)
        if isinstance(prompt, str):
            return self._with_prompt(row, prompt, {}), None
        prompt = prompt[:-1] if prompt[-1]["role"] == "assistant" else prompt
        # The renderer adapts tool calls to the template only in rows with replies, so give it an empty one.
        has_calls = any("tool_calls" in message for message in prompt)
        return self._with_prompt(row, prompt, {}), Replies(([],)) if has_calls else None


def _holds_messages(text: str) -> bool:
    """Whether a cell is messages written as JSON, rather than a reply or a prompt that happens to be JSON."""
    if not text.lstrip().startswith(("[", "{")):
        return False
    if isinstance(parsed := parse_cell(text.strip()), str):  # damaged messages must not pass as text
        return bool(_MESSAGE_START.match(parsed) and _SPEAKER.search(parsed))
    return any(
        isinstance(item, dict)
        and str(item.get("role", item.get("from"))).strip().lower() in _SPEAKERS
        and not item.keys().isdisjoint(("content", "value", "tool_calls", "function_call"))
        for item in (parsed if isinstance(parsed, list) else [parsed])
    )


def _cell(columns: dict[str, Any], key: str) -> Any:
    return parse_cell(look_up(columns, key))


def _as_function(item: Any) -> Any:
    """ShareGPT gives tools and calls bare, and chat templates expect them under `function`."""
    return (
        {"type": "function", "function": item} if isinstance(item, dict) and "function" not in item else item
    )


def _as_messages(turns: _Turns, role: str) -> list[Message]:
    return [{"role": role, "content": turns}] if isinstance(turns, str) else turns


def _with_text_only(messages: list[Message]) -> list[Message]:
    for message in messages:
        parts = message.get("content")
        if isinstance(parts, list) and any(isinstance(p, dict) and p.get("type") != "text" for p in parts):
            raise InputError("a completion may hold only text; media belong in the prompt")
    return [{**message, "content": text_content(message)} for message in json_value(messages)]


def _check_alternates(messages: list[Message]) -> None:
    if any(a["role"] == b["role"] == "assistant" for a, b in pairwise(messages)):
        raise InputError("two assistant messages follow each other; join them into one")


def _before_last_reply(messages: list[Message], first_trained: int) -> tuple[list[Message], Replies]:
    """Split at the last assistant message that is trained. What follows it would teach nothing."""
    trained = [i for i in range(first_trained, len(messages)) if is_trained(messages[i])]
    if not trained or not any(message["role"] == "user" for message in messages[: trained[-1]]):
        raise InputError("the row has no assistant message to train on after a user message")
    for message in (messages[i] for i in trained):
        if is_blank(message.get("content")) and "tool_calls" not in message:
            raise InputError("an assistant message is empty")
    last = trained[-1]
    return messages[:last], Replies((_with_text_only([messages[last]]),), last - first_trained)


def is_trained(message: Message) -> bool:
    """A `weight` of 0 is OpenAI's way to keep an assistant message as context only."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the longest start that both have."""
    shortest = min(len(first), len(second))
    if first[:shortest] == second[:shortest]:  # the usual case, and much faster than the loop
        return shortest
    return next(i for i in range(shortest) if first[i] != second[i])


def _compared(turns: _Turns) -> Sequence[Any]:
    """Messages without what does not reach the model, such as ids and ratings."""
    return (
        turns
        if isinstance(turns, str)
        else [(m["role"], m.get("content"), m.get("tool_calls")) for m in turns]
    )


def _shared_start(chosen: _Turns, rejected: _Turns) -> tuple[_Turns, list[_Turns]]:
    """The implicit prompt and the two completions, split where TRL splits them."""
    shared = shared_length(_compared(chosen), _compared(rejected))
    if shared == min(len(chosen), len(rejected)) or chosen[shared - 1 : shared] == " ":
        shared -= 1
    if is_blank(chosen[:shared]):
        raise InputError(
            "chosen and rejected do not start with the same prompt. If a column has it, set data.prompt_key"
        )
    return chosen[:shared], [chosen[shared:], rejected[shared:]]


def reply_columns(config: DataConfig, *, pairs: bool) -> KnownColumns:
    whole = ("chosen", *_CONVERSATIONS) if pairs else (*_CONVERSATIONS, "text")
    replies = _PAIR if pairs else (config.completion_key or "completion", "output")
    prompts = known_columns(config).prompts | set(() if config.prompt_key else whole)
    return KnownColumns(prompts, set(), set(map(canonical, replies)))


def detect_reply_layout(
    rows: Rows, config: DataConfig, name: str, *, pairs: bool, has_template: bool, pads_with_nulls: bool
) -> ReplyLayout:
    """The layout of the file `name`, from its first `rows`. With `pairs` they are `offline_dpo`'s."""
    check_named_columns(rows, config, name, ("prompt_key", "completion_key"))
    if config.prompt_template:
        check_prompt_template(rows, config.prompt_template, name)
        config = config.model_copy(update={"prompt_key": TEMPLATED})
    prompt_key, reply_keys = (_pair_keys if pairs else _sft_keys)(rows, config, name)
    if config.text_as_messages and not has_template:
        raise InputError("data.text_as_messages: the model has no chat template; set data.chat_template")
    key = prompt_key or "prompt"
    return ReplyLayout(
        prompt_key=key,
        answer_key=None,
        template_columns=template_columns(config, key, *reply_keys),
        reply_keys=reply_keys,
        has_prompt=prompt_key is not None,
        # TRL joins the text of its own shapes as it is. Other columns hold a question, as they do in RL.
        # The start that two texts share is no message: it may end anywhere.
        text_as_messages=has_template
        and prompt_key is not None
        and (config.text_as_messages or canonical(key) != "prompt"),
        has_template=has_template,
        pads_with_nulls=pads_with_nulls,
        prompt_template=config.prompt_template,
    )


def _sft_keys(rows: Rows, config: DataConfig, name: str) -> tuple[str | None, Sequence[str]]:
    conversations = keys_with_values(rows, _CONVERSATIONS)
    if config.prompt_key:
        conversations = [key for key in conversations if key == canonical(config.prompt_key)]
    completions = ["completion"] if conversations else ["completion", "output"]
    if found := keys_with_values(rows, [config.completion_key] if config.completion_key else completions):
        is_alpaca = canonical(found[0]) == "output" and _is_alpaca(rows)
        return config.prompt_key or ("instruction" if is_alpaca else _prompt_key(rows, name)), found[:1]
    if config.prompt_template:
        raise InputError(
            f"{name}: found no column with the reply; {list_columns(rows)}. Set data.completion_key"
        )
    if config.prompt_key is None:
        if whole := conversations or keys_with_values(rows, ["text"]):
            return whole[0], ()
    # Taking a column of questions for plain text would silently train on the questions.
    elif config.prompt_key == "text" or any(isinstance(_cell(row, config.prompt_key), list) for row in rows):
        return config.prompt_key, ()
    raise InputError(
        f"{name}: sft reads messages, conversations, prompt and completion, instruction and output, or text;"
        f" {list_columns(rows)}. Name others with data.prompt_key and data.completion_key"
    )


def _pair_keys(rows: Rows, config: DataConfig, name: str) -> tuple[str | None, Sequence[str]]:
    if len(keys_with_values(rows, _PAIR)) < 2:
        raise InputError(f"{name}: offline_dpo needs values in chosen and rejected; {list_columns(rows)}")
    if named := config.prompt_key or next(iter(keys_present(rows, ["prompt"])), None):
        return named, _PAIR
    explicit = keys_with_values(rows, [*known_columns(config).prompts, *_CONVERSATIONS])
    return _prompt_key(rows, name) if explicit else None, _PAIR


def _prompt_key(rows: Rows, name: str) -> str:
    found = keys_with_values(rows, ("prompt", "instruction", *_CONVERSATIONS))
    return found[0] if found else detect_prompt(rows, name)


def _is_alpaca(rows: Rows) -> bool:
    """A `prompt` beside these columns is made from them, and often holds the output too."""
    return len(keys_with_values(rows, ("instruction", "output"))) == 2


def any_prompt_columns(config: DataConfig) -> KnownColumns:
    known = known_columns(config)
    return replace(known, prompts=known.prompts | set(() if config.prompt_key else _CONVERSATIONS))


def detect_any_prompt_layout(
    rows: Rows, config: DataConfig, name: str, *, has_template: bool, pads_with_nulls: bool
) -> ColumnLayout:
    """The layout of a file of prompts, or of one that `sft` reads, for its prompts."""
    if config.prompt_template:
        return detect_layout(rows, config, name)
    key = config.prompt_key or _any_prompt_key(rows, name)
    plain = detect_layout(rows, config.model_copy(update={"prompt_key": key}), name)
    if canonical(key) == "prompt":
        return plain
    return _PromptLayout(
        **vars(plain),
        reply_keys=(),
        has_prompt=True,
        text_as_messages=has_template,
        has_template=has_template,
        pads_with_nulls=pads_with_nulls,
    )


def _any_prompt_key(rows: Rows, name: str) -> str:
    if (found := keys_with_values(rows, _CONVERSATIONS)) and not keys_with_values(rows, ["prompt"]):
        return found[0]
    others = keys_with_values(rows, [key for key in PROMPT_COLUMNS if key != "input"])
    return "instruction" if _is_alpaca(rows) or others == ["instruction"] else detect_prompt(rows, name)


def with_answers(layout: ReplyLayout, rows: Rows, config: DataConfig, name: str) -> ReplyLayout:
    """The layout for generating from the rows. Without an answer column, the reply is the gold answer."""
    if layout.prompt_key == "text" and not layout.reply_keys:
        raise InputError(f"{name}: plain text has no prompt to generate from; remove the rewards")
    check_named_columns(rows, config, name, ("answer_key",))
    key = config.answer_key or detect_answer(rows, layout.prompt_key, name)
    return replace(layout, answer_key=None if key == "none" else key or "answer", reply_is_answer=key is None)
