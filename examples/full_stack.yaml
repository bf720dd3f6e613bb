# The quick start on the whole stack: Ray places two workers, on which Megatron-core trains as a pipeline of
# two stages and vLLM generates as two replicas. It needs rl-megatron and rl-vllm, and runs on a CPU too:
#   hatch run full:rl-launch train examples/full_stack.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: arithmetic/train.jsonl
  eval: arithmetic/test.jsonl
  max_prompt_tokens: 64
rewards:
  - name: math
algorithm:
  name: grpo
  samples_per_prompt: 8
rollout:
  backend: vllm
  max_new_tokens: 32
trainer:
  backend: megatron
  pipeline_parallel: 2
  micro_batch_tokens: 256  # several micro-batches keep both stages busy
  lr: 1.0e-5
cluster:
  workers: 2
run:
  steps: 10
  prompts_per_step: 8
  eval_every: 5
