# GRPO for Qwen3.5-35B-A3B on 2 nodes of 8 GPUs with 80 GB each. The tower is frozen. It needs rl-multimodal.
# This recipe was planned, not run: see docs/planning.md. From this folder, and without the Hub:
#   rl-launch plan qwen3.5-35b-a3b-grpo.yaml model.path=dimensions/Qwen3.5-35B-A3B
model:
  path: Qwen/Qwen3.5-35B-A3B
  dtype: bfloat16
  media: true
data:
  train: data/train.parquet  # your own: see docs/data.md
  eval: data/test.parquet
  max_prompt_tokens: 2048
  media: {max_pixels: 1310720}  # 1,280 tokens an image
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
  tensor_parallel: 4
  expert_parallel: 4
  memory_fraction: 0.7
trainer:
  backend: megatron
  tensor_parallel: 2
  pipeline_parallel: 2
  expert_parallel: 8
  recompute: full
  micro_batch_tokens: 6144
  lr: 1.0e-6
cluster:
  device: cuda
  device_memory_gib: 79
  devices_per_node: 8
  host_memory_gib: 1024
  workers: 16
  address: auto
run:
  steps: 100
  prompts_per_step: 128
