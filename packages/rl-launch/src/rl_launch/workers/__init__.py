"""The processes that do a run's work, as they are with or without Ray."""
