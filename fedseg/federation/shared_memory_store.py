"""A tensor store in shared memory, for the workers of one machine. Entries that exceed its capacity spill to disk."""

import hashlib
import json
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from fedseg.federation.store import FileTensorStore
from fedseg.support.files import PARTIAL_SUFFIX, is_locked, write_text
from fedseg.tensors import (
    Tensors,
    clone_tensors,
    copy_into,
    count_bytes,
    is_same_memory,
    load_tensors,
    move_tensors,
    save_tensors,
)

_DIRECTORY_PREFIX = "fedseg-"
_FREE_FILE_PREFIX = "free-"
_CLIENT_STATE_PREFIX = "client-"
_LAYOUT_KEY = "layout"
_OWNER_LOCK = ".lock"
_ALLOCATION_LOCK = ".allocation-lock"
_RESERVATION_FILE = ".claim"
_CAPACITY_FILE = ".capacity"
_SPILL_LINK = ".spill"
# Stores use at most this fraction of the free shared memory, which other programs need too.
_MAX_FREE_FRACTION = 0.9
# A lock file exists for a moment before it is locked, so a younger store is never considered abandoned.
_MIN_ABANDONED_AGE_SECONDS = 60


class SharedMemoryTensorStore(FileTensorStore):
    """A file store whose files stay memory-mapped, so that clients and the server compute directly in them.

    The file of a deleted entry goes to a free list, and is reused for the next entry with the same tensor names, shapes
    and dtypes. Writing to newly allocated pages takes several times as long.
    """

    is_in_shared_memory = True

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self._mappings: dict[int, Tensors] = {}
        """The mapped tensors of each file by its inode, which a rename preserves."""
        self._previous_free_files: list[Path] = []
        """The free list at the end of the previous round."""
        self._spill_store = FileTensorStore(directory / _SPILL_LINK)

    def limit_capacity(self, total_bytes: int, client_state_bytes: int, spill_directory: Path) -> None:
        """Write entries to `spill_directory` beyond these limits, in every process that opens this store.

        Client states have a lower limit, since each is written once per round and an update's file once per client.
        """
        self._spill_store.directory.symlink_to(spill_directory.absolute())
        (self.directory / _CAPACITY_FILE).write_text(json.dumps([total_bytes, client_state_bytes]))

    def get_path(self, name: str) -> Path:
        return self._spill_store.get_path(name) if self._is_spilled(name) else super().get_path(name)

    def list_entries(self) -> list[str]:
        return super().list_entries() + self._spill_store.list_entries()

    def put(self, name: str, tensors: Tensors) -> None:
        staging_path = self._allocate_staging_file(name, tensors)
        if staging_path is None:
            self._spill_store.put(name, tensors)
            self._release_file(name)
            return
        buffers = self._get_mapping(staging_path)
        to_copy = {key: tensor for key, tensor in tensors.items() if not is_same_memory(tensor, buffers[key])}
        # A buffer that an algorithm has moved to another key would be overwritten before it is read.
        aliased = {key: tensor for key, tensor in to_copy.items() if _has_same_storage(tensor, buffers[key])}
        copy_into(buffers, to_copy | clone_tensors(aliased))
        staging_path.replace(super().get_path(name))
        self._spill_store.delete_entry(name)

    def get_view(self, name: str, device: torch.device | None = None) -> Tensors:
        if self._is_spilled(name):
            return self._spill_store.get_view(name, device)
        return move_tensors(self._get_mapping(super().get_path(name)), device)

    def allocate_buffers(self, name: str, template: Tensors, device: torch.device | None = None) -> Tensors:
        if (device and device.type != "cpu") or (staging_path := self._allocate_staging_file(name, template)) is None:
            return super().allocate_buffers(name, template, device)
        return move_tensors(self._get_mapping(staging_path), device)

    def delete_entry(self, name: str) -> None:
        self._spill_store.delete_entry(name)
        self._release_file(name)

    def prune_entries(self, retained_names: Collection[str]) -> None:
        # Otherwise free files that no round needs would accumulate, as would the staging files of failed clients.
        for path in [*self._previous_free_files, *self.directory.glob(f".*{PARTIAL_SUFFIX}")]:
            path.unlink(missing_ok=True)
        super().prune_entries(retained_names)
        self._previous_free_files = list(self.directory.glob(f"{_FREE_FILE_PREFIX}*"))

    def _is_spilled(self, name: str) -> bool:
        return self._spill_store.get_path(name).exists()

    def _release_file(self, name: str) -> None:
        """Move the shared-memory file of the entry `name`, if there is one, to the free list."""
        path = super().get_path(name)
        with suppress(FileNotFoundError):
            digest = _read_header(path)[0]["__metadata__"][_LAYOUT_KEY]
            path.rename(self.directory / f"{_FREE_FILE_PREFIX}{digest}-{time.time_ns()}-{name}")

    def _allocate_staging_file(self, name: str, template: Tensors) -> Path | None:
        """Return the file that will become the entry `name`, or None if a new file would exceed the capacity."""
        layout = sorted((key, tensor.shape, str(tensor.dtype)) for key, tensor in template.items())
        digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:32]
        staging_path = self.directory / f".{name}-{digest}{PARTIAL_SUFFIX}"
        if staging_path.exists() or self._acquire_free_file(digest, staging_path):
            return staging_path
        with FileLock(self.directory / _ALLOCATION_LOCK):
            if not self._has_capacity(name, count_bytes(template)):
                return None
            # Writing the file raises OSError if memory is full, where a write to a sparse mapping would get SIGBUS.
            temporary_path = self.directory / f".{name}{PARTIAL_SUFFIX}"
            save_tensors(temporary_path, template, {_LAYOUT_KEY: digest})
            temporary_path.replace(staging_path)
        return staging_path

    def _has_capacity(self, name: str, byte_count: int) -> bool:
        """Return whether a new file of `byte_count` bytes for the entry `name` is within `limit_capacity`'s limits."""
        if not (self.directory / _CAPACITY_FILE).exists():
            return True
        total_bytes, client_state_bytes = json.loads((self.directory / _CAPACITY_FILE).read_text())
        sizes = _get_file_sizes(self.directory)
        client_sizes = [size for file_name, size in sizes.items() if _CLIENT_STATE_PREFIX in file_name]
        if name.startswith(_CLIENT_STATE_PREFIX) and sum(client_sizes) + byte_count > client_state_bytes:
            return False
        return bool(sum(sizes.values()) + byte_count <= total_bytes)

    def _acquire_free_file(self, digest: str, staging_path: Path) -> bool:
        """Rename a free file with the layout `digest` to `staging_path`, and return whether there was one."""
        # The oldest comes first, so that no file is pruned as unused and then allocated again in the next round.
        for free_path in sorted(self.directory.glob(f"{_FREE_FILE_PREFIX}{digest}-*")):
            with suppress(FileNotFoundError):  # another worker has acquired it
                free_path.rename(staging_path)
                return True
        return False

    def _get_mapping(self, path: Path) -> Tensors:
        """Return writable tensors that are backed by the file `path`, mapping it on first use."""
        inode = path.stat().st_ino
        # Only a non-empty tensor keeps its file mapped, and so prevents another file from reusing the inode.
        if not any(tensor.numel() for tensor in self._mappings.get(inode, {}).values()):
            # A deleted file occupies memory for as long as it is mapped.
            live_inodes = {file.inode() for file in os.scandir(self.directory)}
            self._mappings = {key: tensors for key, tensors in self._mappings.items() if key in live_inodes}
            self._mappings[inode] = _map_file(path)
        return self._mappings[inode]


