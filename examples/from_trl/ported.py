from datasets import Dataset

from rl_launch import EarlyStopping, train


def correct(completions, answer, **kwargs):
    return [float(gold in reply[0]["content"]) for reply, gold in zip(completions, answer, strict=True)]


def brief(completions, **kwargs):
    return [-len(reply[0]["content"]) / 100 for reply in completions]


rows = [{"prompt": [{"role": "user", "content": f"{n} + {n} = ?"}], "answer": str(2 * n)} for n in range(200)]
data = Dataset.from_list(rows).train_test_split(16, seed=0)
config = {"model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "rewards": [correct, brief]}
config |= {"rollout": {"max_new_tokens": 16}, "run": {"dir": "runs/ported", "steps": 100, "eval_every": 5}}
train(config, train_dataset=data["train"], eval_dataset=data["test"], callbacks=[EarlyStopping(patience=2)])
