"""`rl-launch plan`: a run's sizes, placement and memory, from configs alone."""
