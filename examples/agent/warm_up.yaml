# Teaches SmolLM2 the form of a tool call, on 32 solved problems. It comes before grpo.yaml, which has the commands.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/warm-up.jsonl
  chat_template_file: tools.jinja  # the model's own template has no tools
algorithm:
  name: sft
trainer:
  lr: 1.0e-4
run:
  dir: ../../runs/agent-warm-up
  epochs: 1
  prompts_per_step: 4
