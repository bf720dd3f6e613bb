"""Running the official vLLM wheel, which has no CPU kernels, on a CPU."""
