"""The data set fingerprint: the statistics of the training cases from which the planner derives its settings.

It consists of histograms with fixed bins, so the sum of the sites' fingerprints equals that of their pooled cases.
"""

import contextlib
import gzip
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import numpy.typing as npt
from pydantic import BaseModel, Field, FiniteFloat, RootModel, ValidationError, model_validator

from fedseg.data.cache import compute_content_key, get_cache_directory
from fedseg.data.case import Case
from fedseg.data.cohort.loading import Cohort
from fedseg.data.io import LoadedCase, load_case
from fedseg.data.validation import validate_cohort
from fedseg.errors import FedsegError, ValidationErrors, list_problems
from fedseg.imaging.geometry import Array, compute_bounding_box
from fedseg.support.files import write_atomically
from fedseg.support.logging import track_progress
from fedseg.support.parallel import map_in_threads
from fedseg.tasks.task import AXES, IGNORED, Task

# Increment this whenever the statistics change.
FINGERPRINT_VERSION = 3
# As in nnU-Net, every case contributes the same number of intensities, so that large lesions do not dominate.
INTENSITY_SAMPLES = 10_000
# The bins are the numbers with this many significant digits, which represents 1 mm and Hounsfield units exactly.
SIGNIFICANT_DIGITS = 4
ABSENT_BIN = 0
MAX_VOLUME_BIN = 14
_VOLUME_BIN_RATIO = 4
_LATERALITIES = (-1, 0, 1)
# A region is unilateral if at least this fraction of its voxels is on one side of a plane.
_MIN_UNILATERAL_FRACTION = 0.8
_LEFT_RIGHT_AXIS = AXES.index("left-right")
# Each intensity sample of a resampled CT can have its own bin, which takes a megabyte per case.
_MAX_FINGERPRINTS_IN_MEMORY = 100


def round_to_bin(value: float) -> float:
    """Round `value` to SIGNIFICANT_DIGITS."""
    return float(f"{value:.{SIGNIFICANT_DIGITS}g}") + 0.0  # the addition converts -0.0 to 0.0


class Histogram(RootModel[dict[FiniteFloat, Annotated[int, Field(gt=0, lt=2**40)]]]):
    """The count of each non-empty bin. Bins are sorted, so that they do not reveal the order of the cases."""

    @classmethod
    def from_values(cls, values: npt.ArrayLike) -> Self:
        bins: Counter[float] = Counter()
        for value, count in zip(*np.unique(values, return_counts=True), strict=True):
            bins[round_to_bin(value)] += int(count)
        return cls(dict(bins))

    @classmethod
    def sum(cls, histograms: Iterable[Self]) -> Self:
        bins: Counter[float] = Counter()
        for histogram in histograms:
            bins.update(histogram.root)
        return cls(dict(sorted(bins.items())))

    @property
    def total(self) -> int:
        return sum(self.root.values())

    @property
    def median(self) -> float:
        return self.compute_percentile(50)

    @property
    def mean(self) -> float:
        values, counts = self._to_arrays()
        return float(np.average(values, weights=counts))

    @property
    def std(self) -> float:
        values, counts = self._to_arrays()
        return float(np.sqrt(np.average((values - self.mean) ** 2, weights=counts)))

    def compute_percentile(self, percent: float) -> float:
        """Return `numpy.percentile(values, percent)` of the counted values."""
        values, counts = self._to_arrays()
        rank = (self.total - 1) * percent / 100
        below, above = values[np.searchsorted(counts.cumsum(), [np.floor(rank), np.ceil(rank)], side="right")]
        return float(below + (above - below) * (rank % 1))

    def _to_arrays(self) -> tuple[Array, Array]:
        values = sorted(self.root)
        return np.array(values), np.array([self.root[value] for value in values])


AxisHistograms = tuple[Histogram, Histogram, Histogram]


