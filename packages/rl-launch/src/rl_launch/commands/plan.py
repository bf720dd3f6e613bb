"""`rl-launch plan`."""

import json

from rl_launch.commands import AsJson, ConfigFile, Overrides, exit_status


def command(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show a run's sizes, placement and memory. It needs no device, weights or data."""
    with exit_status():
        from rl_launch.config import load_config

        given = list(overrides or ())
        loaded = load_config(config, given)
        from rl_launch.tools.plan.output import as_object, as_text
        from rl_launch.tools.plan.plan import make_plan
        from rl_launch.tools.plan.search import suggest

        plan = make_plan(loaded)
        found = as_object(plan, suggest(plan, lambda further: load_config(config, [*given, *further])))
        print(json.dumps(found, indent=2) if as_json else as_text(found))
