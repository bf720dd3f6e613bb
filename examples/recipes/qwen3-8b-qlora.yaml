# GRPO with QLoRA for Qwen3-8B on one GPU with 24 GB. It needs bitsandbytes.
# This recipe was planned, not run: see docs/planning.md. From this folder, and without the Hub:
#   rl-launch plan qwen3-8b-qlora.yaml model.path=dimensions/Qwen3-8B
model:
  path: Qwen/Qwen3-8B
  dtype: bfloat16
  lora: {rank: 32, alpha: 32}
  quantization: nf4
data:
  train: data/train.parquet  # your own: see docs/data.md
  eval: data/test.parquet
  max_prompt_tokens: 1024
  suffix: Think step by step, and put the final answer in \boxed{}.
rewards:
  - name: math
algorithm:
  name: grpo
  samples_per_prompt: 8
  kl_coef: 0.001  # the reference is the same weights with the adapter off
rollout:
  max_new_tokens: 2048
trainer:
  micro_batch_tokens: 8192
  recompute: full
  lr: 1.0e-5
cluster:
  device: cuda
  device_memory_gib: 22
  devices_per_node: 1
  host_memory_gib: 32
run:
  steps: 200
  prompts_per_step: 8
