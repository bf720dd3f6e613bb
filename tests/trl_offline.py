"""TRL's side of test_offline_beside_trl.py: `python trl_offline.py FOLDER`. It imports nothing of DockRL's.

Each case in FOLDER/cases.json takes one step on all of its rows. Its loss, metrics and gradient are saved.
"""

import copy
import json
import sys
from pathlib import Path

import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback


class SaveGradient(TrainerCallback):
    def __init__(self, path):
        self.path = path

    def on_pre_optimizer_step(self, args, state, control, model, **others):
        """Saved as a model's weights, so that the experts get the names that they have in files."""
        holder = copy.deepcopy(model)
        for held, weight in zip(holder.parameters(), model.parameters(), strict=True):
            held.data = weight.grad
        holder.save_pretrained(self.path.with_suffix(""))
        (self.path.with_suffix("") / "model.safetensors").rename(self.path)


def step(folder, name, rows, settings, template, model):
    tokenizer = AutoTokenizer.from_pretrained(folder / model)
    tokenizer.chat_template = template
    common = {"output_dir": str(folder / "trl"), "use_cpu": True, "bf16": False, "report_to": "none"}
    common |= {"max_steps": 1, "max_grad_norm": 0.0, "save_strategy": "no", "logging_steps": 1}
    settings = {**common, "per_device_train_batch_size": len(rows), **settings}
    given = {
        "model": AutoModelForCausalLM.from_pretrained(folder / model),
        "processing_class": tokenizer,
        "train_dataset": Dataset.from_list(rows),
        "callbacks": [SaveGradient(folder / f"{name}.safetensors")],
    }
    if "chosen" in rows[0]:
        reference = AutoModelForCausalLM.from_pretrained(folder / "reference")
        trainer = trl.DPOTrainer(args=trl.DPOConfig(**settings), ref_model=reference, **given)
    else:
        trainer = trl.SFTTrainer(args=trl.SFTConfig(**settings), **given)
    loss = trainer.train().training_loss
    (folder / f"{name}.json").write_text(json.dumps({**trainer.state.log_history[0], "loss": loss}))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        step(folder, name, **case)
