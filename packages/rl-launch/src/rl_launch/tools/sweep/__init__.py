"""`rl-launch sweep`: a grid of runs in the subfolders of one folder, and a table of their results."""
