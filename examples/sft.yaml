# Supervised fine-tuning on 160 solved sums, before grpo_after_sft.yaml. It runs on a laptop's CPU:
#   rl-launch train examples/sft.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: arithmetic/solved-train.jsonl
  eval: arithmetic/solved-test.jsonl
  text_as_messages: true  # write each prompt and completion with the chat template
rewards:  # only so that the evaluation also generates, and reports accuracy
  - name: math
algorithm:
  name: sft
rollout:
  max_new_tokens: 32
run:
  dir: ../runs/sft
  epochs: 1
  prompts_per_step: 16
  eval_every: 5