class RegionCounts(BaseModel):
    """The case counts of one region, by volume and by laterality: -1 or 1 for one side of a plane, 0 for both."""

    volume_bins: Histogram
    """Bin k counts volumes from 4^(k-1) to 4^k mm³, and ABSENT_BIN the cases without the region."""
    relative_sides: AxisHistograms
    """Per axis, the laterality relative to the mean of all regions' centroids."""
    midline_sides: Histogram
    """The laterality relative to the scan's mid-sagittal plane."""

    @model_validator(mode="after")
    def _validate_bins(self) -> Self:
        lateralities = {value for histogram in (*self.relative_sides, self.midline_sides) for value in histogram.root}
        if not lateralities <= set(_LATERALITIES):
            raise ValueError(f"relative_sides and midline_sides must be in {_LATERALITIES}, got {sorted(lateralities)}")
        if not self.volume_bins.root.keys() <= set(range(MAX_VOLUME_BIN + 1)):
            raise ValueError(
                f"volume_bins must be integers from 0 to {MAX_VOLUME_BIN}, got {list(self.volume_bins.root)}"
            )
        return self

    @classmethod
    def sum(cls, parts: Sequence[Self]) -> Self:
        return cls(
            volume_bins=Histogram.sum(part.volume_bins for part in parts),
            relative_sides=[Histogram.sum(part.relative_sides[axis] for part in parts) for axis in range(3)],
            midline_sides=Histogram.sum(part.midline_sides for part in parts),
        )


class Fingerprint(BaseModel):
    """The geometry, intensity and label statistics of a set of cases."""

    spacing: AxisHistograms
    """The voxel sizes in mm."""
    extent: AxisHistograms
    """The size in mm of the bounding box of each case's non-zero voxels."""
    intensities: dict[str, Histogram]
    """The intensities of labeled voxels, by CT channel name."""
    regions: dict[str, RegionCounts] = {}
    """By region name. Empty if label statistics are withheld."""

    @model_validator(mode="after")
    def _validate_geometry(self) -> Self:
        geometry = (*self.spacing, *self.extent)
        if not self.case_count or any(axis.total != self.case_count or min(axis.root) <= 0 for axis in geometry):
            raise ValueError("spacing and extent must count the same cases on every axis, all with positive values")
        return self

    @property
    def case_count(self) -> int:
        return self.spacing[0].total

    @classmethod
    def from_case(cls, case: LoadedCase, task: Task) -> Self:
        is_present = case.supervision.get_channel_flags(task)
        extent = np.multiply(case.image.shape[1:], case.grid.spacing)
        return cls(
            spacing=[Histogram.from_values(size) for size in case.grid.spacing],
            extent=[Histogram.from_values(size) for size in extent],
            intensities={
                channel.name: Histogram.from_values(
                    _sample_labeled_intensities(case, index) if is_present[index] else []
                )
                for index, channel in enumerate(task.channels)
                if channel.normalisation == "ct"
            },
            regions=count_regions(case, task),
        )

    @classmethod
    def sum(cls, parts: Sequence[Self]) -> Self:
        return cls(
            spacing=[Histogram.sum(part.spacing[axis] for part in parts) for axis in range(3)],
            extent=[Histogram.sum(part.extent[axis] for part in parts) for axis in range(3)],
            intensities={
                name: Histogram.sum(part.intensities[name] for part in parts) for name in parts[0].intensities
            },
            regions={
                name: RegionCounts.sum([part.regions[name] for part in parts if name in part.regions])
                for name in sorted({name for part in parts for name in part.regions})
            },
        )


def compute_fingerprint(cohort: Cohort, cache_root: Path | None, private: bool = False) -> Fingerprint:
    """Return the fingerprint of the training cases of `cohort`; if `private`, that of their geometry only.

    If a training case is invalid, raise ValidationErrors with the errors of the cases in all splits.
    """
    cases = [member.case for member in cohort.members if member.split == "train"]
    cache_directory = get_cache_directory(cache_root, cohort.task)
    load_fingerprint = partial(_load_case_fingerprint, task=cohort.task, cache_directory=cache_directory)
    parts = []
    for result in track_progress(map_in_threads(load_fingerprint, cases), "Measuring cases", len(cases)):
        if isinstance(result, FedsegError):
            raise ValidationErrors(validate_cohort(cohort, with_labels=True).errors or list_problems(result))
        parts.append(result)
        if len(parts) == _MAX_FINGERPRINTS_IN_MEMORY:
            parts = [Fingerprint.sum(parts)]
    total = Fingerprint.sum(parts)
    if not private:
        return total
    # The privacy budget does not cover planning, so labels and intensities must not influence it or leave a site.
    return total.model_copy(update={"regions": {}, "intensities": dict.fromkeys(total.intensities, Histogram({}))})


