"""The coordinator's connection to the sites over a SuperLink's Grid, and the encoding of its messages."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import cache
from typing import NamedTuple

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedseg.deployment.protocol import EMPTY_MESSAGE, CoordinatorSession, SerializedMessage, SignedMessage, hash_file
from fedseg.flower.internals import (
    MESSAGE_TTL_SECONDS,
    TRANSFER_ERRORS,
    compute_poll_interval,
    discard_message,
    discard_replies,
)
from fedseg.support.logging import log
from fedseg.support.processes import ChildProcess

_FIELDS = ("json", "request_id", "nonce", "signature")
_PING_SECONDS = 10
_MAX_POLL_SECONDS = 1
# Bounds the number of updates in this process's memory, whatever the site count.
_MAX_DOWNLOADS = 4


def encode_message(message: SignedMessage, array_cache: dict[int, Array]) -> RecordDict:
    """Convert `message` to Flower records. With `array_cache`, a file for many sites is chunked and stored once."""
    values = (message.body.text, message.request_id, message.nonce, message.signature)
    records = RecordDict({"text": ConfigRecord(dict(zip(_FIELDS, values, strict=True)))})
    arrays = {
        name: array_cache.setdefault(id(content), Array("uint8", (len(content),), "safetensors", content))
        for name, content in message.body.files.items()
    }
    if arrays:  # even an empty record costs an HTTP request on each hop
        records["files"] = ArrayRecord(arrays)
    return records


def decode_message(records: RecordDict) -> SignedMessage:
    """Convert untrusted `records` to a message. A missing field becomes empty, and so fails the signature check."""
    record = records.config_records.get("text", ConfigRecord())
    text, request_id, nonce, signature = (str(record.get(field, "")) for field in _FIELDS)
    files = {name: array.data for name, array in records.array_records.get("files", {}).items()}
    return SignedMessage(SerializedMessage(text, files), request_id, nonce, signature)


class SiteNode(NamedTuple):
    """A site's Flower node id and signing session."""

    node_id: int
    session: CoordinatorSession


class _SentMessage(NamedTuple):
    message_id: str
    """Assigned by Flower, and not authenticated."""
    request_id: str


