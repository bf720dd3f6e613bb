"""Reading and decoding media, and the form in which the dock holds them.

An image stays in its file's bytes, which are small and quick to decode. Of a video or a sound, only what the
model will see is kept: the sampled frames, or the samples at the model's rate.
"""

import torch

from rl_core.data.config import MediaConfig
from rl_multimodal.cells import Item, from_bytes
from rl_multimodal.files.images import bounded_pixels, decode_image, stored_pixels
from rl_multimodal.files.limits import RowBudget
from rl_multimodal.files.sources import Samples, Source
from rl_multimodal.medium import Medium


def fetch(source: Source, budget: RowBudget) -> tuple[Source, float]:
    """Read its files and count it against the row's limits, without decoding. Also gives its pixels."""
    if source.kind == "video":
        from rl_multimodal.files import streams  # it loads FFmpeg

        return streams.fetch_video(source, budget)
    if not isinstance(source.content, Samples):
        source = budget.read(source)
    if source.kind == "audio":
        return source, 0
    stored = stored_pixels(source.read(budget.config), budget.config)
    pixels = max(stored, bounded_pixels(stored, *_bounds(source, budget.config)))
    budget.add_pixels(pixels)
    return source, pixels


def load(source: Source, config: MediaConfig, sample_rate: int) -> tuple[Medium, Item]:
    """The medium, and its form for the dock."""
    if source.kind == "image":
        bounds = torch.tensor(_bounds(source, config), dtype=torch.float64)
        item = {"image": from_bytes(source.read(config)), "bounds": bounds}
        return decoded(item, config), item
    from rl_multimodal.files import streams  # it loads FFmpeg

    video = source.kind == "video"
    medium = streams.read_video(source, config) if video else streams.read_audio(source, config, sample_rate)
    return medium, {medium.kind: medium.values, "rate": torch.tensor([medium.rate], dtype=torch.float64)}


def decoded(item: Item, config: MediaConfig) -> Medium:
    (kind,) = item.keys() - {"rate", "bounds"}
    if kind == "image":
        return decode_image(item[kind].numpy().tobytes(), config, *item["bounds"].tolist())
    return Medium(kind, item[kind], float(item["rate"]))


def _bounds(image: Source, config: MediaConfig) -> tuple[float, float]:
    least = image.options.get("min_pixels", config.min_pixels or 0)
    return least, image.options.get("max_pixels", config.max_pixels or 0)
