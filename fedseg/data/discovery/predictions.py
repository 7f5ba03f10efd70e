"""Match prediction files from any tool to their cases, and determine their label schemes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fedseg.data.case import Case
from fedseg.data.descriptors import DescriptorLookup, check_scheme_matches
from fedseg.data.discovery.files import derive_case_id, find_case_directory, get_stem, to_absolute_path
from fedseg.data.discovery.segments import list_segment_keys
from fedseg.errors import FedsegError
from fedseg.imaging.alignment import get_segment_key
from fedseg.imaging.nifti import get_nifti_stem
from fedseg.imaging.readers import get_real_path, has_segments, is_dicom_file, read_description
from fedseg.support.files import list_files_recursively
from fedseg.support.logging import format_truncated_list, log
from fedseg.support.names import casefold_id
from fedseg.tasks.registry import to_builtin_scheme
from fedseg.tasks.scheme import (
    BINARY_SCHEME,
    SEGMENT_SCHEME_NAME,
    LabelScheme,
    is_prediction,
    parse_description_regions,
    parse_description_scheme,
)
from fedseg.tasks.spec import TaskSpec, build_model_spec, build_task, match_spelling
from fedseg.tasks.task import Region, Task

PREDICTION_LABELS_OPTION = "--prediction-labels"
ASSUMED_SCHEME_SOURCE = "assumed from the ground truth, since they declare none"
_PREDICTION_SUFFIX = re.compile(r"([-_]final)?[-_](seg|segm|segmentation|label|pred|prediction)$", re.IGNORECASE)


class PredictionFile(NamedTuple):
    """A predicted label map on disk."""

    path: Path
    scheme: LabelScheme
    scheme_source: str
    """A phrase for the log that says how the scheme was determined."""
    regions: list[str] | None
    """The regions that were predicted. None means all that the scheme can represent."""
    is_scheme_uncertain: bool
    """Whether neither the user nor the file's header gave the scheme. A dataset.json is stale after renumbering."""

    def has_region(self, region: Region, task: Task) -> bool:
        """Return whether `region` of `task` was predicted, and the scheme has all its labels."""
        is_predicted = self.regions is None or region.name.casefold() in map(str.casefold, self.regions)
        return is_predicted and set(region.labels) <= set(self.scheme.map_values_to_labels(task).values())

    def is_binary_mask(self, task: Task) -> bool:
        """Return whether the scheme has one label that is not in `task`, so the user must specify its region."""
        return len(self.scheme.values) == 1 and not self.scheme.map_values_to_labels(task)


def infer_model_spec(root: Path) -> TaskSpec | None:
    """Return the task of the predictions in `root`, from nnU-Net's dataset.json or the first file's header."""
    if not root.exists():
        raise FedsegError(f"{root} does not exist. Specify the directory that contains the predictions.")
    directory = _get_directory(root)
    if descriptor := DescriptorLookup(directory).find_nearest(directory, nnunet_only_above_root=True):
        return descriptor
    first_path = root if root.is_file() else min(root.glob("[!.]*.nii*"), default=None)
    scheme = parse_description_scheme(read_description(first_path)) if first_path else None
    return build_model_spec(build_task((), list(scheme.values)), scheme) if scheme else None


def find_predictions(
    root: Path, cases: Sequence[Case], task: Task, labels: str | Path | None = None
) -> dict[str, PredictionFile]:
    """Return the predictions under `root` for `cases`, by case id. `labels` is the value of --prediction-labels."""
    lookup = DescriptorLookup(_get_directory(root), task)
    option = lookup.resolve_labels_option(labels) if labels else None
    explicit_scheme = option.scheme if isinstance(option, TaskSpec) else option
    paths = _match_files_to_cases(to_absolute_path(root), cases, task)
    files = {}
    for case in cases:
        if not (path := paths.get(case.id)):
            continue
        description = read_description(path)
        if has_segments(path):
            assert case.scheme
            regions = parse_description_regions(description)
            files[case.id] = PredictionFile(path, case.scheme, "by the names of their segments", regions, False)
            continue
        header_scheme = parse_description_scheme(description)
        if descriptor := lookup.find_nearest(path.parent, nnunet_only_above_root=True):
            if explicit_scheme:
                check_scheme_matches(descriptor, explicit_scheme, PREDICTION_LABELS_OPTION)
            if header_scheme and not header_scheme.is_compatible_with(descriptor.scheme):
                raise FedsegError(
                    f"The header of {path} specifies the label scheme {header_scheme}, but {descriptor.path} "
                    f"specifies {descriptor.scheme}. Move the predictions to a separate directory."
                )
            scheme, source = descriptor.scheme, f"from {descriptor.path}"
        elif explicit_scheme:
            scheme, source = explicit_scheme, "as specified"
        elif header_scheme:
            scheme, source = to_builtin_scheme(header_scheme), "from their headers"
        else:
            assert case.scheme
            if case.scheme.name == SEGMENT_SCHEME_NAME and len(case.scheme.values) > 1:
                raise FedsegError(
                    f"The ground truth has named segments, but {path} does not name its label values. Specify the "
                    f"predictions' dataset.json or task.toml with {PREDICTION_LABELS_OPTION}."
                )
            scheme, source = case.scheme, ASSUMED_SCHEME_SOURCE
        is_uncertain = not (explicit_scheme or header_scheme)
        regions = parse_description_regions(description)
        files[case.id] = PredictionFile(path, _rename_labels(scheme, task), source, regions, is_uncertain)
    return files


