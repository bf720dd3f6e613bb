"""`rl-launch doctor`. Its own process imports neither torch nor pydantic, since either may be broken."""
