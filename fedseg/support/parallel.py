"""Process cases on several cores. Threads suffice, since decompression and array operations release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

from threadpoolctl import threadpool_limits

from fedseg.errors import CaseOutOfMemoryError, FedsegError
from fedseg.support.memory import MemoryBudget, get_memory_limit

# Processing a 1 mm case takes about 0.3 GiB.
MAX_CONCURRENT_CASES = 16
_MAX_MEMORY_FRACTION = 0.5


def count_usable_cores() -> int:
    return os.process_cpu_count() or 1


@contextmanager
def use_single_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread. While cases run in parallel, more threads gain nothing and spin-wait."""
    with threadpool_limits(1, user_api="blas"):
        yield


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int | None = None
) -> Iterator[R | FedsegError]:
    """Yield `function(item)`, or the FedsegError that it raised, in order and at most `thread_count` items ahead.

    An item waits in `reserve_memory` until it fits beside the others. If it still runs out of memory, it is retried
    once, after the other running items have finished.
    """
    thread_count = thread_count or min(count_usable_cores(), MAX_CONCURRENT_CASES)
    pending: deque[tuple[T, Future[R | FedsegError]]] = deque()
    budget = MemoryBudget(_MAX_MEMORY_FRACTION * get_memory_limit())

    def process_item(item: T) -> R | FedsegError:
        try:
            with budget.track_job():
                return function(item)
        except MemoryError:
            return CaseOutOfMemoryError(getattr(item, "id", item))
        except FedsegError as error:
            # The traceback and the cause would keep the case's arrays alive.
            error.__cause__ = error.__context__ = None
            return error.with_traceback(None)

    def finish_oldest() -> R | FedsegError:
        item, future = pending.popleft()
        if thread_count > 1 and isinstance(future.result(), CaseOutOfMemoryError):
            wait([other for _, other in pending])
            return process_item(item)
        return future.result()

    with ThreadPoolExecutor(thread_count) as pool:
        try:
            for item in items:
                pending.append((item, pool.submit(process_item, item)))
                if len(pending) > thread_count:
                    yield finish_oldest()
            while pending:
                yield finish_oldest()
        finally:
            pool.shutdown(cancel_futures=True)
