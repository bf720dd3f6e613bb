"""Detects kills by Linux's OOM killer, which otherwise look like any other SIGKILL."""

import math
import re
import time
from contextlib import suppress
from pathlib import Path

_RECENT_SECONDS = 30.0


class OomKills:
    """Reads the OOM kill counter of this process's cgroup, which all Ray processes of a node share."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._seen, self._when = self._count(), -math.inf

    def recent(self) -> bool:
        """Whether there was a kill in the last 30 seconds. Kills are dated when first seen, so poll this."""
        if (count := self._count()) > self._seen:
            self._seen, self._when = count, time.monotonic()
        return time.monotonic() - self._when < _RECENT_SECONDS

    def _count(self) -> int:
        for file in self._counters():
            with suppress(OSError):
                if found := re.search(r"^oom_kill (\d+)$", file.read_text(), re.MULTILINE):
                    return int(found[1])
        return 0

    def _counters(self) -> list[Path]:
        """Candidate counter files, for cgroup v1 and v2. A container may mount its own cgroup at the root."""
        files = []
        with suppress(OSError):
            for line in (self._root / "proc/self/cgroup").read_text().splitlines():
                _, controllers, group = line.split(":", 2)
                if controllers in ("", "memory"):
                    top = self._root / "sys/fs/cgroup" / controllers
                    name = "memory.oom_control" if controllers else "memory.events"
                    files += [top / group.lstrip("/") / name, top / name]
        return files
