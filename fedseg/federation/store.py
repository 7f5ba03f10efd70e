"""Tensor stores, which contain a run's models, updates and client states while it trains.

A message refers to a store entry by name and carries no tensors. An entry is immutable, so a client that fails or is
retried finds its previous state intact.
"""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import torch

from fedseg.algorithms.base import is_built_in, overrides_hook
from fedseg.config import Experiment
from fedseg.support.files import PARTIAL_SUFFIX
from fedseg.support.plugins import is_plugin
from fedseg.tensors import (
    Tensors,
    allocate_like,
    clone_tensors,
    copy_into,
    count_bytes,
    is_same_memory,
    load_tensors,
    move_tensors,
    save_tensors,
)

# These entries' names end in the round number, and a client reads them again. Updates and broadcasts are read once.
_GPU_CACHED_PREFIXES = ("client-", "model-")
# The cache leaves this fraction of the GPU's memory free, for validation and for another worker.
_MIN_FREE_GPU_FRACTION = 0.3


class ClientTensorStore(Protocol):
    """The store operations that a client needs."""

    def put(self, name: str, tensors: Tensors) -> None:
        """Store a copy of `tensors` as `name`. Tensors from `allocate_buffers` must not be modified afterwards."""

    def get(self, name: str, device: torch.device | None = None) -> Tensors:
        """Return the entry `name` on `device`, as tensors that the caller may modify."""

    def get_view(self, name: str, device: torch.device | None = None) -> Tensors:
        """Return the entry `name` on `device`, without a copy if possible. The caller must not modify the tensors."""

    def allocate_buffers(self, name: str, template: Tensors, device: torch.device | None = None) -> Tensors:
        """Return uninitialized tensors with the shapes and dtypes of `template`.

        Passing them to `put(name, ...)` avoids a copy; `put` may overwrite them.
        """

    def list_entries(self) -> list[str]:
        """Return the names of all entries."""


class TensorStore(ClientTensorStore, Protocol):
    """The store operations that the server needs."""

    def delete_entry(self, name: str) -> None:
        """Delete the entry `name`, if it exists. Tensors that were read from it must not be used afterwards."""

    def prune_entries(self, retained_names: Collection[str]) -> None:
        """Delete every entry that is not in `retained_names`, at the end of a round."""

    def export_entry(self, name: str, path: Path) -> None:
        """Write the entry `name` to the safetensors file `path`."""


def stage_copy(store: ClientTensorStore, source: str, destination: str, device: torch.device | None = None) -> Tensors:
    """Return a copy of the entry `source` on `device`, to modify and then `put` as `destination` without a copy."""
    tensors = store.get_view(source)
    buffers = store.allocate_buffers(destination, tensors, device)
    copy_into(buffers, tensors)
    return buffers


def isolate_from_plugins[StoreT: ClientTensorStore](experiment: Experiment, store: StoreT) -> StoreT:
    """Return `store`, wrapped to hand out only copies if plug-in code of `experiment` could modify or keep a view."""
    # A `loss` hook, such as MOON's, runs the network on the stored global model.
    exposes_model = is_plugin(experiment.network.name) and overrides_hook(experiment.algorithm, "loss")
    if is_built_in(experiment.algorithm) and not exposes_model:
        return store
    return cast(StoreT, _CopyingTensorStore(store))


class _CopyingTensorStore:
    """A proxy that never returns tensors which share memory with an entry of `store`."""

    def __init__(self, store: ClientTensorStore) -> None:
        self._store = store

    def get_view(self, name: str, device: torch.device | None = None) -> Tensors:
        return clone_tensors(self._store.get_view(name), device)  # `get` maps a file, which may be reused later

    def allocate_buffers(self, name: str, template: Tensors, device: torch.device | None = None) -> Tensors:
        return allocate_like(template, device)

    def __getattr__(self, method: str) -> Any:
        return getattr(self._store, method)


