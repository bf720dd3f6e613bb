"""Rows with media in the forms that people bring, and the messages for those that are wrong."""

import base64
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoProcessor

from rl_core.config import ModelConfig
from rl_core.data import DataConfig, PromptSet, PromptStream
from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.model import load_model_spec
from rl_core.records import Column
from rl_core.testing import tiny_model
from rl_multimodal import reader as media_reader
from rl_multimodal.medium import from_cell
from rl_multimodal.testing import tiny_media_model

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def images_of(prompt):
    return [item["image"].numpy().tobytes() for item in from_cell(prompt.cells[Column.MEDIA])]


def user(*parts):
    return [
        {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}
    ]


def test_each_way_to_name_an_image_gives_one_prompt(prompt_set, png, tmp_path, monkeypatch):
    (tmp_path / "pictures").mkdir()
    (path := tmp_path / "pictures" / "a b.png").write_bytes(png())
    monkeypatch.chdir("/")
    encoded = base64.b64encode(png()).decode()
    uri, name = f"data:image/png;base64,{encoded}", "pictures/a b.png"
    listed = [name, name.replace("/", "\\"), str(path), path.as_uri(), uri]
    listed += [{"bytes": encoded}, {"path": name, "bytes": None}, {"image": name}]
    parts = [{"type": "image", key: value} for key, value in [("image", name), ("url", uri), ("path", name)]]
    parts += [{"type": "image_url", "image_url": {"url": uri}}, {"image": name}]
    rows = [{"prompt": "<image>Q", "images": [entry]} for entry in listed]
    rows += [{"prompt": user(part, "Q")} for part in parts]
    rows += [
        {"prompt": "<image>Q", "Image": name},
        {"prompt": "Q", "images": [name]},
        {"prompt": user({"type": "image"}, "Q"), "images": [name]},
        {"prompt": json.dumps(user({"type": "image"}, "Q")), "images": json.dumps([name])},
    ]
    for prompt in prompt_set(rows):
        assert (prompt.text, images_of(prompt)) == (f"<s>u:{IMAGE}Q\na:", [png()]), prompt.origin
        assert len(prompt.cells[Column.EMBED_SLOTS]) == 16 * 24 // 8**2
        assert encoded not in json.dumps([prompt.fields, prompt.prompt, prompt.messages])


def test_parts_and_a_column_keep_their_order(prompt_set, png, tmp_path):
    for seed in range(3):
        (tmp_path / f"{seed}.png").write_bytes(png(seed=seed))
    row = {
        "prompt": user("<image>a", {"type": "image", "path": "1.png"}, "b<image>"),
        "images": ["0.png", "2.png"],
    }
    (prompt,) = prompt_set([row])
    assert images_of(prompt) == [png(seed=seed) for seed in range(3)]
    assert prompt.prompt == [{"role": "user", "content": "<image>a<image>b<image>"}]


def test_a_part_may_name_its_entry(prompt_set, png, tmp_path):
    for seed in range(2):
        (tmp_path / f"{seed}.png").write_bytes(png(seed=seed))
    parts = [{"type": "image", "index": index} for index in (1, 0)]
    (prompt,) = prompt_set([{"prompt": user(*parts), "images": ["0.png", "1.png"]}])
    assert images_of(prompt) == [png(seed=1), png(seed=0)]


@pytest.mark.parametrize(
    ("media", "tokens"),
    [
        ({"video": ["a.png"] * 3}, 2 * 16),
        ({"videos": [{"video": ["a.png"] * 8, "nframes": 2}]}, 16),
        ({"videos": [{"type": "video", "video": ["a.png"] * 8, "max_frames": 4, "max_pixels": 256}]}, 2 * 4),
        ({"images": [{"image": "a.png", "max_pixels": 256}]}, 4),
    ],
)
def test_a_mediums_own_settings_take_effect(prompt_set, png, tmp_path, media, tokens):
    (tmp_path / "a.png").write_bytes(png(32, 32))
    (prompt,) = prompt_set([{"prompt": "Q", **media}])
    assert (len(from_cell(prompt.cells[Column.MEDIA])), len(prompt.cells[Column.EMBED_SLOTS])) == (1, tokens)


@pytest.mark.parametrize(
    "template",
    [None, "{% for p in messages[0].content %}{{ '<|AUDIO|>' if 'audio' in p else p.text }}{% endfor %}"],
)
def test_sounds_are_rendered_by_the_processors_template(tmp_path, template):
    folder = tiny_media_model(tmp_path / "model", "qwen2_audio")
    (folder / "chat_template.jinja").write_text(template) if template else (
        folder / "chat_template.jinja"
    ).unlink()
    (tmp_path / "rows.jsonl").write_text(
        json.dumps({"prompt": "Q", "audio": {"array": [0.1] * 4000, "sampling_rate": 16000}})
    )
    spec, tokenizer = load_model_spec(ModelConfig(path=str(folder)), Device())
    config = DataConfig(train=str(tmp_path / "rows.jsonl"))
    (prompt,) = PromptSet(config, "train", tokenizer, spec.media.reader(config.media))
    messages = user({"type": "audio", "audio": "a.wav"}, "Q")
    assert prompt.text == AutoProcessor.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True
    )


