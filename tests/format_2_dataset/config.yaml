model: {path: ./model, dtype: float32}
data: {train: pairs.jsonl, max_tokens: 32}
algorithm: {name: offline_dpo}
trainer: {lr: 1.0e-2, eps: 1.0e-3}
cluster: {device: cpu}
run: {dir: run, steps: 2, prompts_per_step: 2}
