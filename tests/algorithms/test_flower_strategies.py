"""`flower:NAME` algorithms, compared with the same strategy in Flower's own loop."""

import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as stock

from fedseg import FedsegError
from fedseg.algorithms import ServerState, Update
from fedseg.algorithms.aggregation import aggregate_updates
from fedseg.algorithms.context import flatten_state, unflatten_state
from fedseg.config import load_experiment
from fedseg.config.loading import dump_experiment
from fedseg.deployment.protocol import select_public_settings
from fedseg.flower.internals import as_server
from fedseg.flower.strategy import freeze_gc
from fedseg.runs.lifecycle import get_plugins
from fedseg.tensors import load_tensors, save_tensors
from tests.federation.test_modes import assert_resumes
from tests.helpers import TINY

ROUND_COUNT = 4
CASE_COUNTS = (3, 64, 11, 17, 5, 8, 29)
INITIAL_WEIGHTS = {"w": np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3), "mean": np.ones(3, np.float32)}
HEADER = """
import collections, random, numpy, torch
from flwr.app import Array, ArrayRecord, MetricRecord
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAvg, FedAvgM
"""


def sample_delta(round_number, client, name):
    rng = np.random.default_rng([round_number, client, len(name)])
    return rng.standard_normal(INITIAL_WEIGHTS[name].shape, np.float32) * (9 if client == 1 else 1)


def load_strategy(name, **settings):
    return load_experiment(TINY, {"algorithm": {"name": f"flower:{name}", **settings}}).algorithm


def run_in_fedseg(algorithm, tmp_path):
    """Aggregate all rounds, saving and reloading the server state after each as a checkpoint does."""
    state = ServerState(
        {"w": torch.tensor(INITIAL_WEIGHTS["w"])},
        {"mean": torch.tensor(INITIAL_WEIGHTS["mean"])},
        len(CASE_COUNTS),
        sum(CASE_COUNTS),
    )
    for state.round in range(1, ROUND_COUNT + 1):
        deltas = [
            {name: torch.tensor(sample_delta(state.round, client, name)) for name in INITIAL_WEIGHTS}
            for client in range(7)
        ]
        updates = [
            Update(str(client), case_count, 1, 1.0, [1 + client / 2], {"delta": deltas[client]}.copy)
            for client, case_count in enumerate(CASE_COUNTS)
        ]
        aggregate_updates(algorithm, updates, state)
        save_tensors(tmp_path / f"memory-{state.round}", flatten_state(state.memory, "memory"))
        state.memory = unflatten_state(load_tensors(tmp_path / f"memory-{state.round}"))
    return state


class FakeGrid:
    def get_node_ids(self):
        return range(len(CASE_COUNTS))

    def push_messages(self, messages):
        training = [message for message in messages if message.metadata.message_type == "train"]
        self.sent = sorted(training, key=lambda message: message.metadata.dst_node_id)
        for message in self.sent:
            message.metadata.__dict__["_message_id"] = message.object_id
        return [message.metadata.message_id for message in self.sent]

    def pull_messages(self, _):
        return [self.build_reply(message) for message in self.sent]

    def build_reply(self, message):
        client, round_number = message.metadata.dst_node_id, message.content["config"]["server-round"]
        arrays = {
            name: Array(x.numpy() + sample_delta(round_number, client, name))
            for name, x in message.content["arrays"].items()
        }
        metrics = MetricRecord({"num-examples": CASE_COUNTS[client], "train_loss": 1 + client / 2})
        return Message(RecordDict({"arrays": ArrayRecord(arrays), "metrics": metrics}), reply_to=message)


def run_in_flower(strategy, names=tuple(INITIAL_WEIGHTS)):
    with as_server(), freeze_gc():
        result = strategy.start(
            FakeGrid(), ArrayRecord({name: Array(INITIAL_WEIGHTS[name]) for name in names}), ROUND_COUNT
        )
    return {name: array.numpy() for name, array in result.arrays.items()}


