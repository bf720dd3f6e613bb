"""JPEG thumbnails: an image itself, four frames of a video, or the waveform of an audio clip."""

import io
from functools import partial

import numpy as np
from PIL import Image

from rl_core.data.config import MediaConfig
from rl_core.data.media import Preview
from rl_multimodal.cells import Item, digest
from rl_multimodal.files import decoded

_THUMBNAIL_SIDE = 320
_WAVEFORM_HEIGHT = 96


def preview(item: Item, config: MediaConfig) -> Preview:
    return Preview(digest(item).hex()[:20], partial(_thumbnail_jpeg, item, config))


def _thumbnail_jpeg(item: Item, config: MediaConfig) -> bytes:
    medium = decoded(item, config)
    pixels = medium.values.numpy()
    if medium.kind != "image":
        pixels = _frame_grid(pixels) if medium.kind == "video" else _waveform(pixels)
    picture, file = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    picture.save(file, "JPEG", quality=80, optimize=True)
    return file.getvalue()


def _frame_grid(video: np.ndarray) -> np.ndarray:
    """Four evenly spaced frames, from the first to the last, in a 2 x 2 grid."""
    four = video[np.linspace(0, len(video) - 1, 4).round().astype(int)]
    return np.vstack([np.hstack(list(four[:2])), np.hstack(list(four[2:]))])


def _waveform(sound: np.ndarray) -> np.ndarray:
    peaks = np.maximum.reduceat(np.abs(sound), np.arange(_THUMBNAIL_SIDE) * len(sound) // _THUMBNAIL_SIDE)
    heights = np.abs(np.linspace(-1, 1, _WAVEFORM_HEIGHT + 1))[:, None]
    return np.where(heights * max(peaks.max(), 1e-9) <= peaks, 70, 255).astype(np.uint8)
