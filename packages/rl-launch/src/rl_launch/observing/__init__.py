"""Profiling and debugging: the timeline, traces, throughput, the precision probe and saved rollouts."""
