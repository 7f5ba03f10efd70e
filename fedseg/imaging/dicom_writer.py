"""Write a binary DICOM-SEG that refers to the series on whose grid it was predicted.

highdicom builds the header, but not the frames: it would hold three copies of their pixels, and would write every
frame of every segment for an empty mask. With 117 segments and 600 slices, one copy has up to 2.3 GB.
"""

import itertools
import struct
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import highdicom as hd
import numpy as np
import pydicom
from pydicom.sr.coding import Code

from fedseg.errors import FedsegError
from fedseg.imaging.dicom import get_functional_group, index_series, translate_errors
from fedseg.imaging.geometry import LPS_TO_RAS, Array
from fedseg.imaging.writers import Mask, SegmentInfo
from fedseg.version import VERSION

_MAX_TEXT_LENGTH = 64  # of the value representation LO
_MAX_PIXEL_DATA_BYTES = 2**32 - 2
_PIXEL_DATA_TAG = (0x7FE0, 0x0010)
_REQUIRED_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "FrameOfReferenceUID")
_SERIES_NUMBER = 900  # viewers list it after the acquired series
# A task names its labels but has no codes for them, so all segments get the generic code.
_TISSUE = Code("85756007", "SCT", "Tissue")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_SEGMENTATION = hd.sr.CodedConcept("113076", "DCM", "Segmentation")
_SOURCE_IMAGE = hd.sr.CodedConcept("121322", "DCM", "Source image for image processing operation")


def validate_segment_names(names: Sequence[str]) -> None:
    """Raise FedsegError if DICOM cannot store one of `names`, which could then not be matched to its label again."""
    for name in names:
        if len(name) > _MAX_TEXT_LENGTH or "\\" in name or not name.isprintable():
            raise FedsegError(
                f"A DICOM-SEG cannot store the label name '{name}': the limit is {_MAX_TEXT_LENGTH} printable "
                "characters without a backslash. Use --format nrrd."
            )


def has_required_uids(path: Path) -> bool:
    """Return whether a SEG can refer to the DICOM file `path`. Some anonymizers empty the UIDs."""
    return all(series.get_text(keyword) for series in index_series([path]) for keyword in _REQUIRED_UIDS)


