"""Adding, reading, writing and freeing rows."""

import pickle

import pytest
import torch

from rl_core.dock import Consumer, Dock, DockError, DockTimeout, LeaseLost
from rl_core.dock.ledger import Ledger
from rl_core.records import Batch, Column, Ragged

GENERATE = Consumer("generate", ("prompt",), resumes=("response",))
TRAIN = Consumer("train", ("prompt", "response"))


def ints(*rows):
    return Ragged.from_lists(rows, torch.int64)


@pytest.fixture
def dock():
    """Rows 0 and 1 of group 10, and row -2 of group -20."""
    dock = Dock.local([GENERATE, TRAIN])
    prompts = {"prompt": ints([1, 2], [1, 2], [3])}
    dock.add(Batch([0, 1, -2], [10, 10, -20], prompts, frozenset(prompts)), ["generate", "train"])
    return dock


def test_rows_pass_through_their_consumers_and_are_freed(dock):
    claim = dock.claim("generate", "a")
    assert (claim.ids, claim.groups) == ((0, 1, -2), (10, 10, -20))
    dock.write(claim, Batch([-2], [-20], {"response": ints([7])}))
    dock.write(claim, Batch([1, 0], [10, 10], {"response": ints([], [5, 6])}))
    assert dock.claim("generate", "a") is None

    claim = dock.claim("train", "b")
    batch = dock.read(claim)
    assert batch.ids == [0, 1, -2]
    assert batch.shared == {"prompt"}
    assert batch["prompt"].to_lists() == [[1, 2], [1, 2], [3]]
    assert batch["response"].to_lists() == [[5, 6], [], [7]]
    assert len(dock) == 3
    dock.write(claim, Batch(claim.ids, claim.groups))
    assert (len(dock), dock.storage.chunks) == (0, {})
    assert batch["response"].to_lists() == [[5, 6], [], [7]]


def test_a_shared_column_is_stored_once_and_reads_are_views_of_it(dock):
    (chunk,) = dock.storage.chunks.values()
    assert chunk["prompt"].tolist() == [1, 2, 3]
    prompts = dock.read(dock.claim("generate", "a"))["prompt"]
    assert [row.data_ptr() - chunk["prompt"].data_ptr() for row in prompts] == [0, 0, 16]


def test_no_values_pass_through_the_ledger():
    dock, sizes = Dock.local([GENERATE, TRAIN]), []

    def weighed(method):
        def call(*arguments, **options):
            result = method(*arguments, **options)
            sizes.append(len(pickle.dumps((arguments, options, result))))
            return result

        return call

    dock.ledger.call, dock.ledger.wait = weighed(dock.ledger.call), weighed(dock.ledger.wait)
    megabyte = Ragged(torch.zeros(2**18), [2**18])
    dock.add(Batch([0], [0], {"prompt": megabyte}), ["generate", "train"])
    dock.write(dock.claim("generate", "a"), Batch([0], [0], {"response": megabyte}))
    assert dock.read(dock.claim("train", "b"))["response"].values.nbytes == 2**20
    assert len(sizes) == 5 and max(sizes) < 1000


def test_neighbouring_cells_are_located_by_their_lengths_alone():
    dock = Dock.local([Consumer("c", ("x",))])
    dock.add(Batch(range(4), range(4), {"x": Ragged(torch.arange(10), [1, 2, 3, 4])}), ["c"])
    ((key, chunk),) = dock.storage.chunks.items()
    middle, ends = dock.claim("c", "a", among=[1, 2]), dock.claim("c", "a")
    assert dock.ledger.call(Ledger.locate, middle).columns["x"][1] == (key, 1, [2, 3])
    assert dock.read(middle)["x"].values.data_ptr() == chunk["x"][1:].data_ptr()
    assert dock.read(ends)["x"].to_lists() == [[0], [6, 7, 8, 9]]


def test_the_dock_keeps_its_own_copy_without_a_graph():
    dock = Dock.local([Consumer("c", (Column.VALUES,))])
    values = torch.ones(3, requires_grad=True) * 2
    with torch.inference_mode():
        dock.add(Batch([0], [0], {Column.VALUES: Ragged(values, [3])}), ["c"])
    values.detach().zero_()
    kept = dock.read(dock.claim("c", "a"))[Column.VALUES].values
    assert kept.tolist() == [2, 2, 2]
    assert not kept.requires_grad and not kept.is_inference()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.int8, torch.float64])
