"""Sources with names and weights, solved prompts, and what a branch keeps of a stream."""

import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

from rl_core import InputError
from rl_core.data import DataConfig, PromptStream, SftSet, row_set
from rl_core.data.stream import branch_stream
from rl_core.seeds import derive_seed


@pytest.fixture
def source(write):
    """Rows "a0", "a1", ... in `a.jsonl`, of which the last `long` have more than 8 tokens."""

    def source(letter, count, weight=None, long=0, **keys):
        rows = [{"prompt": f"{letter}{i}" + "?" * 9 * (i >= count - long)} for i in range(count)]
        return {"path": write(rows, f"{letter}.jsonl"), "weight": weight, **keys}

    return source


@pytest.fixture
def mix(load):
    def mix(*sources, **settings):
        return load(list(sources), chat_template="none", max_prompt_tokens=8, **settings)

    return mix


def draw(stream, count):
    return [prompt.text for prompt in stream.draw(count)]


def play(stream, count, solves):
    """Draw a batch, and record which of its prompts were solved."""
    drawn = stream.draw_with_keys(count)
    for key, prompt in drawn:
        stream.record(key, solved=solves(prompt.text))
    return [prompt.text for _, prompt in drawn]


def saved(stream):
    return json.loads(json.dumps(stream.state()))


def of(letter, texts):
    return [text for text in texts if text[0] == letter]


def is_even(text):
    return int(text[1:]) % 2 == 0


def test_a_source_has_its_own_name_columns_and_instructions(write, load, caplog):
    verl = write([{"prompt": "p", "answer": "1", "data_source": "openai/gsm8k"}], "verl.jsonl")
    odd = write([{"task": "t", "result": "2"}], "odd.jsonl")
    own = {"path": odd, "prompt_key": "task", "answer_key": "result", "system_prompt": "", "suffix": "!"}
    prompts = load([verl, {"path": verl, "name": "math"}, own], system_prompt="S", suffix="?")
    assert [(p.data_source, [m["content"] for m in p.messages], p.answer) for p in prompts] == [
        ("openai/gsm8k", ["S", "p ?"], "1"),
        ("math", ["S", "p ?"], "1"),
        ("odd", ["t !"], "2"),
    ]
    assert prompts[1].fields["data_source"] == "openai/gsm8k"
    assert "have the data_source 'math', and not that of their column" in caplog.text
    assert (prompts.data_sources, prompts.lists_all_sources) == (["openai/gsm8k", "math", "odd"], True)


def test_a_source_of_sft_has_its_own_settings(write, tokenizer):
    first = write([{"question": "q", "completion": "c"}], "first.jsonl")
    second = write([{"task": "t", "completion": "d"}], "second.jsonl")
    config = DataConfig(train=[first, {"path": second, "name": "x", "prompt_key": "task", "suffix": "!"}])
    rows = SftSet(config, "train", tokenizer)
    found = [(row.data_source, tokenizer.decode(list(row.groups[0].prompt))) for row in rows]
    assert found == [("first", "<s>u:q\na:"), ("x", "<s>u:t !\na:")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"train": [{"path": "a", "weight": w}]}, "weight") for w in (0, -1, "much", float("inf"))),
        (
            {"train": [{"path": "a", "name": "x"}, {"path": "b", "name": "x"}]},
            "two sources have the name 'x'",
        ),
        ({"train": "a", "eval": [{"path": "b", "weight": 1}]}, "a weight takes no effect here"),
        ({"train": {"path": ""}}, "leave no name empty"),
        ({"train": {"path": "a", "system_prompt": "S"}, "chat_template": "none"}, "take no effect"),
    ],
)
def test_bad_sources_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        DataConfig(**settings)


def test_a_name_that_is_also_another_file_is_refused(source, mix):
    with pytest.raises(InputError, match=r"'b' is the name of a source, and also that of .*b\.jsonl"):
        mix(source("a", 2, name="b"), source("b", 2))


