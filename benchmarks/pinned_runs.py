"""Seeded runs of a tiny model, to prove that a refactoring changes no sample, metric or weight.

    python benchmarks/pinned_runs.py FOLDER

The first call records the runs in FOLDER. Each later call repeats them, and compares them bit for bit. Both
must be made on one machine, since rounding differs between processors.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

from rl_core.testing import tiny_model
from rl_launch.testing import FinishedRun, TinyProject, assert_identical_runs
from rl_multimodal.testing import MediaCase

PRESETS = ("grpo", "dapo", "ppo", "rloo", "reinforce_pp", "dr_grpo", "gspo", "cispo", "dpo")
PPO = "algorithm={name: ppo, kl_coef: 0.1, kl_target: 0.001, epochs: 2, prompts_per_update: 3, shuffle: true}"
MEDIA = ["model.path={inputs}/media/model", "data.train={inputs}/media/rows.jsonl", "data.eval=null"]
RUNS = {
    **{name: [f"algorithm.name={name}"] for name in PRESETS},
    "ppo with everything": [PPO, "critic.warmup_steps=1", "trainer.warmup_steps=2"],
    "kl in the loss": ["algorithm={kl_coef: 0.1, entropy_coef: 0.01, epochs: 2}"],
    "dpo in two epochs": ["algorithm={name: dpo, epochs: 2}"],
    "partial": ["algorithm.name=dapo", "rollout.max_splits=3"],
    "interrupted": ["rollout={max_splits: 2, split: interrupt}"],
    "overlapped": ["rollout={run_ahead: true, max_staleness: 1}", "algorithm.kl_coef=0.1"],
    "reward model": ["reward_model.model.path={inputs}/judge"],
    "media": [*MEDIA, "data.max_prompt_tokens=128", "algorithm.kl_coef=0.1"],
}
RESUMED = ("ppo with everything", "partial")


def run_all(inputs: Path, folder: Path) -> Iterator[tuple[str, FinishedRun]]:
    project = TinyProject(inputs)
    tiny_model(inputs / "judge", head="score", seed=1)
    (inputs / "media").mkdir(exist_ok=True)
    MediaCase(inputs / "media", "idefics3")
    for name, own in RUNS.items():
        settings = [f"data.eval={inputs / 'test.jsonl'}", "run.eval_every=2"]
        settings += [setting.replace("{inputs}", str(inputs)) for setting in own]
        with redirect_stdout(StringIO()):
            for steps in (2, 4) if name in RESUMED else (4,):
                run = project.train(folder / name, *settings, f"run.steps={steps}")
        yield name, run


def main() -> None:
    recorded = Path(sys.argv[1]).absolute()
    if not (recorded / "names.json").exists():
        names = [name for name, _ in run_all(recorded / "inputs", recorded)]
        (recorded / "names.json").write_text(json.dumps(names))
        print(f"recorded {len(names)} runs")
        return
    with TemporaryDirectory() as scratch:
        for name, run in run_all(recorded / "inputs", Path(scratch)):
            assert_identical_runs(run, FinishedRun(recorded / name, run.base), checkpoint=False)
            print(f"{name}: the same")


if __name__ == "__main__":
    main()
