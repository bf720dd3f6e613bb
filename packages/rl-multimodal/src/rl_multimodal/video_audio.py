"""Video and audio files, through FFmpeg."""

import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

from rl_core.data.config import MediaConfig
from rl_core.errors import InputError
from rl_multimodal.images import (
    as_tensor,
    bounded,
    bounded_pixels,
    check_size,
    open_image,
    stored_pixels,
)
from rl_multimodal.medium import Medium
from rl_multimodal.sources import AudioSamples, MediaSource, RowBudget

_LONGEST_SECONDS = 3600  # far beyond any model's context, so decoding stops here
_SLACK_SECONDS = 0.5
_UNKNOWN_SIZE = 2**31 - 2**16  # a streamed RIFF file's header gives at least this size, or 0


def fetch_video(source: MediaSource, budget: RowBudget) -> tuple[MediaSource, float]:
    """Read the video's files, and count the pixels that decoding it will hold in memory at once."""
    config = budget.config
    sampling = _frame_sampling(source, config)
    bounds = sampling["min_pixels"], sampling["max_pixels"]
    if isinstance(source.content, tuple):
        frames, kept, largest = list(source.content), 0.0, 0
        for index in _frame_indices(len(frames), sampling["fps"], sampling):
            frames[index] = budget.read(frames[index])
            pixels = stored_pixels(frames[index].read(config), config)
            budget.add_pixels(max(pixels, bounded_pixels(pixels, *bounds)))
            kept, largest = kept + bounded_pixels(pixels, *bounds), max(largest, pixels)
        return replace(source, content=tuple(frames)), largest + kept
    source = budget.read(source)
    with _opened(source.read(config), "video") as (container, stream):
        check_size(stream.width, stream.height, config)
        pixels = stream.width * stream.height
        count = len(_frame_indices(*_frames_and_rate(container, stream, sampling), sampling))
    held = pixels + count * bounded_pixels(pixels, *bounds)
    budget.add_pixels(held)
    return source, held


def read_video(source: MediaSource, config: MediaConfig) -> Medium:
    """Decode evenly spaced frames. A list of images is assumed to be sampled at the target rate already."""
    sampling = _frame_sampling(source, config)
    if isinstance(source.content, tuple):
        total, rate = len(source.content), sampling["fps"]
        picked = _frame_indices(total, rate, sampling)
        frames = _stack_frames((open_image(source.content[i].read(config), config) for i in picked), sampling)
    else:
        data = source.read(config)
        with _opened(data, "video") as (container, stream):
            check_size(stream.width, stream.height, config)
            total, rate = _frames_and_rate(container, stream, sampling)
        picked = _frame_indices(total, rate, sampling)
        with _opened(data, "video") as (container, stream):
            chosen = (frame for i, frame in enumerate(container.decode(stream)) if i in picked)
            frames = _stack_frames((f.to_image().rotate(f.rotation, expand=True) for f in chosen), sampling)
        if len(frames) < len(picked):
            raise InputError(f"it is damaged: not all of its {total} frames can be decoded")
    return Medium("video", frames, len(picked) / total * rate)


def read_audio(source: MediaSource, config: MediaConfig, rate: int) -> Medium:
    """Decode audio to mono, resampled to `rate`."""
    if isinstance(given := source.content, AudioSamples):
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


def _frame_sampling(source: MediaSource, config: MediaConfig) -> dict[str, float]:
    frames = {"fps": config.frames_per_second, "min_frames": 2, "max_frames": config.max_frames}
    return frames | {"min_pixels": 0, "max_pixels": config.max_frame_pixels, **source.options}


def _frames_and_rate(container: Any, stream: Any, sampling: Mapping[str, float]) -> tuple[int, float]:
    """The video's frame count and frames per second."""
    return _count_frames(container, stream), float(
        stream.average_rate or stream.guessed_rate or sampling["fps"]
    )


def _count_frames(container: Any, stream: Any) -> int:
    """Count the frames, and detect a truncated file, which FFmpeg usually reads without an error."""
    frames, end = 0, 0.0
    for packet in container.demux():
        frames += packet.stream is stream and packet.size > 0 and not packet.is_discard
        if (time := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
    if end and end < 0.98 * (declared := (container.duration or 0) / av.time_base) - _SLACK_SECONDS:
        raise InputError(f"it is cut short: it ends after {end:.1f} of {declared:.1f} seconds")
    return frames


def _frame_indices(total: int, rate: float, sampling: Mapping[str, float]) -> list[int]:
    """Evenly spaced frame indices. A subsample has an even length, as models take frames in pairs."""
    by_rate = min(max(sampling["min_frames"], round(total / rate * sampling["fps"])), sampling["max_frames"])
    count = int(sampling.get("nframes", by_rate))
    count = min(total, count if count >= total else max(2, count - count % 2))
    return [index * total // count for index in range(count)]


def _stack_frames(images: Iterable[Image.Image], sampling: Mapping[str, float]) -> torch.Tensor:
    frames = [bounded(image, sampling["min_pixels"], sampling["max_pixels"]) for image in images]
    if not frames:
        raise InputError("it has no frames")
    return torch.stack([as_tensor(frame.resize(frames[0].size)) for frame in frames])


def _resampled(frames: Iterable[Any], rate: int) -> Medium:
    resampler, parts, length = av.AudioResampler("fltp", rate=rate), [], 0
    for frame in chain(frames, [None]):  # None flushes the resampler
        for resampled in resampler.resample(frame):
            parts.append(resampled.to_ndarray().mean(0))
            length += resampled.samples
        if length > _LONGEST_SECONDS * rate:
            break
    if not length:
        raise InputError("it has no samples")
    return Medium("audio", torch.from_numpy(np.concatenate(parts)), rate)