class GridSiteConnection:
    """A SiteConnection with at most one request in flight per site.

    Each request has a thread, because `Grid.pull_messages` blocks while a site uploads. If one of `processes` exits,
    the next call raises. `on_change` receives the connected sites whenever they change.
    """

    def __init__(
        self,
        grid: Grid,
        nodes: Mapping[str, SiteNode],
        processes: list[ChildProcess],
        on_change: Callable[[list[str]], None],
    ) -> None:
        self._grid = grid
        self._nodes = nodes
        self._processes = processes
        self._on_change = on_change
        self._connected_sites: list[str] = []
        self._futures: dict[str, Future[SerializedMessage | None]] = {}
        self._download_slots = threading.Semaphore(_MAX_DOWNLOADS)
        self._request_done = threading.Event()
        self._closed = threading.Event()

    def list_idle_sites(self) -> list[str]:
        self._update_connected_sites()
        return [site for site in self._connected_sites if site not in self._futures or self._futures[site].done()]

    def exchange(
        self, messages: Mapping[str, SerializedMessage], timeout: float, resend: bool = True
    ) -> Iterator[tuple[str, SerializedMessage]]:
        deadline = time.monotonic() + timeout
        pending_sites = set(messages)
        sent_sites: set[str] = set()
        array_cache: dict[int, Array] = {}
        hasher = cache(hash_file)
        while pending_sites:
            has_timed_out = time.monotonic() > deadline
            self._request_done.clear()
            idle_sites = self.list_idle_sites()
            for site in [site for site in sent_sites if self._futures[site].done()]:
                sent_sites.remove(site)
                if reply := self._futures.pop(site).result():
                    pending_sites.remove(site)
                    yield site, reply
            if has_timed_out:  # checked last, so that a reply that arrived while the caller was busy counts
                return
            for site in idle_sites:
                if site in pending_sites and site not in sent_sites:
                    session = self._nodes[site].session
                    # If the site's nonce is unknown, a ping fetches it, and a later iteration sends the request.
                    request = session.sign_request(messages[site], hasher) if session.nonce else session.sign_ping()
                    self._start_reply_thread(site, self._push_request(site, request, array_cache))
                    sent_sites.add(site)
            if not resend:
                pending_sites &= {*self._connected_sites, *sent_sites}
            if pending_sites:
                self._request_done.wait(_MAX_POLL_SECONDS)

    def close(self) -> None:
        self._closed.set()

    def _start_reply_thread(self, site: str, request: _SentMessage) -> None:
        future = self._futures[site] = Future()

        def resolve_future() -> None:
            try:
                reply = self._await_reply(site, request)
                if not self._closed.is_set():
                    if reply is None:  # a reconnecting site must not receive both this request and its retry
                        discard_message(self._grid, request.message_id)
                    discard_replies(self._grid, self._nodes[site].node_id)  # to earlier pings and lost requests
                future.set_result(reply)
            except Exception as error:
                future.set_exception(error)
            self._request_done.set()

        # A thread pool would block the interpreter's exit while a site uploads.
        threading.Thread(target=resolve_future, daemon=True).start()

    def _await_reply(self, site: str, request: _SentMessage) -> SerializedMessage | None:
        """Return the reply to `request`, or None if the site did not execute it or the reply was lost.

        Flower never reports a loss, nor resends what a node has confirmed. But a site replies in order, so its reply to
        a later ping reveals one. The ping may be lost too, and is replaced each time the wait has doubled.
        """
        start_time = time.monotonic()
        next_ping_seconds: float = _PING_SECONDS
        pings: list[_SentMessage] = []
        while not self._closed.wait(compute_poll_interval(time.monotonic() - start_time, _MAX_POLL_SECONDS)):
            replies = self._pull_verified_replies(site, [request, *pings])
            if replies or site not in self._connected_sites:
                reply = replies.get(request, EMPTY_MESSAGE)
                return None if reply == EMPTY_MESSAGE else reply
            elapsed_seconds = time.monotonic() - start_time
            if elapsed_seconds > next_ping_seconds:
                if pings:
                    discard_message(self._grid, pings.pop().message_id)
                pings.append(self._push_request(site, self._nodes[site].session.sign_ping(), {}))
                next_ping_seconds = 2 * elapsed_seconds
        return None

    def _push_request(self, site: str, request: SignedMessage, array_cache: dict[int, Array]) -> _SentMessage:
        content = encode_message(request, array_cache)
        message = Message(content, self._nodes[site].node_id, MessageType.QUERY, ttl=MESSAGE_TTL_SECONDS)
        (message_id,) = self._grid.push_messages([message])
        return _SentMessage(message_id, request.request_id)

    def _pull_verified_replies(self, site: str, requests: list[_SentMessage]) -> dict[_SentMessage, SerializedMessage]:
        """Return the replies to `requests` that have arrived with the site's signature."""
        by_message_id = {request.message_id: request for request in requests}
        replies = {}
        for message in self._pull_messages(list(by_message_id)):
            request = by_message_id.get(message.metadata.reply_to_message_id)
            reply = decode_message(message.content) if message.has_content() else None
            if request and reply and self._nodes[site].session.verify_reply(reply, request.request_id):
                replies[request] = reply.body
            else:
                log.warning(
                    "Ignored a reply without a valid signature of site %s. Either the site runs an older fedseg, or "
                    "another node forged the reply.",
                    site,
                )
        return replies

    def _pull_messages(self, message_ids: list[str]) -> list[Message]:
        try:
            with self._download_slots:
                return list(self._grid.pull_messages(message_ids))
        except TRANSFER_ERRORS:
            raise
        except Exception:
            log.debug("Ignored a Flower message that cannot be decoded:", exc_info=True)
            return []

    def _update_connected_sites(self) -> None:
        for process in self._processes:
            process.check_running()
        node_ids = set(self._grid.get_node_ids())
        previous_sites = self._connected_sites
        self._connected_sites = [site for site, node in self._nodes.items() if node.node_id in node_ids]
        for site in sorted(set(previous_sites) ^ set(self._connected_sites)):
            log.info("Site %s %s.", site, "disconnected" if site in previous_sites else "connected")
        if previous_sites != self._connected_sites:
            self._on_change(self._connected_sites)
