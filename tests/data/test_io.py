import shutil

import nibabel as nib
import numpy as np
import pytest

from fedseg.data.discovery import discover_cases
from fedseg.data.io import load_case
from fedseg.data.preprocessing import preprocess_image
from fedseg.tasks.brats.task import GLIOMA
from fedseg.tasks.task import Channel
from tests.helpers import MODALITIES, get_scan_path, read_nifti, rewrite_nifti

CASE = "FeTS21_Test_130"


def load_first_case(directory, task=GLIOMA):
    return load_case(discover_cases(directory, "fets").cases[0], task, with_label=True)


# A transform of the scan, and the absolute tolerance of its preprocessed values.
BACKGROUNDS = {
    "filled with -3": (lambda voxels: np.where(voxels, voxels, -3), 0),
    "filled with 1e-5": (lambda voxels: np.where(voxels, voxels, 1e-5), 0),
    "filled with a bright value": (lambda voxels: np.where(voxels, voxels, 30_000), 0),
    "shifted up": (lambda voxels: voxels + 5, 0),
    "shifted down": (lambda voxels: voxels - 1024, 0),
    "z-scored as a whole": (lambda voxels: (voxels - voxels.mean()) / voxels.std(), 0.005),
}


@pytest.mark.parametrize("background", BACKGROUNDS)
def test_constant_background_is_preprocessed_like_zero_background(background, cohort, tmp_path):
    transform, tolerance = BACKGROUNDS[background]
    shutil.copytree(cohort / CASE, tmp_path / CASE)
    for modality in MODALITIES:
        rewrite_nifti(get_scan_path(tmp_path, CASE, modality), lambda voxels, affine: (transform(voxels), affine))
    image, crop_info = preprocess_image(load_first_case(tmp_path / CASE), GLIOMA, spacing=8.0)
    expected_image, expected_crop_info = preprocess_image(load_first_case(cohort / CASE), GLIOMA, spacing=8.0)
    assert crop_info == expected_crop_info
    np.testing.assert_allclose(image, expected_image, atol=tolerance, rtol=0)


def test_background_of_z_scored_brain_is_reset_without_shifting_the_brain(cohort, tmp_path):
    def load_with_background(background):
        def transform(voxels, affine):
            brain = voxels[voxels != 0]
            return np.where(voxels, (voxels - brain.mean()) / brain.std(), background), affine

        root = tmp_path / str(background)
        shutil.copytree(cohort / CASE, root / CASE)
        rewrite_nifti(get_scan_path(root, CASE, "t1"), transform)
        return load_first_case(root / CASE).image

    assert np.array_equal(load_with_background(-9), load_with_background(0))


def test_rounding_error_of_scale_factor_leaves_background_zero(cohort, tmp_path):
    shutil.copytree(cohort / CASE, tmp_path / CASE)
    path = get_scan_path(tmp_path, CASE, "t1")
    voxels, affine = read_nifti(path)
    image = nib.Nifti1Image(voxels - 20_000, affine)
    image.header.set_slope_inter(1.1, 22_000)
    nib.save(image, path)
    assert nib.load(path).dataobj[0, 0, 0] != 0
    assert np.array_equal(load_first_case(tmp_path / CASE).image != 0, load_first_case(cohort / CASE).image != 0)


def test_ct_background_is_not_reset(cohort, tmp_path):
    shutil.copytree(cohort / CASE, tmp_path / CASE)
    rewrite_nifti(get_scan_path(tmp_path, CASE, "t1"), lambda voxels, affine: (voxels - 1024, affine))
    task = GLIOMA.model_copy(update={"channels": (Channel(name="t1", normalisation="ct"),), "checks": None})
    assert load_first_case(tmp_path / CASE, task).image[0, 0, 0, 0] == -1024
