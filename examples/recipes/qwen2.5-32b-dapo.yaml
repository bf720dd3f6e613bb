# DAPO for Qwen2.5-32B, with long responses, on four nodes of 8 GPUs with 80 GB each.
# This recipe was planned, not run: see docs/planning.md. From this folder, and without the Hub:
#   rl-launch plan qwen2.5-32b-dapo.yaml model.path=dimensions/Qwen2.5-32B-Instruct
model:
  path: Qwen/Qwen2.5-32B-Instruct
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
  overlong: {buffer_tokens: 4096}
rollout:
  backend: vllm
  max_new_tokens: 20480
  tensor_parallel: 4
  memory_fraction: 0.8
trainer:
  backend: megatron
  tensor_parallel: 8
  pipeline_parallel: 2
  recompute: full
  micro_batch_tokens: 22528  # one sample of the greatest length
  lr: 1.0e-6
  warmup_steps: 10
  weight_decay: 0.1
cluster:
  device: cuda
  device_memory_gib: 79
  devices_per_node: 8
  host_memory_gib: 1024
  workers: 32
  address: auto
run:
  steps: 400
  prompts_per_step: 512
