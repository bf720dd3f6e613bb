"""Prompts from files or the Hub. Importing this loads neither torch, transformers nor pyarrow."""

from rl_core.data.config import DataConfig as DataConfig
from rl_core.data.prompts import Prompt as Prompt
from rl_core.data.prompts import PromptSet as PromptSet
from rl_core.data.prompts import PromptStream as PromptStream
