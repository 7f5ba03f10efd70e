"""Read the segments of a DICOM-SEG, and rasterize the contours of an RTSTRUCT."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydicom
from nibabel.affines import apply_affine, from_matvec
from pydicom import Dataset

from fedseg.errors import FedsegError
from fedseg.imaging import dicom
from fedseg.imaging.alignment import Segment, Segmentation, enclose_grids, get_segment_key
from fedseg.imaging.geometry import LPS_TO_RAS, Array, Grid
from fedseg.imaging.nifti import Volume, build_grid, build_volume

_CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
# In slices: how far a contour may extend across slices, or be from the slice that it was drawn on.
_MAX_CONTOUR_ERROR = 0.25
_SAME_CONTOUR_PLANE_MM = 0.1


def read_segmentations(paths: Sequence[Path], name: Path, scan_grids: Sequence[Grid]) -> Segmentation:
    """Merge the SEG and RTSTRUCT files among `paths`, for the scans on `scan_grids`. `name` is for error messages."""
    files = [path for series in dicom.index_series(paths) if series.is_segmentation for path in series.files.values()]
    if not files:
        raise FedsegError(f"{name} is not a readable DICOM-SEG or RTSTRUCT.")
    parts = [_read_file(path, name, scan_grids) for path in files]
    file_counts = Counter(key for part in parts for key in {get_segment_key(segment.name) for segment in part.segments})

    def reject_duplicate(segment_name: str) -> Volume:
        raise FedsegError(
            f"{name} consists of several segmentations that each have the segment {segment_name}. Keep one, or list "
            "the one to use in a CSV manifest."
        )

    segments = [
        Segment(segment.name, functools.partial(reject_duplicate, segment.name))
        if file_counts[get_segment_key(segment.name)] > 1
        else segment
        for part in parts
        for segment in part.segments
    ]
    grids = [part.grid for part in parts if part.grid]
    return Segmentation(segments, enclose_grids(grids) if grids else None, parts[0].description)


def _read_file(path: Path, name: Path, scan_grids: Sequence[Grid]) -> Segmentation:
    with dicom.translate_errors(name):
        dataset = pydicom.dcmread(path, force=True)
        referenced_uids = dicom.list_referenced_series(dataset)
        source = next((grid for grid in scan_grids if grid.dicom and grid.dicom.series_uid in referenced_uids), None)
        frames = {grid.dicom.frame_of_reference_uid for grid in scan_grids if grid.dicom} - {""}
        if not source and frames and dicom.get_frame_of_reference(dataset) not in frames:
            raise FedsegError(
                f"{name} was drawn on another series, in another DICOM frame of reference. Use the series that it "
                "refers to."
            )
        if dataset.Modality == "RTSTRUCT":
            return _read_structure_set(dataset, name, source or next(iter(scan_grids), None), source is not None)
        return _read_seg(dataset, name, source)


def _read_seg(dataset: Dataset, name: Path, source: Grid | None) -> Segmentation:
    """Read a binary, fractional or label map SEG. `source` is the grid of the series that it refers to, if known."""
    frames = dicom.list_frames(dataset)
    normal = dicom.compute_normal(frames, name)
    distances = np.array([frame.position @ normal for frame in frames])
    measures = dicom.get_functional_group(dataset, 0, "PixelMeasuresSequence")
    # Empty frames are omitted, so the positions alone do not give the slice spacing.
    declared, thickness = (abs(float(measures.get(key) or 0)) for key in ("SpacingBetweenSlices", "SliceThickness"))
    spacings = [declared, *_list_spacings(distances, dicom.SAME_PLANE_MM, thickness)]
    if source and source.file_shape[:2] == (dataset.Columns, dataset.Rows):
        spacings.insert(0, abs((LPS_TO_RAS @ source.file_affine)[:3, 2] @ normal))
    indices, spacing = _assign_slices(distances, spacings, name)
    first, last = frames[distances.argmin()], frames[distances.argmax()]
    step = (last.position - first.position) / indices.max() if indices.max() else spacing * normal
    affine = dicom.build_affine(first, step)
    positions = np.array([frame.position for frame in frames])
    if abs(positions - first.position - indices[:, None] * step).max() > dicom.MAX_POSITION_ERROR * spacing:
        raise FedsegError(f"{name} has frames that are not on one grid. Export it again on the grid of its series.")
    grid = build_grid((dataset.Columns, dataset.Rows, indices.max() + 1), affine, name)

    read_frames = functools.cache(lambda: _read_packed_frames(dataset, name))

    def load_mask(number: int) -> Volume:
        voxels = np.zeros(grid.file_shape[::-1], np.uint8)
        for frame_index, packed in read_frames()[number]:
            voxels[indices[frame_index]] |= np.unpackbits(packed, axis=1, count=grid.file_shape[0])
        return build_volume(voxels.T, grid, name)

    background = dataset.get("PixelPaddingValue", 0) if dataset.SegmentationType == "LABELMAP" else None
    segments = [
        Segment(str(item.SegmentLabel), functools.partial(load_mask, int(item.SegmentNumber)))
        for item in dataset.SegmentSequence
        if item.SegmentNumber != background and str(item.SegmentLabel).lower() != "background"
    ]
    return Segmentation(segments, grid, str(dataset.get("ContentDescription") or ""))


def _read_packed_frames(dataset: Dataset, name: Path) -> dict[int, list[tuple[int, Array]]]:
    """Return (frame index, mask) pairs by segment number, at one bit per pixel. A fraction is thresholded at 0.5."""
    packed_frames = defaultdict(list)
    with dicom.translate_errors(name):
        threshold = float(dataset.MaximumFractionalValue) / 2 if dataset.SegmentationType == "FRACTIONAL" else 0
        for index, pixels in enumerate(dicom.decode_frames(dataset, name)):
            if dataset.SegmentationType == "LABELMAP":
                masks = {int(number): pixels == number for number in np.unique(pixels)}
            else:
                identification = dicom.get_functional_group(dataset, index, "SegmentIdentificationSequence")
                masks = {int(identification.ReferencedSegmentNumber): pixels > threshold}
            for number, mask in masks.items():
                packed_frames[number].append((index, np.packbits(mask, axis=1)))
    return packed_frames


def _list_spacings(distances: Array, tolerance: float, default: float) -> list[float]:
    """Return the possible slice spacings of planes at `distances`, most probable first.

    The smallest gap above `tolerance` ranks before `default` only if it repeats. One gap may separate two lesions.
    """
    gaps = np.diff(np.sort(distances))
    gaps = gaps[gaps > tolerance]
    min_gap = float(min(gaps, default=0))
    is_repeated = np.count_nonzero(gaps < (1 + dicom.MAX_POSITION_ERROR) * min_gap) > 1
    return [min_gap, default] if is_repeated else [default, min_gap]


def _assign_slices(distances: Array, spacings: Sequence[float], name: Path) -> tuple[Array, float]:
    """Return the slice index of each of `distances`, and the first of `spacings` that fits them, ignoring 0."""
    order = np.argsort(distances)
    for spacing in filter(None, spacings):
        steps = np.diff(distances[order], prepend=distances.min()) / spacing
        if abs(steps - np.rint(steps)).max() <= dicom.MAX_POSITION_ERROR:
            indices = np.empty(len(distances), int)
            indices[order] = np.rint(steps).cumsum()
            return indices, float(np.ptp(distances) / indices.max()) if indices.max() else spacing
    raise FedsegError(f"{name} has an uneven or unknown slice spacing. Export it on a regularly spaced series.")


def _read_structure_set(dataset: Dataset, name: Path, grid: Grid | None, is_source: bool) -> Segmentation:
    """Read the closed contours of an RTSTRUCT for `grid`, which `is_source` if they were drawn on its series."""
    contours = defaultdict(list)
    point_numbers = set()
    for roi in dataset.get("ROIContourSequence", ()):
        for contour in roi.get("ContourSequence", ()):
            if contour.ContourGeometricType in _CLOSED_CONTOUR_TYPES:
                contours[int(roi.ReferencedROINumber)].append(contour)
            else:
                point_numbers.add(int(roi.ReferencedROINumber))

    def load_mask(number: int) -> Volume:
        if grid is None:
            raise FedsegError(f"{name} contains contours, which need the series that they were drawn on. Add it.")
        with dicom.translate_errors(name):
            # A repeated contour would cancel itself.
            coordinates = dict.fromkeys(tuple(map(float, contour.ContourData)) for contour in contours[number])
            polygons = [apply_affine(LPS_TO_RAS, np.reshape(values, (-1, 3))) for values in coordinates]
        if not polygons:
            return Volume(np.zeros(grid.shape, bool), grid, "")
        return _rasterize_contours(polygons, grid, is_source, name)

    segments = [
        Segment(str(roi.ROIName), functools.partial(load_mask, int(roi.ROINumber)))
        for roi in dataset.StructureSetROISequence
        if int(roi.ROINumber) in contours or int(roi.ROINumber) not in point_numbers
    ]
    return Segmentation(segments, None)


def _rasterize_contours(polygons: list[Array], grid: Grid, is_source: bool, name: Path) -> Volume:
    """Return the mask of the (N, 3) RAS `polygons`, on the lattice of `grid` if they are on its slices."""
    affine = _find_contour_axes(polygons, grid, name)
    polygons = [apply_affine(np.linalg.inv(affine), polygon) for polygon in polygons]
    planes = np.array([polygon[:, 2].mean() for polygon in polygons])
    spacings = _list_spacings(planes, float(_SAME_CONTOUR_PLANE_MM / np.linalg.norm(affine[:3, 2])), 1.0)
    if is_source and abs(planes - np.rint(planes)).max() <= _MAX_CONTOUR_ERROR:
        planes, spacings = np.rint(planes), [1.0]
    indices, spacing = _assign_slices(planes, spacings, name)

    points = np.concatenate(polygons)[:, :2]
    start = np.floor(points.min(axis=0))
    width, height = (np.ceil(points.max(axis=0)) - start + 1).astype(int)
    mask_affine = affine @ from_matvec(np.diag([1, 1, spacing]), [*start, planes.min()])
    mask_grid = build_grid((width, height, indices.max() + 1), mask_affine, name)
    voxels = np.zeros(mask_grid.file_shape[::-1], bool)
    for index, polygon in zip(indices, polygons, strict=True):
        voxels[index] ^= _fill_polygon(polygon[:, :2] - start, height, width)  # an inner contour is a hole
    return build_volume(voxels.T, mask_grid, name)


def _find_contour_axes(polygons: list[Array], grid: Grid, name: Path) -> Array:
    """Return an affine whose third axis crosses the planes of `polygons`: that of `grid`, or else an oblique one."""
    candidates = [grid.file_affine[:, [*np.roll([0, 1, 2], shift), 3]] for shift in range(3)]
    largest = max(polygons, key=len)
    directions = np.linalg.svd(largest - largest.mean(axis=0), full_matrices=len(largest) < 3)[2]
    candidates.append(from_matvec(directions.T * min(grid.spacing), largest[0]))
    for affine in candidates:
        slice_axis = np.linalg.inv(affine)[2, :3]
        if max(np.ptp(polygon @ slice_axis) for polygon in polygons) <= _MAX_CONTOUR_ERROR:
            return np.asarray(affine)
    raise FedsegError(f"{name} has contours that are not in parallel planes. Export it as a DICOM-SEG.")


def _fill_polygon(vertices: Array, height: int, width: int) -> Array:
    """Return the (height, width) mask of the pixel centers inside the (N, 2) x, y `vertices`, by the even-odd rule."""
    (x, y), (next_x, next_y) = vertices.T, np.roll(vertices, -1, axis=0).T
    all_rows = np.arange(height)[:, None]
    rows, edges = np.nonzero((y <= all_rows) != (next_y <= all_rows))
    crossings = x[edges] + (rows - y[edges]) * (next_x - x)[edges] / (next_y - y)[edges]
    toggles = np.zeros((height, width + 1), bool)
    np.logical_xor.at(toggles, (rows, np.ceil(crossings).astype(int)), True)
    return np.asarray(np.logical_xor.accumulate(toggles, axis=1)[:, :width])
