"""GridTransport on simulated workers, whose clock counts training steps."""

import heapq
from pathlib import Path

import pytest
from flwr.app import Message

from fedseg.federation.messages import REQUESTS_ADAPTER, TrainReply, TrainRequest
from fedseg.flower.internals import as_server
from fedseg.flower.simulation import EngineJob, grid
from fedseg.flower.simulation.grid import RECORD_KEY, pack_fields


class FakeGrid:
    """As in Flower's engine, messages join one queue in the order of their nodes, and each free worker takes one."""

    def __init__(self, workers):
        self.workers = workers
        self.queue = []
        self.running = []
        self.clock = 0
        self.finished = 0

    def push_messages(self, messages):
        for message in sorted(messages, key=lambda message: message.metadata.dst_node_id):
            (request,) = REQUESTS_ADAPTER.validate_json(message.content[RECORD_KEY]["request"])
            message.metadata.__dict__["_message_id"] = request.client
            self.queue.append((request, message))
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, _):
        while self.queue and len(self.running) < self.workers:
            request, message = self.queue.pop(0)
            heapq.heappush(self.running, (self.clock + request.step_count, request.client_index, message))
        self.clock, client_index, message = heapq.heappop(self.running)
        self.finished += 1
        return [
            Message(pack_fields(reply=TrainReply(loss=client_index, device="").model_dump_json()), reply_to=message)
        ]


@pytest.fixture
def simulate_round(monkeypatch, tmp_path):
    def simulate_round(steps, workers, max_pending=None, **fields):
        """Return the round's duration in steps, and the maximum number of pending updates."""
        monkeypatch.setattr(grid, "_discover_nodes", lambda _: list(range(1, len(steps) + 1)))
        monkeypatch.setattr(grid, "_POLL_SECONDS", 0)
        runtime = {"timeout": 60, "workers": workers, "threads": 1, "device": "cpu", "ray_address": None}
        fields["max_pending_updates"] = max_pending
        job = EngineJob(run_directory=Path(), store_directory=tmp_path, node_count=len(steps), **fields, **runtime)
        requests = [
            TrainRequest(
                client=str(index), group_index=0, round=1, client_index=index, state_round=None, step_count=step_count
            )
            for index, step_count in enumerate(steps)
        ]
        fake_grid = FakeGrid(workers)
        pending_counts = []
        with as_server():
            for index, reply in enumerate(grid.GridTransport(fake_grid, job).exchange(requests)):
                assert reply.loss == index
                pending_counts.append(fake_grid.finished - index)
        assert fake_grid.finished == len(pending_counts) == len(steps)
        return fake_grid.clock, max(pending_counts)

    return simulate_round


@pytest.mark.parametrize(
    ("steps", "workers", "duration"),
    [
        ([3, 5, 4, 2, 6, 13, 4, 3, 13, 2, 55], 4, 55),
        ([3, 5, 4, 2, 6, 13, 4, 3, 13, 2, 55], 2, 55),
        ([1] * 219 + [100], 4, 100),
        ([10] * 12, 4, 30),
    ],
)
def test_round_lasts_as_long_as_the_longest_client_or_the_mean_worker_load(simulate_round, steps, workers, duration):
    assert simulate_round(steps, workers, max_pending=8 * workers)[0] == duration


def test_pending_updates_are_bounded_behind_a_slow_client(simulate_round):
    assert simulate_round([1000] + [1] * 219, workers=2, max_pending=16)[1] == 16


@pytest.mark.parametrize("max_pending", [1, 2, 3, 5])
def test_long_requests_count_towards_max_pending(simulate_round, max_pending):
    assert simulate_round([9, 1, 1, 1, 1, 1, 1, 4, 4], workers=3, max_pending=max_pending)[1] == max_pending


def test_flwr_run_leaves_surplus_actors_idle(simulate_round):
    assert simulate_round([1] * 8, workers=8, max_concurrent_requests=2)[0] == 4


def test_two_workers_on_one_gpu_both_get_requests(simulate_round):
    assert simulate_round([1] * 8, workers=2, gpu_ids=["0"])[0] == 4


def test_one_gpu_trains_in_client_order(simulate_round):
    assert simulate_round([1, 2, 4, 8, 16], workers=2, gpu_ids=["0"])[1] == 1


def test_single_worker_leaves_no_update_pending(simulate_round):
    assert simulate_round([1, 2, 3, 50], workers=1) == (56, 1)
