"""The starters: each one's model, files, and the settings with which it is known to learn on a CPU."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from rl_launch.tools.init import sample_data

_TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class ConfigTemplate:
    template: str
    """In `files/`, without `.yaml.jinja`."""
    small_model_lr: float
    large_model_lr: float
    prompts_per_step: int
    training_rows: int
    name: str = "config.yaml"


@dataclass(frozen=True)
class Starter:
    model: str
    config: ConfigTemplate
    data: Callable[[], sample_data.Files]
    copied: Mapping[str, str] = field(default_factory=dict)
    """Each file's name in the project, and its name in `files/`."""


STARTERS = {
    "math": Starter(
        _TEXT_MODEL,
        ConfigTemplate("math", 1e-5, 1e-6, prompts_per_step=8, training_rows=2000),
        sample_data.sums,
        {"reward.py": "last_number.py"},
    ),
    "sft": Starter(
        _TEXT_MODEL,
        ConfigTemplate("sft", 2e-5, 2e-5, prompts_per_step=16, training_rows=2000),
        partial(sample_data.sums, solved=True),
    ),
    "agent": Starter(
        _TEXT_MODEL,
        ConfigTemplate("agent", 1e-5, 1e-6, prompts_per_step=8, training_rows=480),
        sample_data.word_problems,
        {"tools.py": "calculator.py", "tools.jinja": "tools.jinja"},
    ),
    "vision": Starter(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        ConfigTemplate("vision", 1e-5, 1e-6, prompts_per_step=8, training_rows=80),
        sample_data.shapes_to_count,
        {"reward.py": "digit.py"},
    ),
}

WARM_UP = ConfigTemplate("warm_up", 1e-4, 2e-5, prompts_per_step=4, training_rows=32, name="warm_up.yaml")
"""It comes before the agent's config, for a model that has not learned to call tools."""
WARM_UP_FILES = ("warm_up.jsonl", "tools.jinja")