def assert_weights_close(state, expected):
    for name, array in expected.items():
        np.testing.assert_allclose((state.parameters | state.buffers)[name], array, rtol=1e-5, atol=1e-6)


@pytest.fixture
def write_strategy(tmp_path):
    def write_strategy(source):
        (tmp_path / "mine.py").write_text(HEADER + textwrap.dedent(source))
        return f"{tmp_path / 'mine.py'}:Mine"

    return write_strategy


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("FedAvg", {}),
        ("FedMedian", {}),
        ("FedTrimmedAvg", {"beta": 0.3}),
        ("Krum", {"num_malicious_nodes": 1}),
        ("MultiKrum", {"num_malicious_nodes": 1, "num_nodes_to_select": 3}),
        ("Bulyan", {"num_malicious_nodes": 1}),
    ],
)
def test_strategies_match_flower_including_buffers(name, settings, tmp_path):
    assert_weights_close(
        run_in_fedseg(load_strategy(name, **settings), tmp_path), run_in_flower(getattr(stock, name)(**settings))
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("FedAdam", {"eta": 0.05}),
        ("FedYogi", {}),
        ("FedAdagrad", {}),
        ("FedAvgM", {"server_momentum": 0.9}),
        ("QFedAvg", {"client_learning_rate": 0.1, "q": 0.5}),
    ],
)
def test_server_optimizers_match_flower_and_average_the_buffers(name, settings, tmp_path):
    expected = run_in_flower(getattr(stock, name)(**settings), ["w"]) | run_in_flower(stock.FedAvg(), ["mean"])
    assert_weights_close(run_in_fedseg(load_strategy(name, **settings), tmp_path), expected)
    with_buffers = run_in_flower(getattr(stock, name)(**settings))
    assert_weights_close(run_in_fedseg(load_strategy(name, with_buffers=True, **settings), tmp_path), with_buffers)


def test_wrapper_strategy_matches_flower(tmp_path):
    name = "DifferentialPrivacyServerSideFixedClipping"
    settings = {"noise_multiplier": 0.0, "clipping_norm": 2.0, "num_sampled_clients": 7}
    expected = run_in_flower(getattr(stock, name)(stock.FedMedian(), **settings))
    assert_weights_close(run_in_fedseg(load_strategy(name, strategy="FedMedian", **settings), tmp_path), expected)


def test_custom_strategy_keeps_its_state_and_accepts_inherited_settings(write_strategy, tmp_path):
    name = write_strategy("""
    class Mine(FedAvgM):
        def __init__(self, window: int = 2, **kwargs):
            super().__init__(min_available_nodes=3, **kwargs)
            self.recent = collections.deque(maxlen=window)
            self.seen = collections.defaultdict(int)
            self.rng, self.dice = numpy.random.default_rng(1), random.Random(2)
            self.scale, self.squash = torch.ones(()), lambda x: numpy.tanh(x)

        def aggregate_train(self, server_round, replies):
            for reply in replies:
                self.seen[reply.metadata.src_node_id] += 1
            arrays, _ = super().aggregate_train(server_round, replies)
            self.recent.append(arrays["w"].numpy())
            self.scale *= 0.9
            shift = self.rng.random() + self.dice.random() + max(self.seen.values()) + self.scale.item()
            w = self.squash(sum(self.recent) / 9) + shift
            return ArrayRecord({"w": Array(w)}), MetricRecord({"nodes": len(self.seen)})
    """)
    algorithm = load_strategy(name, window=3, server_momentum=0.5)
    state = run_in_fedseg(algorithm, tmp_path)
    assert_weights_close(state, run_in_flower(algorithm.strategy_class(window=3, server_momentum=0.5), ["w"]))
    assert state.logged_scalars == {"nodes": 7}


