"""Going on without one of the ranks that share a consumer's rows."""

import pytest
import torch

from rl_core.dock import Consumer, Dock, LeaseLost, Share
from rl_core.records import Batch, Ragged


def tokens(row, count):
    return Batch([row], [row], {"tokens": Ragged(torch.ones(count), [count])})


def test_the_others_share_what_lost_ranks_held_or_had_yet_to_claim_and_those_stay_out():
    dock = Dock.local([Consumer("make", (), resumes=("tokens",)), Consumer("other", ())])
    dock.add(Batch(range(9), range(9)), ["make", "other"])
    unrelated = dock.claim("other", "reader")
    survivor, cut_off = (dock.claim("make", f"rank {rank}", share=Share(rank, 3)) for rank in (0, 1))
    assert (survivor.ids, cut_off.ids) == ((0, 3, 6), (1, 4, 7))
    for row in survivor.ids:
        dock.write(survivor, tokens(row, 5))
    dock.write(cut_off, tokens(1, 5))
    dock.append(cut_off, tokens(4, 2))

    dock.give_up(["rank 1", "rank 2"])
    dock.reclaim("make")
    assert dock.lost() == {"rank 1", "rank 2"}
    assert dock.progress("make", range(8)) == {2: 0, 4: 2, 5: 0, 7: 0}
    with pytest.raises(LeaseLost):
        dock.write(cut_off, tokens(7, 5))
    with pytest.raises(LeaseLost, match="rank 2 was given up"):
        dock.claim("make", "rank 2", share=Share(2, 3))
    # A rank may now have the number whose part was never collected.
    parts = [dock.claim("make", f"new {rank}", share=Share(rank, 3)).ids for rank in (2, 1, 0)]
    assert sorted(row for part in parts for row in part) == [2, 4, 5, 7, 8]
    assert dock.read(unrelated).ids == list(range(9))