class MemoryTensorStore:
    """A store on `device`, for clients in the server's process. On a GPU, only checkpoints are copied to the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._entries: dict[str, Tensors] = {}
        self._buffers: dict[str, Tensors] = {}

    def put(self, name: str, tensors: Tensors) -> None:
        buffers = self._buffers.pop(name, {})
        external = {
            key: tensor
            for key, tensor in tensors.items()
            if key not in buffers or not is_same_memory(tensor, buffers[key])
        }
        self._entries[name] = move_tensors(tensors | clone_tensors(external, self._device), self._device)

    def get(self, name: str, device: torch.device | None = None) -> Tensors:
        return clone_tensors(self._entries[name], device)

    def get_view(self, name: str, device: torch.device | None = None) -> Tensors:
        return move_tensors(self._entries[name], device)

    def allocate_buffers(self, name: str, template: Tensors, device: torch.device | None = None) -> Tensors:
        self._buffers[name] = allocate_like(template, device)
        return move_tensors(self._buffers[name], device)

    def list_entries(self) -> list[str]:
        return list(self._entries)

    def delete_entry(self, name: str) -> None:
        self._entries.pop(name, None)

    def prune_entries(self, retained_names: Collection[str]) -> None:
        self._entries = {name: tensors for name, tensors in self._entries.items() if name in retained_names}
        self._buffers.clear()

    def export_entry(self, name: str, path: Path) -> None:
        save_tensors(path, self._entries[name])


class FileTensorStore:
    """A store with one safetensors file per entry in `directory`, for clients in other processes or at remote sites."""

    is_in_shared_memory = False

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.max_pending_updates: int | None = None
        """How many requests may be sent and not yet aggregated, given the store's capacity. None for no limit."""

    def get_path(self, name: str) -> Path:
        """Return the path of the file of the entry `name`, whether or not it exists."""
        return self.directory / f"{name}.safetensors"

    def put(self, name: str, tensors: Tensors) -> None:
        temporary_path = self.directory / f".{name}{PARTIAL_SUFFIX}"
        save_tensors(temporary_path, tensors)
        temporary_path.replace(self.get_path(name))

    def put_bytes(self, name: str, content: bytes) -> None:
        """Store `content`, the bytes of a safetensors file, as the entry `name`."""
        self.delete_entry(name)  # tensors that were read from it may still map the old file
        self.get_path(name).write_bytes(content)

    def get(self, name: str, device: torch.device | None = None) -> Tensors:
        return load_tensors(self.get_path(name), device)  # memory-mapped, copy-on-write

    def get_view(self, name: str, device: torch.device | None = None) -> Tensors:
        return self.get(name, device)

    def allocate_buffers(self, name: str, template: Tensors, device: torch.device | None = None) -> Tensors:
        return allocate_like(template, device)

    def list_entries(self) -> list[str]:
        return [path.stem for path in self.directory.glob("*.safetensors")]

    def delete_entry(self, name: str) -> None:
        self.get_path(name).unlink(missing_ok=True)

    def prune_entries(self, retained_names: Collection[str]) -> None:
        for name in set(self.list_entries()) - set(retained_names):
            self.delete_entry(name)

    def export_entry(self, name: str, path: Path) -> None:
        shutil.copyfile(self.get_path(name), path)


class _CachedEntry(NamedTuple):
    version: tuple[str, int, int]
    tensors: Tensors


class GpuCachingTensorStore:
    """A write-through cache of `store` in the free memory of the GPU `device`, with pinned transfers.

    Checkpoints and other workers always find every entry in `store`.
    """

    def __init__(self, store: FileTensorStore, device: torch.device) -> None:
        self._store = store
        self._device = device
        self._entries: dict[str, _CachedEntry] = {}
        """The latest version of each entry, by its name without the round number."""

    def put(self, name: str, tensors: Tensors) -> None:
        self._store.put(name, _download_tensors(tensors))
        if self._reserve_space(name, tensors):
            self._cache_entry(name, clone_tensors(tensors, self._device))

    def get(self, name: str, device: torch.device | None = None) -> Tensors:
        return self._store.get(name, device)

    def get_view(self, name: str, device: torch.device | None = None) -> Tensors:
        if not name.startswith(_GPU_CACHED_PREFIXES):
            return self._store.get_view(name, device)
        entry = self._entries.get(strip_round_number(name))
        if entry and entry.version == self._read_version(name):
            return move_tensors(entry.tensors, device)
        del entry  # so that eviction frees its memory
        host_tensors = self._store.get_view(name)
        should_cache = self._reserve_space(name, host_tensors)
        tensors = _upload_tensors(host_tensors, self._device)
        if should_cache:
            self._cache_entry(name, tensors)
        return move_tensors(tensors, device)

    def allocate_buffers(self, name: str, template: Tensors, device: torch.device | None = None) -> Tensors:
        return allocate_like(template, device)

    def list_entries(self) -> list[str]:
        return self._store.list_entries()

    def _reserve_space(self, name: str, tensors: Tensors) -> bool:
        """Evict the previous version of the entry `name`, and return whether `tensors` may be cached."""
        if not name.startswith(_GPU_CACHED_PREFIXES):
            return False
        self._entries.pop(strip_round_number(name), None)
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
        return free_bytes - count_bytes(tensors) > _MIN_FREE_GPU_FRACTION * total_bytes

    def _cache_entry(self, name: str, tensors: Tensors) -> None:
        self._entries[strip_round_number(name)] = _CachedEntry(self._read_version(name), tensors)

    def _read_version(self, name: str) -> tuple[str, int, int]:
        """Return `name` with its file's inode and ctime. After a retry, another worker may have rewritten the entry."""
        status = self._store.get_path(name).stat()
        return name, status.st_ino, status.st_ctime_ns


def strip_round_number(entry: str) -> str:
    """Return the name `entry` without its trailing round number: "model-0" for "model-0-12"."""
    return entry.rpartition("-")[0]


def _download_tensors(tensors: Tensors) -> Tensors:
    """Copy `tensors` to the host. Non-blocking copies use pinned memory, which has several times the bandwidth."""
    host_tensors = {name: tensor.detach().to("cpu", non_blocking=True) for name, tensor in tensors.items()}
    torch.cuda.synchronize()
    return host_tensors


def _upload_tensors(tensors: Tensors, device: torch.device) -> Tensors:
    """Copy `tensors` to the GPU `device` through pinned memory."""
    return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in tensors.items()}
