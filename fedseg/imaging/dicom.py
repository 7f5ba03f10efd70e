"""Index DICOM files by series, and read a series as a volume.

Positions come from ImagePositionPatient alone. The error messages contain no path and no identifying tag.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom
from nibabel.affines import from_matvec
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut, get_decoder, iter_pixels

from fedseg.errors import FedsegError
from fedseg.imaging.geometry import LPS_TO_RAS, Array, DicomSource
from fedseg.imaging.nifti import Volume, build_grid, build_volume
from fedseg.support.logging import format_truncated_list, log

# pydicom's warnings about malformed values would print those values.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE

SEGMENTATION_MODALITIES = ("SEG", "RTSTRUCT")
MAX_POSITION_ERROR = 0.1
"""As a fraction of the slice spacing. Some scanners round positions to 0.1 mm."""
SAME_PLANE_MM = 0.02
_MAX_AXIS_ERROR = 1e-3
_LOCALIZER = re.compile(r"locali[sz]er|scout|surview|survey|topogram", re.IGNORECASE)
_INDEX_TAGS = (
    *("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID", "PatientID", "Modality"),
    *("SeriesNumber", "SeriesDescription", "ImageType", "ContrastBolusAgent", "ContentDescription"),
    *("NumberOfFrames", "SamplesPerPixel", "ImageOrientationPatient", "SharedFunctionalGroupsSequence"),
    *("ReferencedSeriesSequence", "ReferencedFrameOfReferenceSequence"),
    *("StudiesContainingOtherReferencedInstancesSequence", "InstanceNumber", "ImagePositionPatient"),
)


@dataclass(eq=False, repr=False)
class Series:
    """An image series, or one SEG or RTSTRUCT instance."""

    uid: str
    """Its SeriesInstanceUID or, if an anonymizer erased that, the digest of its first file."""
    header: Dataset
    """The tags of its first file that are needed to assign it to a case."""
    files: dict[str, Path] = field(default_factory=dict)
    """By instance, so that a copy of a file is ignored."""

    def __str__(self) -> str:
        return f"{self.get_text('Modality')} series {self.get_text('SeriesNumber')}".strip()

    def get_text(self, keyword: str) -> str:
        """Return the tag `keyword`, or "" if it is missing."""
        return str(self.header.get(keyword) or "").strip()

    @property
    def is_segmentation(self) -> bool:
        return self.get_text("Modality") in SEGMENTATION_MODALITIES

    @property
    def is_volume(self) -> bool:
        """False for a segmentation, a localizer, a dose, a screenshot, a report or a single slice."""
        header = self.header
        has_geometry = "ImageOrientationPatient" in header or "SharedFunctionalGroupsSequence" in header
        has_slices = len(self.files) > 1 or int(header.get("NumberOfFrames") or 1) > 1
        is_scan = not self.is_segmentation and not self.get_text("Modality").startswith("RT")
        is_localizer = _LOCALIZER.search(self.get_text("SeriesDescription"))
        return has_geometry and has_slices and is_scan and not is_localizer and header.get("SamplesPerPixel", 1) == 1


def index_series(paths: Iterable[Path]) -> list[Series]:
    """Group the DICOM files at `paths` by series, reading only their headers."""
    series: dict[str, Series] = {}
    keys_by_directory = defaultdict(set)
    unreadable = []
    for path in paths:
        try:
            with translate_errors("a file"):
                header = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=list(_INDEX_TAGS))
                key, instance_key = _get_keys(header, path)
                is_localizer = "LOCALIZER" in (header.get("ImageType") or ())
        except FedsegError:
            unreadable.append(path)
            continue
        if not is_localizer:  # a reformatted series may contain its own
            if key not in series:
                uid = header.get("SeriesInstanceUID") or hashlib.sha256(path.read_bytes()).hexdigest()
                series[key] = Series(str(uid), header)
            series[key].files.setdefault(instance_key, path)
            keys_by_directory[path.parent].add(key)
    skipped_count = 0
    for path in unreadable:
        # It may be the first or last slice, whose absence leaves no gap. Reading the series then reports it.
        volumes = [series[key] for key in keys_by_directory[path.parent] if series[key].is_volume]
        if len(volumes) == 1:
            volumes[0].files[str(path)] = path
        skipped_count += len(volumes) != 1
    if skipped_count:
        log.warning("%d DICOM file(s) are unreadable, and are skipped. Export them again.", skipped_count)
    return list(series.values())


def _get_keys(header: Dataset, path: Path) -> tuple[str, str]:
    """Return the keys of a file's series and instance. Some anonymizers erase the UIDs, or make them constant."""
    study = header.get("PatientID"), header.get("StudyInstanceUID")
    position = header.get("InstanceNumber"), header.get("ImagePositionPatient")
    instance_key = f"{study} {header.get('SOPInstanceUID') or path} {position}"
    if header.Modality in SEGMENTATION_MODALITIES:
        return instance_key, instance_key
    fallback = f"{path.parent} {header.Modality} {header.get('SeriesNumber')} {header.get('SeriesDescription')}"
    return f"{study} {header.get('SeriesInstanceUID') or fallback}", instance_key


