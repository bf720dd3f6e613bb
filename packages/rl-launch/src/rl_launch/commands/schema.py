"""`rl-launch schema`."""


def command() -> None:
    """Print the JSON Schema of a config, for editors. It covers the backends that are installed."""
    from rl_launch.config.json_schema import installed_plugins, schema_text

    print(schema_text(installed_plugins()), end="")
