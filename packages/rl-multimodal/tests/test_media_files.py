"""Files come out as a person sees or hears them."""

import io
import wave

import av
import numpy as np
import pytest
import torch
from PIL import Image

from rl_core.data.config import MediaConfig
from rl_core.errors import InputError
from rl_multimodal import reader
from rl_multimodal.sources import MediaSource

RED, WHITE = [255, 0, 0], [255, 255, 255]


def read(kind, data, **settings):
    """As the encoder gets it, which must be what the prompt was measured by."""
    config = MediaConfig(**settings)
    medium, item = reader.load_medium(MediaSource(kind, data), config, 16000)
    again = reader.decode_item(item, config)
    assert torch.equal(again.values, medium.values) and again.rate == medium.rate
    return medium


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 255, 0, 0])
    return image


@pytest.mark.parametrize(
    ("data", "seen"),
    [
        (saved(palette()), RED),
        (saved(palette(), transparency=1), WHITE),
        (saved(palette(), "GIF", transparency=1), WHITE),
        (saved(Image.new("1", (4, 4), 1)), WHITE),
        (saved(Image.new("L", (4, 4), 90)), [90] * 3),
        (saved(Image.new("I;16", (4, 4), 90 * 257)), [90] * 3),
        (saved(Image.new("F", (4, 4), 0.2), "TIFF"), [51] * 3),
        (saved(Image.new("LA", (4, 4), (0, 0))), WHITE),
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), WHITE),
        (saved(Image.new("RGBA", (4, 4), (255, 0, 0, 51))), [255, 204, 204]),
        (saved(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", quality=100), RED),
        (saved(Image.new("CMYK", (4, 4), (0, 0, 0, 255)), "TIFF"), [0, 0, 0]),
        (saved(Image.new("RGB", (4, 4), "red"), icc_profile=b"damaged"), RED),
        (saved(Image.new("RGB", (4, 4), "red"), "WEBP", lossless=True), RED),
    ],
    ids=lambda value: str(value) if isinstance(value, list) else "",
)
def test_colours_are_those_that_a_person_sees(data, seen):
    assert read("image", data).values.tolist() == [[seen] * 4] * 4


@pytest.mark.parametrize(("orientation", "corner"), [(1, (0, 0)), (3, (15, 31)), (6, (0, 15)), (8, (31, 0))])
def test_a_photograph_is_upright(orientation, corner):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 8, 8))
    exif[0x0112] = orientation
    values = read("image", saved(image, "JPEG", exif=exif)).values
    assert values.shape[:2] == ((32, 16) if orientation > 4 else (16, 32))
    assert values[corner].min() > 240


@pytest.mark.parametrize(
    ("bounds", "shape"),
    [({"max_pixels": 200}, (10, 20)), ({"min_pixels": 3200}, (40, 80)), ({"max_pixels": 800}, (20, 40))],
)
def test_pixel_bounds_keep_the_proportions(png, bounds, shape):
    assert read("image", png(20, 40), **bounds).values.shape[:2] == shape


def video(frames=40, rate=10, rotation=0, form="mp4"):
    """Frame i is grey, of brightness 5 i."""
    with av.open(file := io.BytesIO(), "w", form) as container:
        stream = container.add_stream("mpeg4", rate, width=64, height=32, bit_rate=10**6)
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(np.full((32, 64, 3), 5 * number, np.uint8))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize(
    ("settings", "frames", "rate"),
    [
        ({}, range(0, 40, 5), 2.0),
        ({"max_frames": 5}, range(0, 40, 10), 1.0),
        ({"frames_per_second": 0.1}, [0, 20], 0.5),
    ],
)
def test_frames_are_sampled_evenly(settings, frames, rate):
    medium = read("video", video(), **settings)
    assert (medium.values.float().mean((1, 2, 3)) / 5).round().tolist() == list(frames)
    assert medium.rate == rate


def test_frames_are_bounded_and_upright():
    assert read("video", video(rotation=90), max_frame_pixels=512).values.shape[1:] == (32, 16, 3)
    with pytest.raises(InputError, match="64 x 32 is past the pixel limit"):
        read("video", video(), limit_pixels=2000)
    with pytest.raises(InputError, match="it is damaged"):
        read("video", video()[:400])
    with pytest.raises(InputError, match="it holds no audio"):
        read("audio", video())


@pytest.mark.parametrize("form", ["matroska", "avi"])
def test_a_video_that_was_cut_short_is_refused(form):
    whole = video(form=form)
    assert len(read("video", whole).values) == 8
    with pytest.raises(InputError, match="it is cut short"):
        read("video", whole[: len(whole) * 2 // 3])


def test_an_unknown_codec_is_refused():
    with pytest.raises(InputError, match="no decoder"):
        read("video", video(form="avi").replace(b"FMP4", b"QQQQ"))


def test_a_playlist_opens_no_other_file(tmp_path):
    (tmp_path / "other.mp4").write_bytes(video())
    lines = [
        "#EXTM3U",
        "#EXT-X-TARGETDURATION:4",
        "#EXTINF:4,",
        (tmp_path / "other.mp4").as_uri(),
        "#EXT-X-ENDLIST",
    ]
    with pytest.raises(InputError, match="is no video file"):
        read("video", "\n".join(lines).encode())


def test_a_sound_is_the_mean_of_its_channels_at_the_models_rate():
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)

    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((2, 2, 44100, 0, "NONE", ""))
        writer.writeframes((np.outer(tone(44100), [0.6, 0.2]) * 32768).astype(np.int16).tobytes())
    with pytest.raises(InputError, match="it is cut short"):
        read("audio", file.getvalue()[:40000])
    values = read("audio", file.getvalue()).values.numpy()
    assert len(values) == 8000
    np.testing.assert_allclose(values[100:-100], 0.4 * tone(16000)[100:-100], atol=1e-3)
