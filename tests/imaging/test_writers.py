"""Written segmentations, read back by fedseg and by readers that share no code with it."""

import gzip
import re
import tracemalloc

import highdicom as hd
import numpy as np
import pydicom
import pytest
from nibabel.affines import from_matvec

from fedseg import FedsegError
from fedseg.imaging.dicom_writer import validate_segment_names
from fedseg.imaging.geometry import Grid
from fedseg.imaging.readers import read_description, read_volume
from fedseg.imaging.writers import Mask, SegmentInfo, contains_mask, write_mask
from tests.dicom_files import save_dataset, write_series

SEGMENTS = [SegmentInfo("Ödem", 2, (0, 160, 40)), SegmentInfo("空", 1, (255, 0, 0)), SegmentInfo("a b", 4, (9, 9, 255))]
TILTED = from_matvec(np.array([[-1.0, 0, 0], [0, -1.6, 0], [0, 1.2, 3]]), [10, 20, 30])


def make_mask(grid, values=(0, 2, 4), segments=SEGMENTS):
    voxels = np.random.default_rng(0).choice(np.array(values, np.uint8), grid.shape)
    voxels[1] = 0
    return Mask(voxels, grid, segments, "fedseg prediction")


def assert_seg_matches_sources(path, mask):
    """Check with pydicom alone that each frame has the position and the pixels of the source frame that it cites."""
    seg = pydicom.dcmread(path)
    sources = {file: pydicom.dcmread(file, stop_before_pixels=True) for file, _ in mask.grid.dicom.slices}
    indices = {(sources[file].SOPInstanceUID, frame + 1): n for n, (file, frame) in enumerate(mask.grid.dicom.slices)}
    (series,) = seg.ReferencedSeriesSequence
    assert {item.ReferencedSOPInstanceUID for item in series.ReferencedInstanceSequence} == {uid for uid, _ in indices}
    (shared,) = seg.SharedFunctionalGroupsSequence
    orientation = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    steps = orientation.T * shared.PixelMeasuresSequence[0].PixelSpacing[::-1]
    lps_affine = mask.grid.file_affine[:3] * [[-1], [-1], [1]]
    assert steps == pytest.approx(lps_affine[:, :2], abs=1e-5)
    voxels = np.zeros(mask.grid.file_shape, np.uint8)
    frames = seg.pixel_array.reshape(-1, seg.Rows, seg.Columns)
    for frame, groups in zip(frames, seg.PerFrameFunctionalGroupsSequence, strict=True):
        reference = groups.DerivationImageSequence[0].SourceImageSequence[0]
        index = indices[reference.ReferencedSOPInstanceUID, reference.get("ReferencedFrameNumber", 1)]
        position = groups.PlanePositionSequence[0].ImagePositionPatient
        assert list(position) == pytest.approx(lps_affine @ [0, 0, index, 1], abs=0.01)
        number = groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        voxels[..., index] += frame.T * np.uint8(mask.segments[number - 1].value)
    assert np.array_equal(voxels, mask.grid.to_file_order(mask.voxels))
    assert [item.SegmentLabel for item in seg.SegmentSequence] == [segment.name for segment in mask.segments]
    return seg


@pytest.mark.parametrize(
    ("values", "segments"),
    [((0, 2, 4), SEGMENTS), ((0, 2), SEGMENTS[:1]), ((0,), SEGMENTS)],
    ids=["three-segments", "one-segment", "empty"],
)
def test_seg_of_a_tilted_series_with_odd_frames_reads_back_exactly(tmp_path, values, segments):
    tags = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller^Jörg"}
    tags["ImageOrientationPatient"] = [1, 0, 0, 0, 0.8, 0.6]
    write_series(tmp_path / "ct", np.ones((9, 5, 7)), spacing=(3, 2, 1), origin=(10, 20, 30), **tags)
    mask = make_mask(read_volume(tmp_path / "ct").grid, values, segments)
    write_mask(path := tmp_path / "seg.dcm", mask, "dicom-seg")
    seg = assert_seg_matches_sources(path, mask)
    assert (seg.PatientName, seg.NumberOfFrames) == ("Müller^Jörg", 8 * (len(values) - 1) or 1)
    color = hd.color.CIELabColor.from_dicom_value(seg.SegmentSequence[0].RecommendedDisplayCIELabValue)
    assert color.to_rgb(clip=True) == pytest.approx(segments[0].color, abs=1)
    assert read_description(path) == mask.description
    assert contains_mask(path, mask)


