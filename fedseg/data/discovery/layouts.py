"""Identify each file's case and role in the three layouts: plain directories, nnU-Net data sets and CSV manifests."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from fedseg.data.case import Source
from fedseg.data.descriptors import (
    DATASET_DIRECTORY,
    DatasetDescriptor,
    ListedCase,
    check_path_variables,
    resolve_listed_path,
)
from fedseg.data.discovery.files import (
    DiscoveredFile,
    derive_case_id,
    find_case_directory,
    get_stem,
    is_generic_name,
    merge_id_variants,
    to_absolute_path,
)
from fedseg.data.discovery.segments import GENERIC_CHANNEL, MODALITY_CHANNELS
from fedseg.data.splits import Split
from fedseg.errors import FedsegError
from fedseg.imaging.readers import get_image_stem, has_segments, is_slicer_segmentation, list_dicom_files
from fedseg.support.files import is_file
from fedseg.support.logging import format_truncated_list, log
from fedseg.support.tables import Column, UserTable, find_user_table
from fedseg.tasks.registry import (
    CHANNEL_ALIASES,
    DEFAULT_CHANNELS,
    find_channel_name,
    is_misnamed_label,
    parse_file_name,
)
from fedseg.tasks.scheme import is_prediction
from fedseg.tasks.spec import LABEL_ROLE, ParsedFileName, TaskSpec
from fedseg.tasks.task import Task

CASE_COLUMNS = ("Subject_ID", "case", "case_id", "subject", "id")
_LABEL_COLUMNS = (LABEL_ROLE, "segm", "label", "labels", "segmentation")
# Names for a file, or a manifest's column, that has all channels of a case.
_IMAGE_NAMES = ("image", "images", "img", "imaging", "scan", "volume")

_LABEL_DIRECTORY = re.compile(
    r"(label|seg|segmentation|annotation)s?(Tr|Ts)?|gt(_segmentations)?|(ground.?)?truth", re.IGNORECASE
)
_IMAGE_DIRECTORY = re.compile(r"(image|scan|volume)s?(Tr|Ts)?", re.IGNORECASE)
_NUMBERED_STEM = re.compile(r"(?P<id>.+)_(?P<index>00\d\d)")
_SPLITS_BY_SUFFIX: dict[str, Split] = {"Ts": "unseen", "Va": "validation", "Val": "validation"}


def identify_files_by_name(paths: list[Path], spec: TaskSpec | None, labels_only: bool) -> list[DiscoveredFile]:
    """Identify the files of one directory by their names. Without `spec`, expect the default channels.

    With `labels_only`, a file whose name specifies no role is assumed to be a label.
    """
    stems = {path: stem for path in paths if (stem := get_stem(path))}
    if not stems:
        return []
    directory = next(iter(stems)).parent
    if len(stems) == 1 and (stem := get_stem(directory)):
        # Some unzip tools turn `<id>_seg.nii.gz` into a directory that contains a file of another name.
        stems = dict.fromkeys(stems, stem)
        directory = directory.parent
    task = spec.task if spec else None
    names = {path: _parse_stem(stem.rstrip("-_. "), task) for path, stem in stems.items()}
    for path in filter(is_slicer_segmentation, stems):
        names[path] = ParsedFileName(re.sub(r"[-_ ](seg|segmentation|label)$", "", stems[path]), LABEL_ROLE, rank=2)
    files = [
        DiscoveredFile(name.case_id or "", name.role, Source(path), name.scheme, rank=name.rank)
        for path, name in names.items()
        if name and name.role
    ]
    # For a built-in task, masks/ may contain brain masks instead of labels.
    is_custom_task = task is not None and task.checks is None
    is_mask_directory = is_custom_task and directory.name.lower() in ("mask", "masks")
    is_label_directory = is_mask_directory or bool(_LABEL_DIRECTORY.fullmatch(directory.name))
    if is_custom_task and is_label_directory:
        files = [replace(file, role=LABEL_ROLE) for file in files]
    if not all(file.is_label for file in files):
        return _select_case_files(merge_id_variants(_fill_case_ids(files, directory)), directory)

    if not (is_label_directory or labels_only) and all(map(is_slicer_segmentation, stems)):
        files = [file for file in files if not is_prediction(file.source.path)]

    unparsed = {path: stems[path] for path, name in names.items() if name is None}
    assumed = []
    if is_label_directory or (labels_only and not _IMAGE_DIRECTORY.fullmatch(directory.name)):
        rank = 0 if is_label_directory else 1
        assumed = [DiscoveredFile(stem, LABEL_ROLE, Source(path), rank=rank) for path, stem in unparsed.items()]
    elif spec and spec.channels_by_index:
        # An earlier command may have written predictions into the same directory.
        image_stems = {path: stem for path, stem in unparsed.items() if not is_prediction(path)}
        assumed = list(_identify_numbered_images(image_stems, spec.channels_by_index))
    return _fill_case_ids(files + [replace(file, is_role_assumed=True) for file in assumed], directory)


def _parse_stem(stem: str, task: Task | None) -> ParsedFileName | None:
    """Parse a file name without its extension, by the channel names of a custom `task` or the built-in conventions."""
    builtin = parse_file_name(stem)
    if task and task.checks is None:
        # Longest first, so that `p1_t2_star` is not the `star` of `p1_t2`.
        for suffix, role in sorted(_iter_task_suffixes(task), key=lambda pair: -len(pair[0])):
            if match := re.fullmatch(rf"((?P<id>.+)[-_])?{re.escape(suffix)}", stem, re.IGNORECASE):
                if builtin and len(builtin.case_id or "") < len(match["id"] or ""):
                    return builtin  # it matches a longer suffix
                return ParsedFileName(match["id"], role, rank=int(role == LABEL_ROLE))
    has_builtin_channels = task is None or any(map(find_channel_name, task.channel_names))
    return builtin if builtin and (has_builtin_channels or builtin.role in (LABEL_ROLE, None)) else None


def _iter_task_suffixes(task: Task) -> Iterator[tuple[str, str]]:
    """Yield (file name suffix, role) for the suffixes that a custom `task` adds to the built-in ones."""
    yield "mask", LABEL_ROLE
    yield from ((name, name) for name in task.channel_names if not find_channel_name(name))
    if len(task.channels) == 1:
        yield from ((name, task.channel_names[0]) for name in _IMAGE_NAMES)


def _fill_case_ids(files: list[DiscoveredFile], directory: Path) -> list[DiscoveredFile]:
    """Record `directory` in `files`, and derive from it the case ids that the file names do not specify."""
    case_directory, case_id = find_case_directory(directory)

    def fill_case_id(file: DiscoveredFile) -> DiscoveredFile:
        if not is_generic_name(file.case_id):
            return file
        # A plain `t2` ranks before `registered_t2`.
        return replace(file, case_id=case_id, case_directory=case_directory, rank=file.rank + bool(file.case_id))

    return [replace(fill_case_id(file), directory=directory) for file in files]


def _select_case_files(files: list[DiscoveredFile], directory: Path) -> list[DiscoveredFile]:
    """Return the files of the cases that have images in `directory`, without other masks or predictions.

    If `directory` is named after one of the cases, return only that case's files.
    """
    channel_counts = Counter(
        case_id for case_id, _ in {(file.case_id, file.role) for file in files if not file.is_label}
    )
    case_ids = {directory.name} if directory.name in channel_counts else set(channel_counts)
    min_count = channel_counts[directory.name]
    if skipped_ids := sorted(
        case_id for case_id in channel_counts.keys() - case_ids if channel_counts[case_id] >= min_count
    ):
        log.warning(
            "%s is the directory of case %s, so the images of %s in it are skipped. Move them to another directory.",
            directory,
            directory.name,
            format_truncated_list(skipped_ids),
        )
    labels = [file for file in files if file.is_label]
    selected = [file for file in files if file.case_id in case_ids]
    for label in labels:
        # `p1_tumor_seg` is the label of `p1_tumor`, if that is a case and `p1` is not.
        longer_id = re.sub(r"[-_][a-z]+$", "", get_stem(label.source.path), flags=re.IGNORECASE)
        if label.case_id not in case_ids and longer_id in case_ids:
            selected.append(replace(label, case_id=longer_id))
    if len(case_ids) == 1 and not any(file.is_label for file in selected):
        # A label without an id, or one that its release misnames, belongs to the directory's only case.
        image = selected[0]
        selected += [
            replace(label, case_id=image.case_id, case_directory=image.case_directory)
            for label in labels
            if label.case_directory
            or is_misnamed_label(get_stem(label.source.path))
            or is_slicer_segmentation(label.source.path)
        ]
    return selected


def _identify_numbered_images(
    stems: Mapping[Path, str], channels: Mapping[int, str], case_ids: Collection[str] = ()
) -> Iterator[DiscoveredFile]:
    """Yield `<case>_0000` and so on as one channel each, and any other file as all `channels` of one case.

    A stem that is in `case_ids`, such as `amos_0001`, is never a channel number.
    """
    matches = {path: _NUMBERED_STEM.fullmatch(stem) for path, stem in stems.items() if stem not in case_ids}
    indices_by_id: dict[str, set[int]] = defaultdict(set)
    for numbered in filter(None, matches.values()):
        indices_by_id[numbered["id"]].add(int(numbered["index"]))
    # In `image_0000`, `image_0001` and `label_0000` the numbers count cases, not channels.
    id_count = len(indices_by_id.keys() - {"label", "labels", "mask", "seg", "segmentation"})
    numbered_ids = {
        case_id
        for case_id, indices in indices_by_id.items()
        if indices <= channels.keys() or (0 in indices and id_count > 1)
    }
    for path, stem in stems.items():
        match = matches.get(path)
        if not match or match["id"] not in numbered_ids:
            yield from _identify_stacked_channels(stem, path, channels)
        elif (index := int(match["index"])) in channels:
            yield DiscoveredFile(match["id"], channels[index], Source(path))
        else:
            expected = ", ".join(f"{number} {name}" for number, name in channels.items())
            raise FedsegError(
                f"{path} is numbered as channel {index}, but the channels are {expected}. Put a dataset.json that "
                "names all channels next to the images, or list the images in a CSV manifest."
            )


def _identify_stacked_channels(case_id: str, path: Path, channels: Mapping[int, str]) -> Iterator[DiscoveredFile]:
    """Yield one entry for each of `channels` in the file `path`, which is 4-D if there are several."""
    for index, name in channels.items():
        yield DiscoveredFile(case_id, name, Source(path, index if len(channels) > 1 else None))


def list_dataset_files(descriptor: DatasetDescriptor) -> list[DiscoveredFile]:
    """Return the files of a Decathlon or nnU-Net data set: those listed in dataset.json or found in imagesTr etc."""
    if not descriptor.channels_by_index:
        raise FedsegError(f"{descriptor.path} does not name the image channels. Add 'channel_names' (or 'modality').")
    files = list(_iter_listed_files(descriptor))
    listed_paths = {file.source.path for file in files}
    files += [file for file in _iter_directory_files(descriptor) if file.source.path not in listed_paths]
    return [replace(file, descriptor=descriptor) for file in files]


def _iter_listed_files(descriptor: DatasetDescriptor) -> Iterator[DiscoveredFile]:
    """Yield the existing files that `descriptor` lists. nnU-Net 1 omits the channel numbers, so it yields none."""
    channels = descriptor.channels_by_index
    cases = [case for case in descriptor.cases if case.images and is_file(case.images[0]) and get_stem(case.images[0])]
    stems = [_find_common_stem(case) for case in cases]
    are_stems_unique = len(set(stems)) == len(stems)
    for case, stem in zip(cases, stems, strict=True):
        images = list(map(to_absolute_path, case.images))
        case_id = case.case_id or derive_case_id(images[0], stem if are_stems_unique else None)
        if len(images) == 1:
            files = list(_identify_stacked_channels(case_id, images[0], channels))
        elif len(images) == len(channels):
            pairs = zip(channels.values(), images, strict=True)
            files = [DiscoveredFile(case_id, name, Source(image)) for name, image in pairs]
        else:
            raise FedsegError(
                f"{descriptor.path} lists {len(images)} images for {case_id}, but names {len(channels)} channel(s). "
                "List one image per channel, or one 4-D image."
            )
        if case.label and (is_file(case.label) or case.label.is_dir()):  # the reader reports a directory
            files.append(DiscoveredFile(case_id, LABEL_ROLE, Source(to_absolute_path(case.label))))
        yield from (replace(file, held_out=case.held_out) for file in files)


def _find_common_stem(case: ListedCase) -> str:
    """Return the leading words that the image file names of `case` have in common, without a channel number."""
    stems = list(map(get_stem, case.images))
    if len(stems) > 1:
        columns = zip(*(stem.split("_") for stem in stems), strict=False)
        return "_".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
    is_number_in_id = case.label and _NUMBERED_STEM.match(case.label.name)
    return stems[0] if is_number_in_id else stems[0].removesuffix("_0000")


def _iter_directory_files(descriptor: DatasetDescriptor) -> Iterator[DiscoveredFile]:
    """Yield the files in imagesTr, labelsTr, imagesTs and so on next to `descriptor`."""
    directories = [
        (match, {path: stem for path in sorted(directory.glob("[!.]*")) if (stem := get_stem(path))})
        for directory in sorted(descriptor.path.parent.iterdir())
        if (match := DATASET_DIRECTORY.fullmatch(directory.name))
    ]
    labeled_ids = {stem for match, stems in directories if match["content"] == "labels" for stem in stems.values()}
    for match, stems in directories:
        if match["content"] == "labels":
            files = [DiscoveredFile(stem, LABEL_ROLE, Source(path)) for path, stem in stems.items()]
        else:
            files = list(_identify_numbered_images(stems, descriptor.channels_by_index, labeled_ids))
        yield from (replace(file, held_out=_SPLITS_BY_SUFFIX.get(match["suffix"])) for file in files)


def read_manifest(path: Path, spec: TaskSpec | None) -> tuple[list[DiscoveredFile], list[Path]]:
    """Read a CSV file with one row per case. Return the files in the task's columns, and the unused images."""
    channel_names = spec.task.channel_names if spec else DEFAULT_CHANNELS
    channels = spec.channels_by_index if spec else {}
    table = find_user_table(path, [CASE_COLUMNS])
    if table is None:
        raise FedsegError(
            f"{path} has no header row with the columns case, {', '.join(channel_names)}. Add a comma-separated one."
        )
    aliases = {name: (name, *CHANNEL_ALIASES.get(name, ())) for name in channel_names}
    aliases[LABEL_ROLE] = (*_LABEL_COLUMNS, "mask") if spec and not spec.task.checks else _LABEL_COLUMNS
    columns = {role: matches[0] for role, names in aliases.items() if (matches := table.find_columns(*names))}
    # Without a column per channel, one column may specify files that contain all channels.
    stacked = table.find_columns(*_IMAGE_NAMES)[:1] if channels and columns.keys() <= {LABEL_ROLE} else []

    if not channels and columns.keys() <= {LABEL_ROLE}:
        columns |= _find_undeclared_columns(table, columns.get(LABEL_ROLE), path.parent)

    files: list[DiscoveredFile] = []
    for row, case_id in enumerate(table.find_columns(*CASE_COLUMNS)[0].cells):
        if not case_id or case_id.startswith(".") or {"/", "\\"} & set(case_id):
            raise FedsegError(
                f"{path}, line {table.line_numbers[row]}: the case id '{case_id}' is not a valid file name. "
                "It must not be empty, start with a dot or contain a slash."
            )
        if stacked and (cell := stacked[0].cells[row]):
            files += _identify_stacked_channels(case_id, resolve_listed_path(cell, path.parent), channels)
        for role, column in columns.items():
            if cell := column.cells[row]:
                files.append(DiscoveredFile(case_id, role, Source(resolve_listed_path(cell, path.parent))))
    check_path_variables((file.source.path for file in files), path)
    used_columns = [*columns.values(), *stacked]
    unused_cells = [cell for column in table.columns if column not in used_columns for cell in column.cells]
    return files, [resolve_listed_path(cell, path.parent) for cell in unused_cells if get_image_stem(cell)]


def _find_undeclared_columns(table: UserTable, labels: Column | None, directory: Path) -> dict[str, Column]:
    """Return the image columns by channel, for DICOM series or labels with named segments, which need no task."""
    columns = {name: matches[0] for name in MODALITY_CHANNELS if (matches := table.find_columns(name))}
    columns = columns or dict(zip([GENERIC_CHANNEL], table.find_columns(*_IMAGE_NAMES), strict=False))

    def get_first_paths(column: Column | None) -> list[Path]:
        return [resolve_listed_path(cell, directory) for cell in column.cells if cell][:1] if column else []

    has_dicom = any(list_dicom_files(path) for column in columns.values() for path in get_first_paths(column))
    return columns if has_dicom or any(map(has_segments, get_first_paths(labels))) else {}
