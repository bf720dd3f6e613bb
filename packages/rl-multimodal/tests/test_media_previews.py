"""The small pictures that stand for media in a run's report."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from rl_core.data.config import MediaConfig
from rl_multimodal.medium import from_bytes
from rl_multimodal.reader import preview


def drawn(item):
    return np.asarray(Image.open(io.BytesIO(preview(item, MediaConfig()).draw()), formats=["JPEG"])).astype(
        int
    )


def image(colour):
    Image.new("RGB", (1280, 640), colour).save(file := io.BytesIO(), "PNG")
    return {"image": from_bytes(file.getvalue()), "bounds": torch.zeros(2)}


def test_an_image_is_shrunk_and_named_by_its_content():
    pixels = drawn(image("red"))
    assert pixels.shape == (160, 320, 3) and np.abs(pixels - (255, 0, 0)).max() < 4
    first, again, other = (preview(image(colour), MediaConfig()).name for colour in ("red", "red", "blue"))
    assert first == again != other


@pytest.mark.parametrize(("frames", "corners"), [(7, [0, 60, 120, 180]), (1, [0, 0, 0, 0])])
def test_a_video_shows_four_frames_from_first_to_last(frames, corners):
    video = (torch.arange(frames) * 30).to(torch.uint8)[:, None, None, None].expand(-1, 16, 32, 3)
    pixels = drawn({"video": video, "rate": torch.ones(1)})
    assert pixels[[0, 0, -1, -1], [0, -1, 0, -1], 0].tolist() == pytest.approx(corners, abs=3)


@pytest.mark.parametrize("samples", [100, 16_000])
def test_a_sound_shows_where_it_is_loud(samples):
    pixels = drawn({"audio": (torch.arange(samples) > samples / 2) * -0.1, "rate": torch.ones(1)})
    assert pixels[10, 40] > 240 and pixels[10, 280] < 90
