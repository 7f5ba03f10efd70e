"""Process-wide tuning for PyTorch on a CPU: glibc's allocator, and OpenMP's spin-waiting.

By default glibc returns each step's activations to the system, and the next step faults them in again.

After each operator, libgomp's threads spin for milliseconds. That saves a wake-up on an idle machine. On a shared one
they spin while the thread that they wait for is preempted, and a step takes tens of times as long. OMP_WAIT_POLICY
would slow an idle machine, and is ignored once torch is imported. But libgomp also stops spinning while it manages more
threads than there are CPUs, so a team of idle threads disables spinning at any time. The teams that compute keep their
size, so no result changes.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_TUNED_TRIM_BYTES = 2**29
# mallopt disables glibc's dynamic thresholds permanently. These are the values that they would have grown to.
_DEFAULT_MMAP_BYTES = 2**25
_DEFAULT_TRIM_BYTES = 2**26

_SAMPLE_SECONDS = 0.25
# The CPU is contended if a thread spends this fraction of a sample runnable but not running.
_MIN_CONTENDED_FRACTION = 0.2
# Wake-ups also count as waiting, so contention can only be sampled while spinning is enabled.
_THROTTLE_SECONDS = 10

_lock = threading.RLock()
_context_count = 0
_monitor_stopped = threading.Event()


@contextmanager
def tune_cpu_process() -> Iterator[None]:
    """Retain freed memory and suppress spin-waiting under contention, until the last overlapping context exits."""
    global _context_count, _monitor_stopped
    with _lock:
        _context_count += 1
        if _context_count == 1:
            _set_trim_threshold(_TUNED_TRIM_BYTES)
            _monitor_stopped = threading.Event()
            threading.Thread(
                target=_monitor_contention, args=[_monitor_stopped], name="fedseg-openmp", daemon=True
            ).start()
    try:
        yield
    finally:
        with _lock:
            _context_count -= 1
            if _context_count == 0:
                _monitor_stopped.set()
                _set_trim_threshold(_DEFAULT_TRIM_BYTES)


def _set_trim_threshold(byte_count: int) -> None:
    """Let glibc retain up to `byte_count` free bytes at the top of the heap."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, byte_count)
        libc.mallopt(_M_MMAP_THRESHOLD, _DEFAULT_MMAP_BYTES)


def _monitor_contention(stopped: threading.Event) -> None:
    """Throttle libgomp whenever the CPU is contended, until `stopped` is set. It needs Linux's scheduler statistics."""
    library = ctypes.CDLL(torch._C.__file__)  # symbols resolve to the OpenMP runtime that torch has loaded

    def run_idle_team() -> None:
        library.GOMP_parallel(library.omp_get_thread_num, None, len(os.sched_getaffinity(0)) + 1, 0)
        stopped.wait(_THROTTLE_SECONDS)

    while hasattr(library, "GOMP_parallel") and (previous := _read_run_delays()) and not stopped.wait(_SAMPLE_SECONDS):
        delays = [delay - previous[thread] for thread, delay in _read_run_delays().items() if thread in previous]
        if max(delays, default=0) > _MIN_CONTENDED_FRACTION * _SAMPLE_SECONDS:
            # libgomp terminates a team together with the thread that started it.
            team_thread = threading.Thread(target=run_idle_team, daemon=True)
            with suppress(RuntimeError):  # the interpreter is shutting down
                team_thread.start()
                team_thread.join()


def _read_run_delays() -> dict[str, float]:
    """Return the seconds that each of this process's threads has waited for a CPU, by thread id."""
    delays = {}
    for directory in Path("/proc/self/task").glob("*"):
        with suppress(OSError, IndexError):  # the thread has exited
            delays[directory.name] = int((directory / "schedstat").read_bytes().split()[1]) / 1e9
    return delays
