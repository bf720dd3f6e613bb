"""`python -m rl_launch.doctor`: the installation report alone, for when typer or pydantic is broken."""

import sys

from rl_launch.safe_text import escape_controls
from rl_launch.tools.doctor.records import DEFAULT_TIMEOUT_SECONDS
from rl_launch.tools.doctor.survey import survey, survey_lines

if __name__ == "__main__":
    if sys.argv[1:]:
        print("error: this takes no options; `rl-launch doctor` does", file=sys.stderr)
        sys.exit(2)
    found = survey(DEFAULT_TIMEOUT_SECONDS)
    print(*map(escape_controls, survey_lines(found)), sep="\n")
    sys.exit(0 if found.healthy else 1)
