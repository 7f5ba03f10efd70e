"""Every use of Flower's private API, each with its reason. tests/flower/test_internals.py checks the assumptions.

Flower runs an app by submitting a code bundle to a SuperLink, which executes it and has every SuperNode execute it. The
SuperLink's Control API has no authentication, so any local user could run code as the coordinator, and the coordinator
could run code at every site. Both programs therefore use "process" isolation, in which they execute nothing, and fedseg
claims their tasks itself. Flower has no public client for that.
"""

import hashlib
import os
import secrets
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from flwr.app import Message, RecordDict
from flwr.cli.build import build_fab_from_files
from flwr.clientapp import ClientApp
from flwr.common.constant import TIMESTAMP_TOLERANCE, SubStatus
from flwr.common.serde import run_from_proto
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest
from flwr.proto.runtime_pb2 import (
    AcquireTaskRequest,
    PullAppMessagesRequest,
    PullTaskInputRequest,
    SendTaskHeartbeatRequest,
)
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.constant import TaskType
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.error import FlowerError
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, ObjectPushError
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fedseg.flower import NO_OUTBOUND_TRAFFIC, bypass_proxy_for_loopback
from fedseg.support.files import write_secret
from fedseg.support.processes import LOOPBACK, ChildProcess, find_free_port, run_subprocess

TRANSFER_ERRORS = (httpx.HTTPError, FlowerError, ObjectPullError, ObjectPushError)
"""What Flower raises when the other process has exited or has revoked the task."""

MESSAGE_TTL_SECONDS = 3650 * 86_400
"""Effectively infinite, because Flower compares the sender's timestamp with the receiver's clock."""

MESSAGES_PUSHED = threading.Event()
"""Set it after `Grid.push_messages`, so that `run_simulation_engine` dispatches them before its next poll."""

_RETRY_TIMEOUT_SECONDS = 30
_MIN_POLL_SECONDS = 0.2
# How long a SuperNode sleeps when the SuperLink has no message. Its other sleeps are shorter, and wait for a task.
_SUPERNODE_IDLE_SECONDS = 3
# Flower requires an app for every run. This one is never loaded.
_EMPTY_APP = {
    "empty.py": b"app = None",
    "pyproject.toml": b"""
project = { name = "fedseg", version = "1.0.0" }
tool.flwr.app = { publisher = "fedseg", components = { serverapp = "empty:app", clientapp = "empty:app" } }
""",
}


class TaskError(Exception):
    """A task's message has expired, was withdrawn or is malformed. It may stay queued until the SuperNode restarts."""


def compute_poll_interval(elapsed_seconds: float, max_seconds: float) -> float:
    """Return the seconds until the next poll of a Flower API, which grow with `elapsed_seconds` to `max_seconds`."""
    return min(max(_MIN_POLL_SECONDS, elapsed_seconds / 4), max_seconds)


def run_simulation_engine(
    server_app: ServerApp, client_app: ClientApp, node_count: int, resources: dict[str, Any], worker_count: int
) -> None:
    """Run Flower's simulation with `worker_count` Ray actors, each of which reserves `resources`.

    `run_simulation` is deprecated, but its successor `flwr run` needs a SuperLink and thus an open Control API.
    """
    from flwr.server.superlink.fleet.vce import vce_api
    from flwr.simulation import run_simulation
    from flwr.simulation.ray_transport import ray_actor  # imports Ray, which a deployment does not need

    dispatch = vce_api.add_messages_to_queue

    def wait_for_push(timeout: float) -> None:
        MESSAGES_PUSHED.wait(timeout)
        MESSAGES_PUSHED.clear()

    def dispatch_on_push(state: Any, queue: Any, nodes_mapping: Any, stop: threading.Event) -> None:
        # The dispatcher sleeps for 0.1 s between polls by waiting on its stop event.
        wakeable_stop: Any = SimpleNamespace(is_set=stop.is_set, wait=wait_for_push)
        dispatch(state, queue, nodes_mapping, wakeable_stop)

    with (
        # Flower sizes its pool from the cluster's total resources, and would wait for actors that cannot start.
        patch.object(ray_actor, "pool_size_from_resources", lambda _: worker_count),
        patch.object(vce_api, "add_messages_to_queue", dispatch_on_push),
    ):
        run_simulation(server_app, client_app, node_count, backend_config={"client_resources": resources})