def select_only_volume(series: Sequence[Series], name: Path) -> Series:
    """Return the only volume among `series`, or raise an error about `name`, which contains them."""
    volumes = [candidate for candidate in series if candidate.is_volume]
    if not volumes:
        raise FedsegError(f"{name} has no DICOM image series of several slices, other than localizers.")
    if len(volumes) > 1:
        names = format_truncated_list(list(map(str, volumes)))
        raise FedsegError(f"{name} has several DICOM series: {names}. Specify one file of the series to use.")
    return volumes[0]


def list_referenced_series(dataset: Dataset) -> list[str]:
    """Return the UIDs of the series on which the SEG or RTSTRUCT `dataset` was drawn."""
    studies = [dataset, *dataset.get("StudiesContainingOtherReferencedInstancesSequence", ())]
    for frame in dataset.get("ReferencedFrameOfReferenceSequence", ()):
        studies += frame.get("RTReferencedStudySequence", ())
    keywords = ("ReferencedSeriesSequence", "RTReferencedSeriesSequence")
    items = [item for study in studies for keyword in keywords for item in study.get(keyword, ())]
    return [str(item.SeriesInstanceUID) for item in items if item.get("SeriesInstanceUID")]


def get_frame_of_reference(dataset: Dataset) -> str:
    """Return the FrameOfReferenceUID of `dataset`, which an RTSTRUCT has in a sequence, or "" if there is none."""
    items = [*dataset.get("ReferencedFrameOfReferenceSequence", ()), dataset]
    return next((str(item.FrameOfReferenceUID) for item in items if item.get("FrameOfReferenceUID")), "")


@contextmanager
def translate_errors(name: object) -> Iterator[None]:
    """Raise FedsegError about `name` for a malformed file, without pydicom's message, which may quote a tag."""
    try:
        yield
    except FedsegError, MemoryError:
        raise
    except Exception as error:  # pydicom parses lazily, and raises many unrelated types
        reason = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
        if isinstance(error, AttributeError) and (tag := re.search(r"no attribute '([A-Z]\w+)'", str(error))):
            reason = f"no {tag[1]}"
        raise FedsegError(f"{name} is unreadable, truncated or corrupt ({reason}). Export it again.") from None


class Frame(NamedTuple):
    """The geometry of one slice, in LPS mm."""

    position: Array
    axes: Array
    """(2, 3): the displacements to the next column and to the next row."""


def get_functional_group(dataset: Dataset, frame_index: int, keyword: str) -> Dataset:
    """Return the per-frame or shared functional group `keyword`. A classic file has its tags in `dataset` itself."""
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence")
    groups = [*([per_frame[frame_index]] if per_frame else []), *dataset.get("SharedFunctionalGroupsSequence", ())]
    return next((group[keyword][0] for group in groups if group.get(keyword)), dataset)


def list_frames(dataset: Dataset) -> list[Frame]:
    """Return the geometry of each frame of `dataset`."""
    frames = []
    for index in range(int(dataset.get("NumberOfFrames") or 1)):
        position = get_functional_group(dataset, index, "PlanePositionSequence").ImagePositionPatient
        orientation = get_functional_group(dataset, index, "PlaneOrientationSequence").ImageOrientationPatient
        row_spacing, column_spacing = get_functional_group(dataset, index, "PixelMeasuresSequence").PixelSpacing
        axes = np.array(orientation, float).reshape(2, 3) * [[float(column_spacing)], [float(row_spacing)]]
        frames.append(Frame(np.array(position, float), axes))
    return frames


def compute_normal(frames: Sequence[Frame], name: object) -> Array:
    """Return the unit normal of `frames`. Raise an error about `name` unless they have the same axes."""
    axes = frames[0].axes
    if abs(np.array([frame.axes for frame in frames]) - axes).max() > _MAX_AXIS_ERROR * abs(axes).max():
        raise FedsegError(f"{name} has slices of different orientations or pixel spacings. Export one volume.")
    normal = np.cross(*axes)
    return np.asarray(normal / np.linalg.norm(normal))


def build_affine(first: Frame, slice_step: Array) -> Array:
    """Return the affine from (column, row, slice) to RAS. With a gantry tilt, `slice_step` shears it."""
    return np.asarray(LPS_TO_RAS @ from_matvec(np.column_stack([*first.axes, slice_step]), first.position))