@contextmanager
def open_shared_memory_store(parent: Path, reserved_bytes: int = 0) -> Iterator[SharedMemoryTensorStore]:
    """Yield a store in a temporary subdirectory of `parent`, with a reservation of `reserved_bytes`.

    Abandoned stores in `parent`, of runs whose processes were all killed, are deleted first.
    """
    for lock in list(parent.glob(f"{_DIRECTORY_PREFIX}*/{_OWNER_LOCK}")):
        with suppress(OSError):
            if time.time() > lock.stat().st_mtime + _MIN_ABANDONED_AGE_SECONDS and not is_locked(lock):
                shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_DIRECTORY_PREFIX, dir=parent, ignore_cleanup_errors=True) as directory,
        FileLock(Path(directory, _OWNER_LOCK)),
    ):
        store = SharedMemoryTensorStore(Path(directory))
        reserve_bytes(store, reserved_bytes)
        yield store


def reserve_bytes(store: SharedMemoryTensorStore, byte_count: int) -> None:
    """Record that other runs must leave `byte_count` bytes of shared memory to `store`."""
    write_text(store.directory / _RESERVATION_FILE, str(byte_count))


def get_available_bytes(store: SharedMemoryTensorStore, max_total_bytes: float) -> float:
    """Return how many bytes `store` may use, if all stores on the machine together may use `max_total_bytes`.

    Runs that start together all find the memory free, so other runs' reservations count as used.
    """
    reserved_bytes = 0
    written_bytes = 0
    for path in store.directory.parent.glob(f"{_DIRECTORY_PREFIX}*/{_RESERVATION_FILE}"):
        if path.parent != store.directory and is_locked(path.with_name(_OWNER_LOCK)):
            with suppress(OSError, ValueError):  # that run may end at any time
                reserved_bytes += int(path.read_text())
                written_bytes += sum(_get_file_sizes(path.parent).values())
    usable_bytes = _MAX_FREE_FRACTION * (shutil.disk_usage(store.directory).free + written_bytes)
    return max(min(usable_bytes, max_total_bytes) - reserved_bytes, 0)


def _get_file_sizes(directory: Path) -> dict[str, int]:
    """Return the size in bytes of each file in `directory`, by name."""
    while True:
        with suppress(FileNotFoundError):  # another process has renamed a file during the scan
            return {file.name: file.stat(follow_symlinks=False).st_size for file in os.scandir(directory)}
        if not directory.exists():
            return {}


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Return the JSON header of the safetensors file `path`, and the byte offset of its data."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(length)), 8 + length


def _map_file(path: Path) -> Tensors:
    """Return the tensors of the safetensors file `path` as a shared mapping: writing to them changes the file."""
    template = load_tensors(path)
    header, data_offset = _read_header(path)
    content = torch.from_file(str(path), shared=True, size=path.stat().st_size, dtype=torch.uint8)
    content[:: mmap.PAGESIZE].max()  # a read fault maps many pages at once, and a write fault only one
    tensors = {}
    for name, tensor in template.items():
        start, end = header[name]["data_offsets"]
        tensors[name] = content[data_offset + start : data_offset + end].view(tensor.dtype).view(tensor.shape)
    return tensors


def _has_same_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
