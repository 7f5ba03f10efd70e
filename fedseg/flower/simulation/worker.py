"""What runs in each Ray actor: a client, with its GPU and its view of the tensor store."""

import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import ray
import torch
from filelock import FileLock
from safetensors.torch import load, save

from fedseg.federation.client import Client
from fedseg.federation.shared_memory_store import SharedMemoryTensorStore
from fedseg.federation.store import FileTensorStore
from fedseg.flower.simulation import STORE_ACTOR_NAME, EngineJob, forward_worker_log
from fedseg.runs.directory import RunDirectory
from fedseg.runs.lifecycle import load_run_context
from fedseg.tensors import Tensors, allocate_like, move_tensors, prepare_for_saving


@lru_cache(maxsize=1)
def load_client(job_json: str) -> tuple[Client, Callable[[int], None]]:
    """Return the client for the EngineJob in `job_json`, and a function that records a heartbeat for a request index.

    A Ray actor outlives a message, so the cache keeps the network on its device between requests.
    """
    job = EngineJob.model_validate_json(job_json)
    gpu_lock = select_worker_gpu(job)
    context = load_run_context(RunDirectory(job.run_directory))
    if job.has_store_actor:
        remote_store = RayTensorStore()
        return Client(context, remote_store), remote_store.record_heartbeat
    forward_worker_log(job.store_directory)
    store = (SharedMemoryTensorStore if job.is_in_shared_memory else FileTensorStore)(job.store_directory)
    return Client(context, store, gpu_lock), lambda index: job.get_heartbeat_path(index).touch()


def select_worker_gpu(job: EngineJob) -> FileLock | None:
    """Restrict this worker to the next of `job.gpu_ids`, unless Ray has assigned it a GPU. Call before CUDA starts.

    Ray exposes every GPU to a worker that requests none, so all such workers would use cuda:0. Return the lock that
    serializes the workers of that GPU.
    """
    if not job.gpu_ids or ray.get_gpu_ids():
        return None
    for worker_index in itertools.count():
        with suppress(FileExistsError):
            (job.store_directory / f"gpu-worker-{worker_index}").touch(exist_ok=False)
            break
    gpu_index = worker_index % len(job.gpu_ids)
    os.environ["CUDA_VISIBLE_DEVICES"] = job.gpu_ids[gpu_index]
    return FileLock(job.store_directory / f"gpu-{gpu_index}.lock")


class RayTensorStore:
    """A client's tensor store on a Ray cluster. It calls the engine's StoreActor, so it needs no shared disk."""

    def __init__(self) -> None:
        self._actor = ray.get_actor(STORE_ACTOR_NAME)

    def put(self, name: str, tensors: Tensors) -> None:
        self._call_actor("write_entry", name, save(prepare_for_saving(tensors)))

    def get(self, name: str, device: torch.device | None = None) -> Tensors:
        return move_tensors(load(self._call_actor("read_entry", name)), device)

    def get_view(self, name: str, device: torch.device | None = None) -> Tensors:
        return self.get(name, device)

    def allocate_buffers(self, name: str, template: Tensors, device: torch.device | None = None) -> Tensors:
        return allocate_like(template, device)

    def list_entries(self) -> list[str]:
        return list(self._call_actor("list_entries"))

    def record_heartbeat(self, index: int) -> None:
        self._call_actor("record_heartbeat", index)

    def _call_actor(self, method: str, *arguments: object) -> Any:
        try:
            return ray.get(getattr(self._actor, method).remote(*arguments))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None  # such as a full disk, without Ray's traceback in its text
