"""What the driver does with previews. tests/test_media_runs.py has real ones."""

import threading

from rl_core.data.media import Preview
from rl_launch.run.thumbnails import Thumbnails


def kept(run):
    return sorted(path.stem for path in (run / "media").iterdir())


def test_a_picture_is_drawn_once_even_after_a_resume_and_a_step_adds_only_so_many(tmp_path):
    drawn = []
    previews = [Preview(name, lambda name=name: drawn.append(name) or b"jpeg") for name in "aabcde"]
    for expected in ("ab", "abcd"):
        thumbnails = Thumbnails(tmp_path, per_step=2)
        thumbnails.keep(previews, 1)
        thumbnails.keep(previews, 1)
        thumbnails.close()
        assert drawn == kept(tmp_path) == list(expected)


def test_slow_drawing_holds_up_no_step_and_piles_nothing_up(tmp_path):
    thumbnails, go = Thumbnails(tmp_path, per_step=1), threading.Event()
    for step in range(9):
        thumbnails.keep([Preview(str(step), lambda: bytes(go.wait(60)))], step)
    go.set()
    thumbnails.close()
    assert kept(tmp_path) == ["0", "1"]


def test_a_folder_that_cannot_be_written_is_one_warning(tmp_path, caplog):
    (tmp_path / "media").touch()
    thumbnails = Thumbnails(tmp_path, per_step=9)
    thumbnails.keep([Preview(name, bytes) for name in "abc"], 1)
    thumbnails.close()
    assert caplog.text.count("A thumbnail could not be saved") == 1
