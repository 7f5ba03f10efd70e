"""Runs one round of a Flower Strategy on client results that are already in memory, in either of Flower's APIs."""

import numbers
import time
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Parameters, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import SimpleClientManager

from fedseg.errors import FedsegError
from fedseg.flower.internals import as_server
from fedseg.support.seeding import derive_seed

Arrays = dict[str, np.ndarray[Any, Any]]

_LOSS_KEY = "train_loss"
_SUPPORTED_CONFIG_KEYS = ("server-round", "proximal-mu", "proximal_mu")
_NODE_WAIT_TIMEOUT_SECONDS = 10


class ClientResult(NamedTuple):
    """A client's model after local training, with its aggregation weight and loss."""

    model: Arrays
    example_count: int
    loss: float | None

    @property
    def metrics(self) -> dict[str, Any]:
        return {} if self.loss is None else {_LOSS_KEY: self.loss}


class RoundResult(NamedTuple):
    """The new global model (None if the strategy returned none) and the strategy's scalar metrics."""

    model: Arrays | None
    metrics: dict[str, float]
    ignored_keys: list[str]
    """The config keys that the strategy addressed to the clients, which do not receive them."""


def run_message_round(
    strategy: Any, round_number: int, global_model: Arrays, clients: Sequence[str], results: Iterable[ClientResult]
) -> RoundResult:
    """Call `configure_train` and `aggregate_train` of a Message API strategy, with one of `results` per client."""
    grid = _StaticGrid([_derive_node_id(client) for client in clients])
    inner_strategy = getattr(strategy, "strategy", strategy)  # of a wrapper
    weight_key = getattr(inner_strategy, "weighted_by_key", "num-examples")
    model_key = getattr(inner_strategy, "arrayrecord_key", "arrays")
    with as_server():
        messages = list(strategy.configure_train(round_number, _to_record(global_model), ConfigRecord(), grid))
        requests = {message.metadata.dst_node_id: message for message in messages}
        replies = []
        for node_id, result in zip(grid.node_ids, results, strict=True):
            metrics: dict[str, Any] = {weight_key: result.example_count, **result.metrics}
            content = RecordDict({model_key: _to_record(result.model), "metrics": MetricRecord(metrics)})
            request = requests.get(node_id) or Message(RecordDict(), node_id, MessageType.TRAIN)
            replies.append(Message(content, reply_to=request))
        arrays, aggregated_metrics = strategy.aggregate_train(round_number, replies)
    model = {name: array.numpy() for name, array in arrays.items()} if arrays else None
    configs = [config for message in messages for config in message.content.config_records.values()]
    return _build_result(model, aggregated_metrics, configs)


def run_legacy_round(
    strategy: Any, round_number: int, global_model: Arrays, clients: Sequence[str], results: Iterable[ClientResult]
) -> RoundResult:
    """Call `configure_fit` and `aggregate_fit` of a `flwr.server` strategy, with one of `results` per client."""
    proxies: list[Any] = [SimpleNamespace(cid=name, node_id=_derive_node_id(name), properties={}) for name in clients]
    manager = _StaticClientManager()
    for proxy in proxies:
        manager.register(proxy)
    instructions = strategy.configure_fit(round_number, as_parameters(global_model), manager)
    status = Status(Code.OK, "")
    replies = [FitRes(status, as_parameters(result.model), result.example_count, result.metrics) for result in results]
    parameters, metrics = strategy.aggregate_fit(round_number, list(zip(proxies, replies, strict=True)), [])
    model = dict(zip(global_model, parameters_to_ndarrays(parameters), strict=True)) if parameters else None
    return _build_result(model, metrics, [instruction.config for _, instruction in instructions])


def as_parameters(arrays: Arrays) -> Parameters:
    """Convert `arrays` to the model type of the `flwr.server` API, which keeps their order but not their names."""
    return ndarrays_to_parameters(list(arrays.values()))


def _to_record(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in arrays.items()})


def _derive_node_id(client: str) -> int:
    """Return an id that is the same in every round, for strategies that keep state per node."""
    return derive_seed("node", client)


def _build_result(
    model: Arrays | None, metrics: Mapping[str, Any] | None, configs: Iterable[Iterable[str]]
) -> RoundResult:
    scalars = {name: float(value) for name, value in (metrics or {}).items() if isinstance(value, numbers.Real)}
    scalars.pop(_LOSS_KEY, None)  # every run already logs it
    ignored_keys = {key for config in configs for key in config if key not in _SUPPORTED_CONFIG_KEYS}
    return RoundResult(model, scalars, sorted(ignored_keys))


class _StaticGrid:
    """A Grid that only lists the round's nodes, and raises if a strategy keeps polling for more."""

    def __init__(self, node_ids: list[int]) -> None:
        self.node_ids = node_ids
        self._first_call_time: float | None = None

    def get_node_ids(self) -> list[int]:
        self._first_call_time = self._first_call_time or time.monotonic()
        if time.monotonic() - self._first_call_time > _NODE_WAIT_TIMEOUT_SECONDS:
            raise FedsegError(
                f"The Flower strategy waits for more nodes than the round's {len(self.node_ids)} clients."
            )
        return list(self.node_ids)


class _StaticClientManager(SimpleClientManager):
    """A ClientManager that never blocks, because no more clients will register."""

    def wait_for(self, num_clients: int, timeout: int = 0) -> bool:
        return len(self) >= num_clients
