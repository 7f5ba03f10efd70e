import gzip
import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

import fedseg
from fedseg.commands.check import check_cohort
from fedseg.data.cohort.loading import load_cohort
from fedseg.data.config import DataSettings
from tests.helpers import MODALITIES, get_scan_path, rewrite_nifti
from tests.planning.ct_scans import write_ct_cohort

CASE = "FeTS21_Test_130"


def make_voxel_fault(role, change):
    return lambda root: rewrite_nifti(get_scan_path(root, CASE, role), change)


def make_byte_fault(role, content):
    return lambda root: get_scan_path(root, CASE, role).write_bytes(
        content(get_scan_path(root, CASE, role).read_bytes())
    )


def insert_nan(voxels, affine):
    voxels = voxels.astype(np.float32)
    voxels[20, 20, 20] = np.nan
    return voxels, affine


def build_oversized_header(_):
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    return gzip.compress(header.binaryblock + bytes(100))


def add_skull(root):
    noise = np.random.default_rng(0).integers(1, 20, (44, 52, 40), np.int16)
    for modality in MODALITIES:
        make_voxel_fault(modality, lambda voxels, affine: (voxels + noise, affine))(root)


def shift_origin(voxels, affine):
    return voxels, nib.affines.from_matvec(affine[:3, :3], (10, 0, 0))


FAULTS = {
    "truncated or corrupt": make_byte_fault("t1", lambda content: content[: len(content) // 2]),
    "is truncated or corrupt (CRC": make_byte_fault("t2", lambda content: content[:-8] + bytes(4) + content[-4:]),
    "not a NIfTI file": make_byte_fault("t1", lambda _: b"<html>Please sign in</html>"),
    "the limit is 4,294,967,296 voxels": make_byte_fault("flair", build_oversized_header),
    "NaN or infinite values in 1 voxel": make_voxel_fault("t2", insert_nan),
    "label value 3": make_voxel_fault("seg", lambda voxels, affine: (voxels.clip(max=3), affine)),
    "label value 0.5": make_voxel_fault("seg", lambda voxels, affine: (voxels / 2, affine)),
    "up to 10 mm apart": make_voxel_fault("seg", shift_origin),
    "shape (43, 52, 40) against": make_voxel_fault("t2", lambda voxels, affine: (voxels[1:], affine)),
    "so they are not co-registered": make_voxel_fault("t2", lambda voxels, affine: (np.roll(voxels, 6, 0), affine)),
    "is blank": make_voxel_fault("flair", lambda voxels, affine: (voxels * 0, affine)),
    "are the same scan": lambda root: shutil.copy(get_scan_path(root, CASE, "t1"), get_scan_path(root, CASE, "t1ce")),
    "no t1ce scan": lambda root: get_scan_path(root, CASE, "t1ce").unlink(),
    "there is no label": lambda root: get_scan_path(root, CASE, "seg").unlink(),
    "not skull-stripped": add_skull,
}


@pytest.mark.parametrize("message", FAULTS)
def test_error_names_the_fault_and_its_case(message, writable_cohort):
    FAULTS[message](writable_cohort)
    problems = (
        fedseg.check(writable_cohort / CASE).problems
        if message != "there is no label"
        else fedseg.check(writable_cohort).problems
    )
    assert len(problems) == 1
    assert problems[0].startswith(f"{CASE}: ")
    assert message in problems[0]


def test_check_and_run_report_all_errors_in_one_pass(writable_cohort, cli, train):
    FAULTS["not a NIfTI file"](writable_cohort)
    FAULTS["is blank"](writable_cohort)
    for role in (*MODALITIES, "seg"):
        shutil.copy(
            get_scan_path(writable_cohort, "FeTS21_Test_110", role),
            get_scan_path(writable_cohort, "FeTS21_Test_010", role),
        )
    rewrite_nifti(
        get_scan_path(writable_cohort, "FeTS21_Test_010", "t1"), lambda voxels, affine: (voxels * 0.5, affine)
    )

    result = cli("check", writable_cohort)
    assert result.exit_code == 1
    assert "3 problems" in result.stderr
    assert "FeTS21_Test_110 (train) is the same scan as FeTS21_Test_010 (unseen)" in result.stderr
    with pytest.raises(fedseg.FedsegError, match="3 problems"):
        train("run", data=writable_cohort)


def test_valid_data_has_a_client_table(cohort):
    result = fedseg.check(cohort)
    assert (result.problems, result.cohort) == ([], "synthetic data, 11 of 341 cases")
    first = [cell.text for cell in result.clients.rows[0]]
    assert (first[:4], first[-1]) == (["1", "2", "unseen", "2"], "50")


@pytest.mark.parametrize("name", ["brats2018-1mm", "odd/BraTS-GLI-00001-000"])
def test_real_files_pass_validation(real_data, name):
    assert fedseg.check(real_data / name).problems == []


def test_all_empty_labels_are_an_error_except_at_a_remote_site(tmp_path):
    data = write_ct_cohort(tmp_path)
    last, *other_paths = (data / "labelsTr").iterdir()
    for path in other_paths:
        rewrite_nifti(path, lambda voxels, affine: (voxels * 0, affine))
    assert fedseg.check(data).problems == []
    rewrite_nifti(last, lambda voxels, affine: (voxels * 0, affine))
    (problem,) = fedseg.check(data).problems
    assert problem.startswith("All 9 label(s) are empty")
    site_result = check_cohort(replace(load_cohort(data, DataSettings()), is_single_site=True), require_labels=True)
    assert (site_result.problems, site_result.suspicions) == ([], [problem])