@pytest.mark.parametrize(
    "series",
    [
        "dcm_qa_ct/In/Synthetic/tilt_classic_ffsdescending_20",
        "dcm_qa_ct/In/Synthetic/tilt_enhanced_spacing_m20",
        "prostatex/adc",
    ],
)
def test_seg_of_real_series_reads_back_exactly(real_data, tmp_path, series):
    mask = make_mask(read_volume(real_data / "formats" / "dicom" / series).grid)
    write_mask(path := tmp_path / "seg.dcm", mask, "dicom-seg")
    assert_seg_matches_sources(path, mask)
    assert contains_mask(path, mask)


def test_seg_needs_neither_a_slice_thickness_nor_shared_geometry(real_data, tmp_path):
    path = next((real_data / "formats/dicom/dcm_qa_ct/In/Synthetic/tilt_enhanced_spacing_20").iterdir())
    enhanced = pydicom.dcmread(path)
    for keyword in ("PixelMeasuresSequence", "PlaneOrientationSequence"):
        group = enhanced.SharedFunctionalGroupsSequence[0].pop(keyword)
        for frame_groups in enhanced.PerFrameFunctionalGroupsSequence:
            frame_groups.add(group)
    enhanced.save_as(tmp_path / "enhanced.dcm")
    for classic in write_series(tmp_path / "classic", np.ones((3, 4, 4))):
        del classic.SliceThickness
        save_dataset(tmp_path / "thin" / f"{classic.SOPInstanceUID}.dcm", classic)
    for name in ("enhanced.dcm", "thin"):
        mask = make_mask(read_volume(tmp_path / name).grid)._replace(description=f"fedseg {'no-t1 ' * 12}#abcdef")
        write_mask(tmp_path / "seg", mask, "dicom-seg")
        seg = assert_seg_matches_sources(tmp_path / "seg", mask)
        assert seg.ContentDescription == f"fedseg {'no-t1 ' * 8}#abcdef"


def test_seg_is_written_with_less_memory_than_its_pixel_data(tmp_path):
    write_series(tmp_path / "ct", np.ones((4, 512, 512)))
    segments = [SegmentInfo(f"organ {value}", value, (0, 0, 0)) for value in range(1, 118)]
    mask = make_mask(read_volume(tmp_path / "ct").grid, range(118), segments)
    write_mask(tmp_path / "first.dcm", make_mask(mask.grid, [0]), "dicom-seg")  # highdicom loads its tables once
    tracemalloc.start()
    write_mask(path := tmp_path / "seg.dcm", mask, "dicom-seg")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 3 * 117 * 512**2 / 8 < path.stat().st_size


@pytest.mark.parametrize("name", ["x" * 65, "left\\right", "a\nb"])
def test_name_that_dicom_cannot_store_is_rejected(name):
    with pytest.raises(FedsegError, match="cannot store the label name"):
        validate_segment_names(["x" * 64, name])


def test_seg_nrrd_has_the_grid_names_and_colors(tmp_path):
    mask = make_mask(Grid((7, 5, 9), TILTED))
    write_mask(path := tmp_path / "a.seg.nrrd", mask, "nrrd")
    header, _, data = path.read_bytes().partition(b"\n\n")
    fields = dict(re.findall(r"^([\w ]+):[= ](.*)", header.decode(), re.MULTILINE))
    assert gzip.decompress(data) == mask.grid.to_file_order(mask.voxels).tobytes("F")
    vectors = np.array(re.findall(r"[-\d.e]+", fields["space directions"] + fields["space origin"]), float)
    assert (fields["space"], fields["sizes"]) == ("left-posterior-superior", "7 5 9")
    assert vectors.reshape(4, 3) * [-1, -1, 1] == pytest.approx(TILTED[:3].T)
    assert [fields[f"Segment1_{key}"] for key in ("Name", "LabelValue", "Color")] == ["空", "1", "1 0 0"]
    assert read_description(path) == mask.description
    assert contains_mask(path, mask)
    assert not contains_mask(path, mask._replace(voxels=mask.voxels[::-1]))
    assert not contains_mask(path, mask._replace(segments=[SEGMENTS[0]._replace(name="renamed"), *SEGMENTS[1:]]))
