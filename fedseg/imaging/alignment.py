"""Resample a volume onto another grid by its geometry, and decide whether that geometry can be trusted."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage, special

from fedseg.imaging.geometry import Array, BoundingBox, Grid, compute_bounding_box, get_origin, make_bounding_box
from fedseg.imaging.nifti import Volume
from fedseg.imaging.resampling import apply_separable
from fedseg.support.names import casefold_id

Content = Literal["scan", "label", "segment"]
"""What a grid belongs to. A segment comes from a format whose writers crop and oversample in world coordinates."""

# As a fraction of the smaller field of view.
MIN_GRID_OVERLAP = 0.5
_MAX_LATTICE_ERROR_VOXELS = 0.05
_MAX_SEPARABLE_ERROR_VOXELS = 1e-3
_SPACING_TOLERANCE = 1e-3
_OVERLAP_SAMPLES_PER_AXIS = 16
_SHIFTS_MM = [sign * length * axis for length in (8, 16, 32) for axis in np.eye(3) for sign in (-1, 1)]
_SHIFT_SAMPLE_COUNT = 20_000
_BIN_COUNT = 12
# In nats. It keeps the ratio near 1 for scans that share hardly any information.
_INFORMATION_FLOOR = 0.1
_MAX_INFORMATION_GAIN = 1.1


class Segment(NamedTuple):
    """One named structure."""

    name: str
    load_mask: Callable[[], Volume]
    """Return its mask, on a grid of its own. Loading on demand keeps one mask in memory at a time."""


class Segmentation(NamedTuple):
    """The contents of a DICOM-SEG, an RTSTRUCT, a Slicer .seg.nrrd or a directory of masks."""

    segments: list[Segment]
    grid: Grid | None
    """None for contours and for a directory of masks."""
    description: str = ""
    content: Content | None = None
    """How to check the masks' grids against the scans. None if a DICOM frame of reference has been checked instead."""


class CroppedMask(NamedTuple):
    """A boolean mask inside `box` of a grid."""

    voxels: Array
    box: BoundingBox
    outside_fraction: float
    """The fraction of the original mask that is outside the grid."""


