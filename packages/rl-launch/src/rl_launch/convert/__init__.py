"""From a MindSpeed-RL config to one of ours. Nothing here imports torch or needs a backend."""

from pathlib import Path

from rl_launch.convert import algorithm, observing, rollout, trainers, vision
from rl_launch.convert.accounting import account
from rl_launch.convert.draft import Draft
from rl_launch.convert.reading import read_source
from rl_launch.convert.source import Run


def convert(path: Path, *, npu: bool = False) -> Draft:
    """Options that only an NPU takes are written with `npu`, and are otherwise listed."""
    source, missing = read_source(path)
    draft, run = Draft(npu), Run(source)
    for file in missing:
        draft.change(f"the model file {file} is missing, so its keys are neither used nor listed")
    for part in (algorithm, trainers, rollout, vision, observing):
        part.translate(run, draft)
    account(source, draft)
    draft.validate()
    return draft
