"""Multi-turn episodes: tools, environments, and users' own agents behind an endpoint."""
