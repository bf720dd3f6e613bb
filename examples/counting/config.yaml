# GRPO on a vision-language model, which learns to count shapes. It needs rl-multimodal, and runs on a CPU:
#   python examples/counting/draw.py && rl-launch train examples/counting/config.yaml
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor:
    do_image_splitting: false   # 64 tokens for a picture
    size: {longest_edge: 512}   # as drawn; by default it would be enlarged, and shrunk again
data:
  train: data/train.jsonl
  eval: data/test.jsonl
rewards:
  - {path: reward.py, function: digit}
algorithm:
  name: grpo
  samples_per_prompt: 8
rollout:
  max_new_tokens: 8
trainer:
  lr: 1.0e-5
  decay: linear   # accuracy swings between evaluations, so the last steps are small
run:
  dir: ../../runs/counting
  steps: 40
  prompts_per_step: 8