def _load_case_fingerprint(case: Case, task: Task, cache_directory: Path) -> Fingerprint:
    """Return the fingerprint of `case` from `cache_directory`, or compute and cache it if it is missing or corrupt."""
    path = cache_directory / f"{compute_content_key(case, task, f'fingerprint {FINGERPRINT_VERSION}')}.json.gz"
    with contextlib.suppress(OSError, EOFError, zlib.error, ValidationError):
        return Fingerprint.model_validate_json(gzip.decompress(path.read_bytes()))
    fingerprint = Fingerprint.from_case(load_case(case, task, with_label=True), task)
    cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(gzip.compress(fingerprint.model_dump_json().encode()))
    return fingerprint


def _sample_labeled_intensities(case: LoadedCase, channel_index: int) -> Array:
    """Return INTENSITY_SAMPLES evenly spaced quantiles of the labeled voxels, or nothing if the label is empty."""
    assert case.label_map is not None
    labels = case.label_map[case.bounding_box]
    values = np.sort(case.image[channel_index][(labels > 0) & (labels != IGNORED)])
    ranks = (np.arange(INTENSITY_SAMPLES) + 0.5) / INTENSITY_SAMPLES * values.size
    return values[ranks.astype(int)] if values.size else values


def count_regions(case: LoadedCase, task: Task) -> dict[str, RegionCounts]:
    """Return the counts of `case` by name, for its annotated regions. A laterality is counted only if it is defined."""
    assert case.label_map is not None
    profiles = _compute_region_profiles(case.label_map, task)
    voxel_counts = profiles[0].sum(axis=1)
    is_annotated = case.supervision.get_annotation_flags(task)
    is_present = (voxel_counts > 0) & is_annotated
    centers: list[float | None] = [None] * 3
    if is_present.sum() > 1:
        centers = [
            (profile[is_present] @ np.arange(profile.shape[1]) / voxel_counts[is_present]).mean()
            for profile in profiles
        ]
    extent = case.bounding_box[_LEFT_RIGHT_AXIS]
    return {
        region.name: RegionCounts(
            volume_bins=Histogram.from_values(get_volume_bin(voxel_counts[index] * math.prod(case.grid.spacing))),
            relative_sides=[_count_laterality(profiles[axis][index], centers[axis]) for axis in range(3)],
            midline_sides=_count_laterality(profiles[_LEFT_RIGHT_AXIS][index], (extent.start + extent.stop - 1) / 2),
        )
        for index, region in enumerate(task.regions)
        if is_annotated[index]
    }


def get_volume_bin(volume_mm3: float) -> int:
    """Return the bin of `volume_mm3` in `RegionCounts.volume_bins`."""
    if not volume_mm3:
        return ABSENT_BIN
    return min(max(math.floor(math.log(volume_mm3, _VOLUME_BIN_RATIO)) + 1, 1), MAX_VOLUME_BIN)


def get_bin_edges_ml(volume_bin: float) -> tuple[float, float]:
    """Return the lowest and the highest volume of `volume_bin`, in mL."""
    return _VOLUME_BIN_RATIO ** (volume_bin - 1) / 1000, _VOLUME_BIN_RATIO**volume_bin / 1000


def _compute_region_profiles(label_map: Array, task: Task) -> list[Array]:
    """Return, per axis, a (regions, slices) array of voxel counts. The time does not grow with the label count."""
    box = compute_bounding_box(label_map)
    label_indices = [[task.get_label_index(label) for label in region.labels] for region in task.regions]
    profiles = []
    for axis, size in enumerate(label_map.shape):
        counts = np.zeros((IGNORED + 1, size), np.int64)
        for index, plane in enumerate(np.moveaxis(label_map[box], axis, 0), start=box[axis].start):
            counts[:, index] = np.bincount(plane.ravel(), minlength=IGNORED + 1)
        profiles.append(np.stack([counts[indices].sum(axis=0) for indices in label_indices]))
    return profiles


def _count_laterality(profile: Array, plane: float | None) -> Histogram:
    """Count one case by the laterality of `profile` (voxels per slice) relative to the slice index `plane`."""
    if plane is None or not profile.any():
        return Histogram({})
    signs = np.sign(np.arange(len(profile)) - plane)
    min_count = _MIN_UNILATERAL_FRACTION * profile.sum()
    return Histogram.from_values(next((sign for sign in (-1, 1) if profile[signs == sign].sum() >= min_count), 0))
