from datasets import Dataset
from transformers import EarlyStoppingCallback
from trl import GRPOConfig, GRPOTrainer


def correct(completions, answer, **kwargs):
    return [float(gold in reply[0]["content"]) for reply, gold in zip(completions, answer, strict=True)]


def brief(completions, **kwargs):
    return [-len(reply[0]["content"]) / 100 for reply in completions]


rows = [{"prompt": [{"role": "user", "content": f"{n} + {n} = ?"}], "answer": str(2 * n)} for n in range(200)]
data = Dataset.from_list(rows).train_test_split(16, seed=0)
config = GRPOConfig(
    output_dir="runs/original",
    max_steps=100,
    max_completion_length=16,
    per_device_train_batch_size=64,
    eval_strategy="steps",
    eval_steps=5,
    save_steps=5,
    metric_for_best_model="eval_reward",
    bf16=False,
)
GRPOTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=[correct, brief],
    args=config,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    callbacks=[EarlyStoppingCallback(early_stopping_patience=2)],
).train()
