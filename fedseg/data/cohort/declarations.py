"""Read the columns `annotated` and `channels` of a partition or manifest, which declare each case's supervision."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fedseg.data.case import Case
from fedseg.data.cohort.partition import ANNOTATED_COLUMNS, CHANNELS_COLUMNS, ID_COLUMNS, PARTITION_FILE_NAMES
from fedseg.errors import FedsegError, ValidationErrors
from fedseg.support.names import casefold_id
from fedseg.support.tables import UserTable, find_user_table
from fedseg.tasks.registry import get_name_key
from fedseg.tasks.spec import BACKGROUND
from fedseg.tasks.supervision import parse_names, select_covered_regions
from fedseg.tasks.task import Task

# Not 1 and 0: a number may be a label value or a count.
_ALL_KEYWORDS = ("all", "yes", "y", "true")
_NONE_KEYWORDS = ("none", "no", "n", "false", "unlabeled", "unlabelled")


class _Cell(NamedTuple):
    text: str
    location: str
    """The file, line and column, for messages."""
    overflow: Sequence[str]
    """The row's cells that have no header."""


@dataclass(frozen=True)
class Declarations:
    """The non-empty cells of the two columns, by casefolded case id. An empty cell declares nothing."""

    annotated: dict[str, _Cell]
    channels: dict[str, _Cell]

    def __bool__(self) -> bool:
        return bool(self.annotated or self.channels)

    def has_label_declaration(self, case: Case) -> bool:
        return casefold_id(case.id) in self.annotated

    def apply(self, cases: Sequence[Case], task: Task) -> list[Case]:
        """Return `cases` without what their cells omit of `task`. Raise ValidationErrors for the invalid cells."""
        declared = []
        errors = []
        for case in cases:
            regions, channels = set[str](), set[str]()
            try:
                if cell := self.annotated.get(casefold_id(case.id)):
                    regions = set(task.region_names).difference(_parse_annotated_regions(cell, task))
                if cell := self.channels.get(casefold_id(case.id)):
                    channels = set(task.channel_names).difference(_parse_present_channels(cell, task))
            except FedsegError as error:
                errors.append(str(error))
            supervision = case.supervision.without(task, regions=regions, channels=channels)
            declared.append(replace(case, supervision=supervision))
        if errors:
            raise ValidationErrors(errors)
        return declared


def read_declarations(root: Path, csv_paths: Sequence[Path], partition_path: Path | None = None) -> Declarations:
    """Read the columns from `partition_path`, from `root` if it is a manifest, and from the data's own partition.

    The first non-empty cell of a case counts. So the data's declarations hold under any other partition.
    """
    paths = [path for path in csv_paths if path == root or path.name.lower() in PARTITION_FILE_NAMES]
    unique_paths = dict.fromkeys(path.absolute() for path in (partition_path, *paths) if path)
    tables = [table for path in unique_paths if (table := find_user_table(path, [ID_COLUMNS]))]
    return Declarations(_collect_cells(tables, ANNOTATED_COLUMNS), _collect_cells(tables, CHANNELS_COLUMNS))


def _collect_cells(tables: Iterable[UserTable], column_names: Sequence[str]) -> dict[str, _Cell]:
    cells: dict[str, _Cell] = {}
    for table in tables:
        columns = table.find_columns(*column_names)
        if len(columns) > 1:
            raise FedsegError(f"{table.path} has both the columns {columns[0]} and {columns[1]}. Remove one.")
        for index, case_id in enumerate(table.find_columns(*ID_COLUMNS)[0].cells if columns else ()):
            if text := columns[0].cells[index]:
                location = f"{table.path}, line {table.line_numbers[index]}: the column {columns[0]}"
                overflow = [column.cells[index] for column in table.columns if not column.name]
                cells.setdefault(casefold_id(case_id), _Cell(text, location, overflow))
    return cells


def _parse_cell(cell: _Cell, valid_names: Sequence[str]) -> list[str]:
    """Return the `valid_names` that `cell` lists. A name takes precedence over the keywords "all" and "none"."""
    valid_keys = set(map(get_name_key, valid_names))
    if spilled := [text for text in cell.overflow if get_name_key(text) in valid_keys]:
        raise FedsegError(
            f"{cell.location} seems to continue with '{spilled[0]}' in a column without a header. Put the whole list "
            "in double quotes."
        )
    key = get_name_key(cell.text)
    if key in (*_ALL_KEYWORDS, *_NONE_KEYWORDS) and key not in valid_keys:
        return list(valid_names) if key in _ALL_KEYWORDS else []
    if (key in valid_keys or not key.isdecimal()) and (names := parse_names(cell.text, valid_names, cell.location)):
        return names
    raise FedsegError(
        f"{cell.location} contains '{cell.text}'. Use all, none, or some of {', '.join(valid_names)}. If the column "
        "has another meaning, rename it."
    )


def _parse_annotated_regions(cell: _Cell, task: Task) -> list[str]:
    """Return the regions that are unions of the labels and regions in `cell`."""
    label_sets: dict[str, Sequence[str]] = {label: (label,) for label in task.labels}
    label_sets |= {region.name: region.labels for region in task.regions}
    names = [name for name in _parse_cell(cell, [*label_sets, BACKGROUND]) if name != BACKGROUND]
    regions = select_covered_regions(task, [label_sets[name] for name in names])
    if names and not regions:
        definitions = "; ".join(f"{region.name} = {' + '.join(region.labels)}" for region in task.regions)
        raise FedsegError(
            f"{cell.location} contains '{cell.text}', which completes no region ({definitions}). List a region, or "
            "all of its labels."
        )
    return regions


def _parse_present_channels(cell: _Cell, task: Task) -> list[str]:
    if channels := _parse_cell(cell, task.channel_names):
        return channels
    raise FedsegError(f"{cell.location} lists no channel. List one, or exclude the case.")
