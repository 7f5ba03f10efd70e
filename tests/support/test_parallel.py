import threading

from fedseg.support.memory import get_memory_limit, reserve_memory
from fedseg.support.parallel import map_in_threads


def test_item_that_runs_out_of_memory_is_retried_once():
    attempts = []

    def process_item(item):
        attempts.append(item)
        if item == "huge" or (item == "large" and attempts.count(item) == 1):
            raise MemoryError
        return item

    large, huge, small = map_in_threads(process_item, ["large", "huge", "small"], thread_count=2)
    assert (large, small) == ("large", "small")
    assert str(huge).startswith("huge: this machine ran out of memory")


def test_items_run_together_only_if_their_reservations_fit():
    def meet_other_item(barrier, byte_count, timeout):
        reserve_memory(byte_count)
        try:
            return barrier.wait(timeout) >= 0
        except threading.BrokenBarrierError:
            return False

    small_items = [(threading.Barrier(2), 1, 60)] * 2
    large_items = [(threading.Barrier(2), get_memory_limit(), 0.1)] * 2
    for items, expected in ((small_items, True), (large_items, False)):
        assert list(map_in_threads(lambda item: meet_other_item(*item), items, thread_count=2)) == [expected] * 2
