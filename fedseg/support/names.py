"""Compare, normalize, sort and split the names of cases, clients and sites."""

import re
import unicodedata
from collections.abc import Iterable


def casefold_id(name: str) -> str:
    """Return a comparison key for `name` that ignores letter case and the Unicode encoding of accents."""
    return unicodedata.normalize("NFC", name).casefold()


def normalize_name(name: str) -> str:
    """Collapse whitespace in `name`, and normalize an integer that a spreadsheet reformatted: 07 and 7.0 become 7."""
    number = re.fullmatch(r"(-?\d+)([.,]0+)?", name.strip())
    return str(int(number[1])) if number else " ".join(name.split())


def get_natural_sort_key(name: str) -> list[int | str]:
    """Return a sort key that puts client 2 before client 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def as_tuple(names: str | Iterable[str]) -> tuple[str, ...]:
    """Return `names` as a tuple. A single string is one name, not a sequence of characters."""
    return (names,) if isinstance(names, str) else tuple(names)


def split_at_commas(names: Iterable[str], known_names: Iterable[str]) -> list[str]:
    """Split each of `names` at its commas, unless it is one of `known_names`."""
    known_ids = set(map(casefold_id, known_names))
    return [part.strip() for name in names for part in ([name] if casefold_id(name) in known_ids else name.split(","))]