@pytest.mark.parametrize("trailing", [(), (3,), (2, 3), (0,)])
def test_any_dtype_and_rank_survive_a_snapshot(tmp_path, dtype, trailing):
    values = torch.randint(0, 2, (5, *trailing), generator=torch.Generator().manual_seed(0)).to(dtype)
    first, second = Dock.local([Consumer("c", ("x",))]), Dock.local([Consumer("c", ("x",))])
    first.add(Batch([0, 1, 2], [0, 1, 2], {"x": Ragged(values, [2, 0, 3])}), ["c"])
    first.snapshot(tmp_path)
    second.restore(tmp_path)
    for dock in (first, second):
        column = dock.read(dock.claim("c", "a", among=[2, 1, 0]))["x"]
        assert column.lengths == (3, 0, 2)
        torch.testing.assert_close(column.values, values[[2, 3, 4, 0, 1]], rtol=0, atol=0)


def test_appended_pieces_are_resumed_and_complete_only_with_a_write(dock):
    claim = dock.claim("generate", "a")
    assert dock.read(claim)["response"].to_lists() == [[], [], []]
    dock.append(claim, Batch([0], [10], {"response": ints([4])}))
    dock.release(claim)
    with pytest.raises(DockTimeout):
        dock.claim("train", "b", size=1)

    claim = dock.claim("generate", "a")
    resumed = dock.read(claim)["response"]
    assert (resumed.to_lists(), resumed.values.dtype) == ([[4], [], []], torch.int64)
    dock.write(claim, Batch(claim.ids, claim.groups, {"response": ints([5, 6], [7], [8])}))
    assert dock.read(dock.claim("train", "b"))["response"].to_lists() == [[4, 5, 6], [7], [8]]


def test_a_groups_cell_may_come_with_each_of_its_rows():
    dock = Dock.local([Consumer("encode", ()), Consumer("use", ("embeds",))])
    dock.add(Batch([0, 1], [5, 5]), ["encode", "use"])
    claim = dock.claim("encode", "a")
    dock.write(claim, Batch([0], [5], {"embeds": ints([1, 2])}, frozenset({"embeds"})))
    assert dock.read(dock.claim("use", "b"))["embeds"].to_lists() == [[1, 2], [1, 2]]
    with pytest.raises(DockError, match="embeds of row 1 is already complete"):
        dock.write(claim, Batch([1], [5], {"embeds": ints([1])}, frozenset({"embeds"})))
    dock.write(claim, Batch([1], [5], {"embeds": ints([1, 2])}, frozenset({"embeds"})))
    assert len(dock.storage.chunks) == 1


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (Batch([0], [10], {"prompt": ints([1, 2])}, frozenset({"prompt"})), "prompt of row 0 is already"),
        (Batch([0], [10], {"prompt": ints([1, 2])}), r"holds int64 \[n\] per group; got int64 \[n\] per row"),
        (Batch([0], [10], {"response": Ragged(torch.ones(1), [1])}), "holds int64 .* got float32"),
        (Batch([0], [10], {"response": Ragged(torch.ones(1, 2).long(), [1])}), r"got int64 \[n, 2\]"),
        (Batch([0, 9], [10, 10], {"response": ints([1], [1])}), "does not include row 9"),
        (Batch([0, -2], [10, -20], {"response": ints([1], [1])}), "already written row -2"),
        (Batch([0, 0], [10, 10], {"response": ints([1], [1])}), "repeats row 0"),
        (Batch([0, 1], [10, 11], {"response": ints([1], [1])}), "row 1 is in group 10, not 11"),
        (Batch([0, 1], [10, 10], {"x": ints([1], [1, 2])}, frozenset("x")), "differs within group 10"),
    ],
)
def test_a_write_that_cannot_be_right_changes_nothing(dock, batch, message):
    claim = dock.claim("generate", "a")
    dock.write(claim, Batch([-2], [-20], {"response": ints([7])}))
    with pytest.raises(DockError, match=message):
        dock.write(claim, batch)
    assert len(dock.storage.chunks) == 2
    dock.write(claim, Batch([0, 1], [10, 10], {"response": ints([5], [6])}))
    assert dock.read(dock.claim("train", "b"))["response"].to_lists() == [[5], [6], [7]]


