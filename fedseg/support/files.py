"""File utilities: owner-only permissions, atomic writes, locks, checksums and the package's data files."""

import fcntl
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from isal import isal_zlib

PARTIAL_SUFFIX = ".partial"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def restrict_to_owner(path: Path) -> None:
    """Remove all group and other permissions, where the file system and the owner of `path` allow it."""
    with suppress(OSError):
        path.chmod(path.stat().st_mode & stat.S_IRWXU)


def create_private_directory(path: Path) -> None:
    """Create `path` and its missing parents with mode 0700. An existing directory keeps its permissions."""
    if not path.parent.exists():
        create_private_directory(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


def create_output_directory(path: Path) -> None:
    """Create a directory for one command's outputs, whose names identify patients. An empty one is restricted too."""
    create_private_directory(path)
    with suppress(PermissionError), os.scandir(path) as entries:
        if next(entries, None) is None:
            restrict_to_owner(path)


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Add `path` to an OSError that has no file name, as after write() on a full disk, or only a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or str(error.filename).endswith(PARTIAL_SUFFIX)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path`. Outputs identify patients, so it is owner-only."""
    create_private_directory(path.parent)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with add_path_to_errors(path):
            temporary_path.touch(mode=0o600)
            yield temporary_path
            restrict_to_owner(temporary_path)  # the writer may have replaced the file
            flush_to_disk(temporary_path)
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, as UTF-8 and without newline translation."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def write_secret(path: Path, secret: bytes) -> None:
    """Write `secret` atomically to a file that has mode 0600 from its creation."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(secret)


def is_file(path: Path) -> bool:
    """Return whether `path` is a regular file. Unlike `Path.is_file`, raise an OSError if it is inaccessible."""
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError, NotADirectoryError:
        return False


def list_files_recursively(root: Path) -> list[Path]:
    """Return the sorted files under `root`. Unlike `rglob`, tolerate the concurrent deletion of a directory."""
    return sorted(Path(directory, name) for directory, _, names in os.walk(root) for name in names)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_locked(path: Path) -> bool:
    """Return whether a process holds the lock file `path`. This also works in a read-only directory."""
    try:
        with path.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def compute_checksum(path: Path) -> int:
    """Return the CRC-32 of the file `path`."""
    checksum = 0
    with path.open("rb") as stream:
        while block := stream.read(1 << 22):
            checksum = isal_zlib.crc32(block, checksum)
    return checksum


def matches_checksums(directory: Path, checksums: dict[str, int]) -> bool:
    """Return whether each file named in `checksums` exists in `directory` and has that CRC-32."""
    expected = {directory / name: checksum for name, checksum in checksums.items()}
    return all(path.is_file() and compute_checksum(path) == checksum for path, checksum in expected.items())


def list_bundled_files(kind: Literal["experiments", "partitions"]) -> dict[str, Path]:
    """Return the TOML files that ship with fedseg, by name, such as quick or networks/vtunet."""
    # A wheel has them inside the package. A checkout or a Flower app bundle has them next to it.
    root = _PACKAGE_DIRECTORY / kind if (_PACKAGE_DIRECTORY / kind).is_dir() else _PACKAGE_DIRECTORY.parent / kind
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in sorted(root.rglob("*.toml"))}


def list_bundled_experiments(studies: bool = False) -> dict[str, Path]:
    """Return the bundled presets, or the bundled studies if `studies` is set, by their command-line names."""
    return {
        name.removeprefix("studies/"): path
        for name, path in list_bundled_files("experiments").items()
        if name.startswith("studies/") == studies
    }
