"""The fingerprint that a site discloses: only the statistics that the planner uses, rounded.

It contains neither a single scan's values nor outliers, which prevents membership inference for a known scan.
"""

import math
from collections.abc import Container
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from fedseg.data.cohort.loading import Cohort
from fedseg.data.fingerprint import (
    ABSENT_BIN,
    INTENSITY_SAMPLES,
    MAX_VOLUME_BIN,
    Fingerprint,
    Histogram,
    RegionCounts,
    compute_fingerprint,
    round_to_bin,
)
from fedseg.errors import FedsegError

MIN_PATIENT_COUNT = 2
# One decade of each grid. Spacings keep their usual values; extents are finer, since the patch size follows them.
_SPACING_GRID = (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10)
_EXTENT_GRID = (1, 1.1, 1.25, 1.4, 1.6, 1.8, 2, 2.2, 2.5, 2.8, 3.2, 3.6, 4, 4.5, 5, 5.6, 6.3, 7.1, 8, 9, 10)
_HOUNSFIELD_STEP = 10
# In other units, such as PET's, the step is the largest power of ten that divides the window into this many.
_MIN_STEP_COUNT = 5
# By percentile, the percentage of voxels that it represents. The outer two are the limits of the CT window.
_INTENSITY_WEIGHTS = {0.5: 1, 5.5: 9, 20: 20, 40: 20, 60: 20, 80: 20, 94.5: 9, 99.5: 1}
_MIN_VOLUME_PATIENT_COUNT = 10
_TAIL_FRACTION = 0.05
_MIN_TRIMMED_COUNT = 2
_MAJORITY_FRACTION = 2 / 3


def compute_coarse_fingerprints(cohort: Cohort, cache_root: Path | None, private: bool = False) -> list[Fingerprint]:
    """Return one coarse fingerprint for each client with at least MIN_PATIENT_COUNT training patients."""
    non_hounsfield_channels = {channel.name for channel in cohort.task.channels if channel.has_other_units}
    fingerprints = []
    for client in dict.fromkeys(member.client for member in cohort.members):
        members = [member for member in cohort.members if member.client == client]
        patient_count = len({member.case.patient for member in members if member.split == "train"})
        if patient_count >= MIN_PATIENT_COUNT:
            fingerprint = compute_fingerprint(replace(cohort, members=members), cache_root, private)
            fingerprints.append(coarsen_fingerprint(fingerprint, patient_count, non_hounsfield_channels))
    return fingerprints


def pool_fingerprints(fingerprints: list[Fingerprint]) -> Fingerprint:
    """Return the sum of the clients' `fingerprints`. Raise FedsegError if there are none."""
    if not fingerprints:
        raise FedsegError(
            f"No client has {MIN_PATIENT_COUNT} training patients, so none sends a fingerprint to plan from. Lower "
            "data.validation_share, or set privacy.coarse_fingerprint=false for the run and at each remote site."
        )
    return Fingerprint.sum(fingerprints)


def coarsen_fingerprint(
    fingerprint: Fingerprint, patient_count: int, non_hounsfield_channels: Container[str] = ()
) -> Fingerprint:
    """Reduce the `fingerprint` of `patient_count` patients to rounded medians, percentiles and majorities."""
    return Fingerprint(
        spacing=[_collapse_to_median(histogram, _SPACING_GRID) for histogram in fingerprint.spacing],
        extent=[_collapse_to_median(histogram, _EXTENT_GRID) for histogram in fingerprint.extent],
        intensities={
            name: _coarsen_intensities(histogram, is_hounsfield=name not in non_hounsfield_channels)
            for name, histogram in fingerprint.intensities.items()
        },
        regions={
            name: RegionCounts(
                volume_bins=_coarsen_volumes(counts.volume_bins, patient_count),
                relative_sides=list(map(_collapse_to_majority, counts.relative_sides)),
                midline_sides=_collapse_to_majority(counts.midline_sides),
            )
            for name, counts in fingerprint.regions.items()
        },
    )


def _collapse_to_median(histogram: Histogram, grid: tuple[float, ...]) -> Histogram:
    """Move all counts of `histogram` to the value of `grid`, in any decade, that is nearest to its median."""
    decade = 10.0 ** math.floor(math.log10(histogram.median))
    nearest = min(grid, key=lambda value: abs(math.log(value * decade / histogram.median)))
    return Histogram({round_to_bin(nearest * decade): histogram.total})


def _coarsen_intensities(histogram: Histogram, is_hounsfield: bool) -> Histogram:
    """Move the counts of `histogram` to its rounded percentiles, or drop them if it has too few cases."""
    case_count = histogram.total // INTENSITY_SAMPLES
    if case_count < MIN_PATIENT_COUNT:
        return Histogram({})
    percentiles = [histogram.compute_percentile(percent) for percent in _INTENSITY_WEIGHTS]
    step_size: float = _HOUNSFIELD_STEP
    if not is_hounsfield and (width := percentiles[-1] - percentiles[0]):
        step_size = 10.0 ** math.floor(math.log10(width / _MIN_STEP_COUNT))
    steps = [percentile / step_size for percentile in percentiles]
    # Rounding the limits outward keeps a narrow window from closing.
    rounded_steps = [math.floor(steps[0]), *map(round, steps[1:-1]), math.ceil(steps[-1])]
    return Histogram.sum(
        Histogram({round_to_bin(step * step_size): histogram.total * weight // 100})
        for step, weight in zip(rounded_steps, _INTENSITY_WEIGHTS.values(), strict=True)
    )


def _coarsen_volumes(histogram: Histogram, patient_count: int) -> Histogram:
    """Move the counts of `histogram` to the two ends of its trimmed range, or drop them if there are too few."""
    bins = sorted(index for index, count in histogram.root.items() if index != ABSENT_BIN for _ in range(count))
    if min(patient_count, len(bins)) < _MIN_VOLUME_PATIENT_COUNT:
        return Histogram({})
    tail_count = int(_TAIL_FRACTION * len(bins))
    # Trimming more than the tail narrows the range, and true volumes would lower a prediction's confidence.
    margin = 1 if tail_count < _MIN_TRIMMED_COUNT else 0
    trimmed_count = max(tail_count, _MIN_TRIMMED_COUNT)
    low = max(bins[trimmed_count] - margin, ABSENT_BIN + 1)
    high = min(bins[-1 - trimmed_count] + margin, MAX_VOLUME_BIN)
    absent_count = histogram.root.get(ABSENT_BIN, 0)
    absent_count = absent_count if absent_count > _MIN_TRIMMED_COUNT else 0
    return Histogram.from_values(
        [ABSENT_BIN] * absent_count + [*islice(cycle((low, high)), histogram.total - absent_count)]
    )


def _collapse_to_majority(histogram: Histogram) -> Histogram:
    """Move all counts of `histogram` to the laterality of a clear majority, or else to 0 (bilateral)."""
    if histogram.total < MIN_PATIENT_COUNT:
        return Histogram({})
    majority = [value for value, count in histogram.root.items() if count > _MAJORITY_FRACTION * histogram.total]
    return Histogram({majority[0] if majority else 0: histogram.total})
