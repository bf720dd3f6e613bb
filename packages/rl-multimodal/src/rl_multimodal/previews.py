"""A medium as a small JPEG: an image itself, some frames of a video, the outline of a sound."""

import io
from functools import partial

import numpy as np
from PIL import Image

from rl_core.data.config import MediaConfig
from rl_core.data.media import Preview
from rl_multimodal.cells import Item, digest
from rl_multimodal.files import decoded

_SIDE = 320
_SOUND_HEIGHT = 96


def preview(item: Item, config: MediaConfig) -> Preview:
    return Preview(digest(item).hex()[:20], partial(_draw, item, config))


def _draw(item: Item, config: MediaConfig) -> bytes:
    medium = decoded(item, config)
    pixels = medium.values.numpy()
    if medium.kind != "image":
        pixels = _frames(pixels) if medium.kind == "video" else _outline(pixels)
    picture, file = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((_SIDE, _SIDE))
    picture.save(file, "JPEG", quality=80, optimize=True)
    return file.getvalue()


def _frames(video: np.ndarray) -> np.ndarray:
    """The first, the last and two between, in reading order."""
    four = video[np.linspace(0, len(video) - 1, 4).round().astype(int)]
    return np.vstack([np.hstack(list(four[:2])), np.hstack(list(four[2:]))])


def _outline(sound: np.ndarray) -> np.ndarray:
    peaks = np.maximum.reduceat(np.abs(sound), np.arange(_SIDE) * len(sound) // _SIDE)
    heights = np.abs(np.linspace(-1, 1, _SOUND_HEIGHT + 1))[:, None]
    return np.where(heights * max(peaks.max(), 1e-9) <= peaks, 70, 255).astype(np.uint8)
