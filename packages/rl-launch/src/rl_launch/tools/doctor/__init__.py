"""`rl-launch doctor`. Its main process imports neither torch nor pydantic, since either may be broken."""
