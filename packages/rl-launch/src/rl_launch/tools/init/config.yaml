# yaml-language-server: $schema=config.schema.json
#
# GRPO on two-digit arithmetic, small enough for a laptop's CPU.
#   rl-launch check config.yaml               tries the data and the reward, without loading weights
#   rl-launch train config.yaml               trains; the same command resumes
#   rl-launch train config.yaml run.steps=40  overrides a key; this one continues a finished run
# Paths are relative to this file. Only model.path, data.train and rewards are required.

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id, or a Hugging Face folder such as ./model

data:
  train: train.jsonl      # rows of prompt and answer; also Parquet, CSV, or hf://OWNER/NAME
  eval: test.jsonl        # held out, and answered greedily
  max_prompt_tokens: 512  # a longer prompt is dropped and counted
  # system_prompt: Answer with a number.

rewards:                  # a sample's reward is their weighted sum
  - path: reward.py
    function: correct
  # - {name: math, weight: 0.5}  # or a built-in verifier: math, exact, regex, format

algorithm:
  name: grpo              # or dapo, ppo, rloo, reinforce_pp, dr_grpo, gspo, cispo, dpo
  samples_per_prompt: 8   # the model learns from the differences among a prompt's responses
  # kl_coef: 0.01         # keeps the model near its start, at the cost of a second model

rollout:
  backend: transformers   # or vllm, with rl-vllm installed
  max_new_tokens: 32      # a longer response is cut off: raise it for harder tasks
  temperature: 1.0

trainer:
  backend: transformers   # or megatron, with rl-megatron installed
  lr: 1.0e-5              # 1.0e-6 is usual for billions of parameters
  micro_batch_tokens: 1024  # lower it if memory runs out; the gradient stays the same

cluster:
  workers: 1              # one for each device; more need rl-launch's extra `ray`
  device: auto            # or cpu, cuda, npu

run:
  dir: runs/first         # metrics, samples and checkpoints, and the trained model in model/
  steps: 20
  prompts_per_step: 8
  eval_every: 10
  save_every: 10
