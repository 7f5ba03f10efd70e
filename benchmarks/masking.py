"""Measure the cost of secure aggregation on random updates: python -m benchmarks.masking time|memory SITE_COUNT

time: one site's CPU time for the paper's network. memory: the peak memory of a round's aggregation for a smaller
network, where the sites run sequentially in the server's process and store their updates on disk.
"""

import resource
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fedseg.algorithms.aggregation import Aggregator
from fedseg.algorithms.base import DELTA, ServerState, Update
from fedseg.config import load_experiment
from fedseg.data.manifest import DataManifest
from fedseg.federation.context import RunContext, build_model_metadata
from fedseg.federation.keys import KEY_BYTES, Signer, derive_exchange_key
from fedseg.federation.messages import MaskRequest, Participant, TrainReply, TrainRequest
from fedseg.federation.secure_aggregation import SecureAggregationClient, SecureAggregationServer
from fedseg.federation.store import FileTensorStore
from fedseg.federation.transport import InProcessTransport
from fedseg.federation.updates import ModelSchema
from fedseg.tasks.brats.task import FETS, GLIOMA
from fedseg.tensors import Tensors

_ROUND_COUNT = 3
_SMALL_NETWORK = ["network.widths=[16,32,64,128,256,256]", "network.transformer_layers=1"]


def time_site(context: RunContext, requests: list[TrainRequest]) -> None:
    update = _sample_update(context)
    store = FileTensorStore(context.run_directory)
    client = SecureAggregationClient(context, store)
    request, *peers = requests
    for _ in range(_ROUND_COUNT):
        with _print_cpu_time("To write the plain update, as without masks"):
            store.put(request.update_entry, update)
        with _print_cpu_time("To validate and store it"):
            advertisement = client.store_update(request, {DELTA: update})
        weights = (1 / len(requests),) * len(advertisement.exponents)
        participants = [Participant(client=request.client, advertisement=advertisement, weights=weights)]
        for peer in peers:
            key = derive_exchange_key(secrets.token_bytes(KEY_BYTES))
            peer_advertisement = Signer.create_simulated(peer.client).sign_advertisement(
                peer.client, peer.round, key, advertisement.exponents
            )
            participants.append(Participant(client=peer.client, advertisement=peer_advertisement, weights=weights))
        with _print_cpu_time("To mask and write it"):
            client.mask_update(MaskRequest(**request.header, participants=tuple(participants)))


@contextmanager
def _print_cpu_time(description: str) -> Iterator[None]:
    start_time = time.process_time()
    yield
    print(f"{description}: {time.process_time() - start_time:.2f} CPU s.")


def measure_memory(context: RunContext, requests: list[TrainRequest]) -> None:
    schema = ModelSchema(context)
    store = FileTensorStore(context.run_directory)
    update = _sample_update(context)
    server = SecureAggregationServer(context, schema, store, InProcessTransport(context, store))
    client = SecureAggregationClient(context, store)
    for request in requests:
        server.register_advertisement(
            request, TrainReply(loss=0, device="cpu", advertisement=client.store_update(request, {DELTA: update}))
        )
    parameters = {name: update[name] for name in schema.parameters}
    state = ServerState(parameters, {name: update[name] for name in schema.buffers}, len(requests), len(requests))
    updates = [Update(request.client, cases=1, steps=1, step_mass=1, losses=(), read=dict) for request in requests]
    aggregation = Aggregator(context.experiment.algorithm, updates, state)
    assert server.compute_sums(aggregation, requests)
    error = max((aggregation.sums[DELTA].tensors[name] - tensor).abs().max() for name, tensor in parameters.items())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"A peak of {peak:.0f} MiB, and a largest error of {error:.1e}.")


def _sample_update(context: RunContext) -> Tensors:
    weights = ModelSchema(context).weights
    print(f"{sum(tensor.numel() for tensor in weights.values()) / 1e6:.1f}M weights.")
    return {name: torch.randn(tensor.shape).mul_(0.01).to(tensor.dtype) for name, tensor in weights.items()}


def main(measurement: str, site_count: int) -> None:
    torch.set_num_threads(1)
    overrides = [
        "privacy.secure_aggregation=true",
        "runtime.device=cpu",
        *(_SMALL_NETWORK if measurement == "memory" else ()),
    ]
    experiment = load_experiment("fets-federated", overrides)
    requests = [
        TrainRequest(client=str(index), group_index=0, round=1, client_index=index, state_round=None, step_count=1)
        for index in range(site_count)
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        manifest = DataManifest(task=GLIOMA, labels=FETS, cache=Path(), cases=[])
        context = RunContext(experiment, manifest, build_model_metadata(experiment, GLIOMA), Path(temporary_directory))
        {"time": time_site, "memory": measure_memory}[measurement](context, requests)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
