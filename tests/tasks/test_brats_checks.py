import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest

from fedseg import FedsegError
from fedseg.data.discovery import discover_cases
from fedseg.data.io import load_case
from fedseg.tasks.brats.checks import check_contrasts
from fedseg.tasks.brats.task import GLIOMA, PEDS2024, build_brats_task
from tests.helpers import MODALITIES, get_scan_path, read_nifti, rewrite_nifti, write_nifti

CASE = "FeTS21_Test_130"


def load_cases(directory):
    return [load_case(case, GLIOMA, with_label=True) for case in discover_cases(directory, "fets").cases]


@pytest.fixture(scope="module")
def real_cases(real_data):
    return load_cases(real_data / "fets2021-2mm") + load_cases(real_data / "glioma-other-2mm")


def test_real_cases_have_no_warnings(real_cases):
    assert [case.warnings for case in real_cases] == [[]] * 42


def test_swapped_and_mirrored_scans_are_detected_in_every_real_case(real_cases):
    def get_warning(case, scans, label_map):
        (warning,) = check_contrasts(scans, label_map, GLIOMA, case.grid, case.bounding_box)
        return warning

    for case in real_cases:
        image = np.zeros((4, *case.grid.shape), np.float32)
        image[:, *case.bounding_box] = case.image
        scans = dict(zip(MODALITIES, image, strict=True))
        for first, second in itertools.combinations(MODALITIES, 2):
            warning = get_warning(case, scans | {first: scans[second], second: scans[first]}, case.label_map)
            assert "swapped" in warning
            assert (first, second) != ("t1", "t1ce") or "t1ce looks like t1," in warning
        assert "flair scan seem" in get_warning(case, scans | {"flair": scans["flair"][..., ::-1]}, case.label_map)
        assert "the label and the flair scan seem mirrored" in get_warning(case, scans, case.label_map[..., ::-1])


def test_2_mm_scan_with_identity_affine_gets_a_brain_volume_warning(real_data, tmp_path):
    for path in (real_data / "fets2021-2mm/FeTS21_Training_007").glob("*.nii.gz"):
        write_nifti(tmp_path / path.name, read_nifti(path)[0], np.eye(4))
    (warning,) = load_cases(tmp_path)[0].warnings
    assert warning.startswith("the brain measures only 0.")


def test_skull_is_accepted_only_in_the_pediatric_release(cohort, tmp_path):
    shutil.copytree(cohort / CASE, tmp_path / CASE)
    for modality in MODALITIES:
        rewrite_nifti(
            get_scan_path(tmp_path, CASE, modality),
            lambda voxels, affine: (voxels + np.random.default_rng(0).uniform(1, 9, voxels.shape), affine),
        )
    adult = discover_cases(tmp_path).cases[0]
    with pytest.raises(FedsegError, match="not skull-stripped"):
        load_case(adult, GLIOMA, with_label=False)
    assert load_case(adult, build_brats_task(PEDS2024.values), with_label=False).warnings == []
    (warning,) = load_case(replace(adult, id="BraTS-PED-00001-000"), GLIOMA, with_label=False).warnings
    assert "skull" in warning
