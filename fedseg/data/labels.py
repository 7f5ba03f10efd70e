"""Read a label in any format as one volume of label values, on the grid of its case's scans."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedseg.errors import FedsegError
from fedseg.imaging.alignment import (
    Content,
    CroppedMask,
    Segment,
    Segmentation,
    describe_misalignment,
    get_segment_key,
    resample_labels,
    resample_mask,
)
from fedseg.imaging.geometry import Array, Grid
from fedseg.imaging.nifti import Volume
from fedseg.imaging.readers import read_segmentation, read_volume
from fedseg.support.logging import format_truncated_list
from fedseg.tasks.registry import REGISTRATION_HINTS
from fedseg.tasks.scheme import FOREGROUND, LabelScheme
from fedseg.tasks.spec import IGNORE
from fedseg.tasks.supervision import FULL_SUPERVISION, Supervision
from fedseg.tasks.task import Task

# Resampling can move the edge of a structure out of the field of view, but not more of it than this.
_MAX_OUTSIDE_FRACTION = 0.05


class _Target(NamedTuple):
    """What a segment's name stands for."""

    value: int
    label_count: float
    """The number of labels in the region of that name. An enclosing region yields to the regions inside it."""


def read_label_volume(
    path: Path,
    scheme: LabelScheme,
    task: Task,
    scan_grids: Sequence[Grid],
    warnings: list[str] | None = None,
    supervision: Supervision = FULL_SUPERVISION,
) -> Volume:
    """Return the label at `path` in the values of `scheme`, on the first of `scan_grids` or else on its own grid.

    Segments are matched by name. If `supervision` annotates one that may be misspelled, append to `warnings`.
    """
    if segmentation := read_segmentation(path, scan_grids):
        matches, unmatched = _match_segments(segmentation.segments, path, scheme, task)
        missing = _list_missing_labels({target.value for _, target in matches}, scheme, task, supervision)
        if missing and unmatched and warnings is not None:
            warnings.append(
                f"there is no segment named {format_truncated_list(missing)}, which is read as absent, and the "
                f"segments {format_truncated_list(unmatched)} match no label. Rename any that is misspelled."
            )
        grids = list(scan_grids) or [segmentation.grid or _load_first_grid(segmentation, path)]
        voxels = np.zeros(grids[0].shape, np.min_scalar_type(max([*scheme.values.values(), scheme.ignore or 0])))
        masks = (
            (_align_mask(segment.load_mask(), segmentation.content, grids, f"{segment.name} in {path}", task), target)
            for segment, target in matches
        )
        covered_values = _write_masks(voxels, masks)
        if warnings is not None and (
            names := [item.name for item, target in matches if target.value in covered_values]
        ):
            warnings.append(
                f"most of {format_truncated_list(names)} is covered by smaller segments, which take precedence. To "
                "keep nested structures whole, define them as regions in task.toml."
            )
        return Volume(voxels, grids[0], segmentation.description)
    volume = read_volume(path)
    if not scan_grids or volume.voxels.ndim > 3 or not volume.grid.describe_difference(scan_grids[0]):
        return volume
    _align_mask(volume, "label", scan_grids, str(path), task)
    return replace(volume, voxels=resample_labels(volume, scan_grids[0]), grid=scan_grids[0])


def _write_masks(voxels: Array, masks: Iterable[tuple[CroppedMask, _Target]]) -> set[int]:
    """Write the value of each of `masks` into `voxels`. Where they overlap, the smaller one takes precedence.

    Return the values of the labels that lose most of their voxels.
    """
    written = []
    sort_keys: dict[int, tuple[float, ...]] = {}
    for mask, target in masks:
        sort_key = (target.label_count, int(np.count_nonzero(mask.voxels)), -target.value)
        weaker_values = [0, *(value for value, other_key in sort_keys.items() if other_key > sort_key)]
        current = voxels[mask.box][mask.voxels]
        current[np.isin(current, weaker_values)] = target.value
        voxels[mask.box][mask.voxels] = current
        sort_keys[target.value] = max(sort_key, sort_keys.get(target.value, sort_key))
        if target.label_count == 1:
            written.append((target.value, mask.box, len(current)))
    return {value for value, box, size in written if np.count_nonzero(voxels[box] == value) < size / 2}


def _load_first_grid(segmentation: Segmentation, path: Path) -> Grid:
    if not segmentation.segments:
        raise FedsegError(f"{path} has no segment, and no scan gives its grid. Add the series that it refers to.")
    return segmentation.segments[0].load_mask().grid


def _match_segments(
    segments: Sequence[Segment], path: Path, scheme: LabelScheme, task: Task
) -> tuple[list[tuple[Segment, _Target]], list[str]]:
    """Return the `segments` that are named after a label or region, and the others' names. Raise if none is."""
    targets = _list_targets(scheme, task)
    if list(scheme.values) == [FOREGROUND] and len(segments) == 1:
        targets[get_segment_key(segments[0].name)] = targets[FOREGROUND]
    matches = [(segment, target) for segment in segments if (target := targets.get(get_segment_key(segment.name)))]
    unmatched = [segment.name for segment in segments if get_segment_key(segment.name) not in targets]
    if unmatched and not matches:
        raise FedsegError(
            f"{path} has the segments {format_truncated_list(unmatched)}, but the labels are "
            f"{format_truncated_list(list(scheme.values))}. Use the segments' names in task.toml, or rename them."
        )
    return matches, unmatched


def _list_missing_labels(values: set[int], scheme: LabelScheme, task: Task, supervision: Supervision) -> list[str]:
    """Return the annotated labels of `task` that have none of `values` in `scheme`."""
    annotated = [region for region in task.regions if region.name not in supervision.unannotated_regions]
    labels = [label for value, label in scheme.map_values_to_labels(task).items() if value not in values]
    return [label for label in labels if any(label in region.labels for region in annotated)]


def _list_targets(scheme: LabelScheme, task: Task) -> dict[str, _Target]:
    """Return the target by segment key. A region's segment gets the label that is in none of its subregions."""
    targets = {}
    label_groups = task.group_predictable_labels().values()
    for region in task.regions:
        exclusive_labels = task.list_exclusive_labels(region)
        if tuple(exclusive_labels) in label_groups and exclusive_labels[0] in scheme.values:
            targets[get_segment_key(region.name)] = _Target(scheme.values[exclusive_labels[0]], len(region.labels))
    targets |= {get_segment_key(label): _Target(value, 1) for label, value in scheme.values.items()}
    if scheme.ignore is not None:
        targets[IGNORE] = _Target(scheme.ignore, math.inf)
    return targets


def _align_mask(mask: Volume, content: Content | None, grids: Sequence[Grid], name: str, task: Task) -> CroppedMask:
    """Resample `mask` onto the first of `grids`. Raise an error about `name` unless it belongs to one of them."""
    reasons = [describe_misalignment(mask.grid, grid, content) if content else None for grid in grids]
    if all(reasons):
        raise FedsegError(
            f"{name} is not co-registered with the scans: {reasons[0]}. {REGISTRATION_HINTS[task.checks]}"
        )
    resampled = resample_mask(mask, grids[0])
    if resampled.outside_fraction > _MAX_OUTSIDE_FRACTION:
        raise FedsegError(
            f"{resampled.outside_fraction:.0%} of {name} is outside the scan's field of view. Use the scan that it "
            "was drawn on, as the first channel."
        )
    return resampled
