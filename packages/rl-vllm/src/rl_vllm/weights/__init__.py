"""Which slices of a checkpoint a rank of vLLM holds, and writing them into its parameters."""
