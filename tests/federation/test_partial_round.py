"""A run that stops in mid-round, after some clients' previous states were freed."""

import os
import signal

import pytest

from fedseg import FedsegError
from fedseg.algorithms.aggregation import Aggregator
from fedseg.algorithms.base import RunningSum
from fedseg.federation.client import Client
from fedseg.federation.messages import ErrorReply, TrainRequest
from fedseg.federation.round import Round
from fedseg.federation.store import MemoryTensorStore
from fedseg.runs.directory import get_last_committed_round
from fedseg.runs.resources import open_file_store
from fedseg.tensors import is_channels_last
from tests.federation.test_modes import SMALL_NETWORK
from tests.helpers import downsample_cohort, has_same_weights, write_small_cohort

# No checkpoint is due before the last round. Clients 11, 13 and 14 train, in this order.
SETTINGS = ("training.rounds=3", "training.steps=1", "runtime.checkpoint_share=1e-9", *SMALL_NETWORK)
MUTATING_PLUGIN = """
from fedseg.algorithms import Algorithm

class Mutating(Algorithm):
    def step(self, delta, state):
        return {name: tensor.mul_(0.5) for name, tensor in delta.items()}
"""


class FaultInjector:
    def __init__(self, monkeypatch):
        self.faults = {}
        """A reply or an exception, by round and client."""
        self.trained = []
        handle = Client.handle

        def handle_with_faults(client, request, heartbeat):
            key = (request.round, request.client)
            if isinstance(request, TrainRequest):
                if isinstance(fault := self.faults.get(key), BaseException):
                    raise fault
                self.trained.append(key)
                if fault:
                    return fault
            return handle(client, request, heartbeat)

        monkeypatch.setattr(Client, "handle", handle_with_faults)

    def reset(self):
        self.faults.clear()
        self.trained.clear()


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return downsample_cohort(write_small_cohort(tmp_path_factory.mktemp("cohort"), {11: 1, 13: 2, 14: 1}))


@pytest.fixture
def injector(monkeypatch):
    return FaultInjector(monkeypatch)


def assert_same_run(actual, expected):
    models = [path.relative_to(expected.path) for path in expected.path.rglob("*.safetensors")]
    assert models
    assert all(has_same_weights(actual.path / model, expected.path / model) for model in models)
    records = [[record.model_dump(exclude={"seconds"}) for record in run.read_rounds()] for run in (actual, expected)]
    assert records[0] == records[1]


@pytest.mark.parametrize(
    "settings",
    [
        ("algorithm.name=scaffold", "training.compression=int8"),
        ("algorithm.name=fedcostwavg",),
        ("algorithm.name=fedbn", "runtime.quorum=0.5"),
        ("mode=local",),
    ],
    ids=" ".join,
)
def test_interrupt_in_mid_round_loses_no_accepted_update(settings, train, injector):
    injector.faults[3, "14"] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        train("run", *SETTINGS, *settings)
    injector.reset()
    resumed = train("run", *SETTINGS, *settings)
    assert injector.trained == [(3, "14")]
    assert_same_run(resumed, train("uninterrupted", *SETTINGS, *settings))


def test_secure_aggregation_round_is_repeated_from_the_previous_states(train, injector):
    settings = (*SETTINGS, "privacy.secure_aggregation=true")
    injector.faults[3, "14"] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        train("run", *settings)
    injector.reset()
    resumed = train("run", *settings)
    assert injector.trained == [(3, "11"), (3, "13"), (3, "14")]
    assert_same_run(resumed, train("uninterrupted", *settings))


@pytest.fixture
def failed_run(train, injector):
    """Client 11's update of round 3 is summed, and client 14's waits behind client 13."""
    injector.faults[3, "13"] = ErrorReply(reason="broken")
    with pytest.raises(FedsegError, match="Client 13 failed in round 3"):
        train("run", *SETTINGS)
    injector.trained.clear()