def test_a_shared_column_cannot_be_appended_to(dock):
    with pytest.raises(DockError, match="cannot append"):
        dock.append(dock.claim("generate", "a"), Batch([0], [10], {"x": ints([1])}, frozenset("x")))


@pytest.mark.parametrize(
    ("ids", "groups", "consumers", "message"),
    [
        ([5, 1], [7, 7], ["train"], "row 1 is already"),
        ([5, 6], [7, 10], ["train"], "group 10 is already"),
        ([5, 6], [7, 7], ["trian"], "no consumer trian; it has generate, train"),
        ([5, 6], [7, 7], [], "one or more consumers"),
        ([5, 6], [7, 7], ["train", "train"], "each named once"),
    ],
)
def test_a_refused_add_leaves_nothing_behind(dock, ids, groups, consumers, message):
    with pytest.raises(DockError, match=message):
        dock.add(Batch(ids, groups, {"x": ints([1], [2])}), consumers)
    assert (len(dock), len(dock.storage.chunks)) == (3, 1)


def test_ids_and_kinds_are_free_again_after_a_drop(dock):
    stale = dock.claim("generate", "a")
    dock.drop([0, 1, -2, 99])
    assert (len(dock), dock.storage.chunks) == (0, {})
    dock.add(Batch([0], [10], {"prompt": Ragged(torch.ones(1), [1])}), ["generate", "train"])
    dock.write(stale, Batch([0], [10], {"response": ints([9])}))
    assert dock.read(dock.claim("generate", "a"))["response"].to_lists() == [[]]


def test_a_write_keeps_the_rows_that_were_not_dropped(dock):
    claim = dock.claim("generate", "a")
    dock.drop([0])
    assert dock.read(claim).ids == [1, -2]
    dock.write(claim, Batch(claim.ids, claim.groups, {"response": ints([5], [6], [7])}))
    assert dock.read(dock.claim("train", "b"))["response"].to_lists() == [[6], [7]]


def test_a_snapshot_keeps_partial_cells_and_forgets_leases(dock, tmp_path):
    claim = dock.claim("generate", "a")
    dock.append(claim, Batch([0], [10], {"response": ints([4])}))
    dock.write(claim, Batch([-2], [-20], {"response": ints([7])}))
    dock.snapshot(tmp_path / "saved")

    restored = Dock.local([GENERATE, TRAIN])
    restored.restore(tmp_path / "saved")
    again = restored.claim("generate", "a")
    assert restored.read(again)["response"].to_lists() == [[4], []]
    with pytest.raises(LeaseLost):
        restored.write(claim, Batch([1], [10]))
    restored.write(again, Batch(again.ids, again.groups, {"response": ints([5], [6])}))
    batch = restored.read(restored.claim("train", "b"))
    assert (batch["response"].to_lists(), batch.shared) == ([[4, 5], [6], [7]], {"prompt"})


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("dock.json", lambda data: data.replace(b'"format":1', b'"format":2'), "format 1: format"),
        ("dock.json", lambda data: data[:-9], "dock.json is not a dock snapshot"),
        ("dock.json", lambda data: data.replace(b'"row":0', b'"row":8'), "row that is not listed"),
        ("dock.json", lambda data: data.replace(b'"length":2', b'"length":3'), "does not hold the cells"),
        ("dock.json", lambda data: data.replace(b'"train"', b'"other"'), "no consumer other"),
        ("dock.safetensors", lambda data: data[:-1], "cannot read .*dock.safetensors"),
    ],
)
def test_a_damaged_snapshot_is_refused(dock, tmp_path, name, damage, message):
    dock.snapshot(tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    restored = Dock.local([GENERATE, TRAIN])
    with pytest.raises(DockError, match=message):
        restored.restore(tmp_path)
    assert (len(restored), restored.storage.chunks) == (0, {})


def test_restore_needs_a_snapshot_and_an_empty_dock_with_room(dock, tmp_path):
    with pytest.raises(DockError, match=r"cannot read .*dock\.json"):
        dock.restore(tmp_path)
    dock.snapshot(tmp_path)
    with pytest.raises(DockError, match="holds 3 rows"):
        dock.restore(tmp_path)
    with pytest.raises(DockError, match="exceed the capacity of 2"):
        Dock.local([GENERATE, TRAIN], capacity_rows=2).restore(tmp_path)
