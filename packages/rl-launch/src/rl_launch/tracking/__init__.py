"""Experiment trackers. Each runs in its own process, which tails `metrics.jsonl` and cannot block the run."""
