"""A set's content fingerprint follows the files that its rows name."""

import shutil

import pytest

from rl_core.data import table

NAMING = {
    "column": ("qwen2_5_vl", {"prompt": "<image>?", "images": ["medium"]}),
    "part": ("qwen2_5_vl", {"prompt": [{"role": "user", "content": [{"type": "video", "path": "medium"}]}]}),
    "frame": ("qwen2_5_vl", {"prompt": "<video>?", "video": ["other", "medium"]}),
    "sound": ("qwen2_audio", {"prompt": "<audio>?", "audio": "medium"}),
}


@pytest.mark.parametrize(("family", "row"), NAMING.values(), ids=NAMING)
def test_one_changed_byte_is_noticed_and_a_move_is_not(prompt_set, tmp_path, tmp_path_factory, family, row):
    (tmp_path / "other").write_bytes(b"other")
    (tmp_path / "medium").write_bytes(bytes(100_000))
    rows = [{"prompt": "Text alone"}, row]
    before = prompt_set(rows, family).content_fingerprint
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "set", copy_function=shutil.copy)
    assert prompt_set(moved / "rows.jsonl", family).content_fingerprint == before
    (tmp_path / "medium").write_bytes(bytes(40_000) + b"1" + bytes(59_999))
    assert prompt_set(rows, family).content_fingerprint != before


def test_of_a_large_set_every_file_is_sampled(prompt_set, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_HASHED_BYTES", 2**16)
    rows = [{"prompt": "?", "image": str(number)} for number in range(20)]
    for row in rows:
        (tmp_path / row["image"]).write_bytes(bytes(100_000))
    found = [prompt_set(rows).content_fingerprint]
    for content in (bytes(100_001), bytes(99_999) + b"1", bytes(20_000) + b"1" + bytes(79_999)):
        (tmp_path / "13").write_bytes(content)
        found.append(prompt_set(rows).content_fingerprint)
    assert len(set(found[:3])) == 3
    assert found[3] == found[0]  # so the files were not read whole


def test_bad_rows_that_are_dropped_do_not_stop_it(prompt_set, tmp_path, png):
    rows = [{"prompt": "?", "image": name} for name in ("late.png", ".", "nul\0")] + [{"image": 7}]
    before = prompt_set(rows, bad_rows="drop").content_fingerprint
    (tmp_path / "late.png").write_bytes(png())
    assert prompt_set(rows, bad_rows="drop").content_fingerprint != before
