import json

import pytest

from rl_core import InputError
from rl_core.data import PromptStream, row_set
from rl_core.testing import tiny_tokenizer


@pytest.fixture
def numbers(write, load):
    """Raw prompts "0", "1", ..., each with as many tokens as digits."""

    def numbers(count, name="rows.jsonl", **settings):
        path = write([{"prompt": str(i)} for i in range(count)], name, row_group_size=max(3, count // 4))
        return load(path, chat_template="none", **settings)

    return numbers


def draw(stream, count):
    return [int(prompt.text) for prompt in stream.draw(count)]


def test_each_epoch_holds_every_row_once_in_a_new_order(numbers):
    stream = PromptStream(numbers(20), seed=0)
    drawn = [number for _ in range(10) for number in draw(stream, 6)]
    epochs = [tuple(drawn[start : start + 20]) for start in (0, 20, 40)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(20))] * 3
    assert len({*epochs, tuple(range(20))}) == 4
    assert (stream.drawn, stream.epoch) == (60, 3)


def test_the_order_follows_from_the_seed_alone(numbers):
    expected = draw(PromptStream(numbers(20), seed=1), 50)
    parquet = numbers(20, "rows.parquet")
    parquet.read_ahead = 7
    assert draw(PromptStream(parquet, seed=1), 50) == expected
    assert draw(PromptStream(parquet, seed=2), 50) != expected


def test_without_shuffling_rows_come_in_file_order(numbers):
    assert draw(PromptStream(numbers(4, shuffle=False), seed=5), 10) == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]


def test_long_prompts_are_dropped_and_counted(numbers):
    prompt_set = numbers(13, max_prompt_tokens=1, shuffle=False)
    stream = PromptStream(prompt_set, seed=0)
    assert draw(stream, 11) == [*range(10), 0]
    assert (stream.drawn, stream.dropped) == (14, {"too_long": 3})
    kept, dropped = prompt_set.fitting()
    assert (len(kept), dropped) == (10, 3)
    assert prompt_set.fitting(4) == (kept[:4], 0)


def test_length_is_measured_after_the_template_and_a_set_of_which_none_fits_is_refused(write, load):
    path = write([{"prompt": "ab"}, {"prompt": "abc"}])
    assert [p.prompt for p in PromptStream(load(path, max_prompt_tokens=8), 0).draw(2)] == ["ab", "ab"]
    with pytest.raises(InputError, match=r"max_prompt_tokens is 7, and none of 2 .* have 8 to 9 tokens"):
        PromptStream(load(path, max_prompt_tokens=7), 0).draw(1)


@pytest.mark.parametrize("before", [0, 3, 10, 27])
def test_a_restored_stream_continues_as_the_unbroken_one(numbers, before):
    unbroken, resumed = (PromptStream(numbers(13, max_prompt_tokens=1), seed=3) for _ in range(2))
    unbroken.draw(before)
    resumed.draw(2)
    resumed.restore(json.loads(json.dumps(unbroken.state())))
    assert draw(resumed, 25) == draw(unbroken, 25)
    assert resumed.state() == unbroken.state()


@pytest.mark.parametrize(
    ("count", "seed", "shuffle", "changed"),
    [(6, 0, True, "fingerprint"), (5, 1, True, "seed"), (5, 0, False, "shuffle")],
)
def test_a_state_is_refused_where_it_would_mean_other_rows(numbers, count, seed, shuffle, changed):
    state = PromptStream(numbers(5), 0).state()
    with pytest.raises(InputError, match=f"cannot resume, as its {changed} was"):
        PromptStream(numbers(count, shuffle=shuffle), seed).restore(state)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_only_the_rows_drawn_from_a_large_file_are_tokenised(numbers, monkeypatch, name):
    monkeypatch.setattr(row_set, "_SMALL_ROWS", 2000)
    watched, encoded = tiny_tokenizer(), []
    encode = watched.encode
    watched.encode = lambda text, **options: (encoded.append(text), encode(text, **options))[1]
    stream = PromptStream(numbers(5000, name, tokenizer=watched), seed=0)
    stream.restore({**stream.state(), "drawn": 10**9 + 7})
    drawn = [prompt.text for prompt in stream.draw(8)]
    assert [text for text in encoded if text.isdecimal()] == drawn


def test_a_bad_row_deep_in_a_large_file_is_named_when_it_is_drawn(write, load, monkeypatch):
    monkeypatch.setattr(row_set, "_SMALL_ROWS", 1000)
    stream = PromptStream(load(write([{"prompt": "?"}] * 1500 + [{"prompt": ""}]), shuffle=False), seed=0)
    stream.restore({**stream.state(), "drawn": 1500})
    with pytest.raises(InputError, match="row 1501: no prompt"):
        stream.draw(1)
