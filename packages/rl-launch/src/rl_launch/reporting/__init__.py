"""`rl-launch report`. It only reads run folders, and imports no torch."""
