"""The table columns that show what each client annotates and which channels it has, in `check` and in a report."""

from collections.abc import Sequence

from fedseg.data.manifest import DataManifest
from fedseg.reporting.table import Cell, Table, format_number_cell
from fedseg.support.logging import format_truncated_list
from fedseg.tasks.supervision import FULL_SUPERVISION, Supervision
from fedseg.tasks.task import Task

SUPERVISION_COLUMNS = [("", "Annotates"), ("", "Channels")]
SUPERVISION_NOTE = "A number in parentheses counts the cases that have the region or channel, if not all do."


def format_supervision_cells(values: Sequence[Supervision], task: Task) -> list[Cell]:
    """Return the cells of SUPERVISION_COLUMNS for a client whose cases have the supervision `values`."""

    def format_cell(names: Sequence[str], flags_by_case: list[tuple[bool, ...]]) -> Cell:
        counts = dict(zip(names, map(sum, zip(*flags_by_case, strict=True)), strict=True))
        if len(names) > 1 and min(counts.values()) == len(values):
            return Cell("all")
        items = [name if count == len(values) else f"{name} ({count})" for name, count in counts.items() if count]
        return Cell(format_truncated_list(items, 8) if items else "none")

    return [
        format_cell(task.region_names, [value.get_annotation_flags(task) for value in values]),
        format_cell(task.channel_names, [value.get_channel_flags(task) for value in values]),
    ]


def build_supervision_table(manifest: DataManifest, method_name: str, slug: str) -> Table | None:
    """Return a row per client of `manifest`, and one for its unseen cases. None if no case lacks anything."""
    if all(case.supervision == FULL_SUPERVISION for case in manifest.cases):
        return None
    groups: dict[tuple[bool, str], list[Supervision]] = {}
    for case in sorted(manifest.cases, key=lambda case: case.split == "unseen"):
        groups.setdefault((case.split == "unseen", case.client), []).append(case.supervision)
    rows = [
        [
            Cell(f"{client}, unseen" if is_unseen else client),
            format_number_cell(len(values), 0),
            *format_supervision_cells(values, manifest.task),
        ]
        for (is_unseen, client), values in groups.items()
    ]
    note = f"The task is {manifest.task}. A region is scored only where it is annotated. {SUPERVISION_NOTE}"
    columns = [("", "Client"), ("", "Cases"), *SUPERVISION_COLUMNS]
    return Table(f"supervision-{slug}", f"{method_name}: labels and channels by client", note, columns, rows)
