"""Lesion-wise Dice and HD95, as the official scorer of BraTS 2023 computes them."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from fedseg.imaging.geometry import Array, compute_bounding_box, merge_boxes
from fedseg.metrics.surface import compute_area_weighted_hd95, dilate_along
from fedseg.tasks.task import LesionRule

_CONNECTIVITY_26 = np.ones((3, 3, 3))


class LesionScore(NamedTuple):
    dice: float
    hd95: float


MISSED_LESION_SCORE = LesionScore(dice=0.0, hd95=374.0)
"""The score of a false-negative lesion, and of a false-positive component."""
_PERFECT_SCORE = LesionScore(dice=1.0, hd95=0.0)


def score_lesions(predicted: Array, ground_truth: Array, spacing: tuple[float, ...], rule: LesionRule) -> LesionScore:
    """Return the mean score over the ground-truth lesions and the false positives in one region's boolean masks.

    A lesion is the ground truth inside one connected component of the ground truth dilated by `rule`. It is scored
    against all predicted components that overlap that dilated component. `spacing` is in mm.
    """
    if not (foreground := predicted | ground_truth).any():
        return _PERFECT_SCORE
    crop = compute_bounding_box(foreground)
    ground_truth = ground_truth[crop]
    dilated_components, _ = ndimage.label(_dilate_mask(ground_truth, rule.dilation_count), _CONNECTIVITY_26)
    predicted_components, predicted_count = ndimage.label(predicted[crop], _CONNECTIVITY_26)
    predicted_boxes = ndimage.find_objects(predicted_components)

    scores = []
    matched_ids: set[int] = set()
    for lesion_id, lesion_box in enumerate(ndimage.find_objects(dilated_components), start=1):
        overlap = predicted_components[lesion_box][dilated_components[lesion_box] == lesion_id]
        component_ids = (np.flatnonzero(np.bincount(overlap)[1:]) + 1).tolist()
        matched_ids.update(component_ids)
        box = merge_boxes([lesion_box, *(predicted_boxes[component_id - 1] for component_id in component_ids)])
        lesion = (dilated_components[box] == lesion_id) & ground_truth[box]
        # Rounded, or the last digit of a header's voxel size would decide on a lesion of exactly the minimum volume.
        if round(np.count_nonzero(lesion) * math.prod(spacing), 3) > rule.negligible_mm3:
            scores.append(_score_match(np.isin(predicted_components[box], component_ids), lesion, spacing))
    scores = [MISSED_LESION_SCORE] * (predicted_count - len(matched_ids)) + scores
    return LesionScore(*np.mean(scores, axis=0).tolist()) if scores else _PERFECT_SCORE


def _score_match(match: Array, lesion: Array, spacing: tuple[float, ...]) -> LesionScore:
    """Score the mask `lesion` against `match`, the mask of the predicted components assigned to it."""
    if not match.any():
        return MISSED_LESION_SCORE
    dice = 2 * np.count_nonzero(match & lesion) / (np.count_nonzero(match) + np.count_nonzero(lesion))
    return LesionScore(dice, compute_area_weighted_hd95(match, lesion, spacing))


def _dilate_mask(mask: Array, iteration_count: int) -> Array:
    """Dilate `mask` with 18-connectivity. Shifts along single axes are faster than `ndimage.binary_dilation`."""
    for _ in range(iteration_count):
        along_rows = dilate_along(mask, axis=2)
        mask = dilate_along(along_rows | dilate_along(mask, axis=1), axis=0) | dilate_along(along_rows, axis=1)
    return mask
