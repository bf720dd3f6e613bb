# GRPO for GLM-4.5-Air on 8 nodes of 8 GPUs with 80 GB each.
# This recipe was planned, not run: see docs/planning.md. From this folder, and without the Hub:
#   rl-launch plan glm-4.5-air-grpo.yaml model.path=dimensions/GLM-4.5-Air
model:
  path: zai-org/GLM-4.5-Air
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
  max_new_tokens: 8192
  tensor_parallel: 8
  expert_parallel: 8
  memory_fraction: 0.7
trainer:
  backend: megatron
  tensor_parallel: 4
  pipeline_parallel: 4
  expert_parallel: 16
  recompute: full
  micro_batch_tokens: 10240
  lr: 1.0e-6
cluster:
  device: cuda
  device_memory_gib: 79
  devices_per_node: 8
  host_memory_gib: 1024
  workers: 64
  address: auto
run:
  steps: 100
  prompts_per_step: 128
