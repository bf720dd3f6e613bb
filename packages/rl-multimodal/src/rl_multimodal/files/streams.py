"""Video and audio files, through FFmpeg."""

import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

from rl_core.data.config import MediaConfig
from rl_core.errors import InputError
from rl_multimodal.files.images import (
    as_tensor,
    bounded,
    bounded_pixels,
    check_size,
    open_image,
    stored_pixels,
)
from rl_multimodal.files.limits import RowBudget
from rl_multimodal.files.sources import Samples, Source
from rl_multimodal.medium import Medium

_LONGEST_SECONDS = 3600  # far past any model's window, so that the rest need not be decoded
_SLACK_SECONDS = 0.5
_UNKNOWN_SIZE = 2**31 - 2**16  # a writer that cannot seek leaves at least this, or 0, in a RIFF header


def fetch_video(source: Source, budget: RowBudget) -> tuple[Source, float]:
    """With the files that it needs read, and the pixels that decoding it will hold at once."""
    config = budget.config
    wanted = _sampling(source, config)
    bounds = wanted["min_pixels"], wanted["max_pixels"]
    if isinstance(source.content, tuple):
        frames, kept, largest = list(source.content), 0.0, 0
        for place in _picked(len(frames), wanted["fps"], wanted):
            frames[place] = budget.read(frames[place])
            pixels = stored_pixels(frames[place].read(config), config)
            budget.add_pixels(max(pixels, bounded_pixels(pixels, *bounds)))
            kept, largest = kept + bounded_pixels(pixels, *bounds), max(largest, pixels)
        return replace(source, content=tuple(frames)), largest + kept
    source = budget.read(source)
    with _opened(source.read(config), "video") as (container, stream):
        check_size(stream.width, stream.height, config)
        pixels = stream.width * stream.height
        count = len(_picked(*_length(container, stream, wanted), wanted))
    held = pixels + count * bounded_pixels(pixels, *bounds)
    budget.add_pixels(held)
    return source, held


def read_video(source: Source, config: MediaConfig) -> Medium:
    """Evenly spaced frames. A list of images is taken to have been sampled at the wanted rate."""
    wanted = _sampling(source, config)
    if isinstance(source.content, tuple):
        total, rate = len(source.content), wanted["fps"]
        picked = _picked(total, rate, wanted)
        frames = _stacked((open_image(source.content[i].read(config), config) for i in picked), wanted)
    else:
        data = source.read(config)
        with _opened(data, "video") as (container, stream):
            check_size(stream.width, stream.height, config)
            total, rate = _length(container, stream, wanted)
        picked = _picked(total, rate, wanted)
        with _opened(data, "video") as (container, stream):
            chosen = (frame for i, frame in enumerate(container.decode(stream)) if i in picked)
            frames = _stacked((f.to_image().rotate(f.rotation, expand=True) for f in chosen), wanted)
        if len(frames) < len(picked):
            raise InputError(f"it is damaged: not all of its {total} frames can be decoded")
    return Medium("video", frames, len(picked) / total * rate)


def read_audio(source: Source, config: MediaConfig, rate: int) -> Medium:
    """The mean of its channels, at this rate."""
    if isinstance(given := source.content, Samples):
        try:
            frame = av.AudioFrame.from_ndarray(np.array([given.values], np.float32), "flt", "mono")
            frame.sample_rate = int(given.rate)
            return _resampled([frame], rate)
        except (av.FFmpegError, ValueError, TypeError) as error:
            raise InputError(f"its array and sampling_rate are no sound of one channel: {error}") from error
    with _opened(source.read(config), "audio") as (container, stream):
        return _resampled(container.decode(stream), rate)


@contextmanager
def _opened(data: bytes, kind: str) -> Iterator[tuple[Any, Any]]:
    if data.startswith(b"RIFF") and len(data) < (size := int.from_bytes(data[4:8], "little")) < _UNKNOWN_SIZE:
        raise InputError(f"it is cut short: it has {len(data):,} of {size + 8:,} bytes")
    try:
        # A playlist would otherwise have FFmpeg open the files and addresses that it lists.
        with av.open(
            io.BytesIO(data), options={"protocol_whitelist": "none"}, metadata_errors="ignore"
        ) as container:
            if not (streams := getattr(container.streams, kind)):
                raise InputError(f"it holds no {kind}")
            if streams[0].codec_context is None:
                raise InputError("FFmpeg has no decoder for it")
            yield container, streams[0]
    except av.FFmpegError as error:
        raise InputError(f"it is damaged, or is no {kind} file: {error.strerror}") from error


def _sampling(source: Source, config: MediaConfig) -> dict[str, float]:
    frames = {"fps": config.frames_per_second, "min_frames": 2, "max_frames": config.max_frames}
    return frames | {"min_pixels": 0, "max_pixels": config.max_frame_pixels, **source.options}


def _length(container: Any, stream: Any, wanted: Mapping[str, float]) -> tuple[int, float]:
    """In frames, and their number a second."""
    return _count_frames(container, stream), float(
        stream.average_rate or stream.guessed_rate or wanted["fps"]
    )


def _count_frames(container: Any, stream: Any) -> int:
    """FFmpeg reads most files that were cut short to their end without a word."""
    frames, end = 0, 0.0
    for packet in container.demux():
        frames += packet.stream is stream and packet.size > 0 and not packet.is_discard
        if (time := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
    if end and end < 0.98 * (declared := (container.duration or 0) / av.time_base) - _SLACK_SECONDS:
        raise InputError(f"it is cut short: it ends after {end:.1f} of {declared:.1f} seconds")
    return frames


def _picked(total: int, rate: float, wanted: Mapping[str, float]) -> list[int]:
    """Where some are left out, an even number is kept, since models take them in pairs."""
    by_rate = min(max(wanted["min_frames"], round(total / rate * wanted["fps"])), wanted["max_frames"])
    count = int(wanted.get("nframes", by_rate))
    count = min(total, count if count >= total else max(2, count - count % 2))
    return [place * total // count for place in range(count)]


def _stacked(images: Iterable[Image.Image], wanted: Mapping[str, float]) -> torch.Tensor:
    frames = [bounded(image, wanted["min_pixels"], wanted["max_pixels"]) for image in images]
    if not frames:
        raise InputError("it has no frames")
    return torch.stack([as_tensor(frame.resize(frames[0].size)) for frame in frames])


def _resampled(frames: Iterable[Any], rate: int) -> Medium:
    resampler, parts, length = av.AudioResampler("fltp", rate=rate), [], 0
    for frame in _then_none(frames):
        for resampled in resampler.resample(frame):
            parts.append(resampled.to_ndarray().mean(0))
            length += resampled.samples
        if length > _LONGEST_SECONDS * rate:
            break
    if not length:
        raise InputError("it has no samples")
    return Medium("audio", torch.from_numpy(np.concatenate(parts)), rate)


def _then_none(frames: Iterable[Any]) -> Iterator[Any]:
    """None makes the resampler give up what it still holds."""
    yield from frames
    yield None
