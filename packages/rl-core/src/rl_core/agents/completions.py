"""OpenAI's chat completions format: reading a request, and writing the model's turn as a response."""

import base64
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from rl_core.agents.records import Message, Reply, ToolSchema
from rl_core.errors import InputError, warn_once
from rl_core.records import Sampling

MODEL_NAME = "policy"

_CONSTRAINED = "constrained sampling would not be the policy that is trained"
_LEGACY = "use tools and tool_choice"
# For each setting, the values that ask for nothing special, and why the others are refused.
_REFUSED: dict[str, tuple[Sequence[Any], str]] = {
    "n": ([1], "send one request for each answer"),
    "tool_choice": (["auto", "none"], f'{_CONSTRAINED}; use "auto" or "none"'),
    "logprobs": ([False], "log-probs are not served"),
    "top_logprobs": ([0], "log-probs are not served"),
    "functions": ([[]], _LEGACY),
    "function_call": ([], _LEGACY),
    "modalities": ([["text"]], "the model writes only text"),
    "audio": ([], "the model writes only text"),
    "web_search_options": ([], "there are no hosted tools"),
    "continue_final_message": ([False], "a reply is always a new turn"),
    "structured_outputs": ([], _CONSTRAINED),
    **{f"guided_{kind}": ([], _CONSTRAINED) for kind in ("json", "regex", "choice", "grammar")},
}
# These change nothing in an answer.
_BOOKKEEPING = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
_NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
}
_ARGUMENTS = TypeAdapter(dict[str, Any])


class _ImageUrl(BaseModel):
    url: str


class _Part(BaseModel):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _ImageUrl | None = None


class _Called(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(BaseModel):
    id: str
    function: _Called


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Part] | str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Function(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str = MODEL_NAME
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[str], Field(max_length=64)] | str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


@dataclass(frozen=True)
class CompletionRequest:
    model: str
    messages: list[Message]
    tools: list[ToolSchema]
    max_tokens: int | None
    stop: list[str]
    stream: bool
    stream_usage: bool


def read_request(data: bytes, sampling: Sampling) -> CompletionRequest:
    """Read a request's JSON body, or raise an `InputError` that names the field."""
    try:
        body = _Body.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}") from None
    settings = {name: value for name, value in (body.model_extra or {}).items() if value is not None}
    _check_settings(settings, sampling)
    offered = [] if settings.get("tool_choice") == "none" else body.tools or []
    stop = [body.stop] if isinstance(body.stop, str) else body.stop or []
    return CompletionRequest(
        model=body.model,
        messages=list(_messages(body.messages)),
        tools=[_schema(tool.function) for tool in offered],
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=[text for text in stop if text],
        stream=bool(body.stream),
        stream_usage=bool(body.stream_options and body.stream_options.include_usage),
    )


def _check_settings(settings: Mapping[str, Any], sampling: Sampling) -> None:
    for name, (allowed, reason) in _REFUSED.items():
        if name in settings and settings[name] not in allowed:
            raise InputError(f"this value of {name} is not supported: {reason}")
    if settings.get("response_format") not in (None, {"type": "text"}, {"type": "json_object"}):
        raise InputError(
            f"response_format with a schema is not supported: {_CONSTRAINED}; ask for it in the prompt"
        )
    in_effect = _NEUTRAL | {key: getattr(sampling, key) for key in ("temperature", "top_p", "top_k", "min_p")}
    for name in sorted(settings.keys() - _REFUSED.keys() - _BOOKKEEPING):
        if settings[name] != in_effect.get(name):
            warn_once(
                f"agent.program asks for its own {name}, which is ignored: turns are sampled with the run's"
                " settings, so that the policy that answers is the one that is trained"
            )


