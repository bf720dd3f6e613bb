# DAPO for Qwen3-30B-A3B on two nodes of 8 GPUs with 80 GB each.
# This recipe was planned, not run: see docs/planning.md. From this folder, and without the Hub:
#   rl-launch plan qwen3-30b-a3b-dapo.yaml model.path=dimensions/Qwen3-30B-A3B
model:
  path: Qwen/Qwen3-30B-A3B
  dtype: bfloat16
data:
  train: data/train.parquet  # your own: see docs/data.md
  eval: data/test.parquet
  max_prompt_tokens: 2048
  suffix: Think step by step, and put the final answer in \boxed{}.
rewards:
  - name: math
algorithm:
  name: dapo
  samples_per_prompt: 16
  prompts_per_update: 32
  filter: {metric: math}
  overlong: {buffer_tokens: 2048}
rollout:
  backend: vllm
  max_new_tokens: 8192
  tensor_parallel: 4
  expert_parallel: 4
  memory_fraction: 0.7
trainer:
  backend: megatron
  tensor_parallel: 4
  pipeline_parallel: 2
  expert_parallel: 8
  recompute: full
  micro_batch_tokens: 10240
  lr: 1.0e-6
cluster:
  device: cuda
  device_memory_gib: 79
  devices_per_node: 8
  host_memory_gib: 1024
  workers: 16
  address: auto
run:
  steps: 300
  prompts_per_step: 128
