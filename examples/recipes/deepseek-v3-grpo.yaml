# GRPO for DeepSeek-V3 on 24 nodes of 16 NPUs with 64 GB each.
# This recipe was planned, not run: see docs/planning.md. From this folder, and without the Hub:
#   rl-launch plan deepseek-v3-grpo.yaml model.path=dimensions/DeepSeek-V3
# The FP8 checkpoint is trained in bfloat16, without its extra layer for multi-token prediction.
model:
  path: deepseek-ai/DeepSeek-V3
  dtype: bfloat16
data:
  train: data/train.parquet  # your own: see docs/data.md
  eval: data/test.parquet
  max_prompt_tokens: 1024
  suffix: Think step by step, and put the final answer in \boxed{}.
rewards:
  - name: math
algorithm:
  name: grpo
  samples_per_prompt: 16
  kl_coef: 0.001
rollout:
  backend: vllm
  max_new_tokens: 2048
  tensor_parallel: 4
  expert_parallel: 128
  max_sequences: 128
  max_batch_tokens: 2048
  memory_fraction: 0.7
trainer:
  backend: megatron
  tensor_parallel: 4
  pipeline_parallel: 12
  expert_parallel: 32
  stage_layers: [6, 6, 5, 5, 5, 5, 5, 5, 5, 5, 5, 4]  # the first three layers have no experts
  recompute: full
  micro_batch_tokens: 4096
  lr: 1.0e-6
cluster:
  device: npu
  device_memory_gib: 61
  devices_per_node: 16
  host_memory_gib: 1536
  workers: 384
  address: auto
run:
  steps: 300
  prompts_per_step: 384
