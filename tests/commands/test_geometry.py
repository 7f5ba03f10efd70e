"""NIfTI geometry from a command's input to its output. tests/imaging covers the header variants."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

import fedseg
from fedseg.support.tables import read_table
from tests.helpers import MODALITIES, ROOT, get_scan_path, read_nifti

CASE = "FeTS21_Test_130"


def test_prediction_keeps_the_input_geometry_if_qform_and_sform_differ(cohort, tmp_path):
    (tmp_path / CASE).mkdir()
    for modality in MODALITIES:
        voxels, affine = read_nifti(get_scan_path(cohort, CASE, modality))
        image = nib.Nifti1Image(voxels, affine)
        image.set_qform(nib.affines.from_matvec(affine[:3, :3], (12, 0, 0)), code="scanner")
        image.set_sform(affine, code="aligned")
        nib.save(image, get_scan_path(tmp_path, CASE, modality))
    (path,) = fedseg.predict(ROOT / "tests/stored/format-1", tmp_path / CASE, tmp_path / "out")
    scan = sitk.ReadImage(get_scan_path(tmp_path, CASE, "t1"))
    assert sitk.ReadImage(path).GetOrigin() == scan.GetOrigin() == (-12, 0, 0)
    assert np.array_equal(nib.load(path).affine, affine)


def test_hd95_is_in_mm_for_files_in_microns(tmp_path):
    for path, start in [(tmp_path / "truth/FeTS21_1_seg.nii.gz", 2), (tmp_path / "predicted/FeTS21_1.nii.gz", 6)]:
        label = np.zeros((20, 12, 12), np.uint8)
        label[start : start + 8, 2:10, 2:10] = 4
        image = nib.Nifti1Image(label, np.diag([1000.0, 1000, 1000, 1]))
        image.header.set_xyzt_units("micron")
        path.parent.mkdir()
        nib.save(image, path)
    fedseg.score(tmp_path / "predicted", tmp_path / "truth", tmp_path / "scores.csv")
    row = read_table(tmp_path / "scores.csv")[0]
    assert (float(row["hd95"]), float(row["truth_ml"])) == pytest.approx((4, 0.512))
