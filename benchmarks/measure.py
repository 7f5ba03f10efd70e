"""Run a command, and print its time and the memory of all its processes together. Linux only.

python benchmarks/measure.py fedseg check DATA
"""

import contextlib
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path


def measure_private_gib(pid: int) -> float:
    """Return the private memory of the process tree of `pid`. Reading `smaps` would slow the command down."""
    with contextlib.suppress(OSError):
        kibibytes = re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
        return sum(map(int, kibibytes)) / 2**20 + sum(measure_private_gib(int(child)) for child in children)
    return 0.0


def measure_shared_gib() -> float:
    """Return the machine's shared memory in use, which includes files that no process maps."""
    return shutil.disk_usage("/dev/shm").used / 2**30


def main() -> None:
    start_time = time.perf_counter()
    shared_before = measure_shared_gib()
    samples = []
    with subprocess.Popen(sys.argv[1:]) as process:
        while process.poll() is None:
            samples.append(measure_private_gib(process.pid) + measure_shared_gib() - shared_before)
            time.sleep(0.25)
    fifths = [max(samples[len(samples) * part // 5 : len(samples) * (part + 1) // 5], default=0) for part in range(5)]
    print(f"{time.perf_counter() - start_time:.1f} s; peak {max(samples):.2f} GiB;", end=" ")
    print("peak in each fifth of the time:", *(f"{peak:.2f}" for peak in fifths))
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
