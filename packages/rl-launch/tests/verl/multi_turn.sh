HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"

python3 -m verl.trainer.main_ppo --config-path="$HERE/config" --config-name 'agent' \
    actor_rollout_ref.rollout.multi_turn.tool_config_path="$(pwd)/config/tools.yaml" \
    actor_rollout_ref.rollout.n=4 \
    "$@"
