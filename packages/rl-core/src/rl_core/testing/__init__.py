"""Contract suites for backends, tiny random models, and forked ranks. Needs the `test` extra."""

from rl_core.testing.models import tiny_model, tiny_tokenizer
from rl_core.testing.ranks import run_ranks

__all__ = ["run_ranks", "tiny_model", "tiny_tokenizer"]
