"""Validation of skull-stripped, co-registered brain MRI.

An error rejects a case. A warning does not, since a rare valid scan can look like the mistake that it describes.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from fedseg.imaging.geometry import Array, BoundingBox, Grid, compute_bounding_box
from fedseg.tasks.brats.releases import get_release_schemes
from fedseg.tasks.brats.task import CYST, ENHANCING, MODALITIES, PEDS2024
from fedseg.tasks.task import AXES, IGNORED, Task

PREPROCESSING_HINT = "Preprocess the scans first, for example with the FeTS tool or BrainLes preprocessing."
# A one-year-old's brain has about 0.9 L, an adult's under 2 L, and a head with skull and neck over 3 L.
_MIN_BRAIN_ML = 600
_MAX_BRAIN_ML = 2600
_MIN_PEDIATRIC_HEAD_ML = 2000
# The fraction of each modality's non-zero mask that must be inside the largest mask.
_MIN_OVERLAP_FRACTION = 0.9
_MIN_TUMOR_IN_BRAIN_FRACTION = 0.5

# The margins by which an alternative interpretation of a case must score higher than the actual one.
_SWAP_MARGIN = 1.5  # in _ContrastStatistics.score_assignment
_MIRRORED_SCAN_MARGIN = 0.1  # in the edge correlation with one other scan; less for a mean over several
_MIRRORED_LABEL_MARGIN = 0.3  # in standard deviations of intensity
_COPY_CORRELATION = 0.999

_SAMPLE_SPACING_MM = 6.0
_MIN_BRAIN_SAMPLES = 500
_MIN_MASK_SAMPLES = 5
_EXTREME_FRACTION = 0.03
# Left-right comes first: that flip is the most common, and a brain's outline does not reveal it.
_MIRROR_AXES = (2, 1, 0)


def check_brain_scans(
    case_id: str,
    task: Task,
    scans: dict[str, Array],
    paths: dict[str, Path],
    label_map: Array | None,
    label_path: Path | None,
    foreground_mask: Array,
    box: BoundingBox,
    grid: Grid,
) -> tuple[list[str], list[str]]:
    """Return the errors and the warnings for one case.

    `scans` and `paths` are keyed by modality. All arrays have the shape of `grid`. `foreground_mask` is true where
    any scan is non-zero, and `box` is its bounding box.
    """
    brain_ml = np.count_nonzero(foreground_mask) * math.prod(grid.spacing) / 1000
    # From 2024 on, BraTS-PED is defaced instead of skull-stripped, so the other checks do not apply.
    if brain_ml > _MIN_PEDIATRIC_HEAD_ML and CYST in task.labels:
        return [], []
    if brain_ml > _MIN_PEDIATRIC_HEAD_ML and PEDS2024 in get_release_schemes(case_id):
        return [], ["the scans still contain the skull, unlike those of most BraTS releases."]

    errors = _check_registration({f"{name} ({paths[name]})": scan[box] != 0 for name, scan in scans.items()})
    if brain_ml > _MAX_BRAIN_ML:
        errors.append(
            f"the scans in {next(iter(paths.values())).parent} have {brain_ml:.0f} mL of non-zero voxels, more than "
            f"a brain ({_MAX_BRAIN_ML} mL), so they are not skull-stripped. {PREPROCESSING_HINT}"
        )
    if label_map is not None and _is_tumor_outside_brain(label_map, foreground_mask):
        errors.append(f"most of the tumour in {label_path} is outside the brain. Check that it is this case's label.")
    warnings = []
    if brain_ml < _MIN_BRAIN_ML:
        spacing = " x ".join(f"{size:.3g}" for size in grid.spacing[::-1])
        warnings.append(
            f"the brain measures only {brain_ml / 1000:.2f} L. Check the voxel spacing in the headers, {spacing} mm."
        )
    return errors, warnings + check_contrasts(scans, label_map, task, grid, box)


def _check_registration(masks: dict[str, Array]) -> list[str]:
    """Return an error for each of the scans' non-zero `masks`, keyed by display name, that misses the largest."""
    sizes = {name: np.count_nonzero(mask) for name, mask in masks.items()}
    # Two scans that each cover part of the brain need not overlap, so compare with the largest only.
    largest, *others = sorted(masks, key=lambda name: -sizes[name])
    overlaps = {name: np.count_nonzero(masks[largest] & masks[name]) / sizes[name] for name in others}
    return [
        f"{largest} and {name} overlap by only {overlap:.0%}, so they are not co-registered. {PREPROCESSING_HINT}"
        for name, overlap in overlaps.items()
        if overlap < _MIN_OVERLAP_FRACTION
    ]


