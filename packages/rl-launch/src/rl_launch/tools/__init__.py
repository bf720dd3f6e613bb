"""What the commands other than `train` do. Training imports none of it."""
