"""The machine's memory limit, and a budget that keeps threads from loading more large scans at once than fit in it."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_reserve_for_job: ContextVar[Callable[[int], None]] = ContextVar("reserve_for_job")


def get_memory_limit() -> int:
    """Return the physical memory in bytes, or the cgroup limit of a container or scheduler if that is lower."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        cgroup = Path(Path("/proc/self/cgroup").read_text().strip().rpartition("::/")[2])
        for directory in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limit = min(limit, int((_CGROUP_ROOT / directory / "memory.max").read_text()))
    return limit


class MemoryBudget:
    """Shares `max_bytes` between concurrent jobs. A job that needs more than all of it runs alone."""

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self._bytes_by_thread: dict[int, int] = {}
        self._released = threading.Condition()

    @contextmanager
    def track_job(self) -> Iterator[None]:
        """Charge this thread's calls of `reserve_memory` to this budget, until the context exits."""
        try:
            with _reserve_for_job.set(self._reserve_bytes):
                yield
        finally:
            with self._released:
                self._bytes_by_thread.pop(threading.get_ident(), None)
                self._released.notify_all()

    def _reserve_bytes(self, byte_count: int) -> None:
        reserved, thread = self._bytes_by_thread, threading.get_ident()
        with self._released:
            # A job that already has a reservation must not wait, or two of them could wait for each other.
            if thread not in reserved:
                self._released.wait_for(lambda: not reserved or sum(reserved.values()) + byte_count <= self._max_bytes)
            reserved[thread] = max(reserved.get(thread, 0), byte_count)


def reserve_memory(byte_count: int) -> None:
    """Declare that the current job needs `byte_count` bytes, and wait for them. Outside a job, do nothing."""
    if reserve := _reserve_for_job.get(None):
        reserve(byte_count)
