"""The transport that runs Flower's simulation engine in a child process, and restarts it when a worker is lost.

In the command's process the engine would hang on Ctrl-C, and one dead worker would fail every later round.
"""

import multiprocessing
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from fedseg.errors import FedsegError
from fedseg.federation.context import RunContext
from fedseg.federation.messages import (
    REPLY_ADAPTER,
    REQUESTS_ADAPTER,
    ClientRequest,
    ErrorReply,
    Reply,
    format_client_failure,
)
from fedseg.federation.store import TensorStore
from fedseg.federation.transport import MAX_ATTEMPTS, Transport
from fedseg.flower import build_simulation_environment
from fedseg.flower.simulation import STARTUP_TIMEOUT_SECONDS, EngineJob, StartupReport, relay_worker_log
from fedseg.runs.directory import RunDirectory
from fedseg.runs.resources import open_file_store
from fedseg.support.devices import list_gpu_ids
from fedseg.support.logging import log
from fedseg.support.processes import build_module_command, run_subprocess

# Ray appends about 65 characters to its directory for a socket path, which is limited to 103.
_MAX_TEMP_PATH_LENGTH = 24


@contextmanager
def open_flower_engine(run_directory: RunDirectory, context: RunContext) -> Iterator[tuple[TensorStore, Transport]]:
    """Start the simulation engine, and yield the tensor store and the transport of the round loop."""
    runtime = context.experiment.runtime
    with open_file_store(run_directory, context) as store:
        job = EngineJob.from_context(context, store)
        job.gpu_ids = [] if runtime.ray_address else list_gpu_ids(runtime.device)
        job.has_store_actor = bool(runtime.ray_address)
        job.home = os.environ.get("HOME")
        with relay_worker_log(job.store_directory), closing(EngineTransport(job)) as transport:
            yield store, transport


class EngineTransport:
    """Relays requests to the engine's process. A request that loses its worker MAX_ATTEMPTS times fails."""

    def __init__(self, job: EngineJob) -> None:
        self._job = job
        self._log_path = job.run_directory / "flower.log"
        self._engine_stack = ExitStack()
        self._failure_counts: Counter[ClientRequest | None] = Counter()
        """Lost workers by request. None counts consecutive losses that no request caused."""
        self._failed_replies: dict[ClientRequest, ErrorReply] = {}
        self._start_engine()

    def exchange(self, requests: Sequence[ClientRequest]) -> Iterator[Reply]:
        """Yield a reply for each of `requests`, in order, and retry those that a lost worker interrupted."""
        replies: dict[ClientRequest, Reply] = {}
        next_index = 0
        while True:
            replies |= self._failed_replies
            pending = [request for request in requests if request not in replies]
            interrupted: dict[ClientRequest, ErrorReply] = {}
            for request, reply in zip(pending, self._send_requests(pending), strict=True):
                if isinstance(reply, ErrorReply) and reply.cause in ("lost", "interrupted"):
                    interrupted[request] = reply
                else:
                    replies[request] = reply
                while next_index < len(requests) and requests[next_index] in replies:
                    yield replies[requests[next_index]]
                    next_index += 1
            if not interrupted:
                yield from (replies[request] for request in requests[next_index:])
                self._failure_counts.pop(None, None)
                return
            self._restart_engine(interrupted)

    def close(self) -> None:
        self._engine_stack.close()

    def _restart_engine(self, interrupted: dict[ClientRequest, ErrorReply]) -> None:
        """Count the failure against the request in `interrupted` that lost its worker, and start a new engine."""
        self.close()
        lost_request = next((request for request, reply in interrupted.items() if reply.cause == "lost"), None)
        first_request, reply = next(iter(interrupted.items()))
        if lost_request:
            message = format_client_failure(lost_request, reply.reason)
        else:
            message = f"A worker failed in round {first_request.round}: {reply.reason}"
        self._failure_counts[lost_request] += 1
        if self._failure_counts[lost_request] >= MAX_ATTEMPTS:
            if lost_request is None:
                raise FedsegError(message)
            self._failed_replies[lost_request] = ErrorReply(reason=reply.reason)
        log.warning("%s Restarting the workers.", message)
        self._start_engine()

    def _start_engine(self) -> None:
        job, stack = self._job, self._engine_stack
        parent = None if len(tempfile.gettempdir()) <= _MAX_TEMP_PATH_LENGTH else "/tmp"
        home = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="fs", dir=parent, ignore_cleanup_errors=True))
        )
        self._connection, child_connection = multiprocessing.Pipe()  # for its framing; nothing is pickled
        stack.enter_context(self._connection)
        with child_connection:
            child = run_subprocess(
                build_module_command("fedseg.flower.simulation.engine"),
                build_simulation_environment(home, starts_ray=not job.ray_address),
                self._log_path,
                stdin=child_connection.fileno(),
                grace_seconds=0,  # all state is in the store
                temporary_directories=[home, job.store_directory],
            )
            stack.enter_context(child)
        self._connection.send_bytes(job.model_dump_json().encode())
        self._has_started = False

    def _send_requests(self, requests: list[ClientRequest]) -> Iterator[Reply]:
        """Yield the engine's reply to each of `requests`. If it exits or hangs, the rest are "interrupted" errors."""
        if not requests:
            return
        reply_count = 0
        with suppress(EOFError, ConnectionError):
            if not self._has_started:
                report = StartupReport.model_validate_json(self._receive_bytes())
                if report.error:
                    raise FedsegError(report.error)
                if report.message:
                    log.info("%s", report.message)
                self._has_started = True
            self._connection.send_bytes(REQUESTS_ADAPTER.dump_json(requests))
            for _ in requests:
                yield REPLY_ADAPTER.validate_json(self._receive_bytes())
                reply_count += 1
                self._connection.send_bytes(b"")
        reason = f"Flower's engine exited or stopped responding. See {self._log_path}."
        yield from [ErrorReply(cause="interrupted", reason=reason)] * (len(requests) - reply_count)

    def _receive_bytes(self) -> bytes:
        """Return the engine's next message. Raise EOFError if it hangs, which its own timeouts cannot detect."""
        timeout = STARTUP_TIMEOUT_SECONDS + self._job.timeout
        while not self._connection.poll(timeout):
            heartbeat_paths = self._job.store_directory.glob(self._job.get_heartbeat_path("*").name)
            if time.time() > max((path.stat().st_mtime for path in heartbeat_paths), default=0) + timeout:
                raise EOFError
        return self._connection.recv_bytes()
