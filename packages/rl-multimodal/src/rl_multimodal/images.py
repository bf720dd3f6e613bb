"""Decoding images as a viewer shows them: upright, in sRGB, and on white where they are transparent."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from torch import Tensor

from rl_core.data.config import MediaConfig
from rl_core.errors import InputError

# A subset of Pillow's formats, because it runs an external program for some of the others.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_MAX_UPSCALED_PIXELS = 2**26  # caps the min_pixels that a row may set


def open_image(data: bytes, config: MediaConfig) -> Image.Image:
    with _opened(data, config) as image:
        return _to_srgb(ImageOps.exif_transpose(image))


def stored_pixels(data: bytes, config: MediaConfig) -> int:
    """The image's pixel count, read from the file's header."""
    with _opened(data, config) as image:
        return image.width * image.height


@contextmanager
def _opened(data: bytes, config: MediaConfig) -> Iterator[Image.Image]:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        check_size(*image.size, config)
        yield image
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"it is damaged, or is none of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"it is past the pixel limit: {error}") from None
    except Exception as error:  # decoders can raise any exception
        raise InputError(f"it is damaged: {error}") from error


def check_size(width: int, height: int, config: MediaConfig) -> None:
    if width * height > config.limit_pixels:
        raise InputError(
            f"{width} x {height} is past the pixel limit, data.media.limit_pixels ({config.limit_pixels:,})"
        )


def bounded_pixels(pixels: int, min_pixels: float, max_pixels: float) -> float:
    """Clamp a pixel count to the bounds. A bound of 0 means no bound."""
    return min(max(pixels, min(min_pixels, _MAX_UPSCALED_PIXELS)), max_pixels or math.inf)


def bounded(image: Image.Image, min_pixels: float, max_pixels: float) -> Image.Image:
    """Resize the image to within the pixel bounds, keeping its aspect ratio."""
    pixels = image.width * image.height
    wanted = bounded_pixels(pixels, min_pixels, max_pixels)
    if wanted == pixels:
        return image
    sides = [side * math.sqrt(wanted / pixels) for side in image.size]
    width, height = (math.ceil(side) if wanted > pixels else max(1, math.floor(side)) for side in sides)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def as_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image))


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255 rather than scale them
        values = np.nan_to_num(np.asarray(image, dtype=np.float64))
        white = (
            65535
            if image.mode.startswith("I;16")
            else next((w for w in (1, 255, 65535) if values.max() <= w), values.max())
        )
        image = Image.fromarray((values / white * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("CMYK", "L"):
        image = image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # like viewers, ignore a damaged or mismatched profile
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")
