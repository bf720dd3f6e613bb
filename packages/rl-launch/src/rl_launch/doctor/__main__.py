"""`python -m rl_launch.doctor`: the installation report alone, for when typer or pydantic is broken."""

import sys

from rl_launch.doctor.records import SECONDS
from rl_launch.doctor.survey import survey
from rl_launch.doctor.text import survey_lines
from rl_launch.terminal import inert

if __name__ == "__main__":
    if sys.argv[1:]:
        print("error: this takes no options; `rl-launch doctor` does", file=sys.stderr)
        sys.exit(2)
    found = survey(SECONDS)
    print(*map(inert, survey_lines(found)), sep="\n")
    sys.exit(0 if found.sound else 1)
