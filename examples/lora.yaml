# The quick start with a LoRA adapter, at ten times its learning rate:
#   rl-launch train examples/lora.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 32, alpha: 32, targets: all-linear}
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
  lr: 1.0e-4
  micro_batch_tokens: 1024
run:
  steps: 20
  prompts_per_step: 8
