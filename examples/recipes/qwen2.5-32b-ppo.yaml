# PPO for Qwen2.5-32B on two nodes of 16 NPUs with 64 GB each. All four roles take turns on them.
# This recipe was planned, not run: see docs/planning.md. From this folder, and without the Hub:
#   rl-launch plan qwen2.5-32b-ppo.yaml model.path=dimensions/Qwen2.5-32B-Instruct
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
  name: ppo
  samples_per_prompt: 1
  prompts_per_update: 128
  kl_coef: 0.001
rollout:
  backend: vllm
  max_new_tokens: 2048
  tensor_parallel: 4
  memory_fraction: 0.7
trainer:
  backend: megatron
  tensor_parallel: 8
  pipeline_parallel: 2
  micro_batch_tokens: 4096
  lr: 1.0e-6
critic:
  warmup_steps: 10
  trainer: {lr: 1.0e-5}
cluster:
  device: npu
  device_memory_gib: 61
  devices_per_node: 16
  host_memory_gib: 1536
  workers: 32
  address: auto
run:
  steps: 300
  prompts_per_step: 512
