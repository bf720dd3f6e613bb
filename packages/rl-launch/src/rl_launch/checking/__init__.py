"""`rl-launch check`: what a run would make of its config, data and rewards, found without any weights."""
