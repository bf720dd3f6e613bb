# In MindSpeed-RL's format. No two sizes are equal, so that a mix-up shows.
defaults:
  - model: [toy]
megatron_training:
  model: toy
  stage: ray_grpo
  tokenizer_name_or_path: /models/toy
  data_path: /data/sums
  train_iters: 50
  global_batch_size: 24
  use_fused_swiglu: true
  use_distributed_optimizer: true
  lr: 7e-4
actor_config:
  lr: 3e-6
  lr_decay_style: constant
  micro_batch_size: 3
  tensor_model_parallel_size: 4
  pipeline_model_parallel_size: 2
  load: /checkpoints/toy-tp4
rl_config:
  n_samples_per_prompt: 5
  mini_batch_size: 12
  max_prompt_length: 100
  verifier_function: [math_17k_acc]
  actor_resource: {num_npus: 16}
generate_config:
  sampling_config: {max_tokens: 200}
