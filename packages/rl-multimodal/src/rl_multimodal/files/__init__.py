"""Reading and decoding media, and the form in which the dock holds them.

An image stays in its file's bytes, which are small and quick to decode. Of a video or a sound, only what the
model will see is kept: the sampled frames, or the samples at the model's rate.
"""

import torch

from rl_core.data.config import MediaConfig
from rl_multimodal.cells import Item, from_bytes
from rl_multimodal.files.images import decode_image
from rl_multimodal.files.sources import Source
from rl_multimodal.medium import Medium


def load(source: Source, config: MediaConfig, sample_rate: int) -> tuple[Medium, Item]:
    """The medium, and its form for the dock."""
    if source.kind == "image":
        data = source.read(config)
        least = source.options.get("min_pixels", config.min_pixels or 0)
        most = source.options.get("max_pixels", config.max_pixels or 0)
        item = {"image": from_bytes(data), "bounds": torch.tensor([least, most], dtype=torch.float64)}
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
