"""Putting new groups in the dock, for every source."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from rl_core.records import Batch, Column, Ragged
from rl_launch.stages.generate import affinity_key
from rl_launch.stages.plan import Purpose
from rl_launch.stages.stage import Job
from rl_launch.workers.pool import WorkerPool


def add_groups(
    workers: WorkerPool,
    sizes: Mapping[int, int],
    shared: Sequence[Mapping[str, Tensor]],
    columns: Mapping[str, Ragged],
    purpose: Purpose,
) -> None:
    """Add groups with so many samples each, and start to encode their media.

    `shared` has each group's cells, such as its prompt. `columns` have a row for each sample.
    """
    stages, groups = workers.stages, list(sizes)
    ids = [row for group, size in sizes.items() for row in stages.rows([group])[:size]]
    places = [place for place, size in enumerate(sizes.values()) for _ in range(size)]
    repeated = {name: Ragged.from_rows(shared[place][name] for place in places) for name in shared[0]}
    batch = Batch(ids, [groups[place] for place in places], {**repeated, **columns}, frozenset(repeated))
    workers.dock.add(batch, [consumer.name for consumer in stages.consumers(purpose)])
    for stage in stages.encoding:
        keys = [affinity_key(cells[Column.MEDIA]) for cells in shared]
        workers.start(Job(stage.name, groups, affinity_keys=keys))
