"""A report's tables/ and figures/ directories: file names, and updates that never overwrite a user's files."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path

from fedseg.errors import FedsegError
from fedseg.reporting.latex import get_greek_name
from fedseg.support.files import write_atomically, write_text
from fedseg.support.logging import format_truncated_list, log

_MAX_SLUG_LENGTH = 60
_SUBDIRECTORIES = ("tables", "figures")
_MANIFEST_NAME = ".exported.json"

_Entry = tuple[str, str]
"""A file's path relative to the report directory, and the digest of its content."""


def make_slugs(names: Iterable[str]) -> list[str]:
    """Return a unique file name stem for each of `names`: "DP-FedAvg σ=0.01" becomes dp-fedavg-sigma-0-01."""  # noqa: RUF002
    slugs: list[str] = []
    for name in names:
        letters = [letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter)]
        transliterated = "".join(get_greek_name(letter) or letter for letter in letters)
        stem = re.sub(r"[^a-z0-9]+", "-", transliterated.casefold())[:_MAX_SLUG_LENGTH].strip("-") or "unnamed"
        candidates = [stem, *(f"{stem}-{number}" for number in range(2, len(slugs) + 2))]
        slugs.append(next(slug for slug in candidates if slug not in slugs))
    return slugs


def sync_exported_files(files: Mapping[str, bytes], directory: Path) -> None:
    """Write `files`, contents by relative path, into `directory`, and delete an earlier report's unmodified files.

    Raises:
        FedsegError: If a file that the user added or edited would be overwritten. Nothing is written then.
    """
    new_entries = {_make_entry(name, content) for name, content in files.items()}
    old_entries = _read_manifest(directory)
    tracked_names = {name for name, _ in old_entries} | files.keys()
    on_disk = {
        _make_entry(name, path.read_bytes())
        for subdirectory in _SUBDIRECTORIES
        for path in (directory / subdirectory).glob("*")
        if (name := f"{subdirectory}/{path.name}") in tracked_names and path.is_file()
    }
    modified = sorted(name for name, _ in on_disk - old_entries - new_entries)
    if conflicts := [name for name in modified if name in files]:
        raise FedsegError(
            f"The report would overwrite files in {directory} that were edited, or that no earlier report recorded: "
            f"{format_truncated_list(conflicts)}. Move them, or choose another output directory."
        )
    if modified:
        names = format_truncated_list(modified)
        log.warning("Keeping edited files in %s that are not part of this report: %s", directory, names)

    # The manifest lists both versions during the update, so that an interrupted report can be rerun.
    _write_manifest(directory, old_entries | new_entries)
    for name, _ in new_entries - on_disk:
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(files[name])
    for name, _ in on_disk & old_entries:
        if name not in files:
            (directory / name).unlink()
    _write_manifest(directory, new_entries)


def _make_entry(name: str, content: bytes) -> _Entry:
    return name, hashlib.sha256(content).hexdigest()


def _read_manifest(directory: Path) -> set[_Entry]:
    """Return the files that earlier reports wrote to `directory`. Without a valid manifest there are none."""
    try:
        return {(name, digest) for name, digest in json.loads((directory / _MANIFEST_NAME).read_bytes())}
    except FileNotFoundError, NotADirectoryError, ValueError, TypeError:
        return set()


def _write_manifest(directory: Path, entries: set[_Entry]) -> None:
    write_text(directory / _MANIFEST_NAME, json.dumps(sorted(entries)) + "\n")
