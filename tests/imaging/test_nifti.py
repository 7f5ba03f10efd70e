"""SimpleITK is the oracle for geometry, and the standard library's gzip for corruption."""

import gzip
import zlib

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

import fedseg
from fedseg.imaging.geometry import Grid
from fedseg.imaging.nifti import as_volume, read_volume, write_volume
from tests.helpers import write_nifti

LPS = from_matvec(np.diag([-1.0, -1.5, 2]), (20, 30, -10))
OBLIQUE = from_matvec(Rotation.from_rotvec((0.2, -0.1, 0.3)).as_matrix()) @ LPS
SHIFTED = from_matvec(np.eye(3), (12, 0, 0)) @ LPS
MIRRORED = np.diag([-1, 1, 1, 1]) @ LPS
LABEL = np.zeros((12, 14, 10), np.uint8)
LABEL[2:5, 3:9, 1:4] = 4
LABEL[3, 4, 2:4] = 1, 2


def save_nifti(path, voxels=LABEL, qform=(LPS, 1), sform=(LPS, 1), unit="mm", dtype=None):
    image = nib.Nifti1Image(voxels, None, dtype=dtype)
    image.header.set_qform(*qform)
    image.header.set_sform(*sform)
    image.header.set_xyzt_units(unit)
    nib.save(image, path)
    return path


def make_header_options(unit, per_mm):
    affine = np.diag([per_mm, per_mm, per_mm, 1]) @ LPS
    return {"qform": (affine, 1), "sform": (affine, 1), "unit": unit}


HEADERS = {
    "forms that differ": {"sform": (SHIFTED, 2)},
    "forms that mirror each other": {"sform": (MIRRORED, 4)},
    "an oblique qform alone": {"qform": (OBLIQUE, 1), "sform": (None, 0)},
    "an sform alone": {"qform": (LPS, 0), "sform": (SHIFTED, 2)},
    "no form": {"qform": (LPS, 0), "sform": (LPS, 0)},
    "microns": make_header_options("micron", 1000),
    "metres": make_header_options("meter", 0.001),
}


@pytest.mark.parametrize("header", HEADERS)
def test_written_volume_has_the_geometry_of_its_source(header, tmp_path):
    paths = [save_nifti(tmp_path / "scan.nii.gz", **HEADERS[header]), tmp_path / "prediction.nii.gz"]
    scan = read_volume(paths[0])
    write_volume(paths[1], scan.voxels, scan.grid)

    expected, actual = map(sitk.ReadImage, paths)
    assert np.array_equal(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(expected))
    for index in [(0, 0, 0), (11, 0, 0), (3, 13, 9)]:
        assert actual.TransformIndexToPhysicalPoint(index) == expected.TransformIndexToPhysicalPoint(index)
    assert nib.load(paths[1]).header == nib.load(paths[0]).header


@pytest.mark.parametrize("header", ["microns", "metres"])
def test_header_unit_is_converted_to_mm(header, tmp_path):
    path = save_nifti(tmp_path / "label.nii", **HEADERS[header])
    grid = read_volume(path).grid
    assert grid.spacing == pytest.approx(sitk.ReadImage(path).GetSpacing()[::-1]) == (2, 1.5, 1)
    assert grid.describe_difference(read_volume(save_nifti(tmp_path / "mm.nii")).grid) is None


INVALID_SFORMS = {
    "identity": np.eye(4),
    "zero": np.diag([0.0, 0, 0, 1]),
    "voxel sizes only": np.diag([1, 1.5, 2, 1]),
    "other voxel sizes": LPS @ np.diag([1.2, 1.2, 1.2, 1]),
}


@pytest.mark.parametrize("sform", INVALID_SFORMS)
def test_invalid_sform_falls_back_to_the_qform_as_in_itk(sform, tmp_path):
    path = save_nifti(tmp_path / "scan.nii", qform=(OBLIQUE, 1), sform=(INVALID_SFORMS[sform], 2))
    itk_position = np.multiply(sitk.ReadImage(path).TransformIndexToPhysicalPoint((3, 13, 9)), (-1, -1, 1))
    for volume in (read_volume(path), as_volume(nib.load(path), "scan")):
        np.testing.assert_allclose(volume.grid.file_affine[:3] @ (3, 13, 9, 1), itk_position, atol=1e-4)


def test_identity_sform_without_qform_takes_voxel_sizes_from_pixdim(tmp_path):
    path = save_nifti(tmp_path / "scan.nii", qform=(LPS, 0), sform=(np.eye(4), 2))
    assert read_volume(path).grid.spacing == sitk.ReadImage(path).GetSpacing()[::-1] == (2, 1.5, 1)


@pytest.mark.parametrize("axis_order", [(0, 1, 2), (2, 0, 1)])
def test_voxel_volume_under_gantry_tilt_is_the_determinant(axis_order, tmp_path):
    tilt = np.radians(25)
    matrix = np.array([[0.5, 0, 0], [0, 0.5 * np.cos(tilt), 0], [0, 0.5 * np.sin(tilt), 5]])
    affine = from_matvec(matrix[:, axis_order], (20, 30, -10))
    grid = read_volume(save_nifti(tmp_path / "scan.nii", qform=(affine, 1), sform=(affine, 1))).grid
    assert grid.spacing == pytest.approx((5 * np.cos(tilt), 0.5, 0.5))
    assert np.prod(grid.spacing) == pytest.approx(np.linalg.det(matrix))


