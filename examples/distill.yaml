# On-policy distillation of SmolLM2-360M into SmolLM2-135M, without rewards. It runs on a laptop's CPU:
#   rl-launch train examples/distill.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  model:
    path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: arithmetic/train.jsonl
  eval: arithmetic/solved-test.jsonl
  suffix: " Answer with the number only."
algorithm:
  name: distill
  samples_per_prompt: 4
rollout:
  max_new_tokens: 16
  temperature: 0.6
run:
  steps: 10
  prompts_per_step: 8
  eval_every: 5
