# GRPO on two-digit arithmetic. It runs on a laptop's CPU in a few minutes:
#   rl-launch train examples/quickstart.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: arithmetic/train.jsonl
  eval: arithmetic/test.jsonl
rewards:
  - name: math
algorithm:
  name: grpo
  samples_per_prompt: 8
rollout:
  max_new_tokens: 32
trainer:
  lr: 1.0e-5
  micro_batch_tokens: 1024
run:
  steps: 20
  prompts_per_step: 8
