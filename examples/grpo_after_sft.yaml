# GRPO on the model that sft.yaml has trained:
#   rl-launch train examples/sft.yaml && rl-launch train examples/grpo_after_sft.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: arithmetic/train.jsonl
  eval: arithmetic/solved-test.jsonl
rewards:
  - name: math
algorithm:
  name: grpo
rollout:
  max_new_tokens: 32
trainer:
  lr: 3.0e-6
run:
  start_from: ../runs/sft
  steps: 20
  prompts_per_step: 8
