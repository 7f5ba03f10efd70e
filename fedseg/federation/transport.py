"""The interface through which the round loop sends requests to clients, and its in-process implementation."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from fedseg.errors import FedsegError
from fedseg.federation.client import Client
from fedseg.federation.context import RunContext
from fedseg.federation.messages import ClientRequest, Reply, format_timeout_message
from fedseg.federation.store import TensorStore

MAX_ATTEMPTS = 2
"""How often a client is sent the same request before it counts as failed."""


class Transport(Protocol):
    def exchange(self, requests: Sequence[ClientRequest]) -> Iterator[Reply]:
        """Send `requests`, and yield one reply per request, in the same order and as soon as each is available."""


class InProcessTransport:
    """Runs the clients sequentially in this process, where a debugger can step into them."""

    def __init__(self, context: RunContext, store: TensorStore) -> None:
        self._client = Client(context, store)
        self._timeout = context.experiment.runtime.timeout

    def exchange(self, requests: Sequence[ClientRequest]) -> Iterator[Reply]:
        for request in requests:
            with _run_watchdog(self._timeout) as heartbeat:
                reply = self._client.handle(request, heartbeat)
            yield reply


@contextmanager
def _run_watchdog(timeout: float) -> Iterator[Callable[[], None]]:
    """Yield a heartbeat function, and raise FedsegError in the block if `timeout` seconds pass after its last call.

    Outside the main thread this does nothing, because only the main thread receives signals.
    """
    if threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return

    def raise_timeout(*_: object) -> None:
        raise FedsegError(format_timeout_message(timeout))

    def reset_timer() -> None:
        signal.setitimer(signal.ITIMER_REAL, timeout)

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    previous_timer = signal.getitimer(signal.ITIMER_REAL)
    try:
        yield reset_timer
    finally:
        signal.setitimer(signal.ITIMER_REAL, *previous_timer)
        signal.signal(signal.SIGALRM, previous_handler)
