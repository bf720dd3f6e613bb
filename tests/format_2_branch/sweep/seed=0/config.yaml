model:
  path: /project/model
  revision: null
  dtype: float32
  lora:
    rank: 2
    alpha: 4.0
    rslora: false
    targets: all-linear
    exclude: null
    dropout: null
    path: ./start/adapter
  quantization: null
  overrides: {}
  imports: []
  trust_remote_code: false
  processor: {}
  freeze: null
  description: null
  reuse_embeddings: null
data:
  train: /project/train.jsonl
  eval: /project/test.jsonl
  encoding: null
  prompt_key: null
  prompt_template: null
  answer_key: null
  completion_key: null
  text_as_messages: false
  max_tokens: 2048
  too_long: drop
  max_prompt_tokens: 32
  system_prompt: null
  suffix: null
  chat_template: auto
  chat_template_file: null
  chat_template_kwargs: {}
  ignore_columns: []
  template_date: null
  shuffle: true
  skip_solved: null
  bad_rows: stop
  doubtful_cells: stop
  max_eval_prompts: null
  media:
    min_pixels: null
    max_pixels: null
    max_frame_pixels: 200704
    limit_pixels: 80000000
    limit_row_pixels: 500000000
    limit_bytes: 1073741824
    frames_per_second: 2.0
    max_frames: 32
    max_images: null
    max_videos: null
    max_audios: null
    allow_urls: false
    thumbnails_per_step: 64
rewards:
- name: null
  path: /project/rewards.py
  function: varied
  weight: 1.0
  on_failure: null
  sources: null
  max_concurrent_calls: null
  timeout_seconds: null
  timeout_is_error: false
  label: varied
  pattern: null
  style: null
  tests_key: null
  partial_credit: false
  sandbox: null
  url: null
  model: null
  api_key_env: null
  rubric: null
  rubric_file: null
  mode: null
  scale: null
  max_retries: null
  request: {}
  kwargs: {}
scoring:
  processes: 1
  timeout_seconds: 10.0
  startup_timeout_seconds: 300.0
  max_failure_share: 0.25
algorithm:
  name: reinforce_pp
  samples_per_prompt: 1
  prompts_per_update: null
  epochs: 1
  shuffle: false
  filter: null
  overlong: null
  advantage: return
  gamma: 1.0
  gae_lambda: 0.95
  whiten: true
  loss: clipped
  average: token
  clip_low: 0.2
  clip_high: 0.2
  dpo_beta: 0.1
  entropy_coef: 0.0
  kl_coef: 0.1
  kl_estimator: k1
  kl_in: reward
  kl_target: null
  kl_horizon_samples: 10000
  correction: auto
  max_weight: 2.0
rollout:
  backend: transformers
  max_new_tokens: 9
  temperature: 1.0
  top_k: 1
  top_p: 1.0
  min_p: 0.0
  stop: []
  stop_ids: []
  max_splits: 1
  split: cap
  wait_for_oldest: true
  max_staleness: null
  run_ahead: null
  cache_tokens: null
  decoding: auto
agent: null
trainer:
  backend: transformers
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.001
  weight_decay: 0.0
  max_grad_norm: 1.0
  warmup_steps: 0
  decay: none
  decay_steps: null
  min_lr: 0.0
  micro_batch_tokens: 2048
  forward_batch_tokens: null
  recompute: none
  optimizer_on_host: false
reference: null
critic: null
reward_model: null
teacher: null
encoder: null
cluster:
  workers: 1
  address: null
  device: cpu
  deterministic: false
  device_memory_gib: null
  devices_per_node: null
  host_memory_gib: null
  placement: {}
  offload:
    parameters: null
    gradients: null
    optimizer: null
    rollout: null
  env: {}
  threads: null
  timeout_seconds: 3600.0
  max_restarts: 3
  resource_wait_seconds: 0.0
  claim_prompts: {}
  broadcast_bytes: 10000000
  bucket_bytes: 268435456
run:
  dir: /project/sweep/seed=0
  steps: 6
  epochs: null
  prompts_per_step: 4
  seed: 0
  save_every: 0
  eval_every: 1
  keep_checkpoints: 2
  start_from: /project/sft
  save_rollouts: false
  replay: null
callbacks:
- name: early_stopping
  path: null
  class: null
  kwargs:
    patience: 2
    min_delta: 100
tracking:
  trackers: []
  project: dockrl
  name: null
  team: null
  offline: false
  timeout_seconds: 120.0
profile:
  timeline: false
  trace: null
  ranges: false
  peak_tflops: null
probe: null
provenance:
  dir: /project/sweep/seed=0
  versions:
    rl-core: 0.1.0
    rl-launch: 0.1.0
    rl-megatron: 0.1.0
    rl-multimodal: 0.1.0
    rl-vllm: 0.1.0
    torch: 2.13.0
    transformers: 5.27.1
    megatron-core: 0.16.1
    vllm: 0.30.0
    ray: 2.61.0
  fingerprints:
    model: e61fa8b258e7a85d7934eb672e900df9
    reference.model: e61fa8b258e7a85d7934eb672e900df9
    model.lora: c2e639b0f3da7d5cc2624eef48097e0f
    reference.model.lora: c2e639b0f3da7d5cc2624eef48097e0f
    tokenizer: 8ebaf0828c653a768a8f75eaec9f3599
    data.train: d4d0a911234e7309652a3713609a2116
    data.eval: 20f7009d02680b968c65fabe542fda03
    data.chat_template: a016c033f727e74925426695a0d9dfd9
    the files of model: d0dee7e4c20cde46455bae347bc3fac2
    the files of reference.model: d0dee7e4c20cde46455bae347bc3fac2
    the files of data.train: f110bedbbf06a65a8a37a44554dec8a1
    the files of data.eval: 643fb097db736fa3b515f78400b871d5
    the code of rewards.0: 7eee271a72f4fc895b89c936cd9bfb70e706eead531b246f546f051c9b1c6673
    the code of model.imports: e3b0c44298fc1c149afbf4c8996fb924
  changes: []
