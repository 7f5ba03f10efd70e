"""Infer the task and the label schemes of discovered cases from their descriptors, file names and label values."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedseg.data.case import Case
from fedseg.data.descriptors import DatasetDescriptor, check_scheme_matches
from fedseg.data.discovery import DiscoveryResult
from fedseg.data.splits import infer_splits_from_directories
from fedseg.errors import FedsegError
from fedseg.imaging.alignment import get_segment_key
from fedseg.imaging.readers import has_segments, read_segmentation, read_volume
from fedseg.support.logging import format_truncated_list, log
from fedseg.support.parallel import map_in_threads
from fedseg.tasks import registry
from fedseg.tasks.scheme import BINARY_SCHEME, SCHEME_HINT, SEGMENT_SCHEME_NAME, LabelScheme, format_schemes
from fedseg.tasks.spec import BACKGROUND, PLACEHOLDER_LABEL, TaskSpec, build_task, make_channel
from fedseg.tasks.supervision import Supervision
from fedseg.tasks.task import Task
from fedseg.tasks.union import merge_tasks

_RAW_SCHEME_NAME = "raw values"
_MAX_RAW_VALUE_COUNT = 254
_BINARY_MASK_VALUES: tuple[set[float], ...] = ({1}, {255})


def select_usable_cases(discovery: DiscoveryResult, has_partition: bool = False) -> list[Case]:
    """Return the cases without those that their data set leaves unlabeled by design, as in imagesTs or test/.

    So does a DICOM export, unless `has_partition`, which then selects the cases.
    """
    cases = (
        _drop_unannotated_series(discovery)
        if discovery.skipped.is_dicom_export and not has_partition
        else discovery.cases
    )
    if not any(case.label for case in cases):
        return cases
    unlabeled_ids = [case.id for case in cases if not case.label]
    splits = infer_splits_from_directories(cases)
    # If other cases of the same split have labels, a missing label is an error and is reported later.
    labeled_splits = {splits.get(case.id) for case in cases if case.label}
    withheld_ids = {case_id for case_id, split in splits.items() if split not in labeled_splits}
    test_ids = [case_id for case_id in unlabeled_ids if case_id in discovery.held_out or case_id in withheld_ids]
    unverified_ids = [case_id for case_id in unlabeled_ids if registry.parse_case_id(case_id).is_partly_labeled]
    if test_ids:
        log.info("%d test case(s) have no label, and are excluded.", len(test_ids))
    if unverified_ids:
        log.warning(
            "%d case(s) have no manually corrected label, and are excluded: %s",
            len(unverified_ids),
            format_truncated_list(unverified_ids),
        )
    excluded_ids = {*test_ids, *unverified_ids}
    return [case for case in cases if case.id not in excluded_ids]


def _drop_unannotated_series(discovery: DiscoveryResult) -> list[Case]:
    """Return the cases that have a label, and those of sites that have none at all."""
    labeled_sites = {discovery.descriptors.get(case.id) for case in discovery.cases if case.label}
    cases = [case for case in discovery.cases if case.label or discovery.descriptors.get(case.id) not in labeled_sites]
    if excluded_count := len(discovery.cases) - len(cases):
        log.warning("%d DICOM case(s) have no segmentation, and are excluded.", excluded_count)
    return cases


def infer_task(discovery: DiscoveryResult, cases: Sequence[Case]) -> tuple[Task, list[Case]]:
    """Return the task of `cases`, a subset of those in `discovery`, and the cases with their label schemes set.

    If their descriptors differ, the task is the union, and each case lacks what its own descriptor does not name.
    """
    cases = infer_schemes(discovery, cases)
    descriptors = [discovery.descriptors[case.id] for case in cases if case.id in discovery.descriptors]
    if not descriptors and isinstance(discovery.labels_option, DatasetDescriptor):
        descriptors = [discovery.labels_option]
    if not descriptors:
        return _infer_task_from_schemes(discovery, cases), cases
    tasks = {descriptor: descriptor.task for descriptor in descriptors}
    if labels_only := [descriptor for descriptor in tasks if not descriptor.channels_by_index]:
        # These descriptors give only labels, so the channels come from the file names.
        channels = tuple(map(make_channel, _infer_channels(discovery, cases)))
        tasks |= {descriptor: descriptor.task.model_copy(update={"channels": channels}) for descriptor in labels_only}
    task = merge_tasks({str(descriptor.path): site_task for descriptor, site_task in tasks.items()})
    for index, case in enumerate(cases):
        if descriptor := discovery.descriptors.get(case.id):
            if PLACEHOLDER_LABEL in descriptor.task.labels:
                if case.label:
                    raise FedsegError(f"{descriptor.path} has no foreground label, but {case.label} exists. List them.")
                case = replace(case, supervision=Supervision(unannotated_regions=(PLACEHOLDER_LABEL,)))
            cases[index] = case if tasks[descriptor] == task else case.translate(tasks[descriptor], task)
    return task, cases


def _infer_task_from_schemes(discovery: DiscoveryResult, cases: list[Case]) -> Task:
    labeled_cases = [case for case in cases if case.label] or cases
    schemes = list(dict.fromkeys(case.scheme for case in labeled_cases if case.scheme)) or [registry.DEFAULT_SCHEME]
    if schemes[0].name == _RAW_SCHEME_NAME and len(schemes) == 1:
        return build_task((), list(schemes[0].values))
    channels = _infer_channels(discovery, cases)
    is_builtin = set(channels) <= set(registry.DEFAULT_CHANNELS)
    if schemes[0].name == SEGMENT_SCHEME_NAME and len(schemes) == 1:
        return build_task(list(map(make_channel, channels)), list(schemes[0].values))
    if not is_builtin and not discovery.model:
        schemes = schemes if any(case.label for case in cases) else [BINARY_SCHEME]
        if task := registry.find_common_task(schemes):
            return task.model_copy(update={"channels": tuple(map(make_channel, channels)), "checks": None})
    if task := registry.find_common_task(schemes, channels if is_builtin else registry.DEFAULT_CHANNELS):
        return task
    if discovery.model and all(scheme.supports(discovery.model.task) for scheme in schemes):
        return discovery.model.task
    raise FedsegError(
        f"The cases use label schemes of different tasks: {format_schemes(schemes)}. "
        "Specify the directory of one data set."
    )


def _infer_channels(discovery: DiscoveryResult, cases: list[Case]) -> Sequence[str]:
    """Return the default channels, without those that all of several `cases` lack and no skipped file can be."""
    default = registry.DEFAULT_CHANNELS
    if others := sorted({name for case in cases for name in case.images}.difference(default)):
        return others  # they come from a model, from DICOM headers or from scans with named segments
    present = [channel for channel in default if channel in cases[0].images]
    is_consistent = len(cases) > 1 and all(case.images.keys() == set(present) for case in cases)
    if discovery.model or not present or len(present) == len(default) or not is_consistent:
        return default
    if discovery.skipped.has_possible_scans({case.id for case in discovery.cases}):
        log.warning(
            "Every case has only %s, but the other channels may be among the skipped files. To continue without "
            "them, specify the channels with --channels or task.channels.",
            ", ".join(present),
        )
        return default
    log.info("Every case has only %s, so the task has no other channel.", ", ".join(present))
    return present


def infer_schemes(discovery: DiscoveryResult, cases: Sequence[Case]) -> list[Case]:
    """Return `cases` with the scheme of each label set, and log each scheme with its source."""
    groups = defaultdict(list)
    for case in cases:
        if case.label:
            release_schemes = registry.parse_case_id(case.id).schemes
            groups[discovery.descriptors.get(case.id), case.scheme, release_schemes, has_segments(case.label)].append(
                case
            )
    schemes: dict[str, LabelScheme] = {}
    summaries = []
    for group in groups.values():
        scheme, source = _infer_group_scheme(discovery, group)
        schemes |= {case.id: scheme for case in group}
        summaries.append(f"{scheme}, {source}")
    for summary in dict.fromkeys(summaries):
        log.info("Labels are read in the scheme %s.", summary)
    return [replace(case, scheme=schemes.get(case.id, case.scheme)) for case in cases]


def _infer_group_scheme(discovery: DiscoveryResult, cases: list[Case]) -> tuple[LabelScheme, str]:
    """Return the scheme of `cases`, which have the same descriptor and release, and a phrase that gives its source."""
    scheme = cases[0].scheme
    option = discovery.labels_option
    if descriptor := discovery.descriptors.get(cases[0].id):
        if option and scheme:
            check_scheme_matches(descriptor, scheme, "--labels (data.labels)")
        return descriptor.scheme, f"from {descriptor.path}"
    if option and scheme:
        source = f"from {option.path}" if isinstance(option, DatasetDescriptor) else "as specified"
        return _adapt_binary_scheme(scheme, discovery.model), source

    if cases[0].label and has_segments(cases[0].label):
        scheme = scheme or (discovery.model.scheme if discovery.model else _number_segments(cases))
        return scheme, "by the names of their segments"

    candidates = registry.parse_case_id(cases[0].id).schemes
    if scheme and (scheme not in candidates or len(candidates) == 1):
        # Binary masks that were derived from a release's labels keep its file names.
        if len(cases) > 1 and len(scheme.values) > 1 and (values := _read_values_within(cases, _BINARY_MASK_VALUES)):
            return _infer_scheme_from_values(cases, values, discovery.model)
        _check_not_renumbered(cases, scheme)
        return scheme, "from the file names"
    values = set[float]().union(*_iter_label_values(cases))
    if not candidates or values in _BINARY_MASK_VALUES:
        return _infer_scheme_from_values(cases, values, discovery.model)
    matches = [candidate for candidate in candidates if values <= set(candidate.values.values())] or [candidates[-1]]
    if not all(map(matches[0].is_compatible_with, matches)):
        raise _build_ambiguity_error(cases, values, matches)
    _check_not_renumbered(cases, matches[0])
    return matches[0], "from the file names and label values"


def _number_segments(cases: list[Case]) -> LabelScheme:
    """Return a scheme with a label for each segment name in the labels of `cases`, in alphabetical order."""

    def list_names(path: Path) -> list[str]:
        segmentation = read_segmentation(path)
        return [" ".join(segment.name.split()) for segment in segmentation.segments] if segmentation else []

    results = list(map_in_threads(list_names, [case.label for case in cases if case.label]))
    errors = [result for result in results if isinstance(result, FedsegError)]
    all_names = {name for result in results if not isinstance(result, FedsegError) for name in result}
    names = {get_segment_key(name): name for name in sorted(all_names)}
    keys = sorted(names.keys() - {"", BACKGROUND})
    if errors and not keys:  # otherwise they are reported when their cases are validated
        raise errors[0]
    if not 0 < len(keys) <= _MAX_RAW_VALUE_COUNT:
        raise FedsegError(
            f"The labels have {len(keys)} segment names, but a task needs 1 to {_MAX_RAW_VALUE_COUNT}. {SCHEME_HINT}."
        )
    return LabelScheme(name=SEGMENT_SCHEME_NAME, values={names[key]: value for value, key in enumerate(keys, 1)})


def _check_not_renumbered(cases: list[Case], scheme: LabelScheme) -> None:
    """Raise an error if several `cases` have exactly the values of the older scheme that `scheme` is converted to."""
    if len(cases) > 1 and (older_scheme := registry.RENUMBERED_SCHEMES.get(scheme)):
        older_values = set[float](older_scheme.values.values())
        if _read_values_within(cases, [older_values]) == older_values:
            raise _build_ambiguity_error(cases, older_values, [scheme, older_scheme])


def _infer_scheme_from_values(cases: list[Case], values: set[float], model: TaskSpec | None) -> tuple[LabelScheme, str]:
    """Return the scheme that the non-zero label `values` of `cases` identify, and a phrase that gives its source."""
    source = "from the label values"
    builtin_schemes = registry.BUILTIN_SCHEMES.values()
    if values in _BINARY_MASK_VALUES:
        binary = BINARY_SCHEME.model_copy(update={"values": dict.fromkeys(BINARY_SCHEME.values, int(min(values)))})
        return _adapt_binary_scheme(binary, model), source
    if model and not any(scheme.supports(model.task) for scheme in builtin_schemes):
        # With a missing or an extra value, the labels may be numbered differently.
        required = model.scheme.map_values_to_labels(model.task).keys()
        if not values or required <= values <= {*model.scheme.values.values(), model.scheme.ignore}:
            return model.scheme, "from the model, whose label values they match"
        raise _build_ambiguity_error(cases, values, [])
    if builtin_scheme := registry.infer_builtin_scheme(values):
        return builtin_scheme, source
    is_label_map = len(values) <= _MAX_RAW_VALUE_COUNT and min(values) > 0
    if is_label_map and not registry.can_be_builtin_values(values) and not any(case.images for case in cases):
        labels = {f"label {value:g}": int(value) for value in sorted(values)}
        return LabelScheme(name=_RAW_SCHEME_NAME, values=labels), source
    matches = [scheme for scheme in builtin_schemes if values <= set(scheme.values.values())]
    raise _build_ambiguity_error(cases, values, matches)


def _adapt_binary_scheme(scheme: LabelScheme, model: TaskSpec | None) -> LabelScheme:
    """If `scheme` is binary and `model` has one label, rename the foreground to that label."""
    if model and scheme.name == BINARY_SCHEME.name and len(model.scheme.values) == 1:
        return scheme.model_copy(update={"values": dict.fromkeys(model.task.labels, *scheme.values.values())})
    return scheme


def _build_ambiguity_error(cases: list[Case], values: set[float], matches: list[LabelScheme]) -> FedsegError:
    value_list = ", ".join(f"{value:g}" for value in sorted(values)[:8])
    candidates = f" They match {format_schemes(matches)}." if matches else ""
    return FedsegError(
        f"The label scheme of {cases[0].label} cannot be inferred from its file name or from the values {value_list}."
        f"{candidates} {SCHEME_HINT}."
    )


def _read_values_within(cases: list[Case], allowed_sets: Sequence[set[float]]) -> set[float] | None:
    """Return the non-zero label values of `cases` if one of `allowed_sets` contains them all, and otherwise None."""
    all_values: set[float] = set()
    # One thread, because the first label usually ends the loop.
    for values in _iter_label_values(cases, thread_count=1):
        all_values |= values
        if not any(all_values <= allowed for allowed in allowed_sets):
            return None
    return all_values or None


def _iter_label_values(cases: list[Case], thread_count: int | None = None) -> Iterator[set[float]]:
    """Yield the non-zero values in the label file of each case."""

    def read_values(path: Path) -> set[float]:
        voxels = read_volume(path).voxels
        return set(np.unique(np.rint(voxels[voxels != 0])).tolist()) - {0}

    for values in map_in_threads(read_values, [case.label for case in cases if case.label], thread_count):
        # An unreadable file is reported later, when its case is validated.
        yield set() if isinstance(values, FedsegError) else values
