"""Flower's simulation engine on Ray, as a transport.

`supervisor` runs in the command's process and starts `engine` as a child, whose ServerApp sends requests over `grid` to
the Ray actors that run `worker`. This module has what all of them use. Like `engine` and `grid`, it imports no torch.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel

from fedseg.support.logging import log

if TYPE_CHECKING:
    from fedseg.federation.context import RunContext
    from fedseg.federation.store import FileTensorStore

STARTUP_TIMEOUT_SECONDS = 600
STORE_ACTOR_NAME = "fedseg-store"

_WORKER_LOG_FILE = "workers.log"
_LOG_POLL_SECONDS = 0.2


class EngineJob(BaseModel):
    """What the engine and its workers need to know about a run. `timeout` to `ray_address` are [runtime] settings."""

    run_directory: Path
    store_directory: Path
    is_in_shared_memory: bool = False
    max_pending_updates: int | None = None
    node_count: int
    timeout: float
    workers: int | None
    threads: int | None
    device: str
    ray_address: str | None
    gpu_ids: list[str] = []
    """Values of CUDA_VISIBLE_DEVICES, assigned to this machine's workers round-robin. Empty on a Ray cluster."""
    max_concurrent_requests: int | None = None
    """Set under `flwr run` on GPUs, where Flower starts more actors than `workers`."""
    has_store_actor: bool = False
    """Workers access the store through a Ray actor instead of `store_directory`."""
    home: str | None = None
    """The user's home directory, for the workers. The engine has a temporary one."""

    @classmethod
    def from_context(cls, context: RunContext, store: FileTensorStore) -> Self:
        return cls(
            run_directory=context.run_directory,
            store_directory=store.directory,
            is_in_shared_memory=store.is_in_shared_memory,
            max_pending_updates=store.max_pending_updates,
            node_count=len(context.manifest.list_clients()),
            **context.experiment.runtime.model_dump(include=set(cls.model_fields)),
        )

    def get_heartbeat_path(self, index: int | str) -> Path:
        """Return the file that the worker of the request at `index` touches after each step or case."""
        return self.store_directory / f"heartbeat-{index}"


class StartupReport(BaseModel):
    """The engine's first message to the command: a line to log, or the error that stopped it."""

    message: str | None = None
    error: str | None = None


def forward_worker_log(store_directory: Path) -> None:
    """Append this worker's log records to the file that `relay_worker_log` reads."""
    handler = logging.FileHandler(store_directory / _WORKER_LOG_FILE, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(levelno)d %(message)s"))
    log.addHandler(handler)


@contextmanager
def relay_worker_log(store_directory: Path) -> Iterator[None]:
    """Log each distinct record that the workers forward, in the command's process."""
    stopped = threading.Event()
    path = store_directory / _WORKER_LOG_FILE
    path.touch()

    def relay_lines() -> None:
        relayed_lines = set()
        is_last_pass = False
        with path.open(encoding="utf-8") as file:
            while not is_last_pass:
                is_last_pass = stopped.wait(_LOG_POLL_SECONDS)
                for line in file.readlines():
                    level, _, message = line.rstrip().partition(" ")
                    if level.isdigit() and line not in relayed_lines:
                        relayed_lines.add(line)
                        log.log(int(level), "%s", message)

    thread = threading.Thread(target=relay_lines, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
