"""Validate all cases of a cohort in one pass, which for training also fills the cache and builds the manifest."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedseg.data.cache import CaseSummary, cache_case, get_cache_directory, summarize_case
from fedseg.data.case import Case
from fedseg.data.cohort.assignment import AssignedCase
from fedseg.data.cohort.loading import Cohort
from fedseg.data.config import DataSettings
from fedseg.data.duplicates import find_matches
from fedseg.data.io import load_case, log_data_warnings, prefix_case_id
from fedseg.data.manifest import DataManifest, ManifestCase
from fedseg.data.site_comparison import CaseStatistics, find_exchanged_labels, find_missing_labels
from fedseg.errors import FedsegError, ValidationErrors, list_problems
from fedseg.support.logging import format_truncated_list, log, track_progress
from fedseg.support.parallel import map_in_threads, use_single_blas_thread
from fedseg.tasks.partitions import NO_PARTITION_SPEC
from fedseg.tasks.supervision import Supervision, intersect_supervision
from fedseg.tasks.task import Task
from fedseg.tasks.union import select_output_scheme

# Thresholds on the similarity that `find_matches` returns.
EXACT_COPY_SIMILARITY = 0.9
SIGNIFICANT_SIMILARITY = 0.5
_PATIENT_HINT = "If they are visits of one patient, give them the same value in the partition's `patient` column."


@dataclass(frozen=True)
class ValidationResult:
    summaries: dict[str, CaseSummary]
    """By case id, for the valid cases."""
    errors: list[str]
    warnings: list[str]
    statistics: dict[str, CaseStatistics] = field(default_factory=dict)
    """By case id, for the valid cases. Only `validate_cohort` measures them."""

    @property
    def is_synthetic(self) -> bool:
        return any(summary.synthetic for summary in self.summaries.values())


@dataclass(frozen=True)
class PreparedData:
    """A validated and cached cohort, with the metadata that a run records."""

    manifest: DataManifest
    description: str
    is_synthetic: bool
    partition: Path | None = None
    definition: str = NO_PARTITION_SPEC
    warnings: list[str] = field(default_factory=list)


def validate_cohort(cohort: Cohort, with_labels: bool) -> ValidationResult:
    """Validate the scans of `cohort`, and its labels if `with_labels`, without writing to the cache."""
    statistics = {}

    def load_summary(case: Case) -> CaseSummary:
        loaded_case = load_case(case, cohort.task, with_label=with_labels)
        statistics[case.id] = CaseStatistics.from_case(loaded_case, cohort.task)
        return summarize_case(loaded_case, cohort.task)

    result = _validate_cases(cohort, load_summary, "Checking cases")
    members = [member for member in cohort.members if member.case.id in result.summaries]
    warnings = find_exchanged_labels(members, statistics, cohort.task)
    log_data_warnings(warnings)
    return replace(result, warnings=result.warnings + warnings, statistics=statistics)


def prepare_cohort(cohort: Cohort, settings: DataSettings) -> PreparedData:
    """Validate and cache the cases of `cohort`. Raise ValidationErrors with the errors of all cases."""
    cache_directory = get_cache_directory(settings.cache, cohort.task)
    entries = {}

    def load_summary(case: Case) -> CaseSummary:
        cached_case = cache_case(case, cohort.task, settings.spacing, cache_directory)
        entries[case.id] = cached_case.directory.name
        return cached_case.record.summary

    result = _validate_cases(cohort, load_summary, "Preparing cases")
    if result.errors:
        raise ValidationErrors(result.errors)
    cases = [
        ManifestCase(
            case=member.case.id,
            client=member.client,
            institution=member.institution,
            split=member.split,
            entry=entries[member.case.id],
            signature=result.summaries[member.case.id].signature,
            stated_patient=member.case.stated_patient,
            patient=member.case.patient,
            supervision=member.case.supervision,
        )
        for member in cohort.members
    ]
    training_first = sorted(cohort.members, key=lambda member: (member.split != "train", not member.case.label))
    scheme = select_output_scheme((member.case.scheme for member in training_first), cohort.task)
    manifest = DataManifest(
        task=cohort.task, labels=scheme, cache=cache_directory, cases=cases, has_declarations=cohort.has_declarations
    )
    summary = cohort.format_description(result.is_synthetic)
    return PreparedData(manifest, summary, result.is_synthetic, cohort.partition, cohort.definition, result.warnings)


@use_single_blas_thread()
def _validate_cases(cohort: Cohort, load_summary: Callable[[Case], CaseSummary], stage: str) -> ValidationResult:
    """Call `load_summary` on each case under the progress label `stage`, compare the cases, and log the warnings."""
    cases = [member.case for member in cohort.members]
    summaries: dict[str, CaseSummary] = {}
    errors = list(cohort.problems)
    warnings = []
    for result, case in zip(track_progress(map_in_threads(load_summary, cases), stage, len(cases)), cases, strict=True):
        if isinstance(result, FedsegError):
            errors += list_problems(result)
        else:
            summaries[case.id] = result
            warnings += prefix_case_id(case, result.suspicions)

    members = [member for member in cohort.members if member.case.id in summaries]
    duplicate_errors, duplicate_warnings = find_duplicates(members, [summaries[member.case.id] for member in members])
    warnings += duplicate_warnings + _check_mixed_modalities(summaries, cohort.task)
    if converted := [case_id for case_id, summary in summaries.items() if summary.ct_channels.converted]:
        case_ids = format_truncated_list(converted)
        log.info(
            "%d CT(s) have an intensity offset, and are converted to Hounsfield units: %s", len(converted), case_ids
        )
    # A single remote site may have only negative cases.
    (warnings if cohort.is_single_site else errors).extend(_check_empty_labels(members, summaries, cohort.task))
    missing_errors, missing_warnings = find_missing_labels(members, summaries, cohort.task, cohort.is_single_site)
    (warnings if cohort.is_resumed else errors).extend(missing_errors)
    warnings += missing_warnings + _check_erased_regions(members, summaries)
    if not cohort.is_single_site and any(summary.volumes_ml is not None for summary in summaries.values()):
        training = [member.case.supervision for member in cohort.members if member.split == "train"]
        coverage_errors, coverage_warnings = check_training_coverage(training, cohort.task)
        errors += coverage_errors
        warnings += coverage_warnings
    log_data_warnings(warnings)
    return ValidationResult(summaries, errors + duplicate_errors, warnings)


def find_duplicates(members: list[AssignedCase], summaries: list[CaseSummary]) -> tuple[list[str], list[str]]:
    """Return the errors and the warnings about duplicate scans among `members`, whose `summaries` are in order.

    An altered copy can be indistinguishable from a later visit on the same grid, which releases do contain.
    Such a pair is only a warning, unless exactly one of the two is in the unseen split.
    """
    signatures = [summary.signature for summary in summaries]
    errors: dict[int, str] = {}
    warnings: dict[int, str] = {}
    for later, earlier, similarity in find_matches(signatures, signatures):
        copy, original = members[later], members[earlier]
        is_exact = similarity >= EXACT_COPY_SIMILARITY
        if earlier >= later or (copy.case.patient == original.case.patient and not is_exact):
            continue
        copy_name, original_name = (f"{member.case.id} ({member.split})" for member in (copy, original))
        has_other_shape = summaries[later].grid_shape != summaries[earlier].grid_shape
        is_one_unseen = (copy.split == "unseen") != (original.split == "unseen")
        if is_exact or has_other_shape or (is_one_unseen and similarity >= SIGNIFICANT_SIMILARITY):
            is_leak = (copy.split == "train") != (original.split == "train")
            effect = ", so the model would be scored on a scan that it trained on" if is_leak else ""
            hint = "Exclude one of them with data.exclude or --exclude." + ("" if is_exact else f" {_PATIENT_HINT}")
            errors.setdefault(later, f"{copy_name} is the same scan as {original_name}{effect}. {hint}")
        else:
            hint = f"{_PATIENT_HINT} If they are the same scan, exclude one."
            warnings.setdefault(later, f"{copy_name} has the anatomy of {original_name}. {hint}")
    return list(errors.values()), list(warnings.values())


def _check_empty_labels(members: list[AssignedCase], summaries: dict[str, CaseSummary], task: Task) -> list[str]:
    """Return a message if all labels of `members` outside the unseen split are empty."""
    members = [member for member in members if not member.case.supervision.is_unlabeled(task)]
    training = [member for member in members if member.split != "unseen"] or members
    volumes = [summaries[member.case.id].volumes_ml for member in training]
    if not volumes or any(volume is None or any(volume.values()) for volume in volumes):
        return []
    noun = "label(s)" if len(training) == len(members) else "training label(s)"
    return [
        f"All {len(training)} {noun} are empty, such as {training[0].case.label}: none has a voxel of "
        f"{format_truncated_list(task.region_names)}. Export them again, or correct the label values in dataset.json "
        "or task.toml."
    ]


def _check_erased_regions(members: list[AssignedCase], summaries: dict[str, CaseSummary]) -> list[str]:
    """Return a warning if label files contain regions that their cases declare unannotated."""
    erased = {
        member.case.id: summaries[member.case.id].erased_regions for member in members if member.has_declared_labels
    }
    examples = [f"{case_id} ({', '.join(regions)})" for case_id, regions in erased.items() if regions]
    if not examples:
        return []
    return [
        f"{len(examples)} label file(s) contain regions that the column `annotated` omits: "
        f"{format_truncated_list(examples, 3)}. They are neither trained on nor scored unless it lists them."
    ]


def check_training_coverage(training: Collection[Supervision], task: Task) -> tuple[list[str], list[str]]:
    """Return the errors and the warnings about what none of the training cases has, given their supervision."""
    lacking = intersect_supervision(training, task)
    if lacking.is_unlabeled(task):
        return ["No training case is labeled. At least one client must annotate a region."], []
    warnings = [
        f"No training case has {format_truncated_list(names)}, so the model cannot learn to {verb}. Select the other "
        f"{key} with task.{key}."
        for names, verb, key in (
            (lacking.unannotated_regions, "segment it", "regions"),
            (lacking.absent_channels, "use it", "channels"),
        )
        if names
    ]
    return [], warnings


def _check_mixed_modalities(summaries: dict[str, CaseSummary], task: Task) -> list[str]:
    """Return a warning for each standardized channel of `task` that is a CT in some cases only."""
    warnings = []
    for name in task.channel_names:
        ct_cases = [case_id for case_id, summary in summaries.items() if name in summary.ct_channels.standardised]
        case_count = sum(name not in summary.supervision.absent_channels for summary in summaries.values())
        if 0 < len(ct_cases) < case_count:
            warnings.append(
                f"{len(ct_cases)} of {case_count} cases have a CT in the channel {name}, which is normalised like "
                f"MRI: {format_truncated_list(ct_cases)}. Unless mixing modalities is intended, exclude either group."
            )
    return warnings
