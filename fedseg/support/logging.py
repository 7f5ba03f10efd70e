"""The package's logger. Progress is a log record, so one mechanism feeds a terminal, a file and a parent process."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

log = logging.getLogger("fedseg")
log.setLevel(logging.INFO)


class Progress(NamedTuple):
    """How many of a stage's items are completed."""

    stage: str
    completed: int
    total: int
    detail: str = ""


def report_progress(progress: Progress) -> None:
    log.info("%s %d/%d  %s", *progress, extra={"progress": progress})


def get_progress(record: logging.LogRecord) -> Progress | None:
    """Return the progress that `report_progress` attached to `record`, or None for any other record."""
    return getattr(record, "progress", None)


def format_truncated_list(names: Sequence[str], max_count: int = 10) -> str:
    """Join the first `max_count` of `names` with commas, followed by "..." if there are more."""
    return ", ".join([*names[:max_count], "..."] if len(names) > max_count else names)


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that gives a value of 2 or more."""
    for unit, unit_seconds in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"


def track_progress[T](items: Iterable[T], stage: str, total: int) -> Iterator[T]:
    """Yield `items`, and report the progress of `stage` after each one."""
    for completed, item in enumerate(items, start=1):
        yield item
        report_progress(Progress(stage, completed, total))
