"""`fedseg check`: validate a dataset before training."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import median

from fedseg.data.cohort.assignment import AssignedCase
from fedseg.data.cohort.loading import Cohort, load_cohort
from fedseg.data.config import DataSettings
from fedseg.data.discovery.sources import write_source_table
from fedseg.data.validation import ValidationResult, validate_cohort
from fedseg.reporting.supervision import SUPERVISION_COLUMNS, SUPERVISION_NOTE, format_supervision_cells
from fedseg.reporting.table import MISSING, Cell, Table, format_number_cell
from fedseg.tasks.config import TaskSettings


@dataclass(frozen=True)
class CheckResult:
    """The result of `fedseg.check`."""

    cohort: str
    """A one-line description of the dataset."""
    problems: list[str]
    """The validation errors. The data is valid if there are none."""
    clients: Table
    suspicions: list[str]
    """The warnings: probable faults that stop no command."""
    sites: Table
    """The clients side by side: their labels, channels, spacing and intensities."""


def check(
    data: str | Path,
    partition: str | Path | None = None,
    labels: str | None = None,
    definition: str | None = None,
    *,
    channels: str | Sequence[str] | None = None,
    regions: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] = (),
    sources: str | Path | None = None,
) -> CheckResult:
    """Validate every file, and return the errors and warnings with two tables of the clients.

    Every case needs a label unless it is declared unlabeled, or no case has one, as in data that is to be predicted.

    Args:
        data: A directory of cases in any supported layout, or a CSV manifest.
        partition: The CSV file that assigns cases to clients. Default: the dataset's, if it has one.
        labels: The label scheme, if it cannot be inferred: its name, or a dataset.json or task.toml.
        definition: The published partition to validate against: fets2021, fets2022 or none.
        channels: The channels to validate. Default: all.
        regions: The regions to measure. Default: all.
        exclude: The IDs of cases to exclude.
        sources: A CSV file to write, which lists each case's files. It identifies DICOM cases, and is a manifest.

    Example:
        result = fedseg.check("FeTS2021")
        print(result.problems, result.clients.to_frame())
    """
    settings = DataSettings(
        partition=partition, labels=labels, definition=definition, exclude=exclude, validation_share=0.0
    )
    task_settings = TaskSettings(channels=channels or None, regions=regions or None)
    cohort = load_cohort(Path(data).expanduser(), settings, task_settings=task_settings)
    if sources:
        write_source_table(Path(sources).expanduser(), [member.case for member in cohort.members])
    return check_cohort(cohort, require_labels=any(member.case.label for member in cohort.members))


def check_cohort(cohort: Cohort, require_labels: bool) -> CheckResult:
    """Validate every file of `cohort`. With `require_labels`, a case without ground truth is an error."""
    validation = validate_cohort(cohort, require_labels)
    description = cohort.format_description(validation.is_synthetic)
    clients, sites = _build_client_table(cohort, validation), _build_site_table(cohort, validation)
    return CheckResult(description, validation.errors, clients, validation.warnings, sites)


def _build_client_table(cohort: Cohort, validation: ValidationResult) -> Table:
    """Return each client's case count, median region volumes, and percentage of cases without the last region."""
    regions = cohort.task.region_names
    rows = []
    for client, group in groupby(cohort.members, key=lambda member: member.client):
        members = list(group)
        summaries = filter(None, (validation.summaries.get(member.case.id) for member in members))
        volumes = [summary.volumes_ml for summary in summaries if summary.volumes_ml]
        by_region = [[case_ml[region] for case_ml in volumes if region in case_ml] for region in regions]
        medians = [median(region_ml) if region_ml else None for region_ml in by_region]
        empty_percent = 100 * by_region[-1].count(0) / len(by_region[-1]) if by_region[-1] else None
        institutions = ", ".join(dict.fromkeys(member.institution for member in members))
        row = [Cell(client), Cell(institutions), Cell(_describe_role(members)), format_number_cell(len(members), 0)]
        rows.append([*row, *(format_number_cell(value, 1) for value in medians), format_number_cell(empty_percent, 0)])
    columns = [("", "Client"), ("", "Institution"), ("", "Role"), ("", "Cases")]
    columns += [*(("Median mL", region) for region in regions), ("Without", f"{regions[-1]}, %")]
    schemes = "; ".join(dict.fromkeys(str(member.case.scheme) for member in cohort.members if member.case.label))
    note = f"Label scheme: {schemes}." if schemes else "No case has a label."
    return Table("clients", "Clients", note, columns, rows, regions=regions)


def _build_site_table(cohort: Cohort, validation: ValidationResult) -> Table:
    """Return each client's annotated regions, channels, median spacing and typical intensities."""
    task = cohort.task
    rows = []
    for client, group in groupby(cohort.members, key=lambda member: member.client):
        cases = [member.case for member in group]
        statistics = [validation.statistics[case.id] for case in cases if case.id in validation.statistics]
        supervision = [
            case.supervision.without(task, regions=() if case.label else task.region_names) for case in cases
        ]
        row = [Cell(client), *format_supervision_cells(supervision, task)]
        row.append(_format_medians([case.spacing for case in statistics], " x "))
        for name in task.channel_names:
            row.append(
                _format_medians([case.intensities[name] for case in statistics if name in case.intensities], " / ")
            )
        rows.append(row)
    columns = [("", "Client"), *SUPERVISION_COLUMNS, ("", "Spacing, mm")]
    columns += [("Intensity", name) for name in task.channel_names]
    note = f"Intensity: the median / the 99th percentile of a typical scan's non-zero voxels. {SUPERVISION_NOTE}"
    return Table("sites", "Site comparison", note, columns, rows)


def _format_medians(values: Sequence[tuple[float, ...]], separator: str) -> Cell:
    """Return a cell with the median of each component of `values`, to three significant digits."""
    medians = (float(f"{median(component):.3g}") for component in zip(*values, strict=True))
    return Cell(separator.join(f"{value:g}" for value in medians) or MISSING)


def _describe_role(members: list[AssignedCase]) -> str:
    """Return whether a client with these cases trains or is unseen, as text for the client table."""
    unseen_count = sum(member.split == "unseen" for member in members)
    if unseen_count == len(members):
        return "unseen"
    return f"training, {unseen_count} unseen" if unseen_count else "training"