@contextmanager
def as_server() -> Iterator[None]:
    """Allow creating Messages outside a ServerApp, whose task normally provides the sender's ids."""
    unset_ids = [name for name in ("_task_id", "_run_id", "_node_id") if getattr(TaskIdentity, name) is None]
    for name in unset_ids:
        setattr(TaskIdentity, name, 0)
    try:
        yield
    finally:
        for name in unset_ids:
            setattr(TaskIdentity, name, None)


def discard_message(grid: Grid, message_id: str) -> None:
    """Delete a message from the SuperLink, which otherwise keeps its tensors until the recipient confirms them."""
    assert isinstance(grid, HttpGrid)
    request = ConfirmMessageReceivedRequest(node=grid.node, run_id=grid.run.run_id, message_object_id=message_id)
    grid._runtime_client.ConfirmMessageReceived(request)


def discard_replies(grid: Grid, node_id: int) -> None:
    """Delete the node's messages that are queued in the SuperLink. `pull_messages` would download them, or block."""
    assert isinstance(grid, HttpGrid)
    for message in grid._runtime_client.PullMessages(PullAppMessagesRequest()).messages_list:
        if message.metadata.src_node_id == node_id:
            discard_message(grid, message.metadata.message_id)


@contextmanager
def run_isolated(
    command: Sequence[str], options: Sequence[str | Path], directory: Path, ca_certificate: bytes | None = None
) -> Iterator[tuple[ChildProcess, RuntimeApi]]:
    """Run a SuperLink or a SuperNode in process isolation, and yield once it listens on a free loopback port.

    `command` ends with the program's name, and `directory` gets its log. Pass `ca_certificate` if it serves TLS.
    """
    port, secret = find_free_port(), secrets.token_bytes(32)
    secret_path = directory / "runtime.secret"
    write_secret(secret_path, secret)
    isolation_options = ["--isolation", "process", "--superexec-auth-secret-file", str(secret_path)]
    arguments = [*command, "--host", LOOPBACK, "--port", str(port), *isolation_options, *options]
    bypass_proxy_for_loopback()
    # Flower's scripts are next to this interpreter, even if its virtual environment is not activated.
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    variables = {"FLWR_HOME": str(directory / "flwr"), "FLWR_LOG_LEVEL": "WARNING", "PATH": search_path}
    # The default grace period lets a SuperNode deactivate its key. Otherwise it could reconnect only after a minute.
    with run_subprocess(
        arguments, os.environ | NO_OUTBOUND_TRAFFIC | variables, directory / f"{command[-1]}.log"
    ) as child:
        child.wait_for_port(LOOPBACK, port)
        yield child, RuntimeApi(f"{LOOPBACK}:{port}", secret, ca_certificate)


def run_supernode(clock_offset: float) -> None:
    """Run `flower-supernode` in this process, with two changes for which it has no option.

    The SuperLink rejects a node whose timestamps are over 5 s ahead of its clock or 305 s behind. This one signs the
    middle of that window, from `clock_offset`: the coordinator's Unix time minus `time.monotonic()`.

    It also polls sooner after a task. Otherwise each of a masked round's three exchanges takes at least 3 s.
    """
    from flwr.supernode import node_auth_http_interceptor, start_client_internal
    from flwr.supernode.cli import flower_supernode

    def get_timestamp() -> datetime:
        return datetime.fromtimestamp(time.monotonic() + clock_offset - TIMESTAMP_TOLERANCE / 2, UTC)

    was_idle = True
    state_start_time = time.monotonic()

    def sleep_adaptively(seconds: float) -> None:
        nonlocal was_idle, state_start_time
        if (is_idle := seconds >= _SUPERNODE_IDLE_SECONDS) != was_idle:
            was_idle, state_start_time = is_idle, time.monotonic()
        time.sleep(compute_poll_interval(time.monotonic() - state_start_time, seconds))

    vars(node_auth_http_interceptor)["now"] = get_timestamp
    vars(start_client_internal)["time"] = SimpleNamespace(sleep=sleep_adaptively)
    flower_supernode()


