# Format 1, as it was first written. Never make these files again: every later version must resume them.
# transformers/ (two FSDP workers) and megatron/ (two pipeline stages) stopped after step 2.
# expected/ is the same run on one worker, left alone. Greedy sampling keeps it free of any random generator.
model: {path: ./model, dtype: float32}
data: {train: train.jsonl, max_prompt_tokens: 32}
rewards: [{path: rewards.py, function: varied}]
algorithm: {name: ppo, samples_per_prompt: 1, kl_coef: 0.1, kl_target: 0.01, kl_horizon_samples: 10}
rollout: {top_k: 1, max_new_tokens: 9, max_splits: 3, stop_ids: [7, 12, 16, 19, 21, 30, 36, 52, 53, 59, 61, 64, 66, 67, 76, 87]}
trainer: {lr: 1.0e-2, eps: 1.0e-3, warmup_steps: 3}
cluster: {device: cpu, timeout_seconds: 240}
run: {steps: 5, prompts_per_step: 2, save_every: 2, keep_checkpoints: 3}
