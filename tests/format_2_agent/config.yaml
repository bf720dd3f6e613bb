agent:
  environment:
    class: Doubter
    path: tools.py
  max_turns: 8
  patience_seconds: 60
  tools:
  - function: double
    path: tools.py
algorithm:
  samples_per_prompt: 4
cluster:
  device: cpu
  timeout_seconds: 240
data:
  max_prompt_tokens: 2048
  train: train.jsonl
model:
  dtype: float32
  path: ./model
rewards:
- function: variety
  path: tools.py
rollout:
  max_new_tokens: 300
  max_splits: 60
  temperature: 0.7
run:
  dir: run
  keep_checkpoints: 3
  prompts_per_step: 1
  save_every: 1
  steps: 3
trainer:
  eps: 0.001
  lr: 0.001
