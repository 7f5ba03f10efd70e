"""Flower's own FedAvg, with 22 clients and 25M weights. Prints each round's seconds.

`train`: clients take the step that fedseg's take, and keep their momentum in the context, as Flower provides for.
`echo`: they return a modified copy of the weights, and keep no state.
"""

import functools
import json
import sys
import time
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from benchmarks.speed.timing import RESULT_PREFIX
from fedseg.support.parallel import count_usable_cores

CLIENT_COUNT = 22
ROUND_COUNT = 5


def echo_weights(message: Message, context: Context) -> Message:
    arrays = message.content.array_records["arrays"].to_numpy_ndarrays()
    return _build_reply(message, ArrayRecord([array + 1 for array in arrays]))


def train_step(message: Message, context: Context) -> Message:
    import torch  # which `echo` does not import

    network = _get_network()
    network.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    parameters = dict(network.named_parameters())
    optimizer = torch.optim.SGD(parameters.values(), 0.01, 0.99, weight_decay=5e-5, nesterov=True, fused=True)
    if "momentum" in context.state:
        for name, momentum in context.state.array_records["momentum"].to_torch_state_dict().items():
            optimizer.state[parameters[name]]["momentum_buffer"] = momentum
    network(torch.ones(1, 4, 8, 8, 8)).mean().backward()
    torch.nn.utils.clip_grad_norm_(parameters.values(), 12)
    optimizer.step()
    optimizer.zero_grad()
    momenta = {name: optimizer.state[parameter]["momentum_buffer"] for name, parameter in parameters.items()}
    context.state["momentum"] = ArrayRecord(momenta)
    return _build_reply(message, ArrayRecord(network.state_dict()))


@functools.cache
def _get_network() -> Any:
    from benchmarks.speed.dummy_networks import build_small

    return build_small()


def _build_reply(message: Message, arrays: ArrayRecord) -> Message:
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}), reply_to=message)


def main(workload: str) -> None:
    client = ClientApp()
    client.train()({"train": train_step, "echo": echo_weights}[workload])
    server = ServerApp()

    @server.main()
    def run_server(grid: Grid, context: Context) -> None:
        timestamps: list[float] = []
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=CLIENT_COUNT, min_available_nodes=CLIENT_COUNT)
        if workload == "train":
            model = ArrayRecord(_get_network().state_dict())
        else:
            model = ArrayRecord([np.ones(1_000_000, np.float32) for _ in range(25)])
        strategy.start(grid, model, ROUND_COUNT, evaluate_fn=lambda *_: timestamps.append(time.perf_counter()))
        print(RESULT_PREFIX + json.dumps(np.diff(timestamps).tolist()), flush=True)

    resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": {"num_cpus": count_usable_cores()}}
    run_simulation(server, client, CLIENT_COUNT, backend_config=resources)  # type: ignore[arg-type]


if __name__ == "__main__":
    # Under its own name, so that each worker imports this module and builds one network.
    pass

    main(sys.argv[1])
