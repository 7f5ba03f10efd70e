"""Parse the names of the training, validation and test splits in tables and directory names."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal

from fedseg.data.case import Case
from fedseg.imaging.readers import get_real_path

Split = Literal["train", "validation", "unseen"]

_SPLIT_PATTERNS: dict[Split, str] = {
    "train": r"train|training",
    "validation": r"val|valid|validate|validation|dev",
    "unseen": r"(?:external|internal)?test(?:ing)?|unseen|holdout|heldout|imagests",
}


def parse_split(text: str) -> Split | None:
    """Return the split that `text` names, such as val, TEST, hold-out, "Test set 2" or imagesTs, or None."""
    name = re.sub(r"[\W_]", "", text.casefold())
    for split, pattern in _SPLIT_PATTERNS.items():
        if re.fullmatch(rf"(?:is|images)?(?:{pattern})(?:set|data|dataset|cases|images)?\d?", name):
            return split
    return None


def merge_splits(*splits: Split | None) -> Split | None:
    """Resolve conflicting `splits` of one case: unseen takes precedence over validation, and that over train."""
    return next((split for split in reversed(_SPLIT_PATTERNS) if split in splits), None)


def infer_splits_from_directories(cases: Sequence[Case]) -> dict[str, Split]:
    """Return the split by case id, for the `cases` in a directory such as val/, test/ or imagesTs/."""
    directories_by_id = find_distinguishing_directories(cases)
    # Next to a training directory, the first word of a name also counts, as in test_external.
    all_directories = {path for paths in directories_by_id.values() for path in paths}
    split_roots = {path.parent for path in all_directories if _parse_directory_split(path.name, True) == "train"}
    splits: dict[str, Split] = {}
    for case_id, paths in directories_by_id.items():
        split = merge_splits(*(_parse_directory_split(path.name, path.parent in split_roots) for path in paths))
        # Cases in train/ get no explicit split, because validation cases are sampled from them.
        if split and split != "train":
            splits[case_id] = split
    return splits


def _parse_directory_split(name: str, use_first_word: bool) -> Split | None:
    """Parse a directory's full `name`, then its last word (FeTS2022_TestingData), then optionally its first."""
    parts = re.split(r"[\W_]", name)
    return parse_split(name) or parse_split(parts[-1]) or (parse_split(parts[0]) if use_first_word else None)


def find_distinguishing_directories(cases: Sequence[Case]) -> dict[str, set[Path]]:
    """Return, by case id, the ancestors of its images, except those named after the case or common to all `cases`."""
    list_ancestors = cache(lambda directory: (directory, *directory.parents))
    ancestors = {
        case.id: {path for source in case.images.values() for path in list_ancestors(get_real_path(source.path).parent)}
        for case in cases
    }
    common = set.intersection(*filter(None, ancestors.values())) if any(ancestors.values()) else set()
    return {case_id: {path for path in paths - common if path.name != case_id} for case_id, paths in ancestors.items()}