@pytest.mark.parametrize(("parent", "names"), [("FedYogi", ["w"]), ("FedTrimmedAvg", ["w", "mean"])])
def test_legacy_api_strategy_matches_flower(parent, names, write_strategy, tmp_path):
    model = [INITIAL_WEIGHTS[name] for name in names]
    strategy = getattr(legacy, parent)(initial_parameters=ndarrays_to_parameters(model))
    for round_number in range(1, ROUND_COUNT + 1):
        trained = [
            [x + sample_delta(round_number, client, name) for name, x in zip(names, model, strict=True)]
            for client in range(7)
        ]
        results = [
            (SimpleNamespace(), FitRes(Status(Code.OK, ""), ndarrays_to_parameters(y), case_count, {}))
            for y, case_count in zip(trained, CASE_COUNTS, strict=True)
        ]
        model = parameters_to_ndarrays(strategy.aggregate_fit(round_number, results, [])[0])
    state = run_in_fedseg(load_strategy(write_strategy(f"class Mine(legacy.{parent}): pass")), tmp_path)
    assert_weights_close(state, dict(zip(names, model, strict=True)))


def test_unserializable_state_is_rejected_by_name(write_strategy, tmp_path):
    name = write_strategy(
        "class Mine(FedAvg):\n def __init__(self): super().__init__(); self.net = torch.nn.Linear(1, 1)"
    )
    with pytest.raises(FedsegError, match=r"Mine\.net has type Linear"):
        run_in_fedseg(load_strategy(name), tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "expected_message"),
    [
        ("Median", {}, "no strategy 'Median'. Use Bulyan"),
        ("FedTrimmedAvg", {"bet": 0.1}, "Did you mean algorithm.beta"),
        ("FedTrimmedAvg", {"beta": "much"}, "valid number"),
        ("FedMedian", {"fraction_train": 0.5}, "no setting algorithm.fraction_train"),
        ("QFedAvg", {}, "client_learning_rate"),
        ("FedXgbBagging", {}, "decision trees"),
        ("DifferentialPrivacyClientSideFixedClipping", {}, "ServerSide"),
        ("pathlib:Path", {}, "subclass of Flower's Strategy"),
        ("Bulyan", {"num_malicious_nodes": 2}, "no model for 7 clients"),
    ],
)
def test_invalid_strategy_or_settings_are_rejected(name, settings, expected_message, tmp_path):
    with pytest.raises(FedsegError, match=expected_message):
        run_in_fedseg(load_strategy(name, **settings), tmp_path)


def test_flowers_strategy_is_built_in_and_a_custom_one_is_a_plugin(write_strategy, tmp_path, monkeypatch):
    write_strategy("class Mine(FedAvg): pass")
    monkeypatch.chdir(tmp_path)
    built_in, plugin = (load_experiment(TINY, [f"algorithm.name=flower:{name}"]) for name in ("Krum", "mine.py:Mine"))
    assert get_plugins(built_in) == {}
    assert get_plugins(plugin) == {"algorithm.name": f"flower:{tmp_path / 'mine.py'}:Mine"}
    assert select_public_settings(plugin.model_dump())["algorithm.name"] == "flower:mine.py:Mine"
    (tmp_path / "saved.toml").write_text(dump_experiment(built_in))
    assert load_experiment(tmp_path / "saved.toml") == built_in


def test_fedprox_proximal_mu_reaches_the_clients(train):
    flower_run = train("flower", "algorithm.name=flower:FedProx", "algorithm.proximal_mu=50.0", "training.rounds=1")
    native = train("native", "algorithm.name=fedprox", "algorithm.mu=50.0", "training.rounds=1")
    assert flower_run.read_rounds()[0].client_loss == native.read_rounds()[0].client_loss
    torch.testing.assert_close(load_tensors(flower_run.model()), load_tensors(native.model()))


def test_strategy_run_resumes_bit_for_bit(train, monkeypatch):
    assert_resumes(train, monkeypatch, ("algorithm.name=flower:FedAdam", "algorithm.eta=0.01", "training.rounds=3"))