def _is_tumor_outside_brain(label_map: Array, brain_mask: Array) -> bool:
    box = compute_bounding_box(label_map)
    is_inside = brain_mask[box][(label_map[box] > 0) & (label_map[box] != IGNORED)]
    return bool(is_inside.size and is_inside.mean() < _MIN_TUMOR_IN_BRAIN_FRACTION)


def check_contrasts(
    scans: dict[str, Array], label_map: Array | None, task: Task, grid: Grid, box: BoundingBox
) -> list[str]:
    """Return at most one warning about duplicated, mirrored or swapped `scans`, or a mirrored `label_map`.

    `scans`, keyed by modality, and `label_map` have the shape of `grid`. `box` is the brain's bounding box.
    """
    planes, rows, columns = _compute_symmetric_indices(grid, box)

    def sample_voxels(voxels: Array) -> Array:
        return voxels[planes[:, None], rows][..., columns]

    images = np.stack([sample_voxels(voxels) for voxels in scans.values()], dtype=np.float32)
    brain = np.asarray((images != 0).all(axis=0))
    if np.count_nonzero(brain) < _MIN_BRAIN_SAMPLES:
        return []
    names = list(scans)
    z_scores = _compute_z_scores(images, brain)
    labels = np.zeros(brain.shape, np.uint8) if label_map is None else sample_voxels(label_map)
    tumor = (labels > 0) & (labels != IGNORED)
    enhancing = labels == task.get_label_index(ENHANCING) if ENHANCING in task.labels else np.zeros_like(tumor)

    # Each mistake would also trigger the later checks, so only the first warning is returned.
    warnings = itertools.chain(
        _detect_copies(z_scores, names),
        _detect_mirrored_scans(images, names, brain),
        _detect_swapped_modalities(z_scores, names, tumor[brain], enhancing[brain]),
        _detect_mirrored_label(z_scores, names, tumor, brain),
    )
    return list(itertools.islice(warnings, 1))


def _compute_symmetric_indices(grid: Grid, box: BoundingBox) -> list[Array]:
    """Return, per axis, slice indices that cover `box` and are symmetric about the center of `grid`."""
    indices = []
    for size, extent, spacing in zip(grid.shape, box, grid.spacing, strict=True):
        step = max(1, _SAMPLE_SPACING_MM / spacing)
        lower_half = np.arange((size - step) / 2, min(extent.start, size - extent.stop), -step).astype(int)
        indices.append(np.concatenate([lower_half[::-1], size - 1 - lower_half]))
    return indices


def _compute_z_scores(volumes: Array, mask: Array) -> Array:
    """Return the (C, voxels) z-scores of the (C, D, H, W) `volumes` inside `mask`."""
    rows = volumes.reshape(len(volumes), -1).compress(mask.ravel(), axis=1)
    centered = rows - rows.mean(axis=1, keepdims=True)
    stds = np.sqrt(np.vecdot(centered, centered) / rows.shape[1])
    return np.asarray(centered / np.where(stds, stds, 1)[:, None])


def _detect_copies(z_scores: Array, names: list[str]) -> Iterator[str]:
    correlations = z_scores @ z_scores.T / z_scores.shape[1]
    for first, second in itertools.combinations(range(len(names)), 2):
        if correlations[first, second] > _COPY_CORRELATION:
            yield f"{names[first]} and {names[second]} seem to be the same scan with different intensity scales."


def _detect_mirrored_scans(images: Array, names: list[str], brain: Array) -> Iterator[str]:
    """Yield a warning if flipping one of `images` improves the correlation of its edges with those of the others."""
    if len(names) < 2:
        return
    edges = abs(6 * images[:, 1:-1, 1:-1, 1:-1] - sum(_get_neighbors(images)))
    interior = np.logical_and.reduce([brain[1:-1, 1:-1, 1:-1], *_get_neighbors(brain)])
    off_diagonal = 1 - np.eye(len(names))
    margin = _MIRRORED_SCAN_MARGIN / math.sqrt(len(names) - 1)
    for axis in _MIRROR_AXES:
        symmetric_mask = interior & np.flip(interior, axis)
        if np.count_nonzero(symmetric_mask) < _MIN_BRAIN_SAMPLES:
            continue
        original = _compute_z_scores(edges, symmetric_mask)
        mirrored = _compute_z_scores(np.flip(edges, axis + 1), symmetric_mask)
        gains = np.average((mirrored - original) @ original.T / original.shape[1], axis=1, weights=off_diagonal)
        if gains.max() > margin:
            yield f"the {names[gains.argmax()]} scan seems mirrored against the other scans, {AXES[axis]}."


def _get_neighbors(volumes: Array) -> list[Array]:
    """Return six views of `volumes`, with one face neighbor of every voxel that is not on the border."""
    return [
        volumes[..., *(shifted if index == axis else slice(1, -1) for index in range(3))]
        for axis in range(3)
        for shifted in (slice(None, -2), slice(2, None))
    ]


