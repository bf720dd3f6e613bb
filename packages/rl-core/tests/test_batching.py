import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_core.attention import Segment
from rl_core.batching import (
    in_batch_order,
    pack,
    packed_micro_batches,
    padded_micro_batches,
    tight_micro_batches,
)
from rl_core.dock.ledger import balance
from rl_core.records import Batch, Column, Ragged

examples = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def batch_of(groups, prompts, responses):
    """`prompts` is by group."""
    columns = {
        Column.PROMPT: Ragged.from_lists([prompts[group] for group in groups], torch.int64),
        Column.RESPONSE: Ragged.from_lists(responses, torch.int64),
    }
    return Batch(range(len(groups)), groups, columns)


MIXED = batch_of([0, 1, 0], [[1, 2, 5], [9]], [[7, 2], [30, 31], [20, 21, 22]])


def test_a_group_is_its_prompt_and_then_each_response():
    packed = pack(MIXED)
    assert packed.tokens.tolist() == [1, 2, 5, 7, 20, 21, 9, 30]
    assert packed.positions[:, 0].tolist() == [0, 1, 2, 3, 3, 4, 0, 1]
    first, second = (range(3),), (range(6, 7),)
    assert packed.segments.all == ((0, 3, ()), (3, 1, first), (4, 2, first), (6, 1, ()), (7, 1, second))
    assert packed.by_sample(packed.reads).to_lists() == [[2, 3], [6, 7], [2, 4, 5]]
    assert packed.by_sample(packed.targets).to_lists() == MIXED[Column.RESPONSE].to_lists()


def test_what_prompts_or_responses_begin_with_alike_runs_and_is_read_once():
    packed = pack(batch_of([0, 0, 0, 1], [[1, 2, 3], [1, 2, 4]], [[7, 8, 9], [7, 8, 9], [7, 5, 9], [7, 8]]))
    assert packed.tokens.tolist() == [1, 2, 3, 7, 8, 5, 4, 7]
    assert (len(packed.reads), len(packed.outputs)) == (7, 11)


@examples
@given(
    prompts=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=4), min_size=3, max_size=3),
    samples=st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(0, 1), max_size=5)), min_size=1),
)
def test_each_read_sees_just_its_own_sample_and_no_beginning_is_there_twice(prompts, samples):
    packed = pack(batch_of([group for group, _ in samples], prompts, [tokens for _, tokens in samples]))
    seen = [s.key_index()[: s.prefix_length + n + 1] for s in packed.segments.all for n in range(s.length)]
    assert all(packed.positions[places, 0].tolist() == list(range(len(places))) for places in seen)
    beginnings = [tuple(packed.tokens[places].tolist()) for places in seen]
    assert len(set(beginnings)) == len(beginnings)
    assert packed.by_sample(packed.targets).to_lists() == [tokens for _, tokens in samples]
    for (group, tokens), reads in zip(samples, packed.by_sample(packed.reads).to_lists(), strict=True):
        assert [beginnings[r] for r in reads] == [(*prompts[group], *tokens[:n]) for n in range(len(tokens))]


@pytest.mark.parametrize("share_prefix", [True, False])
def test_each_image_is_a_whole_span_that_no_other_prompt_shares(share_prefix):
    batch = batch_of([0, 0, 1], [[1, 9, 9, 2, 9, 9, 9, 3]] * 2, [[7, 8], [6, 8], [7, 8]])
    slots = Ragged.from_rows([torch.tensor([1, 2, 4, 5, 6])] * 3)
    media = {Column.EMBED_SLOTS: slots, Column.EMBEDS: Ragged.from_rows([torch.zeros(5, 2)] * 3)}
    packed = pack(batch.with_columns(media), share_prefix=share_prefix, two_way_media=True)
    firsts = [1, 10] if share_prefix else [1, 10, 19]
    expected = [span for first in firsts for span in (range(first, first + 2), range(first + 3, first + 6))]
    assert [span.tokens for span in packed.segments.spans] == expected
    assert [span.prefix_length for span in packed.segments.spans] == [1, 4] * len(firsts)
    assert not pack(batch.with_columns(media)).segments.spans


def test_without_sharing_each_sample_is_a_segment_and_the_score_head_reads_its_end():
    packed = pack(MIXED, "score", share_prefix=False)
    assert packed.segments.all == (Segment(0, 5), Segment(5, 3), Segment(8, 6))
    assert (packed.reads.tolist(), packed.lengths) == ([4, 7, 13], (1, 1, 1))


def test_one_text_with_different_images_is_shared_only_until_the_first():
    batch = batch_of([0, 1], [[1, 4, 5]] * 2, [[7], [7]]).with_columns(
        {
            Column.EMBEDS: Ragged.from_scalars(torch.eye(2)),
            Column.EMBED_SLOTS: Ragged.from_scalars(torch.tensor([1, 1])),
        }
    )
    packed = pack(batch)
    assert (packed.tokens.tolist(), packed.reads.tolist()) == ([1, 4, 5, 4, 5], [2, 4])
    assert (packed.embed_slots.tolist(), torch.cat(packed.embeds).tolist()) == ([1, 3], [[1, 0], [0, 1]])


