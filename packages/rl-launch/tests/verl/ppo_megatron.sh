#!/usr/bin/env bash
DEVICE=${DEVICE:-$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)}
actor=actor_rollout_ref.actor

case "$DEVICE" in
    gpu) tp=2 ;;
    npu) tp=4 ;;
    *) echo "no such device: $DEVICE" >&2; exit 1 ;;
esac

LAYOUT=(
    model_engine=megatron
    $actor.megatron.tensor_model_parallel_size=$tp   # attention's
    $actor.megatron.pipeline_model_parallel_size=2
    $actor.megatron.context_parallel_size=2
    "+$actor.megatron.override_transformer_config.recompute_granularity=full"
)
if [ "${EXPERTS:-1}" -gt 1 ]; then
    LAYOUT+=($actor.megatron.expert_model_parallel_size=$EXPERTS)
fi

LEARNING=(
    $actor.use_dynamic_bsz=True
    $actor.ppo_max_token_len_per_gpu=3000
    $actor.optim.lr_decay_style=cosine
    $actor.optim.min_lr=1e-7
    $actor.optim.lr_warmup_steps_ratio=0.05
    algorithm.use_kl_in_reward=True
    critic.model.path=/models/value
    trainer.critic_warmup=5
)

python3 -m verl.trainer.main_ppo "${LAYOUT[@]}" "${LEARNING[@]}" \
    actor_rollout_ref.model.path=/models/policy data.train_files=/data/gsm8k/train.parquet \
    trainer.nnodes=2 trainer.total_training_steps=400 trainer.logger=console "$@"