def _detect_mirrored_label(z_scores: Array, names: list[str], tumor: Array, brain: Array) -> Iterator[str]:
    """Yield a warning if the flipped `tumor` mask is brighter in FLAIR, or else in T2, than the mask itself."""
    name = next((name for name in ("flair", "t2") if name in names), None)
    if name is None:
        return
    intensities = z_scores[names.index(name)]
    original = intensities[tumor[brain]]
    for axis in _MIRROR_AXES:
        mirrored = intensities[np.flip(tumor, axis)[brain]]
        has_enough_samples = min(original.size, mirrored.size) >= _MIN_MASK_SAMPLES
        if has_enough_samples and mirrored.mean() - original.mean() > _MIRRORED_LABEL_MARGIN:
            yield f"the label and the {name} scan seem mirrored against each other, {AXES[axis]}."


def _detect_swapped_modalities(z_scores: Array, names: list[str], tumor: Array, enhancing: Array) -> Iterator[str]:
    statistics = _ContrastStatistics.from_z_scores(z_scores, tumor, enhancing)
    actual = {name: index for index, name in enumerate(names) if name in MODALITIES}
    assignments = [dict(zip(actual, order, strict=True)) for order in itertools.permutations(actual.values())]
    best = max(assignments, key=statistics.score_assignment)
    if statistics.score_assignment(best) - statistics.score_assignment(actual) > _SWAP_MARGIN:
        swaps = [f"{names[best[name]]} looks like {name}" for name in actual if best[name] != actual[name]]
        yield f"its modalities seem swapped: {', '.join(swaps)}."


@dataclass(frozen=True)
class _ContrastStatistics:
    """Mean z-scores that identify T1, T1ce, T2 and FLAIR. `[a][b]` is scan b's mean where scan a is extreme."""

    brightest: list[list[float]]
    darkest: list[list[float]]
    skewness: dict[tuple[int, int], float]
    """Of the difference of two scans: positive if a few voxels are far brighter in the first."""
    tumor: list[float]
    enhancing: list[float]

    @classmethod
    def from_z_scores(cls, z_scores: Array, tumor: Array, enhancing: Array) -> Self:
        """Compute the statistics of (scans, voxels) `z_scores`. `tumor` and `enhancing` are masks of the voxels."""

        def compute_means(mask: Array) -> list[float]:
            count = np.count_nonzero(mask)
            return (z_scores @ mask / count).tolist() if count >= _MIN_MASK_SAMPLES else [0.0] * len(z_scores)

        extreme_count = int(_EXTREME_FRACTION * z_scores.shape[1])
        lows, highs = np.sort(z_scores, axis=1)[:, [extreme_count, -extreme_count]].T
        skewness = {}
        for first, second in itertools.combinations(range(len(z_scores)), 2):
            skewness[first, second] = _compute_skewness(z_scores[first] - z_scores[second])
            skewness[second, first] = -skewness[first, second]
        return cls(
            brightest=[compute_means(scan >= high) for scan, high in zip(z_scores, highs, strict=True)],
            darkest=[compute_means(scan <= low) for scan, low in zip(z_scores, lows, strict=True)],
            skewness=skewness,
            tumor=compute_means(tumor),
            enhancing=compute_means(enhancing),
        )

    def score_assignment(self, scan_indices: dict[str, int]) -> float:
        """Sum the contrasts that are positive if `scan_indices` maps each modality to its true scan."""
        t1, t1ce, t2, flair = map(scan_indices.get, MODALITIES)
        total = 0.0
        if t1 is not None and t1ce is not None:
            total += self.skewness[t1ce, t1] / 2  # vessels take up contrast agent
            total += self.enhancing[t1ce] - self.enhancing[t1]
        for t1_weighted in (scan for scan in (t1, t1ce) if scan is not None):
            if t2 is not None:
                total -= self.brightest[t2][t1_weighted] / 2  # fluid is bright in T2 and dark in T1
            if flair is not None:
                total += (self.tumor[flair] - self.tumor[t1_weighted]) / 2
        if t1 is not None and t2 is not None and t1ce is not None:
            total += self.brightest[t1][t1ce] - self.brightest[t1][t2]  # white matter is dark only in T2
        if t1 is not None and t2 is not None and flair is not None:
            total += self.brightest[flair][t2] - self.brightest[flair][t1]  # edema is bright in both
            total += self.darkest[t1][t2] - self.darkest[t1][flair]  # FLAIR suppresses fluid
        elif t1 is not None and t2 is not None and t1ce is not None:
            total += (self.darkest[t1][t2] - self.darkest[t1][t1ce]) / 2  # fluid is bright only in T2
        return total


def _compute_skewness(centered: Array) -> float:
    squares = centered * centered
    variance = float(squares.mean())
    return float(squares @ centered) / centered.size / variance**1.5 if variance else 0.0
