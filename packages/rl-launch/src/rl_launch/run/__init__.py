"""The run folder: its record, checkpoints, logs and final model."""
