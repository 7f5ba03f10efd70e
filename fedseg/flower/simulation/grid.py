"""Both ends of Flower's Grid: the ClientApp, and the server's transport. Messages name tensors in the store."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedseg.errors import FedsegError
from fedseg.federation.messages import (
    REPLY_ADAPTER,
    REQUESTS_ADAPTER,
    ClientRequest,
    ErrorReply,
    EvaluateRequest,
    Reply,
    TrainRequest,
    format_timeout_message,
)
from fedseg.flower.internals import MESSAGE_TTL_SECONDS, MESSAGES_PUSHED
from fedseg.flower.simulation import STARTUP_TIMEOUT_SECONDS, EngineJob

RECORD_KEY = "fedseg"

_POLL_SECONDS = 0.005
_WORKER_DIED = "its worker process died, possibly out of memory. Lower runtime.workers or training.patch."


def pack_fields(**fields: str | int) -> RecordDict:
    """Return message content with `fields` in one ConfigRecord under RECORD_KEY."""
    return RecordDict({RECORD_KEY: ConfigRecord(dict(fields))})


def build_client_app() -> ClientApp:
    """Return the ClientApp. It keeps no state in Flower's Context, which is pickled with every message."""
    app = ClientApp()
    app.query()(_describe_node)
    app.train()(_handle_request)
    app.evaluate()(_handle_request)
    return app


def _describe_node(message: Message, context: Context) -> Message:
    config = context.node_config
    content = pack_fields(index=int(config["partition-id"]), node_count=int(config["num-partitions"]))
    return Message(content, reply_to=message)


def _handle_request(message: Message, _: Context) -> Message:
    from fedseg.flower.simulation.worker import load_client  # imports torch, which the engine's process must not

    fields = {key: str(value) for key, value in message.content[RECORD_KEY].items()}
    (request,) = REQUESTS_ADAPTER.validate_json(fields["request"])
    try:
        client, record_heartbeat = load_client(fields["job"])
        reply = client.handle(request, partial(record_heartbeat, int(fields["index"])))
    except (FedsegError, OSError) as error:  # the run cannot be loaded, which Flower would report as a dead worker
        reply = ErrorReply(reason=str(error), is_fatal=True)
    return Message(pack_fields(reply=reply.model_dump_json()), reply_to=message)


class _WorkerLostError(Exception):
    """A worker died or hung on the request at `index` (None if unknown). Flower cannot replace a worker."""

    def __init__(self, index: int | None, reason: str) -> None:
        self.index = index
        self.reason = reason

    def build_reply(self, index: int) -> ErrorReply:
        return ErrorReply(cause="lost" if index == self.index else "interrupted", reason=self.reason, is_fatal=True)


