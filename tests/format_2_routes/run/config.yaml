model:
  path: ../model
  revision: null
  dtype: float32
  lora:
    rank: 1
    alpha: 32.0
    rslora: false
    targets:
    - q_proj
    - gate
    exclude: null
    dropout: null
    path: null
  quantization: null
  overrides: {}
  imports: []
  trust_remote_code: false
  media: null
  processor: {}
  freeze: null
  description: null
  reuse_embeddings: null
data:
  train: ../train.jsonl
  eval: null
  encoding: null
  prompt_key: null
  prompt_template: null
  answer_key: null
  completion_key: null
  text_as_messages: false
  max_tokens: 2048
  too_long: drop
  max_prompt_tokens: 2048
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
  path: ../tools.py
  function: variety
  weight: 1.0
  on_failure: null
  sources: null
  max_concurrent_calls: null
  timeout_seconds: null
  timeout_is_error: false
  label: variety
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
  name: grpo
  samples_per_prompt: 2
  prompts_per_update: null
  epochs: 1
  shuffle: false
  filter: null
  overlong: null
  advantage: group
  gamma: 1.0
  gae_lambda: 0.95
  whiten: false
  loss: clipped
  average: token
  clip_low: 0.2
  clip_high: 0.2
  dpo_beta: 0.1
  entropy_coef: 0.0
  kl_coef: 0.0
  kl_estimator: k3
  kl_in: loss
  kl_target: null
  kl_horizon_samples: 10000
  correction: auto
  max_weight: 2.0
rollout:
  backend: transformers
  max_new_tokens: 512
  temperature: 0.7
  top_k: null
  top_p: 1.0
  min_p: 0.0
  stop: []
  stop_ids: []
  max_splits: 1
  split: cap
  wait_for_oldest: true
  asynchronous: true
  max_staleness: 2
  run_ahead: null
  routing_replay: auto
  cache_tokens: null
  decoding: auto
agent:
  tools:
  - path: ../tools.py
    function: double
    name: null
    sandbox: null
    command: null
    env: {}
    url: null
    headers: {}
    only: null
    timeout_seconds: null
  environment: null
  program: null
  max_turns: 3
  tool_format: auto
  timeout_seconds: 30.0
  startup_timeout_seconds: 300.0
  max_concurrent_calls: 64
  max_result_characters: 8000
  on_failure: null
  patience_seconds: 1.0
trainer:
  backend: transformers
  lr: 0.001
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
  timeout_seconds: 240.0
  max_restarts: 3
  resource_wait_seconds: 0.0
  claim_prompts: {}
  broadcast_bytes: 10000000
  bucket_bytes: 268435456
run:
  dir: .
  steps: 3
  epochs: null
  prompts_per_step: 2
  seed: 0
  save_every: 1
  eval_every: 10
  keep_checkpoints: 1
  start_from: null
  save_rollouts: false
  replay: null
  schedule: null
callbacks: []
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
  dir: .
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
    model: 6f69466f85116eee9d3b74326e9af4cc
    tokenizer: 6a659139b2619f033685e3590612a4fc
    data.train: 0457a966233046bb494d74e356987d62
    data.chat_template: 1098172f936359f40bbfe91ce468bbbb
    the files of model: 32bf2b0400a2f9b8c0122da3cead187e
    the files of data.train: 1f2df39b764cd5df174bb5146fa04bf3
    the code of rewards.0: 30ca4f56c981829d8015f747bbdf1c8b51054b0bb00af1a89a6d552f631d3ec1
    the code of agent.tools.0: 30ca4f56c981829d8015f747bbdf1c8b51054b0bb00af1a89a6d552f631d3ec1
    the code of model.imports: e3b0c44298fc1c149afbf4c8996fb924
  changes: []
