"""A row whose media are too large together is refused before any of them is decoded."""

import threading

import pytest
from PIL import Image

from rl_core import InputError
from rl_multimodal import reader


@pytest.fixture
def no_decoding(monkeypatch):
    """It also keeps a reader that would decode them from taking the machine's memory."""
    monkeypatch.setattr(reader, "load_medium", lambda *arguments: pytest.fail("a medium was decoded"))


@pytest.mark.parametrize(
    "media",
    [
        {"images": ["huge.png"] * 200},
        {"images": [{"path": "small.png", "min_pixels": 64_000_000}] * 200},
        {"videos": [{"video": ["huge.png"] * 200, "nframes": 200}]},
        {"videos": [{"path": "small.gif", "min_pixels": 64_000_000, "max_pixels": 64_000_000}] * 200},
    ],
    ids=["images", "enlarged", "frames", "enlarged video"],
)
def test_a_row_of_too_many_pixels_is_refused(prompt_set, tmp_path, no_decoding, media):
    Image.new("1", (8000, 8000)).save(tmp_path / "huge.png")
    for name in ("small.png", "small.gif"):
        Image.new("RGB", (16, 16)).save(tmp_path / name)
    with pytest.raises(InputError, match=r"row 1: (image|video) \d.*data\.media\.limit_row_pixels"):
        prompt_set([{"prompt": "Q", **media}])[0]


def test_a_row_of_too_many_bytes_is_refused(prompt_set, png, tmp_path, no_decoding):
    (tmp_path / "a.png").write_bytes(png())
    with pytest.raises(InputError, match=r"row 1: image 3 .*take more than data\.media\.limit_bytes"):
        prompt_set([{"prompt": "Q", "images": ["a.png"] * 200}], media={"limit_bytes": 2 * len(png())})[0]


def test_sounds_count_as_they_are_once_decoded(prompt_set):
    row = {"prompt": "Q", "audios": [{"array": [0.1] * 500, "sampling_rate": 1000}] * 200}
    with pytest.raises(InputError, match=r"row 1: audio 4: .*data\.media\.limit_bytes"):  # 32 kB each
        prompt_set([row], "qwen2_audio", media={"limit_bytes": 100_000})[0]


@pytest.mark.parametrize("listed", [True, False])
def test_a_row_of_too_many_media_is_refused(prompt_set, png, tmp_path, no_decoding, listed):
    (tmp_path / "a.png").write_bytes(png())
    parts = [{"role": "user", "content": [{"image": "a.png"}] * 5000}]
    with pytest.raises(InputError, match="row 1: the row has more than 4,096 media"):
        prompt_set([{"prompt": "Q", "images": ["a.png"] * 5000} if listed else {"prompt": parts}])


def test_large_images_of_several_rows_are_decoded_one_at_a_time(prompt_set, png, tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(png())
    load, both = reader.load_medium, threading.Barrier(2)

    def alone(*arguments):
        with pytest.raises(threading.BrokenBarrierError):
            both.wait(timeout=0.5)
        return load(*arguments)

    monkeypatch.setattr(reader, "load_medium", alone)
    monkeypatch.setattr(reader, "_LARGE_PIXELS", 100)
    assert len(list(prompt_set([{"prompt": "Q", "image": "a.png"}] * 2))) == 2
