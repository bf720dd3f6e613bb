"""The global random generators, which only users' code and models draw from.

They are seeded anew for each job. A checkpoint then needs none of their state, and fits any number of ranks.
"""

from rl_core.seeds import seed_globally
from rl_launch.config import Config
from rl_launch.config.algorithm import Function
from rl_launch.stages.objective import user_function
from rl_launch.stages.stage import Job


def seed_start_up(config: Config) -> None:
    """Users' files are imported now: in a job, what they draw or seed on import would change that job."""
    for function in (config.algorithm.loss, config.algorithm.advantage):
        if isinstance(function, Function):
            seed_globally(config.run.seed, "import")
            user_function(function)
    seed_globally(config.run.seed, "start-up")


def seed_job(config: Config, job: Job, replica: int) -> None:
    """The ranks of a replica compute one loss, so they must draw the same numbers."""
    seed_globally(config.run.seed, job.stage, job.step, job.epoch, replica, *job.groups)
