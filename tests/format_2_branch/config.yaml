model: {path: ./model, dtype: float32, lora: {rank: 2, alpha: 4}}
data: {train: train.jsonl, eval: test.jsonl, max_prompt_tokens: 32}
rewards: [{path: rewards.py, function: varied}]
algorithm: {name: reinforce_pp, samples_per_prompt: 1, kl_coef: 0.1}
rollout: {top_k: 1, max_new_tokens: 9}
trainer: {lr: 1.0e-2, eps: 1.0e-3}
cluster: {device: cpu}
callbacks: [{name: early_stopping, kwargs: {patience: 2, min_delta: 100}}]
run: {dir: sweep, start_from: sft, steps: 6, prompts_per_step: 4, eval_every: 1, save_every: 0}
