"""Find labels with named segments, a Slicer segmentation or a directory of masks, and pair them with their scans."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedseg.data.case import Source
from fedseg.data.discovery.files import DiscoveredFile, find_case_directory, get_stem, is_generic_name
from fedseg.imaging.alignment import get_segment_key
from fedseg.imaging.readers import is_slicer_segmentation
from fedseg.tasks.registry import parse_file_name
from fedseg.tasks.spec import LABEL_ROLE, TaskSpec
from fedseg.tasks.task import Task

MODALITY_CHANNELS = ("CT", "PET", "MR", "MRI")
"""Without a task, a scan that is named after one of these has that channel, and any other GENERIC_CHANNEL."""
GENERIC_CHANNEL = "image"
_MASK_DIRECTORY = re.compile(r"(label|seg|segment|segmentation|annotation|mask|structure|roi|gt)s?", re.IGNORECASE)


def list_segment_keys(task: Task) -> set[str]:
    """Return the keys of the segment names that `task` uses."""
    return set(map(get_segment_key, (*task.labels, *task.region_names)))


def identify_mask_directory(
    directory: Path, images_by_directory: Mapping[Path, Sequence[Path]], spec: TaskSpec | None, has_named_scans: bool
) -> DiscoveredFile | None:
    """Return `directory` as a label if its files are named after structures, and not after cases or roles.

    `has_named_scans` is whether some of its files are named after channels.
    """
    stems = list(map(get_stem, images_by_directory[directory]))
    has_mask_name = bool(_MASK_DIRECTORY.fullmatch(directory.name))
    owner = directory.parent if has_mask_name else directory
    if spec:
        match_count = len(list_segment_keys(spec.task).intersection(map(get_segment_key, stems)))
        # Anywhere else, a lone liver.nii.gz may be a scan.
        is_expected = has_mask_name or has_named_scans or bool(_MASK_DIRECTORY.fullmatch(directory.parent.name))
        is_mask_directory = match_count >= (1 if is_expected else 2)
    else:
        scan_stems = list(map(get_stem, images_by_directory.get(owner, ()))) if has_mask_name else []
        # Next to a built-in task's scans, masks/ may contain brain masks instead.
        has_brain_masks = directory.name.lower().startswith("mask") and any(map(parse_file_name, scan_stems))
        case_names = [owner.name, *scan_stems]
        has_structures = any(_is_structure(stem, case_names) for stem in stems)
        is_mask_directory = bool(scan_stems) and has_structures and not has_brain_masks
    if not is_mask_directory:
        return None
    case_directory, case_id = find_case_directory(owner)
    return DiscoveredFile(
        case_id, LABEL_ROLE, Source(directory), rank=3, directory=owner, case_directory=case_directory
    )


def _is_structure(stem: str, case_names: Sequence[str]) -> bool:
    """Return whether the file name `stem` is a word that is neither a role nor part of one of `case_names`."""
    is_case = any(name.startswith(stem) or stem.startswith((f"{name}_", f"{name}-")) for name in case_names)
    return not (is_case or re.search(r"\d", stem) or is_generic_name(stem) or parse_file_name(stem))


def pair_segmented_scans(
    files: list[DiscoveredFile],
    images_by_directory: Mapping[Path, Sequence[Path]],
    find_spec: Callable[[Path], TaskSpec | None],
) -> list[DiscoveredFile]:
    """Give each label with named segments the scan of its directory that has its name, or else the only one there."""
    files_by_directory = defaultdict(list)
    for file in files:
        files_by_directory[file.directory].append(file)
    paired = []
    for directory, group in files_by_directory.items():
        paths = images_by_directory.get(directory) if directory else None
        paired += _pair_directory(group, paths, find_spec(directory)) if directory and paths else group
    return paired


def _pair_directory(files: list[DiscoveredFile], paths: Sequence[Path], spec: TaskSpec | None) -> list[DiscoveredFile]:
    """Pair the `files` of one directory, whose image files are `paths`."""
    labels = [file for file in files if is_slicer_segmentation(file.source.path) or not get_stem(file.source.path)]
    if not labels or any(file.is_label and not file.is_role_assumed for file in set(files) - set(labels)):
        return files
    # Of two segmentations, neither is preferred for its name.
    labels = [replace(label, rank=2) if is_slicer_segmentation(label.source.path) else label for label in labels]
    if named_images := [file for file in files if not file.is_label and not file.is_role_assumed]:
        if len({file.case_key for file in named_images}) > 1:
            return files
        image = named_images[0]
        return named_images + [
            replace(label, case_id=image.case_id, case_directory=image.case_directory) for label in labels
        ]
    if spec and len(spec.task.channels) > 1:
        return files

    segment_keys = list_segment_keys(spec.task) if spec else set()
    scans = {get_stem(path): path for path in paths if not is_slicer_segmentation(path)}
    scans = {stem: path for stem, path in scans.items() if get_segment_key(stem) not in segment_keys}
    paired = []
    for label in labels:
        if (path := scans.get(get_stem(label.source.path))) is None and len(scans) == 1 and label.directory:
            (path,) = scans.values()
            # Slicer names a scan after its series, which is the same for many patients.
            case_directory, case_id = find_case_directory(label.directory)
            label = replace(label, case_id=case_id, case_directory=case_directory)
        paired.append(label)
        if path:
            modality = get_stem(path).upper()
            channel = (
                spec.task.channel_names[0] if spec else modality if modality in MODALITY_CHANNELS else GENERIC_CHANNEL
            )
            paired.append(replace(label, role=channel, source=Source(path), rank=0, is_role_assumed=True))
    paired_by_path = {file.source.path: file for file in paired}

    return [*paired_by_path.values(), *(file for file in files if file.source.path not in paired_by_path)]
