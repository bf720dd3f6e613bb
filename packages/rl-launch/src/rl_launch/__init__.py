"""The command line, the training loop, workers and their placement."""