@pytest.mark.parametrize("layout", ["verl", "easyr1", "geometry3k", "trl"])
def test_parquet_layouts_are_read_as_they_are(prompt_set, png, tmp_path, layout):
    def row(count):
        images = [{"bytes": png(seed=seed), "path": None} for seed in range(count)]
        text = "<image>" * count + "Q"
        return {
            "verl": {
                "data_source": "geo",
                "prompt": [{"role": "user", "content": text}],
                "images": images or None,
                "reward_model": {"style": "rule", "ground_truth": "7"},
                "extra_info": {"answer": "worked", "index": count},
            },
            "easyr1": {"images": images, "problem": text, "answer": "7"},
            "geometry3k": {"images": images, "problem": text, "answer": "7", "ground_truth": "B"},
            "trl": {"prompt": user(*[{"type": "image"}] * count, "Q"), "images": images, "solution": "7"},
        }[layout]

    pq.write_table(pa.Table.from_pylist([row(count) for count in (1, 0, 2)]), tmp_path / "rows.parquet")
    for count, prompt in zip((1, 0, 2), prompt_set(tmp_path / "rows.parquet"), strict=True):
        assert (prompt.text, prompt.answer) == (f"<s>u:{IMAGE * count}Q\na:", "7")
        assert images_of(prompt) == [png(seed=seed) for seed in range(count)]


@pytest.mark.parametrize(
    ("template", "text"), [("none", f"{IMAGE}Q"), ("[{{ messages[0].content }}]", f"[{IMAGE}Q]")]
)
def test_a_template_for_plain_text_gets_the_models_markers(prompt_set, png, tmp_path, template, text):
    (tmp_path / "a.png").write_bytes(png())
    (prompt,) = prompt_set([{"prompt": "<image>Q", "images": ["a.png"]}], chat_template=template)
    assert prompt.text == text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["gone.png"]}, r"there is no image file .*gone\.png"),
        ({"images": ["cut.png"]}, r"image 1 \(.*cut\.png\): it is damaged"),
        ({"images": ["rows.jsonl"]}, "image 1 .*it is damaged, or is none of PNG"),
        ({"images": ["empty.png"]}, "image 1 .*it is empty"),
        ({"images": ["large.png"]}, "image 1 .*64 x 64 is past the pixel limit"),
        ({"images": ["thin.png"]}, "image 1 .*processor .* refuses it"),
        ({"images": ["a.png", "a.png"]}, "the prompt has 1 <image> markers, but the row lists 2 images"),
        ({"images": []}, "the prompt has 1 <image> markers, but the row lists 0 images"),
        (
            {"prompt": user({"type": "image", "index": 1}), "images": ["a.png"]},
            r"the prompt has 1 <image> markers for the entries \[1\]",
        ),
        ({"prompt": user({"image": "a.png"}), "images": ["a.png"]}, "the messages hold images of their own"),
        (
            {"images": [{"image": "a.png", "resized_width": 8}]},
            "the image setting 'resized_width' is not supported",
        ),
        (
            {"images": [{"image": "a.png", "max_pixels": 0}]},
            "the image setting max_pixels must be a positive number",
        ),
        ({"images": [7]}, "7 names no image"),
        ({"images": [{"bytes": "???"}]}, r"'\?\?\?' is not base64"),
        ({"images": ["http://127.0.0.1:9/a.png"]}, "the image .* is fetched only with data.media.allow_urls"),
        ({"audios": ["a.wav"]}, "the row holds audio, and the model takes only image and video"),
        ({"prompt": "<video>", "videos": ["a.png", "a.png"]}, "the prompt has 1 <video> markers"),
        ({"prompt": "<video>", "videos": ["rows.jsonl"]}, "video 1 .*is no video file"),
        ({"prompt": "<|image_pad|>"}, "the rendered prompt has 1 of the model's image placeholders for 0"),
        ({"prompt": user({"type": "chart"})}, "a message has the part .* no text, image, video or audio"),
    ],
)
def test_a_wrong_row_is_named(prompt_set, png, tmp_path, row, message):
    contents = {"a": png(), "cut": png()[:200], "empty": b"", "large": png(64, 64), "thin": png(1, 300)}
    for name, content in contents.items():
        (tmp_path / f"{name}.png").write_bytes(content)
    with pytest.raises(InputError, match=rf"rows\.jsonl, row 2: {message}"):
        list(prompt_set([{"prompt": "Q"}, {"prompt": "<image>Q", **row}], media={"limit_pixels": 4000}))


