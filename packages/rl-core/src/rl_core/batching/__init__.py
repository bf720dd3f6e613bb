"""Packing samples with shared prompts, and splitting them by tokens."""
