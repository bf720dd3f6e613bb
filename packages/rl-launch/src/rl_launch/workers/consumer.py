"""The one loop behind every stage: claim, share with the model-parallel group, compute, write."""

from collections.abc import Callable
from typing import Protocol

from rl_core import RunError
from rl_core.dock import Claim, Dock
from rl_core.records import Batch
from rl_launch.stages.stage import Job, Stage, Tools
from rl_launch.workers.report import Report


class Channel(Protocol):
    """From the rank that claims for a replica to its other ranks."""

    @property
    def leads(self) -> bool: ...

    def share(self, batch: Batch | None) -> Batch | None:
        """On every rank, what the leader passed."""
        ...


class Alone:
    """The channel of a replica with one rank."""

    leads = True

    def share(self, batch: Batch | None) -> Batch | None:
        return batch


def consume(
    stage: Stage[Tools],
    tools: Tools,
    job: Job,
    dock: Dock,
    channel: Channel,
    claim_next: Callable[[], Claim | None],
    claims: int,
) -> Report:
    """Work through up to `claims` claims. Only the leader touches the dock, and reports stats."""
    report = Report()
    for _ in range(claims):
        claim = claim_next() if channel.leads else None
        batch = channel.share(None if claim is None else dock.read(claim))
        if batch is None:
            break
        with report.timing(stage.name):
            for output in stage.work(tools, batch, job):
                if undeclared := output.batch.columns.keys() - set(stage.writes):
                    names = ", ".join(sorted(undeclared))
                    raise RunError(f"the stage {stage.name} wrote {names}, which it does not declare")
                if claim is None:
                    continue
                report.add(output.stats)
                if output.complete:
                    dock.write(claim, output.batch)
                else:
                    dock.append(claim, output.batch)
                    report.paused_groups.update(output.batch.groups)
    return report
