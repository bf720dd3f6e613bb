"""What a run records about itself: the timeline, traces, throughput, the precision probe, its rollouts."""
