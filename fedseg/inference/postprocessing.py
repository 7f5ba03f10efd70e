"""Post-processing of a prediction: optional removal of small connected components, and a confidence score."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
from scipy import ndimage

from fedseg.imaging.geometry import Array, BoundingBox, compute_bounding_box, get_origin
from fedseg.tasks.task import Region, RegionPrior, Task, get_label_order

LOW_PROBABILITY = 0.1
HIGH_PROBABILITY = 0.9
MIN_CONFIDENCE = 0.6
# For a model without region priors: a region that is not predicted has half the weight of one that is.
DEFAULT_PRESENCE = 0.75
MAX_FOREGROUND_FRACTION = 0.9


def remove_small_components(
    label_map: Array, task: Task, spacing: tuple[float, ...], min_fraction: float
) -> tuple[Array, dict[str, list[float]]]:
    """Remove, per region, the components with fewer voxels than `min_fraction` of its largest.

    Return the label map, which is `label_map` itself if unchanged, and the removed volumes in mL by region name.
    """
    if not min_fraction:
        return label_map, {}
    boxes = task.find_region_boxes(label_map)
    small_voxels = [
        _find_small_components(label_map, task, region, box, min_fraction)
        for region, box in zip(task.regions, boxes, strict=True)
    ]
    # Only the voxels of small components are labeled again, from the regions that keep them.
    indices = np.unique(np.concatenate(small_voxels))
    old_labels = label_map.take(indices)
    new_labels = np.zeros_like(old_labels)
    for label_index, innermost in get_label_order(task):
        is_kept = np.logical_and.reduce(
            [task.compute_region_mask(old_labels, task.regions[index]) for index in innermost]
        )
        for index in innermost:
            is_kept[np.searchsorted(indices, small_voxels[index])] = False
        new_labels[is_kept] = label_index
    # A nested region can keep voxels that its outer region dropped, so the labels are compared.
    if np.array_equal(old_labels, new_labels):
        return label_map, {}
    filtered = label_map.copy()
    filtered.put(indices, new_labels)
    removed_ml = {}
    for region, box in zip(task.regions, boxes, strict=True):
        removed = task.compute_region_mask(label_map[box], region) & ~task.compute_region_mask(filtered[box], region)
        if removed.any():
            volumes_ml = label_components(removed[compute_bounding_box(removed)])[1] * math.prod(spacing) / 1000
            removed_ml[region.name] = sorted(volumes_ml.tolist(), reverse=True)
    return filtered, removed_ml


def describe_removed_components(removed_ml: Mapping[str, Sequence[float]]) -> str:
    """Return text such as "removed WT 2.1 + 0.3 mL, ET 0.1 mL", or "" if nothing was removed."""
    regions = ", ".join(f"{name} {' + '.join(f'{ml:.3g}' for ml in sizes)} mL" for name, sizes in removed_ml.items())
    return regions and f"removed {regions}"


def _find_small_components(
    label_map: Array, task: Task, region: Region, box: BoundingBox, min_fraction: float
) -> Array:
    """Return the flat indices of the components of `region`, in `box`, with less than `min_fraction` of its largest."""
    mask = task.compute_region_mask(label_map[box], region)
    if not mask.any():
        return np.empty(0, np.intp)
    component_ids, sizes = label_components(mask)
    small_indices = np.flatnonzero(mask)[(sizes < min_fraction * sizes.max())[component_ids]]
    coordinates = np.column_stack(np.unravel_index(small_indices, mask.shape)) + get_origin(box)
    return np.ravel_multi_index(tuple(coordinates.T), label_map.shape)


def label_components(mask: Array) -> tuple[Array, Array]:
    """Return the 26-connected component of each true voxel of `mask`, numbered from 0, and their voxel counts."""
    component_ids = ndimage.label(mask, np.ones((3, 3, 3)))[0][mask] - 1
    return component_ids, np.bincount(component_ids)


def compute_confidence(
    threshold_counts: Array, volumes_ml: Mapping[str, float], foreground_fraction: float, priors: Sequence[RegionPrior]
) -> float:
    """Return a weighted mean over regions, from 0 to 1. A prediction without foreground or background gets 0.

    A predicted region scores its agreement times its size plausibility. A region that is not predicted scores 0,
    with a weight that rises from 0 to 1 as its presence in the training cases rises from 0.5 to 1.

    Args:
        threshold_counts: (regions, 2): the voxels above LOW_PROBABILITY and above HIGH_PROBABILITY, at the model's
            resolution. At a finer one every edge would look uncertain.
        volumes_ml: The predicted volume by region name, in the order of `threshold_counts`.
        foreground_fraction: The fraction of the scans' bounding box that has a label.
        priors: The training cases' statistics, for any subset of the regions.
    """
    if not 0 < foreground_fraction <= MAX_FOREGROUND_FRACTION:
        return 0.0
    priors_by_region = {prior.region: prior for prior in priors}
    scores, weights = [], []
    for (low_count, high_count), (region, volume_ml) in zip(threshold_counts.tolist(), volumes_ml.items(), strict=True):
        prior = priors_by_region.get(region, RegionPrior(region=region, presence=DEFAULT_PRESENCE))
        agreement = 2 * high_count / max(low_count + high_count, 1)  # the Dice between the two sets of voxels
        scores.append(agreement * _compute_size_plausibility(volume_ml, prior))
        weights.append(1.0 if volume_ml else max(2 * prior.presence - 1, 0.0))
    return round(fmean(scores, weights), 4)


def is_doubtful(confidence: float) -> bool:
    """Return whether a prediction with this `confidence` should be flagged for manual review."""
    return confidence < MIN_CONFIDENCE


def _compute_size_plausibility(volume_ml: float, prior: RegionPrior) -> float:
    """Return the highest Dice that `volume_ml` can reach against a true volume in the prior's range."""
    if not volume_ml:
        return 0.0
    nearest_ml = min(max(volume_ml, prior.min_ml), prior.max_ml or np.inf)
    return 2 * min(volume_ml, nearest_ml) / (volume_ml + nearest_ml)
