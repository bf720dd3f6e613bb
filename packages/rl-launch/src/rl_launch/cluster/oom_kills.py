"""Whether Linux has just killed a process for lack of memory. The victim itself only sees SIGKILL."""

import math
import re
import time
from contextlib import suppress
from pathlib import Path

_RECENT_SECONDS = 30.0


class OomKills:
    """Those in this process's control group, which a node's Ray processes share."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._seen, self._when = self._count(), -math.inf

    def recent(self) -> bool:
        """A kill is dated when it is first seen, so ask regularly."""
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
        """In both versions of control groups. A container may have its own group mounted at the top."""
        files = []
        with suppress(OSError):
            for line in (self._root / "proc/self/cgroup").read_text().splitlines():
                _, controllers, group = line.split(":", 2)
                if controllers in ("", "memory"):
                    top = self._root / "sys/fs/cgroup" / controllers
                    name = "memory.oom_control" if controllers else "memory.events"
                    files += [top / group.lstrip("/") / name, top / name]
        return files
