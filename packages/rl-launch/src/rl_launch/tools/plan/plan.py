"""A run's sizes, placement and memory, worked out from its config alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from rl_core import InputError
from rl_core.config import RolloutConfig, TrainerConfig
from rl_core.model import ModelSpec, outline_model
from rl_core.sizing import Footprint, RankMemory, Workload
from rl_core.sizing.estimates import Activations, Widths, count_parameters
from rl_launch.cluster.worker_groups import devices_needed, group_specs
from rl_launch.config import Config, Role
from rl_launch.preflight import check_layouts, naming_role, with_encoder, with_media
from rl_launch.stages.plan import StagePlan
from rl_launch.tools.plan.phases import GIB, Machine, PhaseMemory, find_machine, phases
from rl_launch.workers.worker import engine_shares_base


@dataclass(frozen=True)
class StepSizes:
    """Tokens are counted at the greatest lengths, and a prompt's once for its whole group."""

    steps: int | None
    """None with `run.epochs`, where it depends on the data."""
    epochs: float | None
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
        """Of steps that generate. In a run on a dataset, these size the engine for its evaluations."""
        prompts, group, rules = (
            config.run.prompts_per_step,
            config.algorithm.samples_per_prompt,
            config.algorithm.filter,
        )
        responses = prompts * group * config.rollout.max_new_tokens
        steps = config.run.steps if config.run.epochs is None else None
        in_flight = prompts * min(config.rollout.steps_in_flight, steps or config.rollout.steps_in_flight)
        return cls(
            steps=steps,
            epochs=config.run.epochs,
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


@dataclass(frozen=True)
class DatasetStepSizes:
    """Of an algorithm that trains on its data's responses. Tokens are counted at the greatest length."""

    steps: int | None
    epochs: float | None
    prompts_per_step: int
    samples_per_prompt: int
    samples_per_step: int
    updates_per_step: int
    max_tokens: int
    tokens_per_step: int

    @classmethod
    def of(cls, config: Config) -> "DatasetStepSizes":
        run, group, longest = config.run, config.algorithm.samples_per_prompt, config.data.max_tokens
        samples, steps = run.prompts_per_step * group, run.steps if run.epochs is None else None
        return cls(steps, run.epochs, run.prompts_per_step, group, samples, 1, longest, samples * longest)


Backend = TrainerConfig | RolloutConfig
MOST_DEVICES = 2**16


@dataclass(frozen=True)
class RunPlan:
    config: Config
    machine: Machine
    specs: Mapping[Role, ModelSpec]
    footprints: Mapping[Role, Footprint | None]
    phases: list[PhaseMemory]

    @property
    def fits(self) -> bool | None:
        verdicts = {phase.fits for phase in self.phases}
        if False in verdicts or any(found and found.obstacle for found in self.footprints.values()):
            return False
        return None if None in verdicts else True

    @property
    def peak_bytes(self) -> int:
        return max(phase.device_bytes for phase in self.phases)

    def parameters(self, role: Role) -> int:
        if role == Role.ENCODER:
            return self.specs[role].media.encoder_parameters
        return count_parameters(self.specs[role], role.head)

    def notes(self) -> Iterator[str]:
        yield from self.machine.notes
        per_node, needed = self.machine.devices_per_node, devices_needed(self.config)
        if per_node and needed > per_node and self.config.cluster.address is None:
            yield f"{needed} devices are more than one node's {per_node}, so the run needs cluster.address."
        for role, found in self.footprints.items():
            if found is None:
                yield f"The {role}'s backend does not say what memory it needs, so the totals leave it out."
            elif not found.exact:
                yield f"The {role}'s parameters and cache are estimates too for this family of models."
            if found and found.obstacle:
                yield f"The {role} would not start: {found.obstacle}."
        for group_spec in group_specs(self.config):
            own = max(p.device_bytes - p.parts["others"] for p in self.phases if p.role in group_spec.roles)
            if (
                group_spec.share < 1
                and self.machine.device_bytes
                and own > group_spec.share * self.machine.device_bytes
            ):
                yield (
                    f"The {group_spec.name} takes {own / GIB:.1f} GiB, "
                    f"more than its share of {group_spec.share:g}."
                )


def make_plan(config: Config) -> RunPlan:
    """Raises `InputError` for a config that no memory would let run."""
    if (needed := devices_needed(config)) > MOST_DEVICES:
        raise InputError(
            f"cluster.workers: {needed:,} devices are more than the {MOST_DEVICES:,} that can be planned"
        )
    machine = find_machine(config.cluster)
    specs = outline_models(config, machine)
    if (chosen := with_media(config, specs)) is not config:
        config, specs = chosen, outline_models(chosen, machine)
    return plan_for(config, machine, specs)


def outline_models(config: Config, machine: Machine) -> dict[Role, ModelSpec]:
    specs = {Role.ACTOR: outline_model(config.model, machine.half_precision)}
    for role, settings in config.models.items():
        with naming_role(role):
            same = settings.model == config.model
            specs[role] = specs[Role.ACTOR] if same else outline_model(settings.model, machine.half_precision)
    specs[Role.ROLLOUT] = specs[Role.ENCODER] = specs[Role.ACTOR]
    return specs


def plan_for(config: Config, machine: Machine, specs: Mapping[Role, ModelSpec]) -> RunPlan:
    config = with_encoder(config, specs[Role.ACTOR])
    StagePlan(config)
    check_layouts(config, specs, machine.device)
    footprints: dict[Role, Footprint | None] = {}
    for role, backend in backends(config).items():
        footprints[role] = footprint(config, role, backend, specs[role], workload(config, machine, role))
    footprints |= other_footprints(config, specs[Role.ACTOR])
    return RunPlan(config, machine, specs, footprints, phases(config, machine, footprints))


def backends(config: Config) -> dict[Role, Backend]:
    found: dict[Role, Backend] = {role: settings.trainer for role, settings in config.models.items()}
    return {**found, Role.ROLLOUT: config.rollout} if config.has_engine else found


def workload(config: Config, machine: Machine, role: Role) -> Workload:
    sizes, workers = StepSizes.of(config), config.cluster.workers_of(role)
    prompts = sizes.prompts_per_update if role.trains else sizes.prompts_per_step
    prompt_tokens, response_tokens = sizes.max_prompt_tokens, sizes.max_new_tokens
    group = sizes.samples_per_prompt
    if not config.algorithm.generates and role != Role.ROLLOUT:
        prompt_tokens, response_tokens = 1, config.data.max_tokens - 1  # at worst, nothing is shared
        if config.algorithm.compares_within_groups:  # a pair cannot be split between micro-batches
            response_tokens, group = response_tokens * group, 1
    return Workload(
        workers=workers,
        device=machine.device,
        prompt_tokens=prompt_tokens,
        response_tokens=response_tokens,
        prompts=sizes.prompts_in_flight if role == Role.ROLLOUT else prompts,
        samples_per_prompt=group,
        multi_turn=config.agent is not None and config.agent.max_turns > 1,
        device_bytes=machine.host_bytes if machine.device == "cpu" else machine.device_bytes,
        devices_per_node=machine.devices_per_node or workers,
        alone=role == Role.ROLLOUT and config.rollout_is_alone,
    )


def other_footprints(config: Config, spec: ModelSpec) -> dict[Role, Footprint | None]:
    """Of the roles that have no backend: the encoder, and a rollout that is replayed."""

    def on_each(role: Role, layout: str, memory: RankMemory) -> Footprint:
        return Footprint(layout, workers := config.cluster.workers_of(role), (memory,) * workers)

    found: dict[Role, Footprint | None] = {}
    if config.run.replay:
        found[Role.ROLLOUT] = on_each(Role.ROLLOUT, "replayed", RankMemory(0))
    if config.encoder:
        memory = RankMemory(0)
        if weights := spec.media.encoder_parameters * spec.dtype.itemsize:
            # A tower that does not name its sizes as a language model does is taken to be as wide as that.
            tower = getattr(spec.hf_config(), "vision_config", None)
            widths = Widths.of(tower if hasattr(tower, "intermediate_size") else spec.text_config())
            tokens = config.data.max_prompt_tokens if config.algorithm.generates else config.data.max_tokens
            patches = spec.media.patches_per_token * tokens * config.encoder.batch_media
            layer = Activations(widths, spec.dtype.itemsize, patches)
            memory = RankMemory(weights, host=config.encoder.cache_bytes, forward=layer.without_gradient)
        found[Role.ENCODER] = on_each(Role.ENCODER, "whole", memory)
    return found


def footprint(
    config: Config, role: Role, backend: Backend, spec: ModelSpec, load: Workload
) -> Footprint | None:
    if isinstance(backend, RolloutConfig):
        return backend.footprint(spec, replace(load, shares_base=engine_shares_base(config, spec)))
    borrows = role == Role.REFERENCE and config.actor_is_reference
    with naming_role(role):
        found = backend.footprint(
            spec if role.trains or borrows else spec.before_training(),
            load,
            head=role.head,
            frozen=not role.trains,
        )
    if found and borrows:
        ranks = tuple(RankMemory(0, forward=rank.forward) for rank in found.ranks)
        return replace(found, layout="the actor's", ranks=ranks, shares_base=True)
    return found