def write_dicom_seg(path: Path, mask: Mask) -> None:
    """Write `mask`, whose grid must be that of a DICOM series. Its segments are numbered from 1, as BINARY requires."""
    assert mask.grid.dicom, "mask.grid must have been read from a DICOM series"
    slices = mask.grid.dicom.slices
    planes = mask.grid.to_file_order(mask.voxels).T
    frames = _list_frames(planes, mask.segments)
    byte_count = 2 * -(-len(frames) * planes[0].size // 16)  # a value's length must be even
    if byte_count > _MAX_PIXEL_DATA_BYTES:
        raise FedsegError(f"The mask needs {byte_count / 2**30:.1f} GiB as DICOM-SEG, over its 4. Use --format nrrd.")

    with translate_errors("The series that the DICOM-SEG must refer to"):
        sources = {file: pydicom.dcmread(file, stop_before_pixels=True, force=True) for file in dict(slices)}
        dataset = _build_header(list(sources.values()), mask)
    slice_groups = {
        index: _build_slice_groups(sources[slices[index][0]], slices[index][1])
        for index in sorted({index for _, index in frames})
    }
    position_numbers = {index: number for number, index in enumerate(slice_groups, start=1)}
    dataset.NumberOfFrames = len(frames)
    dataset.PerFrameFunctionalGroupsSequence = [
        _build_item(
            FrameContentSequence=[_build_item(DimensionIndexValues=[number, position_numbers[index]])],
            SegmentIdentificationSequence=[_build_item(ReferencedSegmentNumber=number)],
            **slice_groups[index],
        )
        for number, index in frames
    ]
    with path.open("wb") as stream:
        dataset.save_as(stream)
        stream.write(struct.pack("<2H2s2xI", *_PIXEL_DATA_TAG, b"OB", byte_count))
        _write_pixels(stream, planes, mask.segments, frames)


def _list_frames(planes: Array, segments: Sequence[SegmentInfo]) -> list[tuple[int, int]]:
    """Return the sorted (segment number, slice index) of the non-empty frames, or one frame if all are empty."""
    numbers = {segment.value: number for number, segment in enumerate(segments, start=1)}
    frames = [
        (numbers[value], index)
        for index, plane in enumerate(planes)
        for value in np.flatnonzero(np.bincount(plane.ravel())).tolist()
        if value
    ]
    return sorted(frames) or [(1, 0)]


def _write_pixels(
    stream: BinaryIO, planes: Array, segments: Sequence[SegmentInfo], frames: list[tuple[int, int]]
) -> None:
    """Write `frames` with one bit per pixel, padded to an even length."""
    # Frames are not padded, so only a multiple of 8 frames is sure to end on a byte boundary.
    for batch in itertools.batched(frames, 8, strict=False):
        pixels = np.stack([planes[index] == segments[number - 1].value for number, index in batch])
        stream.write(np.packbits(pixels, bitorder="little").tobytes())
    stream.write(b"\0" * (stream.tell() % 2))


def _build_header(sources: list[pydicom.Dataset], mask: Mask) -> pydicom.Dataset:
    """Return a SEG without frames that has the patient, study and instances of `sources`, and the grid of `mask`."""
    axes = (LPS_TO_RAS @ mask.grid.file_affine)[:3, :3]
    column_spacing, row_spacing, _ = np.linalg.norm(axes, axis=0).tolist()
    slice_spacing = abs(np.linalg.det(axes)) / (column_spacing * row_spacing)  # perpendicular, if the gantry is tilted
    measures = hd.PixelMeasuresSequence([row_spacing, column_spacing], slice_spacing, slice_spacing)
    orientation = hd.PlaneOrientationSequence("PATIENT", [*axes[:, 0] / column_spacing, *axes[:, 1] / row_spacing])
    # highdicom requires these, but a file may have no thickness, or may have its geometry per frame.
    sources[0].SliceThickness = measures[0].SliceThickness
    if "SharedFunctionalGroupsSequence" in sources[0]:
        shared_groups = _build_item(PixelMeasuresSequence=measures, PlaneOrientationSequence=orientation)
        sources[0].SharedFunctionalGroupsSequence = [shared_groups]
    sources[0].decode()  # its text is copied into a file that has another character set
    dataset = hd.seg.Segmentation(
        source_images=sources,
        pixel_array=np.ones((1, *mask.grid.file_shape[1::-1]), np.uint8),
        segmentation_type="BINARY",
        segment_descriptions=[_describe_segment(number, segment) for number, segment in enumerate(mask.segments, 1)],
        series_instance_uid=hd.UID(),
        series_number=_SERIES_NUMBER,
        series_description="fedseg prediction",
        sop_instance_uid=hd.UID(),
        instance_number=1,
        manufacturer="fedseg",
        manufacturer_model_name="fedseg",
        software_versions=VERSION,
        device_serial_number="0",
        content_label="PREDICTION",
        content_description=_truncate_description(mask.description),
        specific_character_set="ISO_IR 192",
        pixel_measures=measures,
        plane_orientation=orientation,
        plane_positions=[hd.PlanePositionSequence("PATIENT", [0, 0, 0])],
    )
    del dataset.PixelData
    # A single segment is identified there, but a functional group must not be both shared and per frame.
    dataset.SharedFunctionalGroupsSequence[0].pop("SegmentIdentificationSequence", None)
    return dataset


def _truncate_description(description: str) -> str:
    """Drop tokens from the end of `description` until DICOM can store it, but keep the last, which is its checksum."""
    *tokens, checksum = description.split()
    return f"{textwrap.shorten(' '.join(tokens), _MAX_TEXT_LENGTH - len(checksum) - 1, placeholder='')} {checksum}"


def _describe_segment(number: int, segment: SegmentInfo) -> hd.seg.SegmentDescription:
    return hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=segment.name,
        segmented_property_category=_TISSUE,
        segmented_property_type=_TISSUE,
        algorithm_type="AUTOMATIC",
        algorithm_identification=hd.AlgorithmIdentificationSequence("fedseg", _ARTIFICIAL_INTELLIGENCE, VERSION),
        display_color=hd.color.CIELabColor.from_rgb(*segment.color),
    )


def _build_slice_groups(source: pydicom.Dataset, frame_index: int) -> dict[str, list[pydicom.Dataset]]:
    """Return, by keyword, the functional groups with the position of a frame of `source` and the reference to it."""
    reference = _build_item(
        ReferencedSOPClassUID=source.SOPClassUID,
        ReferencedSOPInstanceUID=source.SOPInstanceUID,
        SpatialLocationsPreserved="YES",
        PurposeOfReferenceCodeSequence=[_SOURCE_IMAGE],
    )
    if "NumberOfFrames" in source:
        reference.ReferencedFrameNumber = frame_index + 1
    position = get_functional_group(source, frame_index, "PlanePositionSequence")
    derivation = _build_item(SourceImageSequence=[reference], DerivationCodeSequence=[_SEGMENTATION])
    return {
        "DerivationImageSequence": [derivation],
        "PlanePositionSequence": [_build_item(ImagePositionPatient=position.ImagePositionPatient)],
    }


def _build_item(**values: Any) -> pydicom.Dataset:
    """Return a sequence item with `values` by DICOM keyword."""
    item = pydicom.Dataset()
    item.update(values)
    return item
