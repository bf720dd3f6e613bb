"""The sizes of a step."""

from dataclasses import dataclass

from rl_launch.config import Config


@dataclass(frozen=True)
class StepSizes:
    """Tokens are counted at the greatest lengths, and a prompt's once for its whole group."""

    steps: int
    prompts_per_step: int
    samples_per_prompt: int
    samples_per_step: int
    updates_per_step: int
    prompts_per_update: int
    samples_per_update: int
    max_prompt_tokens: int
    max_new_tokens: int
    response_tokens_per_step: int
    tokens_per_step: int
    prompts_in_flight: int
    """The most that are generated together."""
    max_rounds: int
    """How often a step may generate, to replace the groups that a filter drops."""

    @classmethod
    def of(cls, config: Config) -> "StepSizes":
        prompts, group, rules = (
            config.run.prompts_per_step,
            config.algorithm.samples_per_prompt,
            config.algorithm.filter,
        )
        responses = prompts * group * config.rollout.max_new_tokens
        in_flight = prompts * min(config.rollout.max_splits, config.run.steps)
        return cls(
            steps=config.run.steps,
            prompts_per_step=prompts,
            samples_per_prompt=group,
            samples_per_step=prompts * group,
            updates_per_step=config.algorithm.epochs * -(-prompts // config.prompts_per_update),
            prompts_per_update=config.prompts_per_update,
            samples_per_update=config.prompts_per_update * group,
            max_prompt_tokens=config.data.max_prompt_tokens,
            max_new_tokens=config.rollout.max_new_tokens,
            response_tokens_per_step=responses,
            tokens_per_step=responses + prompts * config.data.max_prompt_tokens,
            prompts_in_flight=max(in_flight, (rules and rules.prompts_per_round) or 0),
            max_rounds=rules.max_rounds if rules else 1,
        )