def _rename_labels(scheme: LabelScheme, task: Task) -> LabelScheme:
    """Give the labels of `scheme` their names in `task`, ignoring letter case. A binary mask matches a single label."""
    if len(task.labels) == len(scheme.values) == 1 and BINARY_SCHEME.values.keys() & {*task.labels, *scheme.values}:
        return scheme.model_copy(update={"values": dict.fromkeys(task.labels, *scheme.values.values())})
    names = match_spelling(scheme.values, task.labels)
    return scheme.model_copy(update={"values": {names[label]: value for label, value in scheme.values.items()}})


def _get_directory(root: Path) -> Path:
    return to_absolute_path(root.parent if root.is_file() else root)


def _match_files_to_cases(root: Path, cases: Sequence[Case], task: Task) -> dict[str, Path]:
    """Return the predictions under `root` by case id, matching the name of each file or its directory.

    Files that are named after the labels of `task` are a directory of masks.
    """
    if root.is_file() and len(cases) == 1:
        return {cases[0].id: root}
    # Other tools name a prediction after the label file, which may differ from the case id.
    ids_by_label = {casefold_id(_get_label_name(case) or case.id): case.id for case in cases if case.label}
    case_ids = ids_by_label if len(ids_by_label) == len(cases) else {}
    case_ids |= {casefold_id(case.id): case.id for case in cases}
    segment_keys = list_segment_keys(task)
    paths: dict[str, Path] = {}
    unmatched = []
    files = [root] if root.is_file() else [file for file in list_files_recursively(root) if file.match("[!.]*")]
    stems = {path: get_stem(path) or (path.stem if is_dicom_file(path) else "") for path in files}
    for path in sorted(files, key=lambda path: (not get_nifti_stem(path.name), path)):
        if (stem := stems[path]) and not stem.endswith("_probabilities"):
            base_name = _PREDICTION_SUFFIX.sub("", f"_{stem}")[1:]
            keys = map(casefold_id, (stem, base_name or path.parent.name, derive_case_id(path, base_name)))
            case_id = next((case_ids[key] for key in keys if key in case_ids), None)
            if case_id is None and get_segment_key(stem) in segment_keys:
                path = path.parent
                case_id = case_ids.get(casefold_id(find_case_directory(path)[1]))
            if case_id is None:
                unmatched.append("a DICOM file" if is_dicom_file(path) else path.name)  # its name may be a patient's
            elif (first := paths.setdefault(case_id, path)) != path and not _is_same_prediction(first, path):
                raise FedsegError(f"{case_id} has two predictions, {first} and {path}. Remove one.")
    if not paths:
        raise FedsegError(f"No file in {root} is named after a labeled case. Expected names like {cases[0].id}.nii.gz.")
    if unmatched:
        names = format_truncated_list(list(dict.fromkeys(unmatched)))
        log.warning("%d file(s) match no labeled case and are not scored: %s", len(unmatched), names)
    return paths


def _get_label_name(case: Case) -> str:
    """Return the stem of the label file of `case`, or the id that it implies if the case's own id is a pseudonym."""
    assert case.label
    path = get_real_path(case.label)
    return get_stem(path) if path is case.label else derive_case_id(path, get_stem(path))


def _is_same_prediction(first: Path, second: Path) -> bool:
    """Return whether fedseg wrote both files, in two formats."""
    is_other_format = first.parent == second.parent and not get_nifti_stem(second.name)
    return is_other_format and is_prediction(first) and is_prediction(second)
