"""Algorithms. Each registers its config class under `dockrl.algorithms`, and that builds an `Algorithm`."""
