"""For `model.imports`: each worker notes where it runs, and carries out the faults planned for it.

The folder that FAULTS names has a file for each fault, which goes when it strikes. Its name is
`WORKER,STEP,CALL,ACTION`. Calls are numbered within a step, so the rollout's side of a sync is `sync-2`. The
action is `cut`, for the worker's own node, or the name of a worker to kill. A fault strikes in the middle of
its call: after its first write to the dock, or its second exchange of weights.
"""

import os
import signal
import socket
from pathlib import Path

if "RANK" in os.environ and "FAULTS" in os.environ:  # a worker, and not the driver or a scorer
    from separate_nodes import set_link

    from rl_core.dock import Dock
    from rl_core.weights import Transfer
    from rl_launch.workers.worker import Worker

    FOLDER = Path(os.environ["FAULTS"])
    now = {}

    def observed(self, call, name, job_id, usual=Worker.observed):
        worker = f"{self._rank_info.group} rank {self._rank_info.rank}"
        (FOLDER / "workers" / worker).write_text(f"{socket.gethostname()} {os.getpid()}")
        now.update(place=f"{worker},{job_id.step},{name}-{job_id.repeat}", left=2 if name == "sync" else 1)
        return usual(self, call, name, job_id)

    def then_strike(usual):
        def method(*arguments):
            usual(*arguments)
            now["left"] -= 1
            for fault in FOLDER.glob(f"{now['place']},*") if now["left"] == 0 else ():
                fault.unlink()
                if (action := fault.name.rpartition(",")[2]) == "cut":
                    set_link(up=False)
                else:
                    os.kill(int((FOLDER / "workers" / action).read_text().split()[1]), signal.SIGKILL)

        return method

    Worker.observed = observed
    Dock.write, Dock.append = then_strike(Dock.write), then_strike(Dock.append)
    Transfer._exchange = then_strike(Transfer._exchange)