class GridTransport:
    """Sends requests over a Grid. Any node can run any client, and Flower dispatches messages in node order."""

    def __init__(self, grid: Grid, job: EngineJob) -> None:
        self._grid = grid
        self._job = job
        self._node_ids = _discover_nodes(grid)

    def exchange(self, requests: Sequence[ClientRequest]) -> Iterator[Reply]:
        """Yield a reply for each of `requests`, in order. If a worker is lost, the missing ones are fatal errors."""
        node_ids = itertools.cycle(self._node_ids)
        pending: dict[str, int] = {}  # request index by message id
        replies: dict[int, Reply] = {}
        # Workers on one GPU are serialized. Client order then lets the server aggregate each update on arrival.
        parallel_count = min(self._job.workers or 1, len(self._job.gpu_ids) or len(requests))
        for next_index, batch in enumerate(
            _schedule_requests(requests, parallel_count, self._get_max_pending(requests))
        ):
            if batch:
                messages = [self._build_message(index, requests[index], next(node_ids)) for index in batch]
                pending.update(zip(self._grid.push_messages(messages), batch, strict=True))
                MESSAGES_PUSHED.set()
            try:
                self._wait_for_reply(next_index, pending, replies)
            except _WorkerLostError as error:
                yield from (
                    replies.get(index) or error.build_reply(index) for index in range(next_index, len(requests))
                )
                return
            yield replies.pop(next_index)

    def _get_max_pending(self, requests: Sequence[ClientRequest]) -> int:
        """Return how many of `requests` may be sent before their replies are consumed."""
        if self._job.max_concurrent_requests:
            # Flower's pool reuses its most recent actor, so this limit also keeps further actors off the GPUs.
            return self._job.max_concurrent_requests
        if all(isinstance(request, EvaluateRequest) for request in requests):  # these add nothing to the store
            return len(requests)
        return self._job.max_pending_updates or len(requests)

    def _build_message(self, index: int, request: ClientRequest, node_id: int) -> Message:
        self._job.get_heartbeat_path(index).unlink(missing_ok=True)
        request_json = REQUESTS_ADAPTER.dump_json([request]).decode()
        content = pack_fields(job=self._job.model_dump_json(), request=request_json, index=index)
        message_type = MessageType.EVALUATE if isinstance(request, EvaluateRequest) else MessageType.TRAIN
        return Message(content, node_id, message_type, ttl=MESSAGE_TTL_SECONDS, group_id=str(request.round))

    def _wait_for_reply(self, next_index: int, pending: dict[str, int], replies: dict[int, Reply]) -> None:
        """Poll the grid, moving requests from `pending` to `replies`, until that at `next_index` has its reply."""
        last_reply_time = last_check_time = time.time()
        while next_index not in replies:
            time.sleep(_POLL_SECONDS)
            for message in self._grid.pull_messages(list(pending)):
                index = pending.pop(message.metadata.reply_to_message_id)
                if message.has_error():
                    # A dead actor also fails requests that it never started, which have no heartbeat.
                    raise _WorkerLostError(
                        index if self._job.get_heartbeat_path(index).exists() else None, _WORKER_DIED
                    )
                replies[index] = REPLY_ADAPTER.validate_json(str(message.content[RECORD_KEY]["reply"]))
                last_reply_time = time.time()
            if pending and time.time() > last_check_time + 1:
                self._check_heartbeats(pending.values(), last_reply_time)
                last_check_time = time.time()

    def _check_heartbeats(self, indices: Iterable[int], last_reply_time: float) -> None:
        """Raise _WorkerLostError if a started request has no recent heartbeat, or if none of `indices` starts."""
        paths = {index: self._job.get_heartbeat_path(index) for index in indices}
        heartbeats = [(path.stat().st_mtime, index) for index, path in paths.items() if path.exists()]
        oldest_time, index = min(heartbeats) if heartbeats else (last_reply_time, None)
        if time.time() > oldest_time + (self._job.timeout if heartbeats else STARTUP_TIMEOUT_SECONDS):
            raise _WorkerLostError(index, format_timeout_message(self._job.timeout))


def _schedule_requests(requests: Sequence[ClientRequest], worker_count: int, max_pending: int) -> Iterator[list[int]]:
    """For each request in order, yield the indices of the requests to send before waiting for its reply.

    At most `max_pending` are sent and not yet consumed. Those with the most steps go first, so that no worker starts a
    long request while the others run out of work.
    """
    indices = range(len(requests))
    lengths = [
        request.step_count if isinstance(request, TrainRequest) and worker_count > 1 else 0 for request in requests
    ]
    by_length = sorted(indices, key=lambda index: -lengths[index])
    longest = by_length[: min(worker_count, max_pending - 1)]
    priority = longest + [index for index in indices if index not in longest]
    for next_index in indices:
        batch = set(priority[max_pending + next_index - 1 if next_index else 0 : max_pending + next_index])
        yield [index for index in by_length if index in batch]


def _discover_nodes(grid: Grid) -> list[int]:
    """Return all node ids in partition order. Ids are random and appear one by one, so each node is queried."""
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    node_ids: dict[int, int] = {}
    expected_count = None
    while len(node_ids) != expected_count:
        if time.monotonic() > deadline:
            raise FedsegError(
                f"Only {len(node_ids)} Flower node(s) started in {STARTUP_TIMEOUT_SECONDS} s. See flower.log."
            )
        new_ids = set(grid.get_node_ids()) - set(node_ids.values())
        queries = [Message(pack_fields(), node_id, MessageType.QUERY) for node_id in new_ids]
        for message in grid.send_and_receive(queries, timeout=deadline - time.monotonic()):
            if message.has_error():
                raise FedsegError(f"A Flower worker failed to start: {message.error.reason}")
            fields = message.content[RECORD_KEY]
            node_ids[int(str(fields["index"]))] = message.metadata.src_node_id
            expected_count = int(str(fields["node_count"]))
        time.sleep(_POLL_SECONDS)
    return [node_ids[index] for index in sorted(node_ids)]
