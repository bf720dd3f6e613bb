"""One image, video or sound, decoded."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Medium:
    kind: str
    values: Tensor
    """An image is uint8 [height, width, 3], a video the same after [frames], audio float32 [samples]."""
    rate: float = 0.0
    """Frames or samples per second."""
