"""TRL's side of benchmarks/grpo_step.py. It runs in TRL's environment, and is given the workload as JSON."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rl_core.rewards import math_reward


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)


def math(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    return [math_reward(turns[0]["content"], gold) for turns, gold in zip(completions, answer, strict=True)]


def main() -> None:
    workload, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
    rows = map(json.loads, Path(workload["data"]).read_text().splitlines())
    data = Dataset.from_list(
        [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    )
    samples = workload["prompts_per_step"] * workload["samples_per_prompt"]
    settings = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        model_init_kwargs={"dtype": workload["dtype"]},
        bf16=False,  # the weights' own dtype, without autocast
        gradient_checkpointing=False,
        per_device_train_batch_size=workload["micro_batch_samples"],
        gradient_accumulation_steps=samples // workload["micro_batch_samples"],
        num_generations=workload["samples_per_prompt"],
        max_completion_length=workload["max_new_tokens"],
        learning_rate=workload["lr"],
        lr_scheduler_type="constant",
        beta=0.0,
        max_steps=workload["steps"],
        shuffle_dataset=False,
        seed=workload["seed"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    clock = StepClock()
    trainer = GRPOTrainer(workload["model"], math, settings, data, callbacks=[clock])
    trainer.train()
    lines = (
        {"time/step": seconds, "response/tokens_mean": logged["completions/mean_length"]}
        for seconds, logged in zip(clock.seconds, trainer.state.log_history, strict=False)
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()
