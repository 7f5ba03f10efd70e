"""Every real series and segmentation equals its reference, or is refused with its cause."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from fedseg.errors import FedsegError
from fedseg.imaging.alignment import resample_mask
from fedseg.imaging.geometry import LPS_TO_RAS
from fedseg.imaging.nifti import as_volume
from fedseg.imaging.readers import read_segmentation, read_volume

REFUSALS = {
    "dcm_qa_ct/In/GE": "uneven slice spacing",
    "dcm_qa_ct/In/Synthetic/overlay_4d": "several volumes",
    "dcm_qa_ct/In/Synthetic/tilt_classic_rows_gap_20": "missing slice",
    "dcm_qa_ct/In/Synthetic/unequal_classic_0": "missing slice",
    "dcm_qa_ct/In/Synthetic/unequal_classic_descending_0": "missing slice",
    "dcmqi/24x38x3/multiframe": "several DICOM series",
    "dcmqi/24x38x3/multiframe/mf-2frames-per-plane.dcm": "6 slices at 3 position",
    "dcmqi/24x38x3/multiframe/mf-shared-plane-position.dcm": "4 slices at 1 position",
    "dcmqi/liver.dcm": "no DICOM image series",
    "prostatex/dwi-3-bvalues": "57 slices at 19 position",
    "prostatex/hbv-missing-slice": "1 missing slice",
}


@pytest.fixture
def root(real_data):
    return real_data / "formats" / "dicom"


def read_reference(path):
    """Read a NIfTI file with nibabel, and any other file or a directory of slices with SimpleITK."""
    if ".nii" in path.name:
        return as_volume(nib.load(path), path.name)
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path)
    affine = nib.affines.from_matvec(np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin())
    return as_volume(sitk.GetArrayFromImage(image).T, path.name, LPS_TO_RAS @ affine)


def assert_same_volume(volume, reference):
    assert volume.grid.shape == reference.grid.shape
    corners = np.indices((2, 2, 2)).reshape(3, -1).T * (np.array(volume.grid.shape) - 1)
    offsets = nib.affines.apply_affine(volume.grid.affine - reference.grid.affine, corners)
    assert np.linalg.norm(offsets, axis=1).max() < 0.01
    np.testing.assert_allclose(volume.voxels, reference.voxels, rtol=1e-5)


def load_masks(path, grid):
    masks = {}
    for segment in read_segmentation(path, [grid]).segments:
        cropped = resample_mask(segment.load_mask(), grid)
        assert cropped.outside_fraction == 0
        masks[segment.name] = np.zeros(grid.shape, bool)
        masks[segment.name][cropped.box] = cropped.voxels
    return masks


@pytest.mark.parametrize("name", REFUSALS)
def test_irregular_series_is_refused_with_its_cause(root, name):
    with pytest.raises(FedsegError, match=REFUSALS[name]):
        read_volume(root / name)


@pytest.mark.parametrize("patient", ["STS_002", "STS_008"])
@pytest.mark.parametrize("modality", ["CT", "MR_T1", "PET"])
def test_series_and_rtstruct_equal_the_ibsi_reference(root, patient, modality):
    volume = read_volume(root / "ibsi-sts/dicom" / patient / modality)
    references = root / "ibsi-sts/nifti" / patient
    assert_same_volume(volume, read_reference(references / f"{modality}_image.nii.gz"))
    (mask,) = load_masks(root / "ibsi-sts/dicom" / patient / modality, volume.grid).values()
    assert np.array_equal(mask, read_reference(references / f"{modality}_mask.nii.gz").voxels > 0)


def test_tilted_series_equal_the_dcm2niix_reference(root):
    directories = [
        path for path in root.glob("dcm_qa_ct/In/Synthetic/*") if str(path.relative_to(root)) not in REFUSALS
    ]
    assert len(directories) == 16
    for directory in directories:
        paths = root.glob(f"dcm_qa_ct/Ref/{directory.name}_*.nii")
        (reference,) = (path for path in paths if path.stem.removeprefix(f"{directory.name}_").isdecimal())
        assert_same_volume(read_volume(directory), read_reference(reference))


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("prostatex/adc", "../mha/ProstateX-0000_adc.mha"),
        ("prostatex/hbv/1-07.dcm", "../mha/ProstateX-0000_hbv.mha"),
        ("totalsegmentator/example_ct_dicom", "totalsegmentator/example_ct_dicom"),
        ("dcmqi/ct-3slice", "dcmqi/ct-3slice"),
        ("dcmqi/23x38x3/image", "dcmqi/23x38x3/image"),
        ("dcmqi/23x38x3/multiframe", "dcmqi/23x38x3/image"),
        ("dcmqi/24x38x3/image", "dcmqi/24x38x3/image"),
        ("dcmqi/24x38x3/multiframe/mf.dcm", "dcmqi/24x38x3/image"),
        ("../mha/ProstateX-0000_adc.mha", "prostatex/adc"),
        ("../mha/ProstateX-0000_t2w.mha", "../mha/ProstateX-0000_t2w.mha"),
        ("../nrrd/CTChest4.nrrd", "../nrrd/CTChest4.nrrd"),
    ],
)
def test_image_equals_simpleitk(root, name, reference):
    assert_same_volume(read_volume(root / name), read_reference(root / reference))


@pytest.mark.parametrize(
    ("name", "series", "references"),
    [
        ("liver.dcm", "ct-3slice", ["liver_seg.nrrd"]),
        ("partial_overlaps.dcm", "ct-3slice", [f"partial_overlaps-{index}.nrrd" for index in (1, 2, 3)]),
        ("23x38x3/seg/label.seg", "23x38x3/image", ["23x38x3/nrrd/label.nrrd"]),
        ("24x38x3/seg/label.seg", "24x38x3/image", ["24x38x3/nrrd/label.nrrd"]),
        ("sparse-labelmap-noppv.dcm", "24x38x3/image", ["sparse_labelmap_noppv_seg.nrrd"]),
        ("sparse-labelmap-ppv5.dcm", "24x38x3/image", ["sparse_labelmap_ppv5_seg.nrrd"]),
    ],
)
def test_seg_equals_the_dcmqi_reference(root, name, series, references):
    masks = load_masks(root / "dcmqi" / name, read_volume(root / "dcmqi" / series).grid)
    label_maps = [read_reference(root / "dcmqi" / reference).voxels for reference in references]
    padding = 5 if "ppv5" in name else 0  # dcmqi fills an omitted frame with the PixelPaddingValue
    expected = [voxels == value for voxels in label_maps for value in np.setdiff1d(voxels, [0, padding])]
    assert sorted(mask.tobytes() for mask in masks.values()) == sorted(mask.tobytes() for mask in expected)


def test_seg_equals_the_dcm2niix_reference(root):
    references = list(root.glob("dcm_qa_seg/Ref/*.nii"))
    assert len(references) == 14
    for path in references:
        reference = read_reference(path)
        masks = load_masks(root / "dcm_qa_seg/In" / f"{path.stem.rpartition('_')[0]}.dcm", reference.grid)
        for name, mask in masks.items():
            assert np.array_equal(mask, reference.voxels == int(name.removeprefix("seg"))), path.name


@pytest.mark.parametrize(("name", "count"), [("overlap", 2), ("overlap256", 256)])
def test_overlapping_seg_keeps_every_segment(root, name, count):
    segments = read_segmentation(root / "dcm_qa_seg/In" / f"{name}.dcm").segments
    assert sum(segment.load_mask().voxels.astype(int) for segment in segments).max() == count


def test_slicer_layers_are_separate_segments(root):
    grid = read_volume(root / "../nrrd/CTChest4.nrrd").grid
    flat = load_masks(root / "../nrrd/Segmentation.seg.nrrd", grid)
    label_map = read_reference(root / "../nrrd/Segmentation.seg.nrrd").voxels
    assert np.array_equal(flat["ribs"], label_map == 1)
    assert np.array_equal(flat["right lung"], label_map == 5)
    layered = load_masks(root / "../nrrd/SegmentationOverlapping.seg.nrrd", grid)
    sphere = layered.pop("overlapping sphere")
    assert layered.keys() == flat.keys()
    assert all(np.array_equal(layered[name], flat[name]) for name in flat)
    assert (sphere & flat["ribs"]).any()
    assert (sphere & (label_map == 0)).any()
