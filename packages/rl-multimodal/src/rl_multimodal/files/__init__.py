"""Reading and decoding media."""

import torch

from rl_core.data.config import MediaConfig
from rl_multimodal.cells import Item, from_bytes
from rl_multimodal.files.images import as_tensor, bounded, bounded_pixels, open_image, stored_pixels
from rl_multimodal.files.limits import RowBudget
from rl_multimodal.files.sources import Samples, Source
from rl_multimodal.medium import Medium


def fetch_medium(source: Source, budget: RowBudget) -> tuple[Source, float]:
    """Read a medium's files and charge the row's budget, without decoding. Also returns its pixel count."""
    if source.kind == "video":
        from rl_multimodal.files import streams  # it loads FFmpeg

        return streams.fetch_video(source, budget)
    if not isinstance(source.content, Samples):
        source = budget.read(source)
    if source.kind == "audio":
        return source, 0
    stored = stored_pixels(source.read(budget.config), budget.config)
    pixels = max(stored, bounded_pixels(stored, *_pixel_bounds(source, budget.config)))
    budget.add_pixels(pixels)
    return source, pixels


def load_medium(source: Source, config: MediaConfig, sample_rate: int) -> tuple[Medium, Item]:
    """Decode a medium, and also return the form in which the dock stores it.

    An image is stored as its file's bytes, which are small and quick to decode. For video and audio, only
    what the model will see is stored: the sampled frames, or the samples at the model's rate.
    """
    if source.kind == "image":
        bounds = torch.tensor(_pixel_bounds(source, config), dtype=torch.float64)
        item = {"image": from_bytes(source.read(config)), "bounds": bounds}
        return decoded(item, config), item
    from rl_multimodal.files import streams  # it loads FFmpeg

    video = source.kind == "video"
    medium = streams.read_video(source, config) if video else streams.read_audio(source, config, sample_rate)
    return medium, {medium.kind: medium.values, "rate": torch.tensor([medium.rate], dtype=torch.float64)}


def decoded(item: Item, config: MediaConfig) -> Medium:
    """Decode a medium from its form in the dock."""
    (kind,) = item.keys() - {"rate", "bounds"}
    if kind == "image":
        image = open_image(item[kind].numpy().tobytes(), config)
        return Medium(kind, as_tensor(bounded(image, *item["bounds"].tolist())))
    return Medium(kind, item[kind], float(item["rate"]))


def _pixel_bounds(image: Source, config: MediaConfig) -> tuple[float, float]:
    min_pixels = image.options.get("min_pixels", config.min_pixels or 0)
    return min_pixels, image.options.get("max_pixels", config.max_pixels or 0)
