"""`rl-launch report`: a page about runs, as a file or from a server. It imports no torch."""

from rl_launch.tools.report.server import open_server
from rl_launch.tools.report.static import write_report

__all__ = ["open_server", "write_report"]
