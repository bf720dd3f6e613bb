# PPO on the quick start's task. The critic is a second copy of the model, with a value head.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: arithmetic/train.jsonl
  eval: arithmetic/test.jsonl
rewards:
  - name: math
algorithm:
  name: ppo
  samples_per_prompt: 4
  gae_lambda: 1.0
  kl_coef: 0.001
rollout:
  max_new_tokens: 32
trainer:
  lr: 1.0e-5
  micro_batch_tokens: 1024
critic:
  trainer: {lr: 2.0e-5}
  warmup_steps: 1
run:
  steps: 12
  prompts_per_step: 16
  eval_every: 6
  save_every: 0
