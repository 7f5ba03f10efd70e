"""Scan a directory tree or a manifest for images and labels, and record the images that no case uses."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedseg.data.descriptors import TASK_TOML, DatasetDescriptor, DescriptorLookup, check_path_variables, is_dataset
from fedseg.data.discovery.files import DiscoveredFile, get_stem, prefer_nifti
from fedseg.data.discovery.layouts import identify_files_by_name, list_dataset_files, read_manifest
from fedseg.data.discovery.segments import identify_mask_directory, pair_segmented_scans
from fedseg.errors import FedsegError
from fedseg.imaging.readers import get_real_path, is_dicom_file
from fedseg.support.logging import format_truncated_list
from fedseg.tasks.registry import TOOL_OUTPUT_DIRECTORY
from fedseg.tasks.spec import TaskSpec

_IGNORED_DIRECTORIES = {TOOL_OUTPUT_DIRECTORY, "__macosx", "lost+found", "system volume information", "$recycle.bin"}
_OTHER_IMAGE_EXTENSIONS = (".mgz", ".mgh", ".hdr", ".mnc", ".par")
_ARCHIVE_EXTENSIONS = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
_MASK_NAME = re.compile(r"mask|seg|label|pred|probabilities|glistrboost", re.IGNORECASE)
_MAX_EXAMPLE_COUNT = 30


@dataclass
class SkippedFiles:
    """The images under `root` that belong to no case. They are reported, so that an unsupported layout is noticed."""

    root: Path
    images: list[Path] = field(default_factory=list)
    other_formats: list[Path] = field(default_factory=list)
    dicom_files: list[Path] = field(default_factory=list)
    archives: list[Path] = field(default_factory=list)
    is_dicom_export: bool = False
    """Whether the cases are DICOM series, so that the paths under `root` may identify patients."""

    def add_files(self, paths: list[Path]) -> None:
        """Record the images and archives among `paths`. See also `remove_used`."""
        self.images += filter(get_stem, paths)
        self.other_formats += [path for path in paths if path.name.lower().endswith(_OTHER_IMAGE_EXTENSIONS)]
        self.archives += [path for path in paths if path.name.lower().endswith(_ARCHIVE_EXTENSIONS)]
        self.dicom_files += filter(is_dicom_file, paths)

    def remove_used(self, used_paths: Collection[Path]) -> None:
        """Forget the images among `used_paths`, and those in a directory of masks among them."""
        used = set(map(get_real_path, used_paths))
        self.images = [path for path in self.images if path not in used and path.parent not in used]

    def has_possible_scans(self, case_ids: Collection[str]) -> bool:
        """Return whether a skipped image is neither a mask nor a prediction, which is named after one of `case_ids`."""
        stems = [get_stem(path) or path.stem for path in self.images + self.other_formats]
        return bool(self.dicom_files) or any(stem not in case_ids and not _MASK_NAME.search(stem) for stem in stems)

    def format_messages(self, case_ids: Collection[str] = ()) -> list[str]:
        """Return one message for each kind of skipped file. `case_ids` are those of the discovered cases."""
        messages = []
        if self.images:
            messages.append(
                f"{len(self.images)} image file(s) are skipped: {self._format_examples(self.images, case_ids)}. "
                "To use any of them, list the cases' files in a CSV manifest."
            )
        if self.other_formats:
            messages.append(
                f"{len(self.other_formats)} image(s) have an unsupported format, and are skipped: "
                f"{self._format_examples(self.other_formats, case_ids)}. Convert them to .nii.gz."
            )
        if self.dicom_files:
            messages.append(
                f"{len(self.dicom_files)} DICOM file(s) are skipped, because the data has scans in other formats. "
                "To use both, list the cases' files and series in a CSV manifest."
            )
        if self.archives and not case_ids:
            messages.append(f"Extract the archive(s) {self._format_examples(self.archives, case_ids)} first.")
        return messages

    def _format_examples(self, paths: list[Path], case_ids: Collection[str]) -> str:
        """Format `paths` with one example for each group of paths that differ only in their case id."""
        if self.is_dicom_export:
            return ", ".join(sorted({f"*{path.suffix}" for path in paths}))
        groups = defaultdict(list)
        for path in paths:
            name = str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)
            prefixes = [path.name[: separator.start()] for separator in re.finditer(r"[-_.]", path.name)]
            case_id = next((part for part in reversed([*path.parts[-3:-1], *prefixes]) if part in case_ids), "")
            groups[name.replace(case_id, "")].append(name)
        examples = [f"{first} and {len(others)} similar" if others else first for first, *others in groups.values()]
        return format_truncated_list(examples, _MAX_EXAMPLE_COUNT)


@dataclass(frozen=True)
class FileScanner:
    """Identifies files and their descriptors. It adds every image to `skipped`, and every CSV file to `csv_paths`."""

    descriptors: DescriptorLookup
    default_spec: TaskSpec | None
    """Specifies the channels of files that have no descriptor."""
    skipped: SkippedFiles
    csv_paths: list[Path]

    def find_channel_spec(self, directory: Path) -> TaskSpec | None:
        """Return the spec that gives the channels of the files in `directory`. A descriptor may give only labels."""
        for spec in (self.descriptors.find_nearest(directory), self.default_spec):
            if spec and (spec.channels_by_index or not isinstance(spec, DatasetDescriptor)):
                return spec
        return None

    def scan_manifest(self, path: Path) -> tuple[list[DiscoveredFile], dict[str, str]]:
        """Return the files that the CSV manifest at `path` lists, and an error by case key for invalid DICOM cells."""
        files, self.skipped.images = read_manifest(path, self.find_channel_spec(path.parent))
        files = [self._attach_descriptor(file, path.parent) for file in files]
        if all(get_stem(file.source.path) for file in files):
            return files, {}
        from fedseg.data.discovery.dicom import resolve_listed_series  # imports pydicom

        return resolve_listed_series(files)

    def scan_tree(self, root: Path, labels_only: bool) -> list[DiscoveredFile]:
        """Return the files under `root`. With `labels_only`, a plain `<case>.nii.gz` is a label, not an image."""
        files: list[DiscoveredFile] = []
        visited: set[DatasetDescriptor] = set()
        dataset_directories: list[Path] = []
        images_by_directory: dict[Path, list[Path]] = {}
        for directory, paths in _walk_directories(root):
            self.csv_paths.extend(path for path in paths if path.suffix.lower() == ".csv")
            self.skipped.add_files(paths)
            images_by_directory[directory] = list(filter(get_stem, paths))
            descriptor = self.descriptors.find_nearest(directory)
            if descriptor and descriptor not in visited:
                visited.add(descriptor)
                if dataset_files := _list_dataset_files_under(root, descriptor):
                    files += dataset_files
                    dataset_directories.append(descriptor.path.parent)
            # Other files inside a data set's directory are not part of the data set.
            if not any(map(directory.is_relative_to, dataset_directories)):
                identified = identify_files_by_name(paths, self.find_channel_spec(directory), labels_only)
                named = [file for file in identified if not file.is_role_assumed]
                spec = descriptor or self.default_spec
                masks = identify_mask_directory(directory, images_by_directory, spec, bool(named))
                if masks and root.is_dir() and not any(file.is_label for file in named):
                    identified = [masks, *named]
                files += [self._attach_descriptor(file, directory) for file in identified]
        return prefer_nifti(pair_segmented_scans(files, images_by_directory, self.find_channel_spec))

    def scan_dicom(self, files: list[DiscoveredFile], labels_only: bool) -> tuple[list[DiscoveredFile], dict[str, str]]:
        """Return the DICOM cases of the scanned tree with those of `files` that are their labels, and errors by case.

        If `files` have scans, which may have been converted from the series, return `files` instead.
        """
        if not self.skipped.dicom_files or not all(file.is_label for file in files):
            return files, {}
        from fedseg.data.discovery import dicom  # imports pydicom

        paths_by_spec = defaultdict(list)
        for path in self.skipped.dicom_files:
            paths_by_spec[self.find_channel_spec(path.parent)].append(path)
        series_files: list[DiscoveredFile] = []
        problems: dict[str, str] = {}
        for spec, paths in paths_by_spec.items():
            case_files, case_problems = dicom.find_dicom_cases(paths, spec.task.channels if spec else (), labels_only)
            series_files += [
                self._attach_descriptor(file, get_real_path(file.source.path).parent) for file in case_files
            ]
            problems |= case_problems
        labels = dicom.attach_label_files(files, series_files)
        if labels_only and len(labels) < len(files) and not any(file.is_label for file in series_files):
            return files, {}
        self.skipped.dicom_files, self.skipped.is_dicom_export = [], True
        return series_files + labels, problems

    def _attach_descriptor(self, file: DiscoveredFile, directory: Path) -> DiscoveredFile:
        """Return `file` with the descriptor of `directory`, where it was found or listed.

        A label that is stored in another data set keeps that descriptor, unless `directory` has a task.toml.
        """
        descriptor = self.descriptors.find_nearest(directory)
        if file.is_label and not (descriptor and descriptor.path.name == TASK_TOML):
            descriptor = self.descriptors.find_nearest(get_real_path(file.source.path).resolve().parent) or descriptor
        return replace(file, descriptor=descriptor)


def _list_dataset_files_under(root: Path, descriptor: DatasetDescriptor) -> list[DiscoveredFile]:
    """Return all files of the data set if `descriptor` is under `root`, and otherwise only the files under `root`."""
    files = list_dataset_files(descriptor) if is_dataset(descriptor) else []
    if not descriptor.path.is_relative_to(root):
        return [file for file in files if file.source.path.is_relative_to(root)]
    for case in descriptor.cases:
        check_path_variables(filter(None, [*case.images, case.label]), descriptor.path)
    return files


def _walk_directories(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each directory under `root` with its files, without hidden ones. A file `root` yields only itself."""

    def handle_error(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):  # a run inside `root` may delete its old checkpoints
            raise FedsegError(f"The directory {error.filename} cannot be listed: {error.strerror}.")

    if root.is_file():
        yield root.parent, [root]
        return
    for directory_name, subdirectories, file_names in os.walk(root, onerror=handle_error, followlinks=True):
        directory = Path(directory_name)
        subdirectories[:] = sorted(name for name in subdirectories if _should_visit(directory / name))
        yield directory, [directory / name for name in sorted(file_names) if not name.startswith(".")]


def _should_visit(directory: Path) -> bool:
    """Return False for a hidden or ignored `directory`, and for a symbolic link that would form a cycle."""
    if directory.name.startswith(".") or directory.name.lower() in _IGNORED_DIRECTORIES:
        return False
    return not directory.is_symlink() or not any(
        parent.resolve().is_relative_to(directory.resolve()) for parent in directory.parents
    )
