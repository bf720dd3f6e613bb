# GRPO on Countdown: reach a target with given numbers. The rows have only the columns nums and target.
#   python examples/countdown/make_data.py && rl-launch train examples/countdown/config.yaml
# The task needs a model of this size, and so an accelerator. It has been run only on a tiny test model.
model: {path: Qwen/Qwen2.5-3B-Instruct}
data:
  train: data/train.jsonl
  eval: data/test.jsonl
  prompt_template: Make {target} from {nums} with + - * / and brackets, using each number once. Think step
    by step, and end with the expression alone, as in <answer>(1 + 2) * 3</answer>.
rewards: [{path: reward.py, function: countdown}]
rollout: {stop: "</answer>", max_new_tokens: 512}
run: {dir: ../../runs/countdown, steps: 200, prompts_per_step: 32}
