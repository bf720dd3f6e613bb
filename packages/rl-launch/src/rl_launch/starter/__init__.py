"""The project that `rl-launch init` writes. `config.yaml` and `reward.py` are copied as they are."""
