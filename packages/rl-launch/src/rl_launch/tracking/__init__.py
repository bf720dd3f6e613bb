"""Trackers. Each has a process of its own that follows `metrics.jsonl`, so that none can hold up a run."""
