import pytest
import torch

from rl_core.records import Batch, Ragged

ROWS = [[1, 2], [], [3, 4, 5]]


@pytest.fixture(params=["flat", "rows"])
def ragged(request):
    if request.param == "flat":
        return Ragged.from_lists(ROWS, torch.int32)
    return Ragged.from_rows(torch.tensor(row, dtype=torch.int32) for row in ROWS)


def test_rows_values_and_offsets_agree(ragged):
    assert (ragged.to_lists(), ragged.values.tolist()) == (ROWS, [1, 2, 3, 4, 5])
    assert (ragged.lengths, ragged.offsets.tolist()) == ((2, 0, 3), [0, 2, 2, 5])
    assert ragged.like(ragged.spread(torch.tensor([7, 8, 9]))).to_lists() == [[7, 7], [], [9, 9, 9]]


def test_taking_rows_copies_nothing_and_keeps_the_dtype(ragged):
    taken = ragged.take([2, 2, 0])
    assert taken.to_lists() == [ROWS[2], ROWS[2], ROWS[0]]
    assert taken[0].data_ptr() == taken[1].data_ptr() == ragged[2].data_ptr()
    assert ragged.take([]).values.dtype == ragged.take([]).take([]).values.dtype == torch.int32


def test_json_survives():
    objects = [{"text": "é\U0001f600\x00", "big": 10**30}, None, ""]
    assert Ragged.from_json(objects).to_json() == objects


def test_parts_that_do_not_fit_are_refused(ragged):
    with pytest.raises(ValueError, match="lengths add up to 5"):
        ragged.like(torch.zeros(4))
    with pytest.raises(ValueError, match="must agree in dtype"):
        Ragged.from_rows([torch.zeros(1), ragged[0]])
    with pytest.raises(ValueError, match="tokens has 3 rows, but the batch has 2"):
        Batch([0, 1], [0, 0], {"tokens": ragged})


def test_a_batch_keeps_ids_groups_and_columns_together(ragged):
    batch = Batch([10, 11, 12], [5, 3, 5], {"tokens": ragged}, frozenset({"tokens"}))
    taken = batch.take([2, 1])
    assert batch.members() == {5: [0, 2], 3: [1]}
    assert (taken.ids, taken.groups, taken.shared) == ([12, 11], [5, 3], {"tokens"})
    assert taken["tokens"].to_lists() == [ROWS[2], ROWS[1]]
    with pytest.raises(KeyError, match="no column other; it has tokens"):
        batch["other"]
