"""Write predictions without mixing models in one directory, and without overwriting a user's corrections.

A hidden journal in the directory records the digest of each file that fedseg wrote, with its model and input scans.
"""

import functools
import hashlib
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedseg.data.case import Case
from fedseg.errors import FedsegError
from fedseg.imaging.readers import hash_image
from fedseg.imaging.writers import MASK_SUFFIXES, Mask, MaskFormat, contains_mask, write_mask
from fedseg.support.files import add_path_to_errors, create_output_directory, write_atomically
from fedseg.support.logging import format_truncated_list, log
from fedseg.tasks.scheme import is_prediction

JOURNAL_NAME = ".fedseg-predictions.jsonl"


class _JournalEntry(BaseModel):
    """The record of one written file."""

    case: str
    file: str
    """The path relative to the output directory."""
    digest: str
    inference_key: str
    scans: list[str]
    """The digests of the case's input files."""
    description: str = ""
    """The header description of a mask, which includes a checksum of its voxels."""


class PredictionWriter:
    """Writes the predictions of `cases` to the directory `path`.

    `inference_key` identifies the models and every option that changes a prediction. Existing predictions with another
    key are replaced, provided that all of them are predicted again and none was modified. `summaries` are the files
    and directories that describe them, and are deleted with them. Masks of the same key in other formats are kept.
    """

    def __init__(
        self,
        path: Path,
        inference_key: str,
        cases: Sequence[Case],
        summaries: Sequence[Path] = (),
        mask_format: MaskFormat = "nifti",
    ) -> None:
        self.path = path
        self._mask_format = mask_format
        self._journal_path = path / JOURNAL_NAME
        self._inference_key = inference_key
        self._cases = {case.id: case for case in cases}
        self._summaries = summaries
        self._is_prepared = False
        self._get_scan_digests = functools.cache(self._hash_scans)
        self._entries = self._read_journal()
        self._check_unrecorded_files()
        self._check_stale_entries()

    def get_mask_path(self, case_id: str) -> Path:
        return self.path / f"{case_id}{MASK_SUFFIXES[self._mask_format]}"

    def write_mask(self, case: Case, mask: Mask) -> None:
        """Write the mask of `case`. Call this before `write_file` for the same case.

        Raises:
            FedsegError: If the existing mask was modified or may be another patient's. Nothing is written then.
        """
        path = self.get_mask_path(case.id)
        entries = self._entries.get(case.id)
        for existing_path in (self.path / f"{case.id}{suffix}" for suffix in MASK_SUFFIXES.values()):
            if entries and existing_path.exists() and self._has_other_scans(entries[-1]):
                raise FedsegError(
                    f"{case.id}: {existing_path} was predicted from other scans, which may be another patient's. "
                    "Give the cases different ids, or delete that file."
                )
        if self._is_modified(case.id, path):
            # It may have been saved again with the same voxels, or predate the journal.
            if not contains_mask(path, mask):
                raise FedsegError(
                    f"{case.id}: {path} differs from this prediction and may have been edited, so it is kept. "
                    "Move it, or choose another output directory."
                )
            self._prepare_directory()
            self._append_entry(case.id, path, _hash_file(path), mask.description)
            return
        self._prepare_directory()
        for entry in self._entries.get(case.id, []):
            old_path = self.path / entry.file
            is_outdated = entry.scans != self._get_scan_digests(case.id)
            if is_outdated and old_path.exists() and _hash_file(old_path) == entry.digest:
                old_path.unlink()
        # An equal mask is not written again: a DICOM-SEG would get new UIDs, and so be a duplicate in a PACS.
        digests = {entry.digest for entry in self._entries.get(case.id, []) if entry.description == mask.description}
        if not (path.exists() and _hash_file(path) in digests):
            self.write_file(case, path, lambda target: write_mask(target, mask, self._mask_format), mask.description)

    def write_file(self, case: Case, path: Path, save: Callable[[Path], None], description: str = "") -> None:
        """Atomically write `path`, an output of `case`, by calling `save` with a temporary path."""
        is_recorded = any(self.path / entry.file == path for entry in self._entries.get(case.id, []))
        if is_recorded and self._is_modified(case.id, path):
            raise FedsegError(f"{case.id}: {path} was modified after fedseg wrote it, so it is kept. Move it first.")
        with write_atomically(path) as temporary_path:
            save(temporary_path)
            # Recorded before the rename, so that an interruption cannot make this file look like a user's correction.
            self._append_entry(case.id, path, _hash_file(temporary_path), description)

    def _check_unrecorded_files(self) -> None:
        """Raise if the directory contains masks that the journal does not explain."""
        for case_id in sorted(self._cases.keys() - self._entries.keys()):
            # In nnU-Net's layout, a case's ground truth has the same file name.
            if (path := self.get_mask_path(case_id)).exists() and not is_prediction(path):
                raise FedsegError(f"{path} exists and is not a fedseg prediction. Choose another output directory.")
        if self._journal_path.exists():
            return
        # Without a journal, only repeating every prediction can show that they are this model's.
        paths = (path for suffix in MASK_SUFFIXES.values() for path in self.path.glob(f"*{suffix}"))
        mask_paths = set(filter(is_prediction, paths))
        if mask_paths and mask_paths != set(map(self.get_mask_path, self._cases)):
            raise FedsegError(
                f"{self.path} contains predictions by an unknown model ({JOURNAL_NAME} is missing). "
                "Choose another output directory."
            )

    def _check_stale_entries(self) -> None:
        """Raise unless every existing file with another inference key is unmodified and will be predicted again."""
        entries = [entry for entry in self._list_stale_entries() if (self.path / entry.file).exists()]
        other_cases = {entry.case for entry in entries if entry.case not in self._cases or self._has_other_scans(entry)}
        modified_files = {entry.file for entry in entries if self._is_modified(entry.case, self.path / entry.file)}
        if other_cases or modified_files:
            reason = "are of other cases" if other_cases else "were modified"
            raise FedsegError(
                f"{self.path} contains predictions by another model or with other options, and some {reason}: "
                f"{format_truncated_list(sorted(other_cases or modified_files))}. Choose another output directory."
            )

    def _prepare_directory(self) -> None:
        """Create the directory and delete stale predictions, once. A command that fails earlier deletes nothing."""
        if self._is_prepared:
            return
        self._entries = self._read_journal()
        self._check_stale_entries()
        create_output_directory(self.path)
        if stale_entries := self._list_stale_entries():
            log.info("Replacing the predictions in %s, which used another model or other options.", self.path)
            for path in [*self._summaries, *(self.path / entry.file for entry in stale_entries), self._journal_path]:
                if path.is_dir():
                    shutil.rmtree(path)
                path.unlink(missing_ok=True)
            self._entries = {}
        self._is_prepared = True

    def _list_stale_entries(self) -> list[_JournalEntry]:
        """Return the journal entries that were written with another inference key."""
        entries = (entry for case_entries in self._entries.values() for entry in case_entries)
        return [entry for entry in entries if entry.inference_key != self._inference_key]

    def _is_modified(self, case_id: str, path: Path) -> bool:
        """Return whether `path` exists with content that the journal does not record for `case_id`."""
        return path.exists() and _hash_file(path) not in {entry.digest for entry in self._entries.get(case_id, [])}

    def _has_other_scans(self, entry: _JournalEntry) -> bool:
        """Return whether `entry` has no input file in common with its case. Replacing only some scans is allowed."""
        return set(entry.scans).isdisjoint(self._get_scan_digests(entry.case))

    def _hash_scans(self, case_id: str) -> list[str]:
        paths = {source.path for source in self._cases[case_id].images.values()}
        return sorted(digest.hex()[:20] for digest in map(hash_image, paths) if digest)

    def _append_entry(self, case_id: str, path: Path, digest: str, description: str) -> None:
        """Record in the journal that `path`, with the content `digest`, was written for `case_id`."""
        entry = _JournalEntry(
            case=case_id,
            file=path.relative_to(self.path).as_posix(),
            digest=digest,
            inference_key=self._inference_key,
            scans=self._get_scan_digests(case_id),
            description=description,
        )
        entries = self._entries.setdefault(case_id, [])
        if entry not in entries or entries[-1].scans != entry.scans:
            entries.append(entry)
            self._journal_path.touch(mode=0o600)
            with add_path_to_errors(self._journal_path), self._journal_path.open("a", encoding="utf-8") as stream:
                stream.write(f"\n{entry.model_dump_json()}")

    def _read_journal(self) -> dict[str, list[_JournalEntry]]:
        """Return the entries by case id. A truncated line is skipped, so its file counts as modified and is kept."""
        entries: dict[str, list[_JournalEntry]] = {}
        for line in self._journal_path.read_bytes().splitlines() if self._journal_path.exists() else []:
            with suppress(ValidationError):
                entry = _JournalEntry.model_validate_json(line)
                if not Path(entry.file).is_absolute() and ".." not in Path(entry.file).parts:
                    entries.setdefault(entry.case, []).append(entry)
        return entries


def _hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:20]
