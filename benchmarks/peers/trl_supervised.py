"""TRL's side of supervised.py, which gives it the workload as JSON. It makes one pass over the rows."""

import json
import math
import sys
from pathlib import Path

from datasets import Dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl_grpo import StepClock  # type: ignore[import-not-found]  # it lies beside this script

from rl_core.device import Device

TRAINERS = {"sft": (SFTTrainer, SFTConfig), "offline_dpo": (DPOTrainer, DPOConfig)}


def main() -> None:
    workload, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
    rows = [json.loads(line) for line in Path(workload["data"]).read_text().splitlines()]
    trainer_class, config_class = TRAINERS[workload["algorithm"]]
    settings = config_class(
        output_dir=str(folder),
        use_cpu=True,
        model_init_kwargs={"dtype": workload["dtype"]},
        bf16=False,  # the weights' own dtype, without autocast
        gradient_checkpointing=False,  # its faster way
        learning_rate=workload["lr"],
        lr_scheduler_type="constant",
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **workload["settings"],
    )
    clock = StepClock(Device())
    trainer = trainer_class(
        workload["model"], args=settings, train_dataset=Dataset.from_list(rows), callbacks=[clock]
    )
    # Only now is it known how many rows packing has left.
    passes = math.ceil(len(trainer.train_dataset) / settings.per_device_train_batch_size)
    trainer.args.gradient_accumulation_steps = math.ceil(passes / workload["steps"])
    trainer.train()
    lines = (
        {"time/step": seconds, "actor/loss": logged["loss"], "tokens_so_far": logged["num_tokens"]}
        for seconds, logged in zip(clock.seconds, trainer.state.log_history, strict=False)
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()
