"""Detect predictions that use another label scheme than the assumed one, from their overlap with the ground truth."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from fedseg.imaging.geometry import Array, compute_bounding_box
from fedseg.imaging.label_maps import list_slabs
from fedseg.tasks.scheme import LabelScheme
from fedseg.tasks.task import IGNORED, Task

OverlapCounts = Counter[tuple[int, int]]
"""Voxel counts by (label index in the ground truth, value in the prediction's file)."""

# A poor model fits every scheme badly, and may fit a wrong one best. So another scheme must raise some label's Dice
# by this much: less if the predictions contain exactly its values, more if they contain only some of them.
_MIN_GAIN_WITH_ALL_VALUES = 0.2
_MIN_GAIN_WITH_SOME_VALUES = 0.6


def count_overlaps(ground_truth: Array, predicted_values: Array) -> OverlapCounts:
    """Return the confusion counts of a label map and a prediction's file values, which must be small integers."""
    box = compute_bounding_box((ground_truth != 0) | (predicted_values != 0))
    overlaps = OverlapCounts()
    for planes in list_slabs(ground_truth[box].shape):
        pairs = np.rint(predicted_values[box][planes]).astype(np.intp) * (IGNORED + 1) + ground_truth[box][planes]
        counts = np.bincount(pairs.ravel())
        overlaps.update({divmod(int(pair), IGNORED + 1)[::-1]: int(counts[pair]) for pair in np.flatnonzero(counts)})
    return overlaps


def find_better_scheme(
    overlaps: OverlapCounts, assumed: LabelScheme, alternatives: Iterable[LabelScheme], task: Task
) -> LabelScheme | None:
    """Return the one of `alternatives` with the highest Dice, or None unless it is clearly better than `assumed`."""
    values = {value for _, value in overlaps} - {0}
    assumed_dice = _compute_label_dice(overlaps, assumed, task)
    compatible = [scheme for scheme in alternatives if values <= set(scheme.values.values())]
    dice_by_scheme = {scheme: _compute_label_dice(overlaps, scheme, task) for scheme in compatible}
    best = max(dice_by_scheme, key=lambda scheme: sum(dice_by_scheme[scheme]), default=None)
    if best is None or sum(dice_by_scheme[best]) <= sum(assumed_dice):
        return None
    gain = max(new - old for old, new in zip(assumed_dice, dice_by_scheme[best], strict=True))
    if values != set(best.values.values()):
        return best if gain > _MIN_GAIN_WITH_SOME_VALUES else None
    is_only_exact_match = values != set(assumed.values.values())
    return best if is_only_exact_match or gain > _MIN_GAIN_WITH_ALL_VALUES else None


def _compute_label_dice(overlaps: OverlapCounts, scheme: LabelScheme, task: Task) -> list[float]:
    """Return each label's Dice, pooled over all cases, with the predicted values decoded by `scheme`."""
    indices = {value: task.get_label_index(label) for value, label in scheme.map_values_to_labels(task).items()}
    true_positives = Counter[int]()
    sizes = Counter[int]()
    for (true_index, value), count in overlaps.items():
        predicted_index = indices.get(value, 0)
        sizes[true_index] += count
        sizes[predicted_index] += count
        if predicted_index == true_index:
            true_positives[true_index] += count
    return [2 * true_positives[index] / max(sizes[index], 1) for index in map(task.get_label_index, task.labels)]
