"""The `judge` reward: a model behind an OpenAI-compatible API grades responses by a rubric."""
