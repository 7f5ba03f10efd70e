"""Operations on all labels of a label map at once. They visit runs of equal voxels, whatever the number of labels."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fedseg.imaging.geometry import Array, BoundingBox, compute_bounding_box, get_origin

_VALUE_COUNT = 256
# Bounds the temporary arrays, even if every voxel starts a run.
_SLAB_VOXELS = 2**21


class _Runs(NamedTuple):
    """The runs of equal voxels along the rows of one slab."""

    planes: slice
    starts: Array
    """Indices into the flattened slab."""
    lengths: Array
    values: Array


def list_slabs(shape: tuple[int, ...]) -> list[slice]:
    """Split the first axis of a volume of `shape` into ranges of about _SLAB_VOXELS voxels. An empty one has none."""
    if not math.prod(shape):
        return []
    plane_count = math.ceil(_SLAB_VOXELS / math.prod(shape[1:]))
    return [slice(start, min(start + plane_count, shape[0])) for start in range(0, shape[0], plane_count)]


def convert_values(volume: Array, convert: Callable[[Array], Array]) -> Array:
    """Return the uint8 result of the elementwise function `convert` on the (D, H, W) `volume`. Zero stays zero."""
    converted = np.zeros(volume.shape, np.uint8)
    box = compute_bounding_box(volume)
    for runs in _iter_runs(volume[box]):
        slab = converted[box][runs.planes]
        slab[:] = np.repeat(convert(runs.values), runs.lengths).reshape(slab.shape)
    return converted


def count_labels(label_map: Array) -> Array:
    """Return the number of voxels of each value from 0 to 255 in the (D, H, W) `label_map`."""
    counts = np.zeros(_VALUE_COUNT, np.int64)
    for runs in _iter_runs(label_map):
        np.add.at(counts, runs.values, runs.lengths)
    return counts


def find_label_boxes(label_map: Array) -> dict[int, BoundingBox]:
    """Return the bounding box of each non-zero value in the (D, H, W) `label_map`, far faster than `find_objects`."""
    box = compute_bounding_box(label_map)
    cropped = label_map[box]
    starts = np.full((3, _VALUE_COUNT), max(label_map.shape))
    stops = np.zeros_like(starts)
    for runs in _iter_runs(cropped):
        is_labeled = runs.values != 0
        values = runs.values[is_labeled].astype(np.intp)
        planes, rows, columns = np.unravel_index(runs.starts[is_labeled], cropped.shape)
        planes = planes + runs.planes.start
        extents = ((planes, planes + 1), (rows, rows + 1), (columns, columns + runs.lengths[is_labeled]))
        for axis, (first_indices, stop_indices) in enumerate(extents):
            np.minimum.at(starts[axis], values, first_indices)
            np.maximum.at(stops[axis], values, stop_indices)
    origin = get_origin(box)
    return {
        value: tuple(map(slice, (starts[:, value] + origin).tolist(), (stops[:, value] + origin).tolist(), strict=True))
        for value in np.flatnonzero(stops[0]).tolist()
    }


def _iter_runs(volume: Array) -> Iterator[_Runs]:
    for planes in list_slabs(volume.shape):
        voxels = volume[planes].ravel()
        is_start = np.empty(len(voxels), bool)
        np.not_equal(voxels[1:], voxels[:-1], out=is_start[1:])
        is_start[:: volume.shape[-1]] = True
        starts = np.flatnonzero(is_start)
        yield _Runs(planes, starts, np.diff(starts, append=len(voxels)), voxels[starts])
