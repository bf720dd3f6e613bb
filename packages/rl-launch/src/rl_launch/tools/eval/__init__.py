"""`rl-launch eval`: a model on the held-out prompts, outside any run."""