def test_without_weights_all_rows_are_shuffled_together_as_stored_runs_expect(source, mix):
    texts = [*(f"a{i}" for i in range(7)), *(f"b{i}" for i in range(5))]
    orders = [np.random.RandomState(derive_seed(3, "shuffle", e) % 2**32).permutation(12) for e in range(2)]
    rows = mix(source("a", 7, name="first"), source("b", 5))
    stream = PromptStream(rows, seed=3)
    stream.restore({"drawn": 4, "dropped": {}, "fingerprint": rows.fingerprint, "seed": 3, "shuffle": True})
    assert draw(stream, 20) == [texts[i] for order in orders for i in order][4:]


@pytest.mark.parametrize("weights", [(3, 1, None), (0.7, 0.2, 0.1), (100, 1, 0.37), (1, 1, 1)])
def test_after_any_number_of_prompts_each_source_is_within_one_of_its_share(source, mix, weights):
    a, b, c = weights
    stream = PromptStream(mix(source("a", 50, a, long=45), source("b", 7, b), source("c", 200, c)), seed=0)
    drawn, counts, total = draw(stream, 400), Counter(), sum(weight or 1 for weight in weights)
    for number, text in enumerate(drawn, start=1):
        counts[text[0]] += 1
        for letter, weight in zip("abc", weights, strict=True):
            assert abs(counts[letter] - number * (weight or 1) / total) < 1
    assert stream.drawn == 400 + stream.dropped["too_long"] > 400 + 8 * counts["a"]


def test_each_source_goes_through_its_own_shuffled_epochs(source, mix):
    stream = PromptStream(mix(source("a", 10, 3), source("b", 10, 1)), seed=0)
    drawn = draw(stream, 80)
    epochs = [
        tuple(int(text[1:]) for text in own[start : start + 10])
        for own in (of("a", drawn), of("b", drawn))
        for start in range(0, len(own), 10)
    ]
    assert [sorted(epoch) for epoch in epochs] == [list(range(10))] * 8
    assert len(set(epochs)) == 8
    assert (stream.source_epochs, stream.epoch) == ({"a": 6, "b": 2}, 4)


def test_a_source_of_which_nothing_fits_is_named(source, mix):
    with pytest.raises(InputError, match=r"none of 3 prompts of the source b of data\.train fits"):
        PromptStream(mix(source("a", 5, 1), source("b", 3, 1, long=3)), seed=0).draw(2)


def test_a_resume_with_other_weights_is_refused(source, mix):
    state = saved(PromptStream(mix(source("a", 5, 1), source("b", 5, 1)), 0))
    with pytest.raises(InputError, match="weights was 1/2 : 1/2 and is now 2/3 : 1/3"):
        PromptStream(mix(source("a", 5, 2), source("b", 5, 1)), 0).restore(state)


@pytest.mark.parametrize("weight", [None, 2])
@pytest.mark.parametrize("rules", [True, {"times": 2, "retry_every": 3}])
def test_a_stream_that_is_restored_at_every_step_draws_the_same(source, mix, weight, rules):
    """Outcomes come a step late, as in partial rollout, and so change rows that have been read ahead."""
    rows = mix(source("a", 11, weight, long=2), source("b", 6), skip_solved=rules)
    unbroken, state = PromptStream(rows, 1, 3), saved(PromptStream(rows, 1, 3))
    chance, late = random.Random(0), []
    for step in range(60):
        rows.read_ahead = 1 + step % 4
        resumed = PromptStream(rows, 1, 3)
        resumed.restore(state)
        drawn = unbroken.draw_with_keys(3)
        assert resumed.draw_with_keys(3) == drawn
        for key, solved in late:
            unbroken.record(key, solved=solved)
            resumed.record(key, solved=solved)
        late = [(key, chance.random() < 0.6) for key, _ in drawn]
        state = saved(resumed)
        assert state == saved(unbroken)
    assert unbroken.drawn == 180 + sum(unbroken.dropped.values())
    assert unbroken.dropped["solved"] > 20


