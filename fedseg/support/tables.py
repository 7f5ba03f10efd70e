"""Read CSV files as users save them, and write CSV files that are safe to open in a spreadsheet."""

import csv
import functools
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from fedseg.errors import FedsegError
from fedseg.support.files import write_text

_FORMULA_START = re.compile(r"^(?='*[=+\-@\t\r])")
_ESCAPED_START = re.compile(r"^'(?='*[=+\-@\t\r])")


def read_text(path: Path) -> str:
    """Read a user's UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise FedsegError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from error
    except OSError as error:
        raise FedsegError(f"{path} cannot be read: {error.strerror}.") from error


@dataclass(frozen=True, eq=False)
class Column:
    """A column of a user's table. `number` counts from 1."""

    name: str
    number: int
    cells: list[str]

    def __str__(self) -> str:
        return f"'{self.name}'" if self.name else f"number {self.number}"


@dataclass(frozen=True)
class UserTable:
    """A CSV file that a user wrote, without its blank rows and repeated headers."""

    path: Path
    columns: list[Column]
    line_numbers: list[int]
    """The line number of each row in the file."""

    def find_columns(self, *names: str) -> list[Column]:
        """Return the columns that match `names`, in that order, ignoring letter case, spaces and punctuation."""
        keys = map(_normalize_column_name, names)
        return [column for key in keys for column in self.columns if _normalize_column_name(column.name) == key]


def find_user_table(path: Path, required: Collection[Sequence[str]]) -> UserTable | None:
    """Read the table in `path`, or return None if it has no valid header.

    `required` lists the accepted names of each required column. The header is the first row that has them all.
    """
    text = read_text(path)
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        try:
            rows = [(reader.line_num, [_ESCAPED_START.sub("", cell.strip()) for cell in row]) for row in reader]
        except csv.Error as error:
            raise FedsegError(f"{path}, line {reader.line_num}: {error}. Save it as a plain CSV file.") from error
        for index, (_, header) in enumerate(rows):
            keys = set(map(_normalize_column_name, header))
            if all(keys.intersection(map(_normalize_column_name, aliases)) for aliases in required):
                body = {line: row for line, row in rows[index + 1 :] if any(row) and row != header}
                by_column = enumerate(zip_longest(header, *body.values(), fillvalue=""), start=1)
                columns = [Column(name, number, cells) for number, (name, *cells) in by_column]
                return UserTable(path, columns, list(body))
    return None


@functools.lru_cache(maxsize=256)
def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write `rows` atomically as CSV, with the header `columns`."""
    write_text(path, format_csv([columns, *([row[column] for column in columns] for row in rows)]))


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return `rows` as CSV text. A cell that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for cells in rows:
        writer.writerow(_FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell for cell in cells)
    return buffer.getvalue()


def read_table(path: Path) -> list[dict[str, str]]:
    """Read a file that `write_table` wrote, as one dict of cells by column name for each row."""
    rows = list(csv.DictReader(io.StringIO(read_text(path))))
    if any(None in row or None in row.values() for row in rows):
        raise FedsegError(f"{path} is corrupt or was edited: a row's cell count differs from the header's. Restore it.")
    return [{column: _unescape_cell(cell) for column, cell in row.items()} for row in rows]


def _unescape_cell(cell: str) -> str:
    return _ESCAPED_START.sub("", cell) if cell.startswith("'") else cell