def _schema(function: _Function) -> ToolSchema:
    described = {
        "name": function.name,
        "description": function.description or "",
        "parameters": function.parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": described}


def _messages(sent: Sequence[_Message]) -> Iterator[Message]:
    called: dict[str | None, str] = {}
    for index, item in enumerate(sent):
        where = f"messages.{index}"
        role = "system" if item.role == "developer" else item.role
        message: Message = {"role": role, "content": _content(item.content or "", where)}
        if reasoning := item.reasoning_content or item.reasoning:
            message["reasoning_content"] = reasoning
        if item.tool_calls:
            message["tool_calls"] = [_call(call, where) for call in item.tool_calls]
            called |= {call.id: call.function.name for call in item.tool_calls}
        if item.tool_call_id is not None:
            message["tool_call_id"] = item.tool_call_id
        # Some templates print the tool's name above its result, and OpenAI's results have only the call's id.
        if name := item.name or called.get(item.tool_call_id):
            message["name"] = name
        yield message


def _call(call: _Call, where: str) -> dict[str, Any]:
    name, arguments = call.function.name, call.function.arguments
    if isinstance(arguments, str):
        try:
            arguments = _ARGUMENTS.validate_json(arguments.strip() or "{}")
        except ValidationError:
            raise InputError(f"{where}: the arguments of the call of {name} are not a JSON object") from None
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _content(content: list[_Part] | str, where: str) -> list[dict[str, Any]] | str:
    if isinstance(content, str):
        return content
    parts = [_part(part, f"{where}.content.{index}") for index, part in enumerate(content)]
    # Text-only templates take a string. vLLM's server also joins the parts with a newline.
    return parts if any("image" in part for part in parts) else "\n".join(part["text"] for part in parts)


def _part(part: _Part, where: str) -> dict[str, Any]:
    if (text := {"text": part.text, "refusal": part.refusal}.get(part.type)) is not None:
        return {"type": "text", "text": text}
    if part.type != "image_url" or part.image_url is None:
        raise InputError(
            f"{where}: cannot read this part of type {part.type}; send a text part with text,"
            " or an image_url part with image_url"
        )
    header, _, encoded = part.image_url.url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise InputError(f"{where}: images are not downloaded; send this one as data:image/png;base64,...")
    try:
        return {"type": "image", "image": base64.b64decode("".join(encoded.split()), validate=True)}
    except ValueError as error:
        raise InputError(f"{where}: the image is not valid base64: {error}") from None


def completion(request: CompletionRequest, reply: Reply, number: int) -> dict[str, Any]:
    """The response to an episode's request. Its id is its `number`, so that a replay gets the same one."""
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": json.dumps(dict(call.arguments), ensure_ascii=False),
            },
        }
        for call in reply.calls
        if call.problem is None and request.tools
    ]
    content = _before_stop(reply.message.get("content") or "", request.stop)
    message: Message = {"role": "assistant", "content": content or (None if calls else "")}
    if reasoning := reply.message.get("reasoning_content"):
        message["reasoning_content"] = _before_stop(reasoning, request.stop)
    if calls:
        message["tool_calls"] = calls
    finish_reason = "length" if not reply.complete else "tool_calls" if calls else "stop"
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason, "logprobs": None}],
        "usage": {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.tokens,
            "total_tokens": reply.prompt_tokens + reply.tokens,
        },
    }


def _before_stop(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.index(found) for found in stop if found in text), default=len(text))]


def event_stream(response: Mapping[str, Any], *, usage: bool) -> str:
    """A whole completion as server-sent events."""
    choice = response["choices"][0]
    message = choice["message"]
    deltas = [{"role": "assistant", "content": None if message["content"] is None else ""}]
    deltas += [{key: message[key]} for key in ("reasoning_content", "content") if message.get(key)]
    calls: list[dict[str, Any]] = [
        {"tool_calls": [{"index": index, **call}]} for index, call in enumerate(message.get("tool_calls", ()))
    ]
    head = {key: response[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    steps = [*((delta, None) for delta in [*deltas, *calls]), ({}, choice["finish_reason"])]
    chunks = [
        head | {"choices": [{"index": 0, "delta": delta, "finish_reason": end}]} for delta, end in steps
    ]
    if usage:
        chunks.append(head | {"choices": [], "usage": response["usage"]})
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