@pytest.mark.parametrize(
    ("rules", "full_epochs"), [(True, {0}), ({"times": 2}, {0, 1}), ({"retry_every": 3}, {0, 3})]
)
def test_solved_prompts_are_skipped_and_counted_and_the_others_keep_their_order(
    source, mix, rules, full_epochs
):
    plain = draw(PromptStream(mix(source("a", 10)), 0), 60)
    expected = [text for place, text in enumerate(plain) if place // 10 in full_epochs or not is_even(text)]
    stream = PromptStream(mix(source("a", 10), skip_solved=rules), 0)
    assert [play(stream, 1, is_even)[0] for _ in expected] == expected
    assert stream.dropped == {"solved": stream.drawn - len(expected)}


def test_a_prompt_that_fails_when_it_is_tried_again_comes_back(source, mix):
    stream = PromptStream(mix(source("a", 4), skip_solved={"retry_every": 2}, shuffle=False), 0)
    assert play(stream, 4, is_even) + play(stream, 2, is_even) == ["a0", "a1", "a2", "a3", "a1", "a3"]
    assert play(stream, 4, lambda text: text == "a2") == ["a0", "a1", "a2", "a3"]
    assert draw(stream, 3) == ["a0", "a1", "a3"]


def test_a_source_with_too_few_unsolved_prompts_is_drawn_whole_and_keeps_its_share(source, mix, caplog):
    """Its over-long rows are never solved, and must not pass for prompts that are left."""
    stream = PromptStream(mix(source("a", 16, 1, long=10), source("b", 12, 1), skip_solved=True), 0, 4)
    drawn = [
        t for _ in range(18) for t in play(stream, 4, lambda t: t != "a0" if t[0] == "a" else is_even(t))
    ]
    assert Counter(of("a", drawn)) == {f"a{i}": 6 for i in range(6)}
    assert not any(map(is_even, of("b", drawn)[12:]))
    assert caplog.text.count("5 prompts of the source a of data.train are solved, and the other 1 are") == 1


def test_data_that_is_all_solved_goes_on(source, mix):
    stream = PromptStream(mix(source("a", 6), skip_solved=True), 0, 3)
    drawn = [text for _ in range(6) for text in play(stream, 3, lambda _: True)]
    assert drawn == draw(PromptStream(mix(source("a", 6)), 0), 18)


def test_the_solved_rows_take_about_a_bit_each_and_are_not_read(write, load, monkeypatch):
    rows = load(write([{"prompt": "p"}] * 50_000, "rows.parquet"), skip_solved=True, bad_rows="drop")
    stream = PromptStream(rows, 0)
    ((key, _), _), solved = stream.draw_with_keys(1)[0], np.random.default_rng(0).random(50_000) < 0.5
    for index in np.flatnonzero(solved):
        stream.record((key, int(index)), solved=True)
    assert len(json.dumps(stream.state())) < 2 * 50_000 / 8
    stream.restore(saved(stream))
    read = []
    monkeypatch.setattr(rows, "read", lambda indices, own=rows.read: (read.extend(indices), own(indices))[1])
    stream.draw(10)
    assert read
    assert not solved[read].any()


def test_a_large_file_reveals_a_bounded_number_of_sources(write, load, monkeypatch):
    monkeypatch.setattr(row_set, "_SMALL_ROWS", 10)
    monkeypatch.setattr(row_set, "_SAMPLE_ROWS", 3)
    rows = load(write([{"prompt": "p", "data_source": f"s{i}"} for i in range(300)]))
    stream, resumed = PromptStream(rows, 0), PromptStream(rows, 0)
    assert (stream.reported_sources, rows.lists_all_sources) == (["s0", "s1", "s2"], False)
    stream.draw(200)
    resumed.restore(saved(stream))
    assert len(set(stream.reported_sources)) == 64
    assert resumed.reported_sources == stream.reported_sources


def test_a_stored_mix_with_solved_prompts_goes_on_as_it_did(source, mix):
    """The file stands for users' checkpoints, so it is never written anew."""
    stored = json.loads(Path(__file__).with_name("stored_mix.json").read_text())
    stream = PromptStream(mix(source("a", 6, 2), source("b", 5), skip_solved=True), 0)
    stream.restore(stored["state"])
    assert draw(stream, 12) == stored["next"]


def branched(parent, rows, seed=0, **options):
    branch, stream = branch_stream(saved(parent), rows, seed, **options), PromptStream(rows, seed)
    stream.restore(json.loads(json.dumps(branch.state)))
    assert (stream.drawn, stream.dropped) == (parent.drawn, parent.dropped)
    return branch, stream


@pytest.mark.parametrize("weight", [None, 2])
@pytest.mark.parametrize("rules", [None, True])
def test_a_branch_with_nothing_changed_is_its_parent(source, mix, weight, rules):
    rows = mix(source("a", 9, weight, long=2), source("b", 5), skip_solved=rules)
    play(parent := PromptStream(rows, 0), 11, is_even)
    branch, stream = branched(parent, rows)
    assert (saved(stream), branch.left, branch.lost_rows) == (saved(parent), [], False)
    assert draw(stream, 30) == draw(parent, 30)


def test_in_a_branch_each_unchanged_source_goes_on_and_the_others_begin(source, mix):
    rows = mix(source("a", 9, 1), source("b", 8, 1), source("c", 7, 1))
    (parent := PromptStream(rows, 0)).draw(13)
    rest = of("b", draw(PromptStream(rows, 0), 73)[13:])
    branch, stream = branched(parent, mix(source("b", 8, 2), source("d", 5, 1), source("c", 6, 1)))
    assert branch.kept == ["the position in b"]
    assert branch.left == [f"the position in {name} (its rows have changed or are gone)" for name in "ac"]
    assert branch.lost_rows
    drawn = draw(stream, 40)
    assert of("b", drawn) == rest
    assert sorted(of("c", drawn)[:6]) == [f"c{i}" for i in range(6)]


@pytest.mark.parametrize("adds", [True, False])
def test_a_lone_file_keeps_its_position_when_it_joins_or_leaves_a_mix(source, mix, adds):
    alone, mixed = mix(source("a", 9)), mix(source("b", 5, 1), source("a", 9, 1))
    (parent := PromptStream(alone if adds else mixed, 0)).draw(4)
    branch, stream = branched(parent, mixed if adds else alone)
    (resumed := PromptStream(mixed if adds else alone, 0)).restore(saved(stream))
    assert of("a", draw(resumed, 40))[:20] == of("a", draw(parent, 40))[:20]
    assert branch.lost_rows != adds


def test_a_branch_in_another_order_begins_anew_and_keeps_the_solved_prompts_that_still_hold(source, mix):
    sources = source("a", 10), source("b", 4)
    play(parent := PromptStream(mix(*sources, skip_solved=True), 0), 14, is_even)

    branch, stream = branched(parent, mix(*sources, skip_solved=True), seed=1)
    assert branch.left == ["the position in data.train (run.seed has changed)"]
    assert draw(stream, 7) == [t for t in draw(PromptStream(mix(*sources), 1), 14) if not is_even(t)]

    reworded = source("b", 4, 1, suffix="1")
    branch, stream = branched(parent, mix(reworded, source("a", 10, 1), skip_solved=True))
    assert branch.kept == ["which prompts of a are solved (5)"]
    assert branch.left[0] == "the position in data.train (its files or their weights have changed)"
    drawn = draw(stream, 8)
    assert (len(set(of("b", drawn))), any(map(is_even, of("a", drawn)))) == (4, False)

    for rules, options in ((True, {"keep_solved": False}), ({"threshold": 0.5}, {}), (None, {})):
        branch, stream = branched(parent, mix(*sources, skip_solved=rules), **options)
        assert branch.left[0].startswith("which prompts are solved (")
        assert len(set(draw(stream, 14))) == 14
