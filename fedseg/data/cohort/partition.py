"""Read the partition CSV, which assigns cases to clients, and check it against a release's official partition."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedseg.data.descriptors import resolve_listed_path
from fedseg.data.discovery.layouts import CASE_COLUMNS
from fedseg.data.splits import Split, merge_splits, parse_split
from fedseg.errors import FedsegError, ValidationErrors
from fedseg.imaging.readers import get_image_stem, has_segments
from fedseg.support.files import list_bundled_files
from fedseg.support.logging import format_truncated_list, log
from fedseg.support.names import casefold_id, normalize_name
from fedseg.support.tables import Column, UserTable, find_user_table
from fedseg.tasks.partitions import DEFAULT_PARTITION_SPEC, NO_PARTITION_SPEC, PartitionSpec, load_partition_spec
from fedseg.tasks.registry import parse_case_id

PARTITION_FILE_NAMES = ("partitioning_2.csv", "partition.csv")
_PATIENT_COLUMNS = (
    *("patient", "patient_id", "patient_name", "patient_no", "patient_number"),
    *("participant", "participant_id", "MRN"),
)
ID_COLUMNS = (*CASE_COLUMNS, *_PATIENT_COLUMNS)
ANNOTATED_COLUMNS = ("annotated", "annotates", "annotated_labels", "annotated_regions")
CHANNELS_COLUMNS = ("channels", "available_channels")
_CLIENT_COLUMNS = ("Partition_ID", "client", "client_id", "partition", "site", "hospital", "institution")
_INSTITUTION_COLUMNS = (
    *("institution", "institution_id", "institute", "hospital", "hospital_id"),
    *("site", "site_id", "centre", "centre_id", "center", "center_id"),
    *("institution_name", "hospital_name", "site_name", "centre_name", "center_name"),
)
_SPLIT_COLUMNS = ("TrainOrVal", "TrainOrTest", "split", "set", "subset")
_RUN_SPLIT_HEADER = ("case", "client", "institution", "split")
_DEFAULT_CLIENT = "all"
# FeTS 2022 lists its unlabeled cases under this client.
_UNLABELED_CLIENT = "-1"
_SUMMARY_ROW = r"(grand |sub)?(total|sum|count):?"
_MISSING_VALUES = ("", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "#ref!", "#value!")
_DEFINITION_HINT = "(--definition for a command without --set)"


class PartitionRow(NamedTuple):
    """One row of a partition. A value that the row does not specify is None."""

    case_id: str
    client: str = _DEFAULT_CLIENT
    institution: str | None = None
    patient: str | None = None
    split: Split | None = None


@dataclass(frozen=True)
class Partition:
    """A parsed partition CSV, or the same columns of a manifest."""

    path: Path
    rows: list[PartitionRow]
    problems: list[str]
    """One message for each invalid row. Such rows are not in `rows`."""
    has_clients: bool
    is_run_split: bool
    """Whether it has the format of a run's split.csv. That specifies every case's split, so no default applies."""


def read_partition_and_manifest(
    root: Path, explicit_path: Path | None, csv_paths: list[Path]
) -> tuple[Partition | None, Partition | None]:
    """Return the partition, and the rows of `root` if it is a manifest. A manifest with clients can be both.

    `explicit_path` is data.partition. Without it, the partition is found by its name among the data's `csv_paths`.
    """
    manifest = read_partition(root.absolute(), is_manifest=True) if root in csv_paths else None
    other_paths = [path for path in csv_paths if path != root]
    partition_path = _find_partition_file(root, explicit_path, other_paths)
    if manifest and partition_path in (None, manifest.path):
        return manifest if manifest.has_clients else None, manifest
    for path in other_paths:
        is_partition = partition_path is not None and path.resolve() == partition_path.resolve()
        is_run_output = (path.parent / "run.json").exists()
        if re.search(r"split|test", path.name.lower()) and not is_partition and not is_run_output:
            log.warning(
                "%s is not read. If it lists held-out cases, specify it as the partition (data.partition).", path
            )
    return read_partition(partition_path) if partition_path else None, manifest


def _find_partition_file(root: Path, explicit_path: Path | None, csv_paths: list[Path]) -> Path | None:
    if explicit_path:
        path = next((path for path in (explicit_path.expanduser(), root / explicit_path) if path.is_file()), None)
        if path is None:
            raise FedsegError(f"The partition file {explicit_path} is neither in the working directory nor in {root}.")
        return path.absolute()
    for name in PARTITION_FILE_NAMES:
        if matches := [path for path in csv_paths if path.name.lower() == name]:
            if different := [path for path in matches if path.read_bytes() != matches[0].read_bytes()]:
                raise FedsegError(
                    f"{matches[0]} and {different[0]} could both be the partition. Specify one (data.partition)."
                )
            return matches[0]
    return None


def read_partition(path: Path, is_manifest: bool = False) -> Partition:
    """Parse the CSV file at `path`. Unless `is_manifest`, it must have a supported column besides the case ids."""
    table = find_user_table(path, [ID_COLUMNS, _CLIENT_COLUMNS]) or find_user_table(path, [ID_COLUMNS])
    columns = _identify_columns(table) if table else None
    if (
        not table
        or not columns
        or not (is_manifest or columns.client or columns.splits or columns.patient or columns.declarations)
    ):
        raise FedsegError(
            f"{path} has no header row with the columns Subject_ID, Partition_ID (or case, client). "
            "Add a comma-separated one."
        )

    rows = []
    problems = []
    first_lines: dict[str, int] = {}
    clients = _NameNormalizer("client")
    institutions = _NameNormalizer("institution")
    for index, line in enumerate(table.line_numbers):
        case_id = columns.case.cells[index]
        client = normalize_name(columns.client.cells[index]) if columns.client else _DEFAULT_CLIENT
        if client == _UNLABELED_CLIENT or re.fullmatch(_SUMMARY_ROW, case_id.lower()):
            continue
        try:
            if not case_id or client.lower() in _MISSING_VALUES:
                raise FedsegError(f"a row needs a case and a client, got '{case_id}' and '{client}'. Fix or remove it.")
            if (first_line := first_lines.setdefault(casefold_id(case_id), line)) != line:
                raise FedsegError(f"{case_id} is listed twice, on lines {first_line} and {line}. Remove one.")
            client = clients.normalize_name(client)
            if institution := _read_name(columns.institution, index):
                institution = institutions.normalize_name(institution)
            split = merge_splits(*(_read_split(column, index) for column in columns.splits))
            rows.append(PartitionRow(case_id, client, institution, _read_name(columns.patient, index), split))
        except FedsegError as error:
            problems.append(f"{path}, line {line}: {error}")
    if not rows:
        raise ValidationErrors(problems or [f"{path} has no row that assigns a case to a client."])
    clients.warn_about_typos(path)
    institutions.warn_about_typos(path)
    has_run_header = tuple(column.name for column in table.columns) == _RUN_SPLIT_HEADER
    is_run_split = has_run_header and all(row.institution and row.split for row in rows)
    return Partition(path, rows, problems, columns.client is not None, is_run_split)


def _read_name(column: Column | None, index: int) -> str | None:
    if column is None or column.cells[index].lower() in (*_MISSING_VALUES, "unknown"):
        return None
    return normalize_name(column.cells[index])


def _read_split(column: Column, index: int) -> Split | None:
    cell = column.cells[index]
    if cell and not parse_split(cell):
        raise FedsegError(f"{column.name} is '{cell}', which is not a split. Use train, val or test.")
    return parse_split(cell)


class _Columns(NamedTuple):
    case: Column
    client: Column | None
    institution: Column | None
    patient: Column | None
    splits: list[Column]
    declarations: list[Column]


def _identify_columns(table: UserTable) -> _Columns:
    case = table.find_columns(*ID_COLUMNS)[0]
    splits = _find_split_columns(table, case)

    def find_column(*names: str, exclude: Column | None = None) -> Column | None:
        return next((column for column in table.find_columns(*names) if column not in (case, exclude, *splits)), None)

    client = find_column(*_CLIENT_COLUMNS, *_INSTITUTION_COLUMNS)
    institution = find_column(*_INSTITUTION_COLUMNS, exclude=client)
    patient = find_column(*_PATIENT_COLUMNS, "subject", "Subject_ID")
    declarations = table.find_columns(*ANNOTATED_COLUMNS, *CHANNELS_COLUMNS)
    _check_unused_columns(table, [case, client, institution, patient, *splits, *declarations])
    return _Columns(case, client, institution, patient, splits, declarations)


def _find_split_columns(table: UserTable, case_column: Column) -> list[Column]:
    """Return the columns with a name such as 'split', or else the one whose values are all split names."""
    # A column 'partition' may contain either clients or splits.
    if columns := table.find_columns(*_SPLIT_COLUMNS):
        return columns + [column for column in table.find_columns("partition") if _has_only_splits(column)]
    id_columns = [case_column, *table.find_columns(*{*_CLIENT_COLUMNS} - {"partition"})]
    columns = [column for column in table.columns if column not in id_columns and _has_only_splits(column)]
    if len(columns) > 1:
        raise FedsegError(
            f"{table.path}: each of the columns {format_truncated_list(list(map(str, columns)))} could be the split. "
            "Rename the one to use to 'split', and remove the others."
        )
    return columns


def _has_only_splits(column: Column) -> bool:
    return any(column.cells) and all(parse_split(cell) for cell in column.cells if cell)


def _has_image_paths(column: Column, directory: Path) -> bool:
    """Return whether `column` lists image files, DICOM series or segmentations, relative to `directory`."""
    if any(".nii" in cell.lower() or get_image_stem(cell) for cell in column.cells):
        return True
    first_cell = next(filter(None, column.cells))
    return not parse_split(first_cell) and has_segments(resolve_listed_path(first_cell, directory))


def _check_unused_columns(table: UserTable, used_columns: list[Column | None]) -> None:
    """Warn about the other columns of `table`. Raise an error for one that may mark test cases, to prevent leakage."""
    unused = [column for column in table.columns if column not in used_columns and any(column.cells)]
    # `read_manifest` reads the columns of file paths.
    ignored = [column for column in unused if not _has_image_paths(column, table.path.parent)]
    for column in ignored:
        if parse_split(column.name) or {"train", "unseen"} & set(map(parse_split, column.cells)):
            raise FedsegError(
                f"{table.path}: the column {column} seems to mark held-out cases in an unsupported format. "
                "Put train, val or test in one column named 'split', and remove this column."
            )
    if ignored:
        log.warning(
            "%s: the column(s) %s are ignored. The supported ones are case, client, institution, patient, split, "
            "annotated and channels.",
            table.path,
            format_truncated_list(list(map(str, ignored))),
        )


class _NameNormalizer:
    """Detects typos in client or institution names. A typo would create a client that trains on held-out cases."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._first_spellings: dict[tuple[str | int, ...], str] = {}
        self._counts: Counter[str] = Counter()

    def normalize_name(self, name: str) -> str:
        """Return the first spelling of `name`, which may differ in letter case.

        Raise an error if it differs only in punctuation, spaces, accents or leading zeros.
        """
        parts = re.split(r"(\d+)", unicodedata.normalize("NFKD", name.casefold()))
        key = tuple(int(part) if part.isdecimal() else re.sub(r"[\W_]", "", part) for part in parts)
        first = self._first_spellings.setdefault(key, name)
        if casefold_id(first) != casefold_id(name):
            raise FedsegError(
                f"the {self._kind} '{name}' is almost identical to '{first}' on an earlier line. Use the same "
                "spelling, or clearly different names."
            )
        self._counts[first] += 1
        return first

    def warn_about_typos(self, path: Path) -> None:
        """Warn about each name that occurs once in the file `path` and is similar to a more frequent name."""
        frequent = [name for name, count in self._counts.items() if count > 1 and not re.search(r"\d|\b\w$", name)]
        for name in (name for name, count in self._counts.items() if count == 1):
            for match in difflib.get_close_matches(name, frequent, n=1, cutoff=0.8):
                log.warning("%s: only one row has the %s '%s'. Did you mean '%s'?", path, self._kind, name, match)


