"""Time an example's step beside TRL's GRPOTrainer, in alternating runs.

    hatch env create trl && hatch run python benchmarks/grpo_step.py "$(hatch env find trl)/bin/python"

Both sides get the same model, prompts in the same order, reward function, dtype, threads and allocator
settings. TRL runs without gradient checkpointing, which is its faster way.
With `--task counting`, both freeze the vision tower, and no picture comes twice.
"""

import argparse
import json
import runpy
import tempfile
from pathlib import Path
from statistics import fmean

from training_runs import EXAMPLES, Measured, measure, train

from rl_core.device import Device
from rl_launch import load_config

TASKS = {"arithmetic": EXAMPLES / "quickstart.yaml", "counting": EXAMPLES / "counting/config.yaml"}
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "40000000000"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trl_python", help="the interpreter of TRL's environment")
    parser.add_argument("--task", choices=TASKS, default="arithmetic")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4, help="of each run, with those that warm up")
    parser.add_argument("--warm-up", type=int, default=1, help="first steps of a run that are not counted")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--trl-micro-batch", type=int, default=16, help="samples in one of TRL's passes")
    options = parser.parse_args()

    task, dtype = TASKS[options.task], "bfloat16" if Device().has_bfloat16 else "float32"
    config = load_config(task)
    environment = {**ALLOCATOR, "OMP_NUM_THREADS": options.threads}
    workload = {
        "model": config.model.path,
        "dtype": dtype,
        "processor": config.model.processor,
        "data": config.data.train,
        "reward": [config.rewards[0].path, config.rewards[0].function],
        "prompts_per_step": config.run.prompts_per_step,
        "samples_per_prompt": config.algorithm.samples_per_prompt,
        "max_new_tokens": config.rollout.max_new_tokens,
        "lr": config.trainer.lr,
        "steps": options.steps,
        "micro_batch_samples": options.trl_micro_batch,
    }
    overrides = [f"run.steps={options.steps}", f"model.dtype={dtype}", "cluster.device=cpu"]
    overrides += ["data.eval=null", "data.shuffle=false"]
    runs: dict[str, list[Measured]] = {"DockRL": [], "TRL": []}
    with tempfile.TemporaryDirectory() as scratch:
        if options.task == "counting":
            pictures = options.steps * config.run.prompts_per_step
            runpy.run_path(str(task.with_name("draw.py")))["draw"](Path(scratch), "train", pictures)
            workload["data"] = str(Path(scratch, "train.jsonl"))
            overrides.append(f"data.train={workload['data']}")
        for seed in range(options.rounds):
            ours, theirs = (Path(scratch, f"{name}-{seed}") for name in runs)
            runs["DockRL"].append(train(task, [*overrides, f"run.seed={seed}"], ours, environment))
            peer = [options.trl_python, str(Path(__file__).parent / "peers/trl_grpo.py")]
            command = [*peer, json.dumps({**workload, "seed": seed}), str(theirs)]
            runs["TRL"].append(measure(command, theirs, environment))
        means = [report(name, side, options.warm_up) for name, side in runs.items()]
    print(f"in {dtype} on {options.threads} threads, DockRL's step is {means[1] / means[0]:.2f}x as fast")


def report(name: str, runs: list[Measured], warm_up: int) -> float:
    seconds, tokens = (
        [value for run in runs for value in run.series(key)[warm_up:]]
        for key in ("time/step", "response/tokens_mean")
    )
    print(
        f"{name:7} {fmean(seconds):5.2f} s a step ({min(seconds):.2f} to {max(seconds):.2f}),"
        f" {fmean(tokens):.1f} tokens a response, peak {max(run.peak_bytes for run in runs) / 1e9:.2f} GB"
    )
    return fmean(seconds)


if __name__ == "__main__":
    main()
