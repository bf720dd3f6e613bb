"""How long training waits for a checkpoint, in the foreground and in the background.

    python benchmarks/checkpoint_wait.py [--backend transformers] [--layers 8] [--saves 3] [--folder DIR]

One run of supervised fine-tuning on a random model saves in both ways by turns, and has a step after each
save. `--folder` chooses the disk.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from rl_launch.callbacks import LoopCallback
from rl_launch.results import StepResult
from rl_launch.testing import TinyProject
from rl_launch.train import Run


class Saver(LoopCallback):
    """Saves after each step but the last, and times the wait, the whole write and the next step."""

    def __init__(self) -> None:
        self.seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.bytes = 0
        self._began, self._own = 0.0, dict[str, list[float]]()

    def on_start(self, run: Run) -> None:
        run.folder.checkpoints.when_whole.append(self._note_whole)

    def on_step_end(self, run: Run, result: StepResult) -> None:
        run.finish_save()
        if result.training and self._own:
            self._own["next_step"].append(result.training.seconds)
        if result.training and run.step < run.last_step:
            in_background = run.step % 2 == 0
            self._own = self.seconds["background" if in_background else "foreground"]
            self._began = time.perf_counter()
            run.save(in_background=in_background)
            self._own["wait"].append(time.perf_counter() - self._began)
        else:
            self._own = {}

    def _note_whole(self, folder: Path) -> None:
        self.bytes = sum(path.stat().st_size for path in folder.rglob("*"))
        if self._own:
            self._own["until_whole"].append(time.perf_counter() - self._began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", nargs="+", default=["transformers", "megatron"])
    parser.add_argument("--layers", type=int, default=8, help="of 3.9 million parameters each")
    parser.add_argument("--saves", type=int, default=3, help="in each way")
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    sizes = {
        "num_hidden_layers": options.layers,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "head_dim": 128,
    }
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        project = TinyProject(Path(folder), "llama", **sizes).on_dataset("sft")
        for backend in options.backend:
            steps = f"run={{steps: {2 * options.saves + 1}, save_every: 0, keep_checkpoints: 1}}"
            trainer = f"trainer={{backend: {backend}, lr: 1.0e-5}}"
            project.train(Path(folder, backend), steps, trainer, callbacks=[saver := Saver()])
            for way, seconds in saver.seconds.items():
                medians = {name: round(statistics.median(own), 3) for name, own in seconds.items()}
                line = {"backend": backend, "way": way, "megabytes": round(saver.bytes / 1e6), **medians}
                print(json.dumps(line | {"waits": [round(wait, 3) for wait in seconds["wait"]]}), flush=True)


if __name__ == "__main__":
    main()
