#!/usr/bin/env bash
# GRPO with a reward of one's own, on one node.
set -euxo pipefail

MODEL=${MODEL:-Qwen/Qwen2.5-1.5B-Instruct}
DATA=${DATA:-$HOME/data/sums}
batch=64

python3 -m verl.trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files=$DATA/train.jsonl \
    data.val_files=$DATA/test.jsonl \
    data.train_batch_size=$batch \
    data.max_prompt_length=200 \
    data.max_response_length=300 \
    custom_reward_function.path=reward.py \
    actor_rollout_ref.model.path="$MODEL" \
    actor_rollout_ref.actor.optim.lr=2e-6 \
    actor_rollout_ref.actor.ppo_mini_batch_size=$((batch / 4)) \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4 \
    actor_rollout_ref.actor.use_kl_loss=True \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.n=6 \
    trainer.logger='["console"]' \
    trainer.n_gpus_per_node=4 \
    trainer.save_freq=20 \
    trainer.test_freq=5 \
    trainer.total_epochs=3 "$@"
