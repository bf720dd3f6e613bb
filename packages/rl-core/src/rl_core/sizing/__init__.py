"""The workload that `rl-launch plan` gives a backend, and the memory footprint that it gets back."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """A role's devices and its largest batch."""

    workers: int
    device: str
    prompt_tokens: int
    response_tokens: int
    prompts: int
    """Summed over workers: prompts per update for a trainer, prompts in flight for an engine."""
    samples_per_prompt: int
    device_bytes: int | None = None
    """One device's memory, if it is known. On a CPU, the host's."""
    devices_per_node: int = 8
    alone: bool = False
    """Whether an engine has its devices to itself."""
    shares_base: bool = False
    """Whether an engine runs on the frozen weights of the actor's trainer."""
    multi_turn: bool = False
    """Whether samples are episodes, whose earlier turns an engine keeps."""

    @property
    def sample_tokens(self) -> int:
        return self.prompt_tokens + self.response_tokens

    def share(self, replicas: int) -> tuple[int, int]:
        """The prompts and samples of the busiest replica. Groups stay whole while there are enough."""
        if self.prompts >= replicas:
            prompts = -(-self.prompts // replicas)
            return prompts, prompts * self.samples_per_prompt
        samples = -(-self.prompts * self.samples_per_prompt // replicas)
        return min(samples, self.prompts), samples


@dataclass(frozen=True)
class RankMemory:
    """One rank's memory in bytes: on the device, unless a field says host."""

    parameters: int
    gradients: int = 0
    optimizer: int = 0
    """Adam's moments, and master weights where they are not the parameters themselves."""
    cache: int = 0
    """An engine's KV cache."""
    host: int = 0
    """Permanent host memory, not counting offloaded copies."""
    adapter: int = 0
    """The part of `parameters` that is LoRA factors, which are all that a sync moves."""
    asleep: int = 0
    """On the host, once an engine has slept: the frozen weights that it keeps."""
    saving: int = 0
    """On the host, while a checkpoint is written in the background: the copy of its share, at most."""

    # Estimates of temporary memory, on top of the above.
    forward: int = 0
    """For a pass without a gradient, or for an engine's step."""
    train: int = 0
    sync: int = 0
    """During weight sync."""
    building: int = 0
    """During construction."""
    loading: int = 0
    """On the host, during start-up."""
    claim: int = 0
    """Free memory required at start-up, if that is more than its state."""


@dataclass(frozen=True)
class Footprint:
    layout: str
    """A short description, such as `tensor 4 x pipeline 2`."""
    replicas: int
    ranks: tuple[RankMemory, ...]
    exact: bool = True
    """Whether the backend knows how this family's parameters and cache are laid out."""
    cache_tokens: int = 0
    """How many tokens a rank's cache holds."""
    keeps_cache: bool = True
    """False if the cache exists only while it generates."""
    shares_base: bool = False
    """Whether it also needs the actor's parameters, which are not counted here."""
    obstacle: str | None = None
    """Why the backend would refuse to start in the given memory, if it would."""
