"""TRL's side of benchmarks/trl_gradients.py. It imports nothing of DockRL's.

    python trl_gradient.py FOLDER

`GRPOTrainer.train` takes two steps on the samples in FOLDER/task.json. Between them, the weights that it
sampled with (FOLDER/old) are replaced by FOLDER/new, so the second gradient is off-policy. That one is saved.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from transformers import TrainerCallback


class SecondGradient(TrainerCallback):
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        given["model"].load_state_dict(load_file(self._folder / "new" / "model.safetensors"))

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if state.global_step == 1:
            gradients = {name: weight.grad for name, weight in given["model"].named_parameters()}
            save_file(gradients, self._folder / f"{self._name}.safetensors")


def train(folder: Path, task: dict[str, Any], name: str) -> None:
    trl, settings, samples = import_module("trl"), dict(task["cases"][name]), len(task["rewards"])

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        return {"prompt_ids": task["prompts"], "completion_ids": task["responses"], "logprobs": None}

    def reward(**_: Any) -> Any:
        return task["rewards"]

    rewards = [reward]
    if buffer := settings.pop("soft_punish_cache", None):
        rewards.append(import_module("trl.rewards").get_soft_overlong_punishment(task["max_tokens"], buffer))
    config = trl.GRPOConfig(
        output_dir=str(folder / "run"),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        num_generations=task["group_size"],
        max_completion_length=task["max_tokens"],
        temperature=task["temperature"],
        per_device_train_batch_size=samples // 2,
        gradient_accumulation_steps=2,
        num_iterations=2,
        max_steps=2,
        learning_rate=0.0,
        max_grad_norm=0.0,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    trl.GRPOTrainer(
        model=str(folder / "old"),
        args=config,
        reward_funcs=rewards,
        rollout_func=rollout,
        train_dataset=import_module("datasets").Dataset.from_dict({"prompt": ["unused"] * samples}),
        callbacks=[SecondGradient(folder, name)],
    ).train()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    task = json.loads((folder / "task.json").read_text())
    for name in task["cases"]:
        train(folder, task, name)