def resolve_spec_name(partition: Partition | None, explicit_name: str | None) -> str:
    """Return the name of the PartitionSpec for `partition`: `explicit_name` (data.definition), or an inferred one.

    Raise an error if `partition` contradicts that spec.
    """
    if partition is None or not partition.has_clients:
        return NO_PARTITION_SPEC
    name = explicit_name or _find_spec_by_prefix(partition.rows) or _infer_spec_from_clients(partition)
    if name == NO_PARTITION_SPEC:
        return name
    spec = load_partition_spec(name)
    if not (reason := _find_spec_mismatch(partition, spec)):
        return name
    if partition.is_run_split and not explicit_name:
        return NO_PARTITION_SPEC
    hint = f"Use the release's {spec.file}. " if spec.file else ""
    raise FedsegError(
        f"{partition.path} is not the {len(spec.clients)}-client partition of {spec.title}: {reason}. "
        f"{hint}For a custom partition, set data.definition={NO_PARTITION_SPEC} {_DEFINITION_HINT}."
    )


def select_release_rows(rows: list[PartitionRow], spec: PartitionSpec) -> list[PartitionRow]:
    """Return the `rows` whose cases belong to the release of `spec`, without cases that a user added."""
    if not spec.case_prefix:
        return rows
    prefixed = [row for row in rows if spec.has_case_prefix(row.case_id)]
    return prefixed or [row for row in rows if parse_case_id(row.case_id).may_be_in_default_partition] or rows