@dataclass(frozen=True)
class RuntimeApi:
    """A client for the loopback API of a SuperLink or a SuperNode."""

    address: str
    secret: bytes
    """Required to claim a task, because any local user can reach the port."""
    ca_certificate: bytes | None = None
    """None if the API does not use TLS."""

    def start_run(self, public_keys: Sequence[EllipticCurvePublicKey]) -> list[int]:
        """Start a run of an empty app, register a SuperNode for each of `public_keys`, and return their node ids.

        The public way is the `flwr` command, which takes 1.6 s to start and must run once per node.
        """
        content, _ = build_fab_from_files(_EMPTY_APP)
        with ControlHttpClient.from_server_address(self.address, False, self.ca_certificate, []) as control:
            control.StartRun(StartRunRequest(fab=Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)))
            requests = [RegisterNodeRequest(public_key=public_key_to_bytes(key)) for key in public_keys]
            return [control.RegisterNode(request).node_id for request in requests]

    @contextmanager
    def open_grid(self) -> Iterator[Grid]:
        """Claim the run's ServerApp task and yield its Grid, as `flwr-serverapp` does but without loading the app."""
        with self._open_task_queue(TaskType.SERVER_APP) as claim_task:
            token = claim_task()
        with self._open_task(token) as client:
            task = client.PullTaskInput(PullTaskInputRequest())
            # A new Message takes its sender from these.
            TaskIdentity.task_id = task.task_id
            TaskIdentity.run_id = task.run.run_id
            TaskIdentity.node_id = task.context.node_id
            with closing(HttpGrid(self.address, root_certificates=self.ca_certificate, token=token)) as grid:
                grid.set_run(run_from_proto(task.run))
                grid._retry_invoker.max_time = _RETRY_TIMEOUT_SECONDS  # Flower would retry a dead SuperLink forever
                yield grid

    @contextmanager
    def open_client_tasks(self, handler: Callable[[RecordDict], RecordDict | None]) -> Iterator[Callable[[], bool]]:
        """Yield a function that handles the next ClientApp task and returns whether there was one.

        It replaces `flwr-clientapp`. `handler` maps a request's content to the reply's, or to None for no reply.
        """

        def handle_next_task() -> bool:
            if not (token := claim_task()):
                return False
            with self._open_task(token) as client:
                try:
                    message, context, *_ = pull_task_input(client)
                    request = message.content
                except TRANSFER_ERRORS:
                    raise
                except Exception as error:
                    raise TaskError(f"The message of a ClientApp task cannot be read: {error!r}.") from error
                if (content := handler(request)) is not None:
                    push_message(client, Message(content, reply_to=message, ttl=MESSAGE_TTL_SECONDS), context)
                push_task_output(client, context, SubStatus.COMPLETED, "")
            return True

        with self._open_task_queue(TaskType.CLIENT_APP) as claim_task:
            yield handle_next_task

    @contextmanager
    def _open_task_queue(self, task_type: TaskType) -> Iterator[Callable[[], str]]:
        """Yield a function that claims the next task of `task_type` and returns its token, or "" if there is none."""
        methods = {"/flwr.proto.Runtime/AcquireTask"}
        interceptor = SuperExecAuthHttpInterceptor(master_secret=self.secret, protected_methods=methods)
        with self._create_client(interceptor) as client:
            yield lambda: client.AcquireTask(AcquireTaskRequest(supported_task_types=[task_type])).token

    @contextmanager
    def _open_task(self, token: str) -> Iterator[RuntimeHttpClient]:
        """Yield a client for the task with `token`, and send the heartbeats without which Flower revokes it."""
        with self._create_client(RuntimeTokenHttpInterceptor(token)) as client:

            def send_heartbeat() -> bool:
                try:
                    return client.SendTaskHeartbeat(SendTaskHeartbeatRequest()).success
                except TRANSFER_ERRORS:  # an exception would end the thread, and then make `stop` raise
                    return False

            sender = HeartbeatSender(send_heartbeat)
            sender.start()
            try:
                yield client
            finally:
                sender.stop()

    def _create_client(self, interceptor: Any) -> RuntimeHttpClient:
        is_insecure = self.ca_certificate is None
        return RuntimeHttpClient.from_server_address(self.address, is_insecure, self.ca_certificate, [interceptor])


if __name__ == "__main__":
    # python -m fedseg.flower.internals CLOCK_OFFSET flower-supernode OPTION...
    _, clock_offset_text, *sys.argv = sys.argv
    run_supernode(float(clock_offset_text))