def test_only_the_failed_client_trains_again(failed_run, train, injector):
    injector.reset()
    resumed = train("run", *SETTINGS)
    assert injector.trained == [(3, "13")]
    assert_same_run(resumed, train("uninterrupted", *SETTINGS))


def test_sums_weighted_for_all_clients_are_not_resumed_under_a_quorum(failed_run, train, caplog):
    settings = (*SETTINGS, "runtime.quorum=0.5")
    assert_same_run(train("run", *settings), train("uninterrupted", *settings))
    assert "repeats the rounds since the previous checkpoint" in caplog.text


def test_interrupt_after_a_plugin_has_modified_the_sums(train, injector, monkeypatch, tmp_path):
    (tmp_path / "mutating.py").write_text(MUTATING_PLUGIN)
    settings = (*SETTINGS, f"algorithm.name={tmp_path / 'mutating.py'}:Mutating")

    validate_if_due = Round._validate_if_due

    def interrupt_last_round(self):
        if self.training_state.round == 3:
            raise KeyboardInterrupt
        return validate_if_due(self)

    with monkeypatch.context() as patch:
        patch.setattr(Round, "_validate_if_due", interrupt_last_round)
        with pytest.raises(KeyboardInterrupt):
            train("run", *settings)
    injector.reset()
    resumed = train("run", *settings)
    assert injector.trained == []
    assert_same_run(resumed, train("uninterrupted", *settings))


@pytest.mark.parametrize(("error", "checkpoint_round"), [(KeyboardInterrupt, 2), (MemoryError, 0)])
def test_partly_added_update_never_reaches_a_checkpoint(
    error, checkpoint_round, train, injector, monkeypatch, tmp_path
):
    """A signal waits for the transaction's end. An exception aborts it, and no checkpoint is written."""
    add = Aggregator.add

    def add_and_fail(aggregator, groups):
        add(aggregator, groups)
        if injector.trained[-1] == (3, "13"):
            if error is MemoryError:
                raise MemoryError
            os.kill(os.getpid(), signal.SIGINT)

    # A test process that was started in the background ignores SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(Aggregator, "add", add_and_fail)
            with pytest.raises(error):
                train("run", *SETTINGS)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert get_last_committed_round(tmp_path / "run" / "checkpoints") == checkpoint_round
    assert_same_run(train("run", *SETTINGS), train("uninterrupted", *SETTINGS))


@pytest.mark.parametrize("setting", ["algorithm.name=fednova", "algorithm.name=fedcostwavg", "mode=local"])
def test_store_contains_one_state_per_client_plus_one_in_training(setting, train, monkeypatch):
    state_counts, put = [], MemoryTensorStore.put

    def put_and_count(store, name, tensors):
        put(store, name, tensors)
        state_counts.append(sum(name.startswith("client-") for name in store.list_entries()))

    monkeypatch.setattr(MemoryTensorStore, "put", put_and_count)
    train("run", *SETTINGS, setting)
    assert max(state_counts) == 3 + 1


@pytest.mark.parametrize("algorithm", ["scaffold", "fedper"])
def test_channels_last_updates_change_no_weight(algorithm, train, injector, monkeypatch):
    settings = (*SETTINGS, f"algorithm.name={algorithm}")
    expected = train("contiguous", *settings)
    monkeypatch.setattr("fedseg.federation.updates._MIN_KERNEL_NUMEL", 0)
    monkeypatch.setattr("fedseg.runs.lifecycle.open_store", open_file_store)
    channels_last_sums, get_result = [], RunningSum.get_result

    def record_layout(running_sum):
        channels_last_sums.extend(filter(is_channels_last, running_sum.tensors.values()))
        return get_result(running_sum)

    monkeypatch.setattr(RunningSum, "get_result", record_layout)
    injector.faults[3, "14"] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        train("run", *settings)
    injector.reset()
    assert channels_last_sums
    assert_same_run(train("run", *settings), expected)
