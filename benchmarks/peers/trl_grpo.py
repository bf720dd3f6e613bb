"""TRL's side of beside_trl.py, episodes.py and accelerator.py, which give it the workload as JSON."""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image, List
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rl_core.device import Device
from rl_core.rewards import math_reward

METRICS = {
    "completions/mean_length": "response/tokens_mean",
    "frac_reward_zero_std": "reward/uniform_group_share",
    "reward": "reward/mean",
    "tools/call_frequency": "agent/calls_mean",
}


class StepClock(TrainerCallback):
    def __init__(self, device: Device) -> None:
        self._device = device
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._device.synchronize()
        self.seconds.append(time.perf_counter() - self._start)


def read_rows(path: Path) -> Any:
    """TRL puts a row's images in front of its text."""
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    for row in rows:
        row["prompt"] = [{"role": "user", "content": row["prompt"].replace("<image>", "")}]
        if "images" in row:
            row["images"] = [str(path.parent / name) for name in row["images"]]
    data = Dataset.from_list(rows)
    return data.cast_column("images", List(Image())) if "images" in rows[0] else data


def with_frozen_tower(workload: dict[str, Any]) -> tuple[Any, Any]:
    model = AutoModelForImageTextToText.from_pretrained(workload["model"], dtype=workload["dtype"])
    model.model.vision_model.requires_grad_(False)
    return model, AutoProcessor.from_pretrained(
        workload["model"], padding_side="left", **workload["processor"]
    )


def main() -> None:
    workload, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
    data, (path, function) = read_rows(Path(workload["data"])), workload["reward"]
    score: Any = runpy.run_path(path)[function] if path else math_reward
    model, processor = (
        with_frozen_tower(workload) if "images" in data.column_names else (workload["model"], None)
    )

    def reward(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
        return [score(turns[0]["content"], gold) for turns, gold in zip(completions, answer, strict=True)]

    tools = [runpy.run_path(file)[name] for file, name in workload.get("tools", ())]

    def episode_reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
        turns = [sum(message["role"] == "assistant" for message in episode) for episode in completions]
        turns_means.append(sum(turns) / len(turns))
        return list(map(score, completions))

    turns_means: list[float] = []
    # As on our side. It builds a plan for each new length, and so for each token of the first step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    samples = workload["prompts_per_step"] * workload["samples_per_prompt"]
    settings = GRPOConfig(
        output_dir=str(folder),
        use_cpu=workload["device"] == "cpu",
        use_transformers_continuous_batching=workload["continuous_batching"] is not None,
        transformers_continuous_batching_config=workload["continuous_batching"],
        model_init_kwargs=None if processor else {"dtype": workload["dtype"]},
        bf16=False,  # the weights' own dtype, without autocast
        gradient_checkpointing=False,  # its faster way
        per_device_train_batch_size=workload["micro_batch_samples"],
        gradient_accumulation_steps=samples // workload["micro_batch_samples"],
        num_generations=workload["samples_per_prompt"],
        max_completion_length=workload["max_new_tokens"],
        max_tool_calling_iterations=workload["max_turns"] - 1 if tools else None,
        learning_rate=workload["lr"],
        lr_scheduler_type="constant",
        beta=workload["kl_coef"],
        max_steps=workload["steps"],
        shuffle_dataset=False,
        seed=workload["seed"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    clock = StepClock(Device.find(workload["device"]))
    adapter = None
    if lora := workload.get("lora"):
        from peft import LoraConfig

        adapter = LoraConfig(
            r=lora["rank"], lora_alpha=lora["alpha"], target_modules=lora["targets"], task_type="CAUSAL_LM"
        )
    trainer = GRPOTrainer(
        model,
        episode_reward if tools else reward,
        settings,
        data,
        processing_class=processor,
        callbacks=[clock],
        peft_config=adapter,
        tools=tools or None,
    )
    if adapter:  # its faster way: PEFT keeps an adapter in float32, and casts every layer's input to that
        trainer.model.to(getattr(torch, workload["dtype"]))
    trainer.train()
    lines = [
        {"time/step": seconds}
        | {ours: logged[theirs] for theirs, ours in METRICS.items() if theirs in logged}
        for seconds, logged in zip(clock.seconds, trainer.state.log_history, strict=False)
    ]
    for line, turns in zip(lines, turns_means, strict=False):
        line["agent/turns_mean"] = turns
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()