def get_segment_key(name: str) -> str:
    """Return the form in which segment names are compared: without letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", casefold_id(name))


def have_same_frame(first: Grid, second: Grid) -> bool:
    """Return whether both grids are from DICOM series in one frame of reference."""
    uids = [grid.dicom.frame_of_reference_uid if grid.dicom else "" for grid in (first, second)]
    return bool(uids[0]) and uids[0] == uids[1]


def describe_misalignment(grid: Grid, reference: Grid, content: Content) -> str | None:
    """Return why `content` on `grid` must not be resampled onto `reference`, or None if it can be."""
    difference = grid.describe_difference(reference)
    if difference is None:
        return None
    if not have_same_frame(grid, reference):
        if grid.dicom and reference.dicom:
            return "their DICOM frames of reference differ"
        if not _is_plausible_without_frame(grid, reference, content):
            return difference
    overlap = max(_compute_overlap(grid, reference), _compute_overlap(reference, grid))
    # A mask is checked by its foreground instead, in `resample_mask`.
    if content == "scan" and overlap < MIN_GRID_OVERLAP:
        return f"their fields of view overlap by only {overlap:.0%}"
    return None


def _is_plausible_without_frame(grid: Grid, reference: Grid, content: Content) -> bool:
    """Return False if the headers look like those of unregistered scans, or like ones that a tool did not update."""
    if not (grid.is_oriented and reference.is_oriented):
        return False
    if np.allclose(grid.spacing, reference.spacing, rtol=_SPACING_TOLERANCE):
        # An array that was cropped or resized and saved with its old affine has an unknown position.
        has_stale_affine = content != "segment" and np.allclose(grid.file_affine, reference.file_affine)
        is_crop = grid.shape != reference.shape and _find_lattice_offset(grid, reference) is not None
        return is_crop and not has_stale_affine
    if content == "label":
        corner_distances = np.linalg.norm(_get_corners(grid) - _get_corners(reference), axis=1)
        return bool(corner_distances.max() <= np.linalg.norm(np.maximum(grid.spacing, reference.spacing)))
    return not any(np.array_equal(abs(candidate.file_affine), np.eye(4)) for candidate in (grid, reference))


def find_better_shift(volume: Volume, reference: Volume) -> float | None:
    """Return the length in mm of a shift that aligns `volume` with `reference` much better than its header, if any.

    Alignment is measured by mutual information, which works across modalities. This detects gross errors only.
    """
    matrix = np.linalg.solve(volume.grid.affine, reference.grid.affine)
    low, high = _find_enclosing_indices(volume.grid, reference.grid).clip(0, reference.grid.shape)
    indices = np.random.default_rng(0).integers(low, high, (_SHIFT_SAMPLE_COUNT, 3))
    reference_bins = _to_quantile_bins(reference.voxels[tuple(indices.T)])
    positions = apply_affine(matrix, indices)

    def sample_volume(shift_mm: Array) -> tuple[Array, Array]:
        shifted = np.rint(positions + shift_mm / volume.grid.spacing).astype(int)
        clipped = shifted.clip(0, np.array(volume.grid.shape) - 1)
        return volume.voxels[tuple(clipped.T)], (shifted == clipped).all(axis=1)

    values, is_inside = sample_volume(np.zeros(3))
    gains = {}
    for shift_mm in _SHIFTS_MM:
        shifted_values, is_shifted_inside = sample_volume(shift_mm)
        if (is_valid := is_inside & is_shifted_inside).sum() >= _SHIFT_SAMPLE_COUNT / 4:
            before, after = (
                _compute_mutual_information(reference_bins[is_valid], _to_quantile_bins(sample[is_valid]))
                for sample in (values, shifted_values)
            )
            gains[(after + _INFORMATION_FLOOR) / (before + _INFORMATION_FLOOR)] = float(np.linalg.norm(shift_mm))
    return gains[max(gains)] if gains and max(gains) > _MAX_INFORMATION_GAIN else None


def _to_quantile_bins(values: Array) -> Array:
    edges = np.sort(values)[np.arange(1, _BIN_COUNT) * len(values) // _BIN_COUNT]
    return np.asarray(np.searchsorted(edges, values))


def _compute_mutual_information(first_bins: Array, second_bins: Array) -> float:
    counts = np.bincount(first_bins * _BIN_COUNT + second_bins, minlength=_BIN_COUNT**2)
    joint = counts.reshape(_BIN_COUNT, _BIN_COUNT) / len(first_bins)
    return float(special.rel_entr(joint, np.outer(joint.sum(axis=1), joint.sum(axis=0))).sum())


def resample_scan(volume: Volume, grid: Grid, fill_value: float) -> Array:
    """Return `volume` interpolated linearly on `grid` as float32, with `fill_value` outside its field of view."""
    matrix = np.linalg.solve(volume.grid.affine, grid.affine)
    scales = matrix.diagonal()[:3]
    if abs((matrix[:3, :3] - np.diag(scales)) * grid.shape).max() > _MAX_SEPARABLE_ERROR_VOXELS:
        voxels = ndimage.affine_transform(
            volume.voxels, matrix, output_shape=grid.shape, output=np.float32, order=1, mode="nearest"
        )
        voxels[~_resample_nearest(np.ones(volume.grid.shape, bool), matrix, grid.shape)] = fill_value
        return np.asarray(voxels)
    # Parallel axes, as those of a PET and its CT, are interpolated one at a time, which is much faster.
    matrices = []
    for scale, offset, old_size, new_size in zip(scales, matrix[:3, 3], volume.grid.shape, grid.shape, strict=True):
        centers = (scale * np.arange(new_size) + offset)[:, None]
        weights = (1 - abs(np.arange(old_size) - centers.clip(0, old_size - 1))).clip(min=0)
        matrices.append((weights * ((centers >= -0.5) & (centers <= old_size - 0.5))).astype(np.float32))
    voxels = apply_separable(volume.voxels[None].astype(np.float32), matrices)[0]
    for axis, weights in enumerate(matrices):
        np.moveaxis(voxels, axis, 0)[~weights.any(axis=1)] = fill_value
    return voxels


def resample_labels(volume: Volume, grid: Grid) -> Array:
    """Return the nearest value of `volume` at each voxel of `grid`, and 0 outside its field of view."""
    offset = _find_lattice_offset(volume.grid, grid)
    if offset is None:
        return _resample_nearest(volume.voxels, np.linalg.solve(volume.grid.affine, grid.affine), grid.shape)
    voxels = np.zeros(grid.shape, volume.voxels.dtype)
    start = np.maximum(offset, 0)
    shape = tuple((np.minimum(offset + volume.grid.shape, grid.shape) - start).clip(min=0))
    voxels[make_bounding_box(tuple(start), shape)] = volume.voxels[make_bounding_box(tuple(start - offset), shape)]
    return voxels


def resample_mask(mask: Volume, grid: Grid) -> CroppedMask:
    """Resample the non-zero voxels of `mask` onto the part of `grid` that contains them."""
    box = compute_bounding_box(mask.voxels)
    cropped = Volume(mask.voxels[box] != 0, _crop_grid(mask.grid, box), "")
    if not cropped.voxels.size:
        return CroppedMask(cropped.voxels, box, 0.0)
    start, stop = _find_enclosing_indices(cropped.grid, grid)
    outside_fraction = 0.0
    if (start < 0).any() or (stop > grid.shape).any():
        indices = np.flatnonzero(cropped.voxels)
        sample = np.unravel_index(indices[:: 1 + len(indices) // 100_000], cropped.voxels.shape)
        outside_fraction = 1 - _compute_inside_fraction(np.transpose(sample), cropped.grid, grid)
    start, stop = start.clip(0, grid.shape), stop.clip(0, grid.shape)
    target_box = make_bounding_box(tuple(start.tolist()), tuple((stop - start).tolist()))
    return CroppedMask(resample_labels(cropped, _crop_grid(grid, target_box)), target_box, outside_fraction)


def enclose_grids(grids: Sequence[Grid]) -> Grid:
    """Return the first of `grids`, extended along its own axes until it contains the others."""
    bounds = np.concatenate([_find_enclosing_indices(grid, grids[0]) for grid in grids])
    return _crop_grid(
        grids[0], tuple(map(slice, bounds.min(axis=0).tolist(), bounds.max(axis=0).tolist(), strict=True))
    )


def _find_enclosing_indices(grid: Grid, reference: Grid) -> Array:
    """Return the (2, 3) start and stop indices of the field of view of `grid`, on the lattice of `reference`."""
    corners = apply_affine(np.linalg.inv(reference.affine), _get_corners(grid))
    return np.array([np.ceil(corners.min(axis=0)), np.floor(corners.max(axis=0)) + 1], int)


def _resample_nearest(voxels: Array, matrix: Array, shape: tuple[int, ...]) -> Array:
    return np.asarray(ndimage.affine_transform(voxels, matrix, output_shape=shape, order=0, mode="grid-constant"))


def _crop_grid(grid: Grid, box: BoundingBox) -> Grid:
    shape = tuple(extent.stop - extent.start for extent in box)
    return Grid(shape, grid.affine @ from_matvec(np.eye(3), get_origin(box)))


def _find_lattice_offset(grid: Grid, reference: Grid) -> Array | None:
    """Return the index in `reference` of the first voxel of `grid`, if all its voxels coincide with that lattice."""
    corners = np.indices((2, 2, 2)).reshape(3, -1).T * grid.shape
    offsets = apply_affine(np.linalg.solve(reference.affine, grid.affine), corners) - corners
    offset: Array = np.rint(offsets[0]).astype(int)
    return offset if abs(offsets - offset).max() <= _MAX_LATTICE_ERROR_VOXELS else None


def _get_corners(grid: Grid) -> Array:
    """Return the (8, 3) corners of the field of view of `grid`, in mm."""
    return np.asarray(apply_affine(grid.affine, np.indices((2, 2, 2)).reshape(3, -1).T * grid.shape - 0.5))


def _compute_overlap(grid: Grid, other: Grid) -> float:
    """Return the fraction of the field of view of `grid` that is inside that of `other`."""
    count = _OVERLAP_SAMPLES_PER_AXIS
    indices = (np.indices((count,) * 3).reshape(3, -1).T + 0.5) / count * grid.shape - 0.5
    return _compute_inside_fraction(indices, grid, other)


def _compute_inside_fraction(indices: Array, grid: Grid, other: Grid) -> float:
    """Return the fraction of the (N, 3) voxel `indices` of `grid` that are inside the field of view of `other`."""
    positions = apply_affine(np.linalg.solve(other.affine, grid.affine), indices) + 0.5
    return float(((positions >= 0) & (positions <= other.shape)).all(axis=1).mean())
