"""Every rank's plan over random layouts, checked element by element."""

import random
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch

from rl_core.records import Region
from rl_core.weights.plan import plan_transfer


def elements(*regions):
    return [
        (region.name, index)
        for region in regions
        for index in product(*(range(at, at + n) for at, n in zip(region.offset, region.size, strict=True)))
    ]


def plan_all(held, wanted, bucket_bytes=2**20):
    return [plan_transfer(held, wanted, rank, bucket_bytes) for rank in range(len(held))]


def check_ends_agree(plans):
    for buckets in zip(*(plan.buckets for plan in plans), strict=True):
        for sender, receiver in product(range(len(plans)), repeat=2):
            sent = [piece[1:] for piece in buckets[sender].sends if piece.peer == receiver]
            expected = [piece[1:] for piece in buckets[receiver].receives if piece.peer == sender]
            assert sent == ([] if sender == receiver else expected), "the two ends disagree"


def check_delivery(plans, held, wanted):
    holds = [set(elements(*regions)) for regions in held]
    for rank, plan in enumerate(plans):
        assert [place for bucket in plan.buckets for place in bucket.places] == [*range(len(wanted[rank]))]
        for bucket in plan.buckets:
            needed = Counter((place, e) for place in bucket.places for e in elements(wanted[rank][place]))
            arrived = Counter((piece.place, e) for piece in bucket.receives for e in elements(piece.region))
            assert arrived == needed, "not exactly once"
            for peer, place, region in bucket.receives:
                assert region.dtype == wanted[rank][place].dtype
                assert holds[peer].issuperset(elements(region)), "the sender lacks it"
                assert peer == rank or holds[rank].isdisjoint(elements(region)), "it need not travel"


@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 8])
def test_each_needed_element_arrives_exactly_once_from_a_rank_that_holds_it(layouts, ranks):
    for seed in range(100):
        held, wanted = layouts.draw(seed, ranks)
        plans = plan_all(held, wanted, (16, 200, 10_000)[seed % 3])
        check_delivery(plans, held, wanted)
        check_ends_agree(plans)


def test_all_ranks_refuse_exactly_when_a_needed_element_has_no_holder(layouts):
    refused = Counter()
    for seed in range(200):
        rng = random.Random(seed)
        held, wanted = layouts.draw(seed, 4)
        lost = rng.sample([region for regions in held for region in regions], 2)
        held = [[region for region in regions if region not in lost] for regions in held]
        have = [region for regions in held for region in regions]
        need = [region for regions in wanted for region in regions]
        uncovered = {name for name, _ in set(elements(*need)).difference(elements(*have))}
        uncovered |= {region.name for region in need} - {region.name for region in have}
        refused[bool(uncovered)] += 1
        if not uncovered:
            check_delivery(plan_all(held, wanted), held, wanted)
            continue
        messages = set()
        for rank in range(4):
            with pytest.raises(ValueError, match=f"^({'|'.join(uncovered)}).* no rank holds") as caught:
                plan_transfer(held, wanted, rank, 200)
            messages.add(str(caught.value))
        assert len(messages) == 1
    assert min(refused[True], refused[False]) > 30


def rows(first, count, name="w"):
    return Region(name, (8, 4), (first, 0), (count, 4), torch.float32)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (lambda pieces: pieces.pop(), "not exactly once"),
        (lambda pieces: pieces.append(pieces[0]), "not exactly once"),
        (lambda pieces: pieces.append(pieces.pop()._replace(region=rows(3, 4))), "not exactly once"),
        (lambda pieces: pieces.append(pieces.pop()._replace(peer=0)), "the sender lacks it"),
    ],
)
def test_the_checks_notice_a_planted_fault(plant, message):
    held, wanted = [[rows(0, 4)], [rows(4, 4)], []], [[], [], [rows(0, 8)]]
    plans = plan_all(held, wanted)
    plant(plans[2].buckets[0].receives)
    with pytest.raises(AssertionError, match=message):
        check_delivery(plans, held, wanted)
    with pytest.raises(AssertionError, match="disagree"):
        check_ends_agree(plans)


@pytest.mark.parametrize("receivers", [1, 3, 4])
def test_replicas_share_the_sending_evenly(receivers):
    model = [rows(0, 8, f"layer{layer}") for layer in range(12)]
    plans = plan_all([model] * 4 + [[]] * receivers, [[]] * 4 + [model] * receivers)
    sent = [sum(piece.region.nbytes for bucket in plan.buckets for piece in bucket.sends) for plan in plans]
    assert sent[:4] == [receivers * 12 * 128 // 4] * 4
    assert [plan.bytes_received for plan in plans[4:]] == [12 * 128] * receivers


@pytest.mark.parametrize(
    ("held", "wanted", "message"),
    [
        ([rows(0, 8)], [rows(6, 4)], "no rank holds 8 of the elements"),
        ([rows(6, 4)], [], "outside its shape"),
        ([rows(0, 8)], [replace(rows(0, 8), shape=(9, 4))], r"w has shape \(8, 4\) in one place"),
        ([rows(0, 4), replace(rows(4, 4), shape=(9, 4))], [], r"w has shape \(8, 4\) in one place"),
    ],
)
def test_regions_that_do_not_fit_their_tensor_are_refused(held, wanted, message):
    with pytest.raises(ValueError, match=message):
        plan_all([held], [wanted])