def decode_frames(dataset: Dataset, name: object) -> Iterator[Array]:
    """Return an iterator over the stored (rows, columns) pixels of each frame of `dataset`."""
    # Only a file without a preamble lacks the transfer syntax, and DICOM's default applies to it.
    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian).value
    if dataset.BitsAllocated == 1 and not syntax.is_compressed:
        # `iter_pixels` fails unless each frame starts at a whole byte.
        content, size = np.frombuffer(dataset.PixelData, np.uint8), dataset.Rows * dataset.Columns
        for start in range(0, size * int(dataset.get("NumberOfFrames") or 1), size):
            bits = np.unpackbits(content[start // 8 : (start + size + 7) // 8], bitorder="little")
            yield bits[start % 8 :][:size].reshape(dataset.Rows, dataset.Columns)
        return
    try:
        if get_decoder(syntax).is_available:
            yield from iter_pixels(dataset)
            return
    except RuntimeError:  # includes NotImplementedError, for a syntax without a decoder
        if not syntax.is_transfer_syntax or not syntax.is_compressed:
            raise
    raise FedsegError(
        f"{name} is compressed as {syntax.name}, and no installed decoder can read it. Run `pip install pylibjpeg "
        "pylibjpeg-libjpeg pylibjpeg-openjpeg`, or export it uncompressed. If they are installed, it is corrupt."
    )


def read_series(paths: Sequence[Path], name: Path) -> Volume:
    """Read the files of one series as a volume in the units of its modality. `name` is for error messages."""
    with translate_errors(name):
        # The pixels are read only once the geometry is valid, and one file at a time.
        datasets = {path: pydicom.dcmread(path, force=True, defer_size=4096) for path in paths}
        first = datasets[paths[0]]
        if "MOSAIC" in (first.get("ImageType") or ()):
            raise FedsegError(f"{name} is a Siemens mosaic. Convert it to NIfTI with dcm2niix.")
        if len({(dataset.Rows, dataset.Columns) for dataset in datasets.values()}) > 1:
            raise FedsegError(f"{name} has slices of different sizes. Export one volume.")
        frames = {(path, index): frame for path in paths for index, frame in enumerate(list_frames(datasets[path]))}
        normal = compute_normal(list(frames.values()), name)
        slices = sorted(frames, key=lambda key: frames[key].position @ normal)
        step = _compute_slice_step(np.array([frames[key].position for key in slices]), normal, name)
        grid = build_grid((first.Columns, first.Rows, len(slices)), build_affine(frames[slices[0]], step), name)
        source = DicomSource(tuple(slices), str(first.get("SeriesInstanceUID") or ""), get_frame_of_reference(first))

        slice_indices = {key: index for index, key in enumerate(slices)}
        voxels: Array = np.zeros(grid.file_shape[::-1], np.int16)
        for path in paths:
            dataset = datasets.pop(path)
            for index, stored in enumerate(decode_frames(dataset, name)):
                transformation = get_functional_group(dataset, index, "PixelValueTransformationSequence")
                pixels = apply_modality_lut(stored, transformation)
                if voxels.dtype == np.int16 and not np.array_equal(pixels, pixels.clip(-(2**15), 2**15 - 1).round()):
                    voxels = voxels.astype(np.float32)
                voxels[slice_indices[path, index]] = pixels
    return build_volume(voxels.T, replace(grid, dicom=source), name)


def _compute_slice_step(positions: Array, normal: Array, name: Path) -> Array:
    """Return the displacement between the sorted (N, 3) slice `positions`. Raise an error unless it is constant."""
    gaps = np.diff(positions @ normal)
    plane_count = 1 + np.count_nonzero(gaps > SAME_PLANE_MM)
    if plane_count < len(positions):
        raise FedsegError(
            f"{name} has several volumes in one series: {len(positions)} slices at {plane_count} position(s), as for "
            "several b-values, echoes or time points. Export one volume as its own series."
        )
    if plane_count == 1:
        raise FedsegError(f"{name} has only one slice. Export the whole series.")
    step: Array = (positions[-1] - positions[0]) / len(gaps)
    errors = np.linalg.norm(positions - positions[0] - np.arange(len(positions))[:, None] * step, axis=1)
    if errors.max() <= MAX_POSITION_ERROR * gaps.min():
        return step
    multiples = gaps / gaps.min()
    missing_count = int(np.rint(multiples).sum()) - len(gaps)
    if missing_count and abs(multiples - np.rint(multiples)).max() <= 2 * MAX_POSITION_ERROR:
        raise FedsegError(
            f"{name} has {missing_count} missing slice(s): its spacing is {gaps.min():.3g} mm, but there is a gap of "
            f"{gaps.max():.3g} mm after slice {gaps.argmax() + 1} of {len(positions)}. Export the whole series."
        )
    raise FedsegError(
        f"{name} has an uneven slice spacing ({gaps.min():.3g} to {gaps.max():.3g} mm), with slices up to "
        f"{errors.max():.3g} mm from a regular grid. Resample it, for example with dcm2niix, which writes _Eq_1.nii."
    )
