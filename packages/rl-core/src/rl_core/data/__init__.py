"""Rows from files or the Hub. Importing this loads neither torch, transformers nor pyarrow."""

from rl_core.data.config import DataConfig as DataConfig
from rl_core.data.prompts import AgentRows as AgentRows
from rl_core.data.prompts import AnyPromptSet as AnyPromptSet
from rl_core.data.prompts import Prompt as Prompt
from rl_core.data.prompts import PromptSet as PromptSet
from rl_core.data.row_set import RowSet as RowSet
from rl_core.data.stream import PromptStream as PromptStream
from rl_core.data.training_rows import PreferenceSet as PreferenceSet
from rl_core.data.training_rows import Response as Response
from rl_core.data.training_rows import SftSet as SftSet
from rl_core.data.training_rows import TokenGroup as TokenGroup
from rl_core.data.training_rows import TrainingRow as TrainingRow
