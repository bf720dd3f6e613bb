"""DockRL on one accelerator, offline, within eight minutes. It needs TRL and rl-megatron.

    python benchmarks/accelerator.py
    python benchmarks/accelerator.py --device cpu --tiny

For each model it prints a GRPO step beside TRL's, peak memory against the plan, decoding beside `generate`
and the memory's bandwidth, and each trainer's use of the device's FLOPs, with their top kernels. Each part
has a process of its own and a time limit, so one that fails is reported and the rest still run.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerator_workload import SHAPES, TINY, Sizes, write_project

from rl_core.device import Device
from rl_launch import load_config
from rl_launch.tools.plan.plan import RunPlan, make_plan

HERE = Path(__file__).parent
GIB = 2**30
TIMED_STEPS = 2  # after one that warms up
TRL_WAYS = {"`generate`": False, "continuous batching": True}
# Ours, the fastest first. The benchmark takes the first that the plan says will fit.
SETTINGS = [
    ["cluster.offload={parameters: false, gradients: false, optimizer: false, rollout: false}"],
    [],
    ["trainer.optimizer_on_host=true"],
]
NOTICE = re.compile("slower|lean step|runs unpacked|without a fused|transforms its logits")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class PartFailed(Exception):
    pass


class Benchmark:
    def __init__(self, device: Device, sizes: Sizes, seconds: float) -> None:
        self._device, self._sizes = device, sizes
        self._deadline, self._part_seconds = time.monotonic() + seconds, seconds / 5
        self._trl_ways = list(TRL_WAYS)
        self.failures = 0

    def run(self, shape: str, folder: Path) -> None:
        device = self._device
        dtype = "bfloat16" if device.has_bfloat16 else "float32"
        print(f"\n## {shape}, in {dtype}\n", flush=True)
        write_project(folder, shape, self._sizes, device, dtype, self._pass_samples())
        device.release_cache()
        plans = ((own, make_plan(load_config(folder / "config.yaml", own))) for own in SETTINGS)
        overrides, plan = next((found for found in plans if found[1].fits), (None, None))
        if overrides is None or plan is None:
            self._report("The plan", "this model fits the device in none of the benchmark's settings")
            return
        self._attempt("The GRPO step", partial(self._step, folder, overrides, plan))
        for part in ("decoding", "transformers", "megatron"):
            self._attempt(f"The part `{part}`", partial(self._part, folder, part))

    def _pass_samples(self) -> int:
        """For each training pass, on both sides: 16 on a device of 80 GB."""
        if self._device.kind == "cpu":
            return self._sizes.samples_per_prompt
        return next(
            count for count in (16, 8, 4, 2) if count == 2 or self._device.free_bytes() > count * 4 * GIB
        )

    def _step(self, folder: Path, overrides: list[str], plan: RunPlan) -> None:
        metrics = folder / "run/metrics.jsonl"
        command = ["-m", "rl_launch", "train", str(folder / "config.yaml"), *overrides]
        # It is ended before it would write a checkpoint, which takes longer than the steps.
        self._call(
            command, folder, lambda: metrics.exists() and metrics.read_text().count("\n") > TIMED_STEPS
        )
        steps = self._timed_steps(metrics)
        seconds = {key: fmean(step[f"time/{key}"] for step in steps) for key in ("step", "generate")}
        print(
            f"- GRPO step: {seconds['step']:.3g} s, of which {seconds['generate']:.3g} s generate."
            f" The log-prob gap is {steps[-1]['rollout/logprob_gap']:.2g}."
            f" Settings: `{' '.join(overrides) or 'the defaults'}`."
        )
        peak, whose = steps[-1]["memory/peak_bytes"], " for the whole process" * (self._device.kind == "cpu")
        print(
            f"- Peak memory: {peak / GIB:.3g} GiB{whose}, which is {peak / plan.peak_bytes:.2f}x"
            f" the plan's {plan.peak_bytes / GIB:.3g} GiB.",
            flush=True,
        )
        self._beside_trl(folder, plan, seconds["step"])

    def _beside_trl(self, folder: Path, plan: RunPlan, ours: float) -> None:
        """The first model tries each of TRL's ways to generate, and later ones keep the fastest."""
        found = {}
        for number, way in enumerate(self._trl_ways):
            results = folder / f"trl-{number}"
            workload = json.dumps(self._trl_workload(plan, TRL_WAYS[way]))
            try:
                self._call([str(HERE / "peers/trl_grpo.py"), workload, str(results)], folder)
                found[way] = fmean(step["time/step"] for step in self._timed_steps(results / "metrics.jsonl"))
                print(f"- TRL's step with {way}: {found[way]:.3g} s.", flush=True)
            except PartFailed as failure:
                print(f"- TRL's step with {way} gave no figure: {failure}", flush=True)
        if not found:
            raise PartFailed("TRL ran in none of its ways")
        self._trl_ways = [best := min(found, key=found.__getitem__)]
        print(f"- Our step is **{found[best] / ours:.2f}x** as fast as TRL's best.", flush=True)

    def _trl_workload(self, plan: RunPlan, continuous_batching: bool) -> dict[str, Any]:
        config, sizes = plan.config, self._sizes
        length, samples = (
            sizes.prompt_tokens + sizes.response_tokens,
            sizes.prompts * sizes.samples_per_prompt,
        )
        # Room for all samples at once, in blocks of 256. By default it would fill half the memory each step.
        cache = {"num_blocks": samples * (length // 256 + 2), "max_batch_tokens": min(samples * length, 4096)}
        return {
            "model": config.model.path,
            "dtype": config.model.dtype,
            "device": self._device.kind,
            "continuous_batching": cache if continuous_batching else None,
            "data": config.data.train,
            "reward": [config.rewards[0].path, config.rewards[0].function],
            "prompts_per_step": sizes.prompts,
            "samples_per_prompt": sizes.samples_per_prompt,
            "max_new_tokens": sizes.response_tokens,
            "lr": config.trainer.lr,
            "kl_coef": dict(config.algorithm)["kl_coef"],
            "steps": 1 + TIMED_STEPS,
            "micro_batch_samples": config.trainer.micro_batch_tokens // length,
            "seed": 0,
        }

    def _timed_steps(self, metrics: Path) -> list[dict[str, float]]:
        steps = [json.loads(line) for line in metrics.read_text().splitlines()[1 : 1 + TIMED_STEPS]]
        if (lengths := {step["response/tokens_mean"] for step in steps}) != {self._sizes.response_tokens}:
            raise PartFailed(f"responses had {lengths} tokens, and not {self._sizes.response_tokens}")
        return steps

    def _part(self, folder: Path, part: str) -> None:
        print(self._call([str(HERE / "accelerator_parts.py"), str(folder), part], folder), end="", flush=True)

    def _call(
        self, arguments: Sequence[str], folder: Path, is_done: Callable[[], bool] = lambda: False
    ) -> str:
        """Run Python until it ends or `is_done`. Returns its output, and shows DockRL's notices."""
        deadline = min(self._deadline, time.monotonic() + self._part_seconds)
        output, log = folder / "output.txt", folder / "log.txt"
        with output.open("w") as out, log.open("w") as err:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                env=os.environ | OFFLINE,
                stdout=out,
                stderr=err,
                process_group=0,
            )
        try:
            while process.poll() is None and not is_done() and time.monotonic() < deadline:
                time.sleep(0.2)
            status = process.poll()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        said = log.read_text().splitlines()
        if status != 0 and not is_done():
            cause = "it ran out of time" if status is None else f"it ended with status {status}"
            raise PartFailed("\n    ".join([f"{cause}.", *output.read_text().splitlines(), *said[-12:]]))
        for notice in filter(NOTICE.search, said):
            print(f"- Notice: {notice}")
        return output.read_text()

    def _attempt(self, title: str, part: Callable[[], None]) -> None:
        try:
            part()
        except PartFailed as failure:
            self._report(title, str(failure))

    def _report(self, title: str, failure: str) -> None:
        self.failures += 1
        print(f"- {title} FAILED: {failure}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "npu"], default="auto")
    parser.add_argument("--tiny", action="store_true", help="a tiny model and batch, to test the benchmark")
    parser.add_argument("--shape", choices=SHAPES, help="only this model")
    parser.add_argument("--seconds", type=float, default=460, help="the time limit; each part has a fifth")
    arguments = parser.parse_args()
    device, sizes = Device.find(arguments.device), TINY if arguments.tiny else Sizes()
    if device.kind == "cpu" and not arguments.tiny:
        parser.error("without an accelerator, add --tiny")
    name = "CPU" if device.kind == "cpu" else torch.get_device_module(device.kind).get_device_name()
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers", "trl"))
    print(f"# {name}; {versions}\n\nA step has {sizes}.")
    benchmark = Benchmark(device, sizes, arguments.seconds)
    shapes = [shape for shape in SHAPES if (shape == "tiny") == arguments.tiny]
    for shape in [arguments.shape] if arguments.shape else shapes:
        with TemporaryDirectory() as scratch:
            benchmark.run(shape, Path(scratch))
    sys.exit(f"{benchmark.failures} parts failed" if benchmark.failures else 0)


if __name__ == "__main__":
    main()
