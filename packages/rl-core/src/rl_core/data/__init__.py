"""Prompts from files or the Hub. Importing this loads neither torch, transformers nor pyarrow."""

from rl_core.data.config import DataConfig
from rl_core.data.prompts import Prompt, PromptSet
from rl_core.data.stream import PromptStream

__all__ = ["DataConfig", "Prompt", "PromptSet", "PromptStream"]
