# GRPO for Mistral-7B-Instruct-v0.3 on 8 GPUs with 80 GB each.
# This recipe was planned, not run: see docs/planning.md. From this folder, and without the Hub:
#   rl-launch plan mistral-7b-grpo.yaml model.path=dimensions/Mistral-7B-Instruct-v0.3
model:
  path: mistralai/Mistral-7B-Instruct-v0.3
  dtype: bfloat16
data:
  train: data/train.parquet  # your own: see docs/data.md
  eval: data/test.parquet
  max_prompt_tokens: 2048
  suffix: Think step by step, and put the final answer in \boxed{}.
rewards:
  - name: math
algorithm:
  name: grpo
  samples_per_prompt: 8
  prompts_per_update: 32
rollout:
  backend: vllm
  max_new_tokens: 4096
  memory_fraction: 0.7
trainer:
  backend: megatron
  tensor_parallel: 2
  micro_batch_tokens: 6144
  lr: 1.0e-6
cluster:
  device: cuda
  device_memory_gib: 79
  devices_per_node: 8
  host_memory_gib: 1024
  workers: 8
run:
  steps: 100
  prompts_per_step: 128
