"""One decoded image, video or audio clip."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Medium:
    """One decoded image, video or audio clip."""

    kind: str
    values: Tensor
    """Image: uint8 [height, width, 3]. Video: uint8 [frames, height, width, 3]. Audio: float32 [samples]."""
    rate: float = 0.0
    """Frames or samples per second."""