def test_urls_are_fetched_only_when_allowed(prompt_set, png, tmp_path):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            asked.append(self.path)

    (tmp_path / "a.png").write_bytes(png())
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        rows = [
            {"prompt": "<image>", "images": [f"http://127.0.0.1:{server.server_port}/{n}.png"]} for n in "ab"
        ]
        with pytest.raises(InputError, match="allow_urls"):
            prompt_set(rows)
        assert not asked
        allowed = prompt_set(rows, media={"allow_urls": True})
        assert images_of(allowed[0]) == [png()]
        with pytest.raises(InputError, match=r"row 2: image 1 .*404"):
            allowed[1]
        with pytest.raises(InputError, match=r"row 1: image 1 .*limit_bytes"):
            prompt_set(rows, media={"allow_urls": True, "limit_bytes": 100})[0]
        server.shutdown()


def test_a_row_is_dropped_whole_with_its_reason(prompt_set, png, tmp_path):
    (tmp_path / "small.png").write_bytes(png(8, 8))
    (tmp_path / "large.png").write_bytes(png(64, 64))
    listed = [{"images": ["large.png"]}, {"images": ["small.png"] * 3}, {"videos": [["small.png"]]}]
    rows = [{"prompt": "Q", **media} for media in (*listed, {"images": ["small.png"] * 2})]
    prompts = prompt_set(rows, max_prompt_tokens=40, shuffle=False, media={"max_images": 2, "max_videos": 0})
    stream = PromptStream(prompts, 0)
    assert [prompt.origin[-5:] for prompt in stream.draw(1)] == ["row 4"]
    assert stream.dropped == {"too_long": 1, "too_many_images": 1, "too_many_videos": 1}
    with pytest.raises(InputError, match=r"every prompt of data\.train is dropped: 1 as too_many_images"):
        PromptStream(prompt_set(rows[:1], media={"max_images": 0}), 0).draw(1)


def test_a_sound_that_would_be_cut_is_dropped(prompt_set):
    rows = [{"prompt": "Q", "audio": {"array": [0.1] * n, "sampling_rate": 8000}} for n in (8000, 8400)]
    assert [prompt.unfit for prompt in prompt_set(rows, "qwen2_audio")] == [None, "audio_too_long"]


def test_later_rows_are_decoded_in_the_background(prompt_set, png, tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(png())
    threads, done, load = [], threading.Semaphore(0), media_reader.load_medium

    def watched(*arguments):
        threads.append(threading.current_thread())
        done.release()
        return load(*arguments)

    monkeypatch.setattr(media_reader, "load_medium", watched)
    stream = PromptStream(prompt_set([{"prompt": "Q", "images": ["a.png"]}] * 10), 0)
    stream.draw(1)
    assert all(done.acquire(timeout=60) for _ in range(10))
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [({"max_pixels": 256}, 4), ({"size": {"shortest_edge": 64, "longest_edge": 256}}, 4), ({}, 16)],
)
def test_processor_settings_take_effect(model, png, tmp_path, settings, tokens):
    (tmp_path / "a.png").write_bytes(png(32, 32))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Q", "image": "a.png"}')
    spec, tokenizer = model(processor=settings)
    config = DataConfig(train=str(tmp_path / "rows.jsonl"))
    (prompt,) = PromptSet(config, "train", tokenizer, spec.media.reader(config.media))
    assert len(prompt.cells[Column.EMBED_SLOTS]) == tokens


def test_settings_that_take_no_effect_are_refused(model, tmp_path):
    with pytest.raises(InputError, match=r"no setting do_image_spliting\. Did you mean do_image_splitting"):
        model("idefics3", processor={"do_image_spliting": False})
    with pytest.raises(ValueError, match="reuse_embeddings needs the tower in freeze"):
        model(freeze=[], reuse_embeddings=True)
    spec = tiny_model(tmp_path)
    with pytest.raises(InputError, match=r"model\.freeze takes no effect"):
        load_model_spec(ModelConfig(path=str(tmp_path), freeze=[]), Device())
    with pytest.raises(InputError, match=r"data\.media\.max_images takes no effect"):
        spec.media.reader(DataConfig(train="x", media={"max_images": 1}).media)


@pytest.mark.parametrize(("saved", "named"), [("\u00e9", "e\u0301"), ("e\u0301", "\u00e9")])
def test_a_file_is_found_however_its_accents_are_spelt(prompt_set, png, tmp_path, saved, named):
    (tmp_path / f"{saved}.png").write_bytes(png())
    assert images_of(prompt_set([{"prompt": "Q", "image": f"{named}.png"}])[0]) == [png()]


def test_a_rendered_prompt_takes_its_media_at_the_markers(prompt_set, png, tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    plain = prompt_set([{"prompt": "<image>Q", "image": "a.png"}])[0]
    rendered = plain.text.replace("<|vision_start|><|image_pad|><|vision_end|>", "<image>")
    assert rendered != plain.text
    assert prompt_set([{"prompt": rendered, "image": "a.png"}])[0].ids == plain.ids