def test_one_text_at_different_positions_is_shared_only_until_they_differ():
    positions = Ragged.from_rows([torch.tensor([[0], [1], [2]]), torch.tensor([[0], [2], [3]])])
    packed = pack(batch_of([0, 1], [[1, 4, 5]] * 2, [[7], [7]]).with_columns({Column.POSITIONS: positions}))
    assert (packed.tokens.tolist(), packed.positions[:, 0].tolist()) == ([1, 4, 5, 4, 5], [0, 1, 2, 2, 3])


def test_a_response_counts_on_from_the_highest_position_of_any_axis():
    given_positions = Ragged.from_rows([torch.tensor([[0, 0, 0], [1, 4, 2]])])
    batch = batch_of([0], [[1, 4]], [[7, 8, 9]]).with_columns({Column.POSITIONS: given_positions})
    assert pack(batch).positions[2:].tolist() == [[5] * 3, [6] * 3]


def test_filler_rounds_the_length_up_and_is_never_read():
    filled, empty = pack(MIXED, multiple_of=5), pack(MIXED.take([]), multiple_of=5)
    assert (filled.segments.all[-1], filled.reads.tolist()) == (Segment(8, 2), pack(MIXED).reads.tolist())
    assert (len(empty.tokens), len(empty.reads), len(empty.targets)) == (5, 0, 0)


def test_an_empty_prompt_is_refused():
    with pytest.raises(ValueError, match="sample 0 has an empty prompt"):
        pack(batch_of([0], [[]], [[7]]))


def packed_tokens(batch, places):
    return len(pack(batch.take(places), "score").tokens)


def padded_tokens(batch, places):
    return len(places) * max(packed_tokens(batch, [place]) for place in places)


@pytest.mark.parametrize(
    ("split", "cost"), [(packed_micro_batches, packed_tokens), (padded_micro_batches, padded_tokens)]
)
@examples
@given(
    samples=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 20)), max_size=14),
    bundle_size=st.integers(1, 3),
    budget=st.integers(1, 80),
)
def test_each_bundle_lies_whole_in_one_micro_batch_within_the_budget(
    split, cost, samples, bundle_size, budget
):
    prompts = [[length] * length for length in (1, 4, 9, 30)]  # nothing begins alike: the worst case
    responses = [[40 + place] * length for place, (_, length) in enumerate(samples)]
    batch = batch_of([group for group, _ in samples], prompts, responses)
    places = list(range(len(batch)))
    bundles = [places[start : start + bundle_size] for start in places[::bundle_size]]
    micro_batches = split(batch, bundles, budget)
    assert sorted(place for part in micro_batches for place in part) == places
    assert all(any(set(bundle) <= set(part) for part in micro_batches) for bundle in bundles)
    assert all(part in bundles or 0 < cost(batch, part) <= budget for part in micro_batches)


def test_a_prompt_counts_once_and_a_group_over_the_budget_splits():
    batch, singles = batch_of([0] * 4, [[1] * 10], [[2] * 5] * 4), [[0], [1], [2], [3]]
    assert packed_micro_batches(batch, singles, 30) == [[0, 1, 2, 3]]
    assert packed_micro_batches(batch, singles, 20) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("shared", "budget", "count"),
    [(5, 33, 1), (5, 32, 2), (0, 33, 2), (9, 30, 2)],
    ids=["fits", "a token too many", "nothing shared", "too many copies of keys"],
)
def test_shared_beginnings_make_room_within_the_budget(shared, budget, count):
    """Without sharing there are 48 tokens. With five shared, they pack into 8 + 5 + 4 x 5 = 33."""
    batch = batch_of([0] * 4, [[1] * 8], [[2] * shared + [3 + i] * (10 - shared) for i in range(4)])
    found = tight_micro_batches(batch, [[0], [1], [2], [3]], budget, "score")
    assert len(found) == count


def test_outputs_return_to_the_batchs_order():
    parts = [[2, 0], [], [1]]
    joined = in_batch_order(parts, [MIXED.take(places).columns for places in parts])
    assert joined[Column.RESPONSE].to_lists() == MIXED[Column.RESPONSE].to_lists()


@examples
@given(st.lists(st.integers(0, 100), max_size=20), st.integers(1, 5))
def test_balanced_parts_differ_by_at_most_one_item(costs, parts):
    dealt = balance(costs, parts)
    loads = [sum(costs[index] for index in part) for part in dealt]
    assert sorted(index for part in dealt for index in part) == list(range(len(costs)))
    assert max(loads) - min(loads) <= max(costs, default=0)
    assert sum(map(bool, dealt)) == min(parts, len(costs))
