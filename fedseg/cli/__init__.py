"""The command line's entry point. It imports nothing slow, so that Ctrl-C is handled from the start."""

import atexit
import gc
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

INTERRUPTED_EXIT_STATUS = 130

_RETRY_SECONDS = 0.02
_IMPORT_TIMEOUT_SECONDS = 5.0


def main() -> None:
    atexit.register(_collect_garbage_at_exit)
    try:
        with _handle_signals():
            from fedseg.cli.app import app

            if signal.setitimer(signal.ITIMER_REAL, 0)[0]:  # a deferred signal, on which Typer would exit silently
                raise KeyboardInterrupt
            # A name that the terminal cannot encode must not crash the output.
            sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
            app(prog_name="fedseg")
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(INTERRUPTED_EXIT_STATUS)


@contextmanager
def _handle_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGINT, SIGTERM and SIGHUP.

    It is deferred during an import, since an interrupted library may crash, raise another exception or ignore it.
    """
    signal_time: float | None = None

    def raise_interrupt(_number: int, frame: FrameType | None) -> None:
        nonlocal signal_time
        signal_time = signal_time or time.monotonic()
        if _is_importing(frame) and time.monotonic() < signal_time + _IMPORT_TIMEOUT_SECONDS:
            signal.signal(signal.SIGALRM, raise_interrupt)
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
            return
        signal_time = None
        signal.setitimer(signal.ITIMER_REAL, 0)
        raise KeyboardInterrupt

    # An ignored signal stays ignored, such as SIGHUP under nohup.
    candidates = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    signal_numbers = [number for number in candidates if signal.getsignal(number) != signal.SIG_IGN]
    for number in signal_numbers:
        signal.signal(number, raise_interrupt)
    try:
        yield
    finally:
        # During interpreter shutdown, an exception could only be printed as a traceback.
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)


def _is_importing(frame: FrameType | None) -> bool:
    """Return whether `frame` or one of its callers is in importlib."""
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _collect_garbage_at_exit() -> None:
    """Collect once, to close files that a plug-in left open, and skip Python's final collections, which take 0.5 s."""
    gc.collect()
    if "triton" not in sys.modules:  # Triton would report every frozen object as a leak
        gc.freeze()
