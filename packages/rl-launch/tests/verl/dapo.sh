#!/bin/bash
project='long sums'
run=dapo-$(date +%F)
export WANDB_API_KEY=0123456789abcdef0123456789abcdef01234567

prompt=$((1024 * 2)) response=$(( 6 * 1024 ))   # in tokens
prompts=48
ROOT=${ROOT:-"${HOME}/work"}

ray job submit --no-wait --working-dir "${PWD}" \
    -- python3 -m recipe.dapo.main_dapo \
    data.train_files="['$ROOT/dapo/a.parquet', '$ROOT/dapo/b.parquet']" \
    data.truncation='left' \
    data.max_prompt_length=${prompt} \
    data.max_response_length=${response} \
    data.train_batch_size=${prompts} \
    data.gen_batch_size=$((prompts * 3)) \
    algorithm.adv_estimator=grpo \
    algorithm.filter_groups.enable=True \
    algorithm.filter_groups.metric=acc \
    algorithm.filter_groups.max_num_gen_batches=7 \
    actor_rollout_ref.model.path="$ROOT/models/base" \
    actor_rollout_ref.rollout.n=12 \
    actor_rollout_ref.actor.clip_ratio_high=0.27 \
    actor_rollout_ref.actor.clip_ratio_c=10.0 \
    actor_rollout_ref.actor.use_dynamic_bsz=True \
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu=$(((prompt + response) * 2)) \
    actor_rollout_ref.actor.ppo_mini_batch_size=16 \
    actor_rollout_ref.actor.optim.lr_warmup_steps=9 \
    reward_model.reward_manager=dapo \
    +reward_model.overlong_buffer.enable=True \
    ++reward_model.overlong_buffer.len=1024 \
    reward_model.overlong_buffer.penalty_factor=0.5 \
    trainer.logger=['console','wandb'] \
    trainer.project_name="$project" \
    trainer.experiment_name="$run" \
    trainer.nnodes="${NNODES:-2}" \
    trainer.total_training_steps=150 2>&1 | tee "$run.log"
