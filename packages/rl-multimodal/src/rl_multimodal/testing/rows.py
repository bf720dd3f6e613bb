"""Random media, and the rows that name them."""

import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

FRAMES_PER_SECOND = 3.0  # so that a temporal step spans a fractional number of positions
# Sizes that no processor rounds. The second and last rows have the same text and the same media size.
_PICTURES = [[], [(16, 40)], [(32, 24), (8, 16)], [(16, 40)]]
SHAPES: dict[str, list[list[tuple[int, ...]]]] = {
    "qwen2_vl": [*_PICTURES[:3], [(4, 16, 24), (24, 8)], _PICTURES[3]],  # type: ignore[list-item]
    "idefics3": [*_PICTURES],  # type: ignore[list-item]
    "qwen2_audio": [[], [(5000,)], [(16000,), (2100,)], [(5000,)]],
}
SHAPES["qwen2_5_vl"] = SHAPES["qwen2_vl"]
_KINDS = {1: "audio", 2: "image", 3: "video"}


def random_medium(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if len(shape) == 1:
        return random.integers(-8000, 8000, shape, dtype=np.int16)
    return random.integers(0, 256, (*shape, 3), dtype=np.uint8)


def kind_of(medium: np.ndarray) -> str:
    return _KINDS[max(1, medium.ndim - 1)]


def message_parts(media: Sequence[np.ndarray]) -> list[dict[str, Any]]:
    parts = [
        part for medium in media for part in ({"type": kind_of(medium)}, {"type": "text", "text": " and"})
    ]
    return [{"type": "text", "text": "Q "}, *parts, {"type": "text", "text": "?"}]


def saved_row(folder: Path, number: int, media: Sequence[np.ndarray]) -> dict[str, Any]:
    row: dict[str, Any] = {
        "prompt": "".join(p.get("text") or f"<{p['type']}>" for p in message_parts(media)),
        "answer": str(number),
    }
    for place, medium in enumerate(media):
        kind, stem = kind_of(medium), f"{number}-{place}"
        if kind == "audio":
            with wave.open(str(folder / (name := f"{stem}.wav")), "wb") as file:
                file.setparams((1, 2, 16000, 0, "NONE", ""))
                file.writeframes(medium.tobytes())
            row.setdefault("audios", []).append(name)
            continue
        names = [f"{stem}-{index}.png" for index in range(len(medium) if kind == "video" else 1)]
        for name, frame in zip(names, medium if kind == "video" else [medium], strict=True):
            Image.fromarray(frame).save(folder / name)
        row.setdefault(f"{kind}s", []).append(
            {"video": names, "fps": FRAMES_PER_SECOND} if kind == "video" else names[0]
        )
    return row
