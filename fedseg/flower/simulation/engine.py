"""The child process that starts Ray or attaches to a cluster, and runs Flower's simulation.

Its standard input is a socket to the command. It reads an `EngineJob`, sends a `StartupReport`, and then answers each
list of requests with their replies. The command acknowledges each reply, so that updates cannot fill the memory.
"""

import os
import socket
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import ray
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from ray._private.state import available_resources_per_node  # Ray's developer API
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedseg.errors import FedsegError
from fedseg.federation.messages import REQUESTS_ADAPTER
from fedseg.flower import NO_OUTBOUND_TRAFFIC
from fedseg.flower.internals import run_simulation_engine
from fedseg.flower.simulation import STORE_ACTOR_NAME, EngineJob, StartupReport
from fedseg.flower.simulation.grid import GridTransport, build_client_app
from fedseg.support.files import PARTIAL_SUFFIX

# Messages contain entry names instead of tensors, so Ray's minimum object store size is enough.
_OBJECT_STORE_BYTES = 80 * 2**20
_CONNECT_TIMEOUT_SECONDS = 20
# After a restart, the previous engine's actors take a moment to release their resources.
_RESOURCE_TIMEOUT_SECONDS = 10


def main() -> None:
    connection = Connection(0)
    job = EngineJob.model_validate_json(connection.recv_bytes())
    try:
        # If Flower initialized Ray, a failure would hang the process.
        resources, message = connect_ray(job)
    except FedsegError as error:
        connection.send_bytes(StartupReport(error=str(error)).model_dump_json().encode())
        return
    _store_actor = _start_store_actor(job) if job.has_store_actor else None
    server_app = ServerApp()

    @server_app.main()
    def relay_requests(grid: Grid, _: Context) -> None:
        try:
            transport = GridTransport(grid, job)
            connection.send_bytes(StartupReport(message=message).model_dump_json().encode())
            while True:
                for reply in transport.exchange(REQUESTS_ADAPTER.validate_json(connection.recv_bytes())):
                    connection.send_bytes(reply.model_dump_json().encode())
                    connection.recv_bytes()
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # Flower would keep running without its ServerApp

    run_simulation_engine(server_app, build_client_app(), job.node_count, resources, job.workers or 1)


def connect_ray(job: EngineJob) -> tuple[dict[str, Any], str | None]:
    """Start Ray or attach to `job.ray_address`. Return the resources of one worker, and a message for the user."""
    if job.ray_address:
        return _attach_to_cluster(job.ray_address, job)
    ray.init(
        address="local",
        num_cpus=job.workers,
        num_gpus=0,  # `select_worker_gpu` spreads the workers; Ray would pack fractional requests onto one GPU
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        runtime_env={"env_vars": {"HOME": job.home} if job.home else {}},
    )
    return {"num_cpus": 1, "num_gpus": 0}, None


def _attach_to_cluster(address: str, job: EngineJob) -> tuple[dict[str, Any], str]:
    """Attach to the Ray cluster at `address`, and limit `job.workers` to its available resources."""
    host, _, port = address.rpartition(":")
    try:
        # Ray itself would retry for many minutes.
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address=address, runtime_env={"env_vars": dict(NO_OUTBOUND_TRAFFIC)})
    except Exception as error:
        raise FedsegError(
            f"Cannot attach to the Ray cluster at {address}: {error}. runtime.ray_address must be the HOST:PORT of its "
            "head node, and the command must run on one of its nodes, with its authentication token."
        ) from error
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    uses_gpu = job.device == "cuda" or (job.device == "auto" and any(node.get("GPU") for node in nodes))
    required: dict[str, Any] = {"CPU": job.threads} | ({"GPU": 1} if uses_gpu else {})
    description = f"{job.threads} core(s){' and a GPU' if uses_gpu else ''}"
    if not _count_workers(nodes, required):
        raise FedsegError(f"No node of the Ray cluster has {description}. Change runtime.threads or runtime.device.")
    deadline = time.monotonic() + _RESOURCE_TIMEOUT_SECONDS
    while not (capacity := _count_workers(list(available_resources_per_node().values()), required)):
        if time.monotonic() > deadline:
            raise FedsegError(
                f"The Ray cluster is busy: no node has {description} available. Lower runtime.threads, or rerun the "
                "command when other jobs have finished."
            )
        time.sleep(0.2)
    job.workers = min(capacity, job.workers or capacity, job.node_count)
    message = f"The Ray cluster has {len(nodes)} node(s) and can run {capacity} worker(s). The run uses {job.workers}."
    return {"num_cpus": job.threads, "num_gpus": int(uses_gpu)}, message


def _count_workers(nodes: list[dict[str, float]], required: dict[str, int]) -> int:
    """Return how many workers fit on `nodes`, if each needs all of `required` on one node."""
    return sum(int(min(node.get(name, 0) // amount for name, amount in required.items())) for node in nodes)


class StoreActor:
    """Serves the store on the command's node to the workers of a cluster, as the bytes of safetensors files."""

    def __init__(self, job: EngineJob) -> None:
        self._job = job
        self._directory = job.store_directory

    def write_entry(self, name: str, content: bytes) -> None:
        temporary_path = self._directory / f".{name}{PARTIAL_SUFFIX}"
        temporary_path.write_bytes(content)
        temporary_path.replace(self._directory / f"{name}.safetensors")

    def read_entry(self, name: str) -> bytes:
        return (self._directory / f"{name}.safetensors").read_bytes()

    def list_entries(self) -> list[str]:
        return [path.stem for path in self._directory.glob("*.safetensors")]

    def record_heartbeat(self, index: int) -> None:
        self._job.get_heartbeat_path(index).touch()


def _start_store_actor(job: EngineJob) -> Any:
    """Start a StoreActor on this node, named within this Ray job. It runs while the returned handle is referenced."""
    options: dict[str, Any] = {
        "name": STORE_ACTOR_NAME,
        "num_cpus": 0,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False),
        "max_concurrency": job.workers,  # one worker's heartbeat must not wait for another's tensors
        "max_restarts": -1,
        "max_task_retries": 1,
    }
    return ray.remote(StoreActor).options(**options).remote(job)


if __name__ == "__main__":
    main()
