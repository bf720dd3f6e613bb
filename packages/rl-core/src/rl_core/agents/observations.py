"""How Python functions are described to the model, and how their results and errors are shown to it."""

import importlib
import inspect
import io
import math
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rl_core.agents.records import CallFailure, Observation, ToolCall, ToolSchema
from rl_core.callables import name_of
from rl_core.errors import InputError

MAX_IMAGE_BYTES = 2**26
"""Of all the images in one result."""


def schema_of(function: Callable[..., Any]) -> ToolSchema:
    """From its type hints and docstring, exactly as transformers and TRL describe it."""
    if isinstance(function, partial):
        schema = schema_of(function.func)
        parameters = schema["function"]["parameters"]
        bound = {*list(parameters["properties"])[: len(function.args)], *function.keywords}
        parameters["properties"] = {k: v for k, v in parameters["properties"].items() if k not in bound}
        parameters["required"] = [name for name in parameters.get("required", ()) if name not in bound]
        return schema
    is_object = not (inspect.isroutine(function) or hasattr(function, "__wrapped__"))
    try:
        schema = _json_schema(type(function).__call__ if is_object else function)
    except Exception as error:  # evaluating a type hint can raise any exception
        raise InputError(
            f"{name_of(function)} cannot be described to the model: {str(error).rstrip('!.')}. A tool needs"
            " type hints, and a docstring with a line for each argument under 'Args:'"
        ) from None
    schema["function"]["name"] = name_of(function)
    return schema


def _json_schema(function: Callable[..., Any]) -> ToolSchema:
    """transformers 5 imports torch here, only to recognise a `Tensor` hint, which needs torch to be loaded.

    That would add seconds to the start of the tool server, and make each of its forks several times slower.
    """
    describer: Any = importlib.import_module("transformers.utils.chat_template_utils")
    has_torch = describer.is_torch_available
    describer.is_torch_available = lambda: "torch" in sys.modules
    try:
        return dict(describer.get_json_schema(function))
    finally:
        describer.is_torch_available = has_torch


def tool_name(schema: ToolSchema) -> str:
    return str(schema["function"]["name"])


def observe(result: Any) -> Observation:
    """A result as `str` gives it, except for PIL images and lists of content blocks."""
    parts = result if isinstance(result, list) else [result]
    if not (parts and all(_is_image(part) or _is_block(part) for part in parts)):
        return Observation(str(result))
    blocks = [{"type": "image", "image": part} if _is_image(part) else part for part in parts]
    return with_images(
        "".join(str(block["text"]) for block in blocks if block["type"] == "text"),
        (block["image"] for block in blocks if block["type"] == "image"),
    )


def with_images(text: str, images: Iterable[Any]) -> Observation:
    """Each image is a PIL image, the bytes of an image file, or its path."""
    files = tuple(map(_image_file, images))
    if sum(map(len, files)) > MAX_IMAGE_BYTES:
        raise ValueError(f"the result's images take more than {MAX_IMAGE_BYTES >> 20} MiB")
    return Observation(text, files)


def failed(kind: CallFailure, message: str) -> Observation:
    """A failed call, in TRL's form."""
    return Observation(str({"error": message}), failure=kind)


def raised(error: BaseException) -> Observation:
    message = str(error) if isinstance(error, Exception) else ""
    return failed("error", message or repr(error))


def refusal(call: ToolCall, known: Iterable[str], others: Iterable[str] = ()) -> Observation | None:
    """The result of a call that cannot be run, or None if it names one of the `known` tools."""
    if call.problem is not None:
        return failed("malformed", call.problem)
    if call.name in (names := list(known)):
        return None
    listed = ", ".join([*names, *others])
    hint = f"The tools are: {listed}." if listed else "There are no tools."
    return failed("unknown", f"Tool {call.name} not found. {hint}")


def shortened(observation: Observation, limit: int | None) -> Observation:
    """With at most `limit` characters, and none that a tokenizer would refuse."""
    text = observation.text
    if cut := limit is not None and len(text) > limit:
        assert limit is not None
        kept = limit - len(_cut_notice(len(text)))
        text = text[: kept - kept // 2] + _cut_notice(len(text) - kept) + text[len(text) - kept // 2 :]
    return replace(observation, text=text.encode(errors="replace").decode(), cut=cut or observation.cut)


def finite_reward(value: Any) -> float | None:
    """Raises `ValueError` for anything but a finite number or None."""
    if value is None:
        return None
    if not hasattr(value, "__float__") or isinstance(value, str) or not math.isfinite(value):
        raise ValueError(f"the reward should be a finite number, but is {reprlib.repr(value)}")
    return float(value)


def _cut_notice(count: int) -> str:
    return f"\n[{count} characters left out]\n"


def _is_image(value: Any) -> bool:
    return (pil := sys.modules.get("PIL.Image")) is not None and isinstance(value, pil.Image)


def _is_block(value: Any) -> bool:
    return isinstance(value, Mapping) and any(
        value.get("type") == k and value.keys() == {"type", k} for k in ("text", "image")
    )


def _image_file(image: Any) -> bytes:
    from PIL import Image

    from rl_core.data.media import png_bytes  # late, so that a tool's process starts quickly

    if isinstance(image, Image.Image):
        return png_bytes(image)
    if not isinstance(image, bytes | str | Path):
        raise TypeError(f"an image should be a PIL image, bytes or a path, not {type(image).__name__}")
    content = image if isinstance(image, bytes) else Path(image).read_bytes()
    try:
        Image.open(io.BytesIO(content)).load()
    except OSError:  # its message holds an address, which would differ between runs
        raise ValueError("the result has an image that cannot be read") from None
    return content
