"""What `rl-launch init` copies into a project: rewards, a tool, a chat template, and templates of configs."""