def _find_spec_by_prefix(rows: Sequence[PartitionRow]) -> str | None:
    """Return the name of the bundled spec whose case id prefix matches the most `rows`, if any matches."""
    specs = {name: load_partition_spec(name) for name in list_bundled_files("partitions")}
    counts = Counter(name for name, spec in specs.items() for row in rows if spec.has_case_prefix(row.case_id))
    return counts.most_common(1)[0][0] if counts else None


def _infer_spec_from_clients(partition: Partition) -> str:
    """Decide whether numbered clients are those of the default spec, when its cases have another release's ids."""
    spec = load_partition_spec(DEFAULT_PARTITION_SPEC)
    rows = [
        row
        for row in partition.rows
        if row.client.isdecimal() and parse_case_id(row.case_id).may_be_in_default_partition
    ]
    if not rows:
        return NO_PARTITION_SPEC
    if traceable := [row for row in rows if parse_case_id(row.case_id).collection in spec.collections]:
        is_match = len(_find_misassigned_cases(traceable, spec)) < len(traceable) / 2
        return DEFAULT_PARTITION_SPEC if is_match else NO_PARTITION_SPEC

    sizes = Counter(row.client for row in rows)
    matching_count = sum(min(sizes[name], client.cases) for name, client in spec.clients.items())
    # Another release may lack a few of the spec's cases.
    if matching_count >= 0.95 * max(spec.case_count, len(rows)):
        return DEFAULT_PARTITION_SPEC
    is_numbered_from_one = sizes.keys() == {str(number) for number in range(1, len(sizes) + 1)}
    is_custom = matching_count < len(rows) or (is_numbered_from_one and len(sizes) < len(spec.clients))
    if is_custom or all(row.institution for row in rows):
        log.info("%s is treated as a custom partition, not as that of %s.", partition.path, spec.title)
        return NO_PARTITION_SPEC
    raise FedsegError(
        f"The numbered clients of {partition.path} could be your own or those of {spec.title}, some of which are held "
        f"out. Set data.definition={NO_PARTITION_SPEC} for your own, or {DEFAULT_PARTITION_SPEC} {_DEFINITION_HINT}."
    )


