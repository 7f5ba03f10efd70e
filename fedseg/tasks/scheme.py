"""Label schemes, which map the values in a label file to a task's labels, and their record in a prediction's header."""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from pydantic import Field

from fedseg.errors import FedsegError
from fedseg.imaging.geometry import Array, compute_bounding_box
from fedseg.imaging.label_maps import convert_values, list_slabs
from fedseg.imaging.nifti import Volume
from fedseg.imaging.readers import read_description
from fedseg.support.settings import Settings
from fedseg.tasks.task import IGNORED, Task

SCHEME_HINT = "Specify the label scheme, or a dataset.json or task.toml, with --labels or data.labels"
FOREGROUND = "foreground"
"""The only label of a binary mask."""
SEGMENT_SCHEME_NAME = "segment names"
"""The name of a scheme that numbers the segments of data without a task."""
# A NIfTI description has 80 characters, and warnings are appended to the scheme.
_MAX_DESCRIPTION_LENGTH = 48
_MAX_LISTED_VALUES = 5
_DESCRIPTION_TOKEN = re.compile(r"\w+=[\w,]+", re.ASCII)


class LabelScheme(Settings):
    """The value of each label in a data set's files. Releases of one task can differ in it."""

    name: str
    values: dict[str, int]
    """The file value by label. 0 is the background, as is any label that the task does not have."""
    ignore: int | None = None
    """The file value of unannotated voxels."""
    parts: dict[str, str] = Field(default_factory=dict)
    """The parent label by sub-label, used by a task that has only the parent."""

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        labels = {value: label for label, value in self.values.items()}
        if self.ignore is not None:
            labels[self.ignore] = "ignored"
        return f"{self.name} ({', '.join(f'{value} {labels[value]}' for value in sorted(labels))})"

    def map_values_to_labels(self, task: Task) -> dict[int, str]:
        """Return the label of `task` by file value, omitting values that are background for `task`."""
        labels = {
            value: label if label in task.labels else self.parts.get(label) for label, value in self.values.items()
        }
        return {value: label for value, label in labels.items() if label in task.labels}

    def supports(self, task: Task) -> bool:
        """Return whether every label of `task` has a value in this scheme."""
        return set(self.map_values_to_labels(task).values()) == set(task.labels)

    def is_compatible_with(self, other: LabelScheme) -> bool:
        """Return whether `other` maps every value of this scheme to the same label."""
        other_labels = {value: label.casefold() for label, value in other.values.items()}
        has_same_labels = all(other_labels.get(value) == label.casefold() for label, value in self.values.items())
        return has_same_labels and other.ignore in (None, self.ignore)

    def decode(
        self, volume: Volume, task: Task, path: Path, hint: str = SCHEME_HINT, is_partial: bool = False
    ) -> Array:
        """Convert the label file `volume` to a label map of `task`. `path` and `hint` are for error messages.

        Unless `is_partial`, the scheme must have every label of `task`.
        """
        if not is_partial and not self.supports(task):
            raise FedsegError(
                f"{path} is in the scheme {self}, but the task has the labels {', '.join(task.labels)}. {hint}."
            )
        if volume.voxels.ndim != 3:
            raise FedsegError(
                f"{path} has several channels (shape {volume.voxels.shape}), but a label file must be 3-D."
            )
        indices = dict.fromkeys([0, *self.values.values()], 0)
        indices |= {value: task.get_label_index(label) for value, label in self.map_values_to_labels(task).items()}
        if self.ignore is not None:
            indices[self.ignore] = IGNORED
        valid_values, label_indices = np.array(sorted(indices.items())).T
        invalid_values: set[float] = set()

        def decode_values(values: Array) -> Array:
            if values.dtype.kind == "f":
                # A header's scale factor can add rounding error to integers.
                values = np.where(abs(values - np.rint(values)) < 1e-3, np.rint(values), values)
            positions = np.searchsorted(valid_values[:-1], values)
            invalid_values.update(np.unique(values[valid_values[positions] != values])[:_MAX_LISTED_VALUES].tolist())
            return np.asarray(label_indices.astype(np.uint8)[positions])

        label_map = convert_values(volume.voxels, decode_values)
        if invalid_values:
            invalid = ", ".join(f"{value:g}" for value in sorted(invalid_values)[:_MAX_LISTED_VALUES])
            raise FedsegError(
                f"{path} contains the label value {invalid}, which is not in the scheme {self}. "
                f"{hint}, or fix the file."
            )
        return label_map

    def encode(self, label_map: Array, task: Task) -> Array:
        """Convert a label map of `task` to this scheme's file values."""
        values = [0, *self._get_output_values(task).values()]
        lookup_table = np.array(values, np.min_scalar_type(max(values)))
        encoded = np.zeros(label_map.shape, lookup_table.dtype)
        box = compute_bounding_box(label_map)
        encoded[box] = lookup_table[label_map[box]]
        return encoded

    def format_description(self, task: Task) -> str:
        """Return a prediction's header description, which lists the label values for scoring if they fit."""
        values = [f"{label}={value}" for label, value in self._get_output_values(task).items()]
        memberships = {tuple(label in region.labels for region in task.regions) for label in task.labels}
        # If the regions do not distinguish all labels, the file is valid for these regions only.
        restriction = [f"only={','.join(task.region_names)}"] if len(memberships) < len(task.labels) else []
        for tokens in ([*values, *restriction], restriction):
            description = " ".join(["fedseg", *tokens])
            is_short = len(description) <= _MAX_DESCRIPTION_LENGTH
            if tokens and is_short and all(map(_DESCRIPTION_TOKEN.fullmatch, tokens)):
                return description
        return "fedseg prediction"

    def _get_output_values(self, task: Task) -> dict[str, int]:
        """Return the file value to write for each label of `task`: the first, if a label has several."""
        first_values = {label: value for value, label in reversed(self.map_values_to_labels(task).items())}
        return {label: first_values[label] for label in task.labels}


