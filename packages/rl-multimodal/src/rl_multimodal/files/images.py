"""An image file as a person sees it: upright, in sRGB, and on white where it is transparent."""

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
from rl_multimodal.medium import Medium

# Not all that Pillow opens: for some formats it starts another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_MOST_ENLARGED_PIXELS = 2**26  # a row may set its own lower bound


def decode_image(data: bytes, config: MediaConfig, least: float, most: float) -> Medium:
    return Medium("image", as_tensor(bounded(open_image(data, config), least, most)))


def open_image(data: bytes, config: MediaConfig) -> Image.Image:
    with _opened(data, config) as image:
        return _visible(ImageOps.exif_transpose(image))


def stored_pixels(data: bytes, config: MediaConfig) -> int:
    """From the file's header alone."""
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
    except Exception as error:  # each decoder fails in its own way
        raise InputError(f"it is damaged: {error}") from error


def check_size(width: int, height: int, config: MediaConfig) -> None:
    if width * height > config.limit_pixels:
        raise InputError(
            f"{width} x {height} is past the pixel limit, data.media.limit_pixels ({config.limit_pixels:,})"
        )


def bounded_pixels(pixels: int, least: float, most: float) -> float:
    """A bound of 0 is none."""
    return min(max(pixels, min(least, _MOST_ENLARGED_PIXELS)), most or math.inf)


def bounded(image: Image.Image, least: float, most: float) -> Image.Image:
    """With that many pixels, in its own proportions."""
    pixels = image.width * image.height
    wanted = bounded_pixels(pixels, least, most)
    if wanted == pixels:
        return image
    sides = [side * math.sqrt(wanted / pixels) for side in image.size]
    width, height = (math.ceil(side) if wanted > pixels else max(1, math.floor(side)) for side in sides)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def as_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image))


def _visible(image: Image.Image) -> Image.Image:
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
        with suppress(ImageCms.PyCMSError):  # viewers too ignore a profile that is damaged or does not fit
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")