def _find_misassigned_cases(rows: Sequence[PartitionRow], spec: PartitionSpec) -> list[str]:
    """Return the case ids that name a source collection to which their client's institution does not belong."""
    case_ids = []
    for row in rows:
        institutions = spec.collections.get(parse_case_id(row.case_id).collection or "")
        if institutions and spec.get_institution(row.client) not in institutions:
            case_ids.append(row.case_id)
    return case_ids


def _find_spec_mismatch(partition: Partition, spec: PartitionSpec) -> str | None:
    """Return why `partition` is neither the partition of `spec` nor a subset of it, or None."""
    inferred_name = _find_spec_by_prefix(partition.rows)
    if inferred_name and spec.case_prefix not in (None, load_partition_spec(inferred_name).case_prefix):
        return f"its cases belong to data.definition={inferred_name}"
    rows = select_release_rows(partition.rows, spec)
    for client, count in Counter(row.client for row in rows).items():
        if client not in spec.clients:
            return f"the release has no client {client}"
        if count > spec.clients[client].cases:
            return f"client {client} has {count} cases, but {spec.clients[client].cases} in the release"
    if sum(row.client in spec.clients for row in partition.rows) > 2 * len(rows):
        return "most cases of its clients are not from that release"
    if case_ids := _find_misassigned_cases(rows, spec):
        return f"the clients of {format_truncated_list(case_ids, 3)} do not match the institutions in those case ids"
    # A small subset of another official file can match the counts.
    official_name = re.search(r"partitioning_\d", partition.path.name.lower())
    if official_name and spec.file and official_name[0] not in spec.file:
        return f"{official_name[0]} numbers its clients differently"
    # The file may rename an institution, but not divide it: holding out one part would train on the other.
    first_names: dict[str | None, str] = {}
    for row in rows:
        if row.institution:
            first_name = first_names.setdefault(spec.get_institution(row.client), row.institution)
            if first_name != row.institution:
                return f"its institutions {first_name} and {row.institution} are one institution in the release"
    return None
