"""Video and audio files, through FFmpeg."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

from rl_core.data.config import MediaConfig
from rl_core.errors import InputError
from rl_multimodal.files.images import as_tensor, bounded, check_size, open_image
from rl_multimodal.files.sources import Samples, Source
from rl_multimodal.medium import Medium

_LONGEST_SECONDS = 3600  # far past any model's window, so that the rest need not be decoded


def read_video(source: Source, config: MediaConfig) -> Medium:
    """Evenly spaced frames. A list of images is taken to have been sampled at the configured rate."""
    if isinstance(source.content, tuple):
        total, rate = len(source.content), config.frames_per_second
        picked = _picked(total, rate, config)
        frames = _stacked((open_image(source.content[i].read(config), config) for i in picked), config)
    else:
        data = source.read(config)
        with _opened(data, "video") as (container, stream):
            check_size(stream.width, stream.height, config)
            total = sum(packet.size > 0 and not packet.is_discard for packet in container.demux(stream))
            rate = float(stream.average_rate or stream.guessed_rate or config.frames_per_second)
        picked = _picked(total, rate, config)
        with _opened(data, "video") as (container, stream):
            wanted = (frame for i, frame in enumerate(container.decode(stream)) if i in picked)
            frames = _stacked((f.to_image().rotate(f.rotation, expand=True) for f in wanted), config)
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
    try:
        # A playlist would otherwise have FFmpeg open the files and addresses that it lists.
        with av.open(
            io.BytesIO(data), options={"protocol_whitelist": "none"}, metadata_errors="ignore"
        ) as container:
            if not (streams := getattr(container.streams, kind)):
                raise InputError(f"it holds no {kind}")
            yield container, streams[0]
    except av.FFmpegError as error:
        raise InputError(f"it is damaged, or is no {kind} file: {error.strerror}") from error


def _picked(total: int, rate: float, config: MediaConfig) -> list[int]:
    """An even number of frames where there are enough, since models take them in pairs."""
    count = min(max(2, round(total / rate * config.frames_per_second)), config.max_frames, total)
    count -= count % 2 if count > 1 else 0
    return [place * total // count for place in range(count)]


def _stacked(images: Iterable[Image.Image], config: MediaConfig) -> torch.Tensor:
    frames = [bounded(image, None, config.max_frame_pixels) for image in images]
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
