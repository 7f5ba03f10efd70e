"""Child processes that never outlive their parent, even if the parent is killed.

Run as a module, this is the supervisor between the two. It reads a pipe whose write end closes with the parent, and
then terminates the child's process group.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedseg.errors import FedsegError

LOOPBACK = "127.0.0.1"
_START_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class ChildProcess:
    """A handle to a supervised process."""

    name: str
    log_path: Path
    supervisor: subprocess.Popen[bytes]
    stop_fd: int
    """The write end of the supervisor's pipe."""

    @property
    def exit_status(self) -> int | None:
        """The exit status, or None while the process runs."""
        return self.supervisor.poll()

    def request_stop(self) -> None:
        """Ask the supervisor to terminate the process, without waiting for its exit."""
        os.write(self.stop_fd, b"stop")

    def read_last_log_line(self) -> str:
        return " ".join(self.log_path.read_text("utf-8", "replace").strip().splitlines()[-1:])

    def check_running(self) -> None:
        """Raise a FedsegError with the last log line if the process has exited."""
        if self.exit_status is not None:
            raise FedsegError(
                f"{self.name} exited with status {self.exit_status}: {self.read_last_log_line()} See {self.log_path}."
            )

    def wait_for_port(self, host: str, port: int) -> None:
        """Block until the process accepts TCP connections on `host`:`port`."""
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            self.check_running()
            with suppress(OSError), socket.create_connection((host, port), 1):
                return
            time.sleep(0.1)
        raise FedsegError(
            f"{self.name} did not listen on {host}:{port} within {_START_TIMEOUT_SECONDS} s. See {self.log_path}."
        )


@contextmanager
def run_subprocess(
    command: Sequence[str | Path],
    environment: Mapping[str, str],
    log_path: Path,
    *,
    stdin: int = subprocess.DEVNULL,
    grace_seconds: float = 3,
    temporary_directories: Sequence[Path] = (),
) -> Iterator[ChildProcess]:
    """Run `command` and append its output to `log_path`. On exit, send SIGTERM, and SIGKILL after `grace_seconds`.

    If this process is killed, the supervisor deletes `temporary_directories` in its stead.
    """
    read_fd, write_fd = os.pipe()
    arguments = [list(map(str, command)), read_fd, grace_seconds, list(map(str, temporary_directories))]
    with (
        log_path.open("ab") as output,
        subprocess.Popen(
            [*build_module_command(__name__), json.dumps(arguments)],
            stdin=stdin,
            stdout=output,
            stderr=output,
            env={**environment, "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)},
            pass_fds=[read_fd],
            start_new_session=True,  # so that Ctrl-C reaches only this process
        ) as supervisor,
    ):
        child = ChildProcess(Path(command[0]).name, log_path, supervisor, write_fd)
        try:
            yield child
        finally:
            child.request_stop()
            os.close(write_fd)
            os.close(read_fd)
            supervisor.wait()  # Popen does not wait after a KeyboardInterrupt


def build_module_command(name: str) -> list[str]:
    """Return the command that runs module `name`. -P keeps files in the working directory from shadowing modules."""
    return [sys.executable, "-P", "-m", name]


def find_free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def _run_supervisor(command: list[str], read_fd: int, grace_seconds: float, temporary_directories: list[str]) -> None:
    """Run `command` until it exits, or until the parent writes to or closes the pipe `read_fd`."""
    child = subprocess.Popen(command, process_group=0)
    orphaned = threading.Event()

    def stop_on_request() -> None:
        if not os.read(read_fd, 1):
            orphaned.set()
        child.terminate()
        time.sleep(grace_seconds)
        child.kill()

    threading.Thread(target=stop_on_request, daemon=True).start()
    exit_status = child.wait()
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    if orphaned.is_set():
        for directory in temporary_directories:
            shutil.rmtree(directory, ignore_errors=True)
    sys.exit(exit_status)


if __name__ == "__main__":
    _run_supervisor(*json.loads(sys.argv[1]))