BINARY_SCHEME = LabelScheme(name="binary", values={FOREGROUND: 1})


def format_schemes(schemes: Iterable[LabelScheme]) -> str:
    """Join the names and label values of `schemes` for a message."""
    return "; ".join(map(str, schemes))


def is_prediction(path: Path) -> bool:
    """Return whether the header of the file at `path` says that fedseg wrote it."""
    return is_prediction_description(read_description(path))


def is_prediction_description(description: str) -> bool:
    return description.startswith("fedseg ")


def compute_mask_tag(voxels: Array) -> str:
    """Return a header token with a checksum of `voxels` that is independent of the file's dtype and axis order."""
    cropped = voxels[compute_bounding_box(voxels)]
    checksum = 0
    for planes in list_slabs(cropped.shape):
        checksum = zlib.crc32(np.ascontiguousarray(cropped[planes], "<f4").ravel().data, checksum)
    return f"#{checksum % 16**6:06x}"


def is_corrected_prediction(volume: Volume) -> bool:
    """Return whether `volume` was edited since fedseg wrote it. Editors keep the header, and so the mask tag."""
    tag = re.match(r"fedseg .*(#[0-9a-f]{6})", volume.description)
    return tag is not None and tag[1] != compute_mask_tag(volume.voxels)


def parse_description_scheme(description: str) -> LabelScheme | None:
    """Return the scheme that `LabelScheme.format_description` wrote into `description`, if any."""
    pairs = [token.partition("=") for token in description.split()]
    values = {label: int(value) for label, _, value in pairs if value.isdecimal()}
    return LabelScheme(name="header", values=values) if is_prediction_description(description) and values else None


def parse_description_regions(description: str) -> list[str] | None:
    """Return the names of the regions to which `description` restricts a prediction, if it does."""
    match = re.match(r"fedseg .*\bonly=(\S+)", description)
    return match[1].split(",") if match else None
