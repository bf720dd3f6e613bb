"""`rl-launch check`: reads the data and tries the rewards as a run would, without loading any weights."""
