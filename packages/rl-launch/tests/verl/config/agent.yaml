hydra:
  searchpath: [file://verl/trainer/config]
defaults:
  - ppo_trainer
  - _self_

data:
  train_files: ${oc.env:DATA,/data}/train.parquet
  max_response_length: 900
algorithm:
  adv_estimator: grpo
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-4B
  actor:
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: ${data.max_prompt_length}
  rollout:
    name: sglang
    n: 2
    multi_turn:
      enable: true
      max_assistant_turns: 6
      max_user_turns: 3
