"""`fedseg run quick` as a subprocess whose checkpoints are polled."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.learning.peer_side import DATASET, get_cpu_seconds
from benchmarks.speed.runner import FEDSEG
from benchmarks.speed.timing import run_function_from_argv
from fedseg.errors import FedsegError
from fedseg.runs.directory import find_model_path

SETTINGS = ("--set=mode=centralized", "--set=data.validation_share=0")
POLL_SECONDS = 0.5


def train_model(workspace: Path) -> list[dict[str, Any]]:
    """Return a copy of each checkpoint, and then the final model, with the CPU time used until it appeared."""
    run = workspace / "run"
    command = [str(FEDSEG), "run", "quick", f"--data={workspace / 'raw' / DATASET}", f"--out={run}", *SETTINGS]
    checkpoints: dict[Path, dict[str, Any]] = {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            time.sleep(POLL_SECONDS)
            with suppress(FedsegError, OSError):  # there is no checkpoint yet, or a later one already
                if run.is_dir() and (model := find_model_path(run)) not in checkpoints:
                    copy = shutil.copy(model, workspace / f"model-{len(checkpoints)}.safetensors")
                    checkpoints[model] = {"name": str(copy), "seconds": _read_cpu_seconds(process.pid)}
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return [*checkpoints.values(), {"name": str(run), "seconds": get_cpu_seconds() - time.process_time()}]


def _read_cpu_seconds(pid: int) -> float:
    """Return the CPU time of `pid` and its finished children. A centralized run has no workers."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    ticks = fields[11:15]  # utime, stime, cutime and cstime
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


if __name__ == "__main__":
    run_function_from_argv(globals())
