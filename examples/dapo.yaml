# DAPO on the quick start's task: groups that are all right or all wrong are replaced by others.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: arithmetic/train.jsonl
  eval: arithmetic/test.jsonl
rewards:
  - name: math
algorithm:
  name: dapo
  samples_per_prompt: 8
  prompts_per_update: 4  # the clips act from a step's second update
  filter: {prompts_per_round: 4}
  overlong: {buffer_tokens: 8, penalty: 0.5}
rollout:
  max_new_tokens: 32
  max_staleness: 1  # surplus groups wait for the next step
trainer:
  lr: 1.0e-5
  micro_batch_tokens: 1024
run:
  steps: 10
  prompts_per_step: 8
  eval_every: 5