def test_spacing_of_tilted_series_equals_that_of_dcm2niix(real_data):
    paths = sorted((real_data / "formats/dicom/dcm_qa_ct/Ref").glob("*.nii"))
    assert len(paths) > 20
    for path in paths:
        assert sorted(read_volume(path).grid.spacing) == pytest.approx(sorted(nib.load(path).header.get_zooms()), 1e-4)


@pytest.mark.parametrize("unit", ["micron", "meter"])
def test_implausible_unit_is_rejected(unit, tmp_path):
    with pytest.raises(fedseg.FedsegError, match=r"a voxel measures (0.001|1000) x"):
        read_volume(save_nifti(tmp_path / "label.nii", unit=unit))


def test_grid_comparison_tolerates_only_header_rounding():
    def describe_difference(first, second):
        return Grid((240, 240, 155), first).describe_difference(Grid((240, 240, 155), second))

    distances = []
    for rotation in np.random.default_rng(0).normal(0, (0.1, 0.1, 0.0005), (50, 3)):
        affine = from_matvec(
            Rotation.from_rotvec(rotation).as_matrix() @ np.diag([-1, -1, 1]), (90.123, 120.456, -70.789)
        )
        header = nib.Nifti1Header()
        header.set_qform(affine)
        distances.append(np.linalg.norm((header.get_qform() - affine) @ (239, 239, 154, 1)))
        assert describe_difference(affine, header.get_qform()) is None
        assert describe_difference(affine, affine.round(3)) is None
    assert max(distances) > 0.17

    assert "0.5 mm apart" in describe_difference(affine, from_matvec(np.eye(3), (0.5, 0, 0)) @ affine)
    assert describe_difference(affine, affine @ np.diag([1.005, 1, 1, 1]))
    assert describe_difference(affine, affine @ from_matvec(Rotation.from_rotvec((0, 0, 0.005)).as_matrix()))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_labels_stored_with_a_scale_factor_are_rounded_to_integers(dtype, tmp_path):
    path = save_nifti(tmp_path / "label.nii", LABEL.astype(float), dtype=dtype)
    assert not np.array_equal(nib.load(path).get_fdata(), LABEL)
    label = read_volume(path)
    assert np.array_equal(label.grid.to_file_order(label.voxels), LABEL)
    assert 0.49 < np.unique(read_volume(save_nifti(path, LABEL / 2, dtype=dtype)).voxels)[1] < 0.51


@pytest.mark.parametrize("name", ["scan.nii", "scan.nii.gz"])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("image_class", [nib.Nifti1Image, nib.Nifti2Image])
def test_nifti_versions_and_byte_orders_are_read_as_in_nibabel(image_class, byte_order, name, tmp_path):
    image = image_class(LABEL * 123.4 - 7, OBLIQUE, image_class.header_class(endianness=byte_order), dtype=np.int16)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"before the voxels"))
    nib.save(image, tmp_path / name)
    volume = read_volume(tmp_path / name)
    assert np.array_equal(volume.grid.to_file_order(volume.voxels), nib.load(tmp_path / name).get_fdata())
    write_volume(tmp_path / "copy.nii.gz", volume.voxels, volume.grid)
    np.testing.assert_allclose(nib.load(tmp_path / "copy.nii.gz").affine, OBLIQUE, atol=1e-5)


def assert_corruption_is_rejected(content, path, block_size, stride):
    corrupt_count = 0
    for offset in range(0, len(content), stride):
        corrupt = (content[:offset] + bytes(block_size) + content[offset + block_size :])[: len(content)]
        try:
            gzip.decompress(corrupt)
        except OSError, EOFError, zlib.error:
            path.write_bytes(corrupt)
            with pytest.raises(fedseg.FedsegError, match=r"corrupt|not a NIfTI"):
                read_volume(path)
            corrupt_count += 1
    assert corrupt_count > 5


def test_corruption_at_any_offset_of_a_gzip_file_is_detected(tmp_path):
    path = tmp_path / "label.nii.gz"
    write_nifti(path, np.tile(LABEL, (4, 4, 4)), LPS)
    assert_corruption_is_rejected(path.read_bytes(), path, block_size=16, stride=7)


def test_zeroed_block_in_a_real_label_is_detected(real_data, tmp_path):
    content = next(real_data.rglob("Brats18_2013_11_1_seg.nii.gz")).read_bytes()
    assert_corruption_is_rejected(content, tmp_path / "label.nii.gz", block_size=4096, stride=4096)


def test_volume_is_reoriented_to_superior_posterior_left(tmp_path):
    write_nifti(tmp_path / "ras.nii", np.zeros((2, 3, 4), np.uint8), np.diag([1.0, 2, 3, 1]))
    grid = read_volume(tmp_path / "ras.nii").grid
    assert (nib.aff2axcodes(grid.affine), grid.shape, grid.spacing) == (("S", "P", "L"), (4, 3, 2), (3, 2, 1))
