"""Data warnings are reported by every command without stopping it, and `data.exclude` skips a case."""

import shutil

import nibabel as nib
import numpy as np
import pytest

import fedseg
from fedseg.imaging import nifti
from fedseg.inference.ensemble import Ensemble
from tests.helpers import MODALITIES, ROOT, TINY, get_scan_path, read_nifti, rewrite_nifti, write_nifti

CASE = "FeTS21_Test_130"
MODEL = ROOT / "tests/stored/format-1"
SWAP_WARNING = f"{CASE}: its modalities seem swapped: flair looks like t2, t2 looks like flair."


@pytest.fixture
def swapped_cohort(writable_cohort):
    t2 = get_scan_path(writable_cohort, CASE, "t2").read_bytes()
    shutil.copy(get_scan_path(writable_cohort, CASE, "flair"), get_scan_path(writable_cohort, CASE, "t2"))
    get_scan_path(writable_cohort, CASE, "flair").write_bytes(t2)
    return writable_cohort


def test_check_and_predict_log_a_warning_and_succeed(swapped_cohort, cli, tmp_path):
    checked = cli("check", swapped_cohort)
    predicted = cli("predict", MODEL, swapped_cohort / CASE, "--out", tmp_path / "out")
    for result in (checked, predicted):
        assert result.exit_code == 0
        assert result.stderr.count(SWAP_WARNING) == 1
    assert "No problems found, but see the 1 warning" in checked.stdout


def test_run_records_and_reports_its_warnings(swapped_cohort, tmp_path, caplog):
    run = fedseg.run(TINY, swapped_cohort, tmp_path / "run", ["training.rounds=1", "data.exclude=FeTS21_Test_131"])
    assert SWAP_WARNING in caplog.text
    assert run.read_record().suspicions == [SWAP_WARNING]
    assert SWAP_WARNING in run.report.read_text()
    assert run.read_record().cohort == "synthetic data, 10 of 341 cases, 1 excluded by name"
    assert "FeTS21_Test_131" not in [case.case for case in run.read_manifest().cases]


def test_evaluation_records_its_warnings(swapped_cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("fedseg.commands.evaluate.write_report", lambda *_: None)
    assert fedseg.evaluate(MODEL, swapped_cohort, tmp_path / "out").read_warnings() == [SWAP_WARNING]
    assert fedseg.evaluate(MODEL, swapped_cohort, tmp_path / "out", exclude=[CASE]).read_warnings() == []


def test_excluded_case_is_not_read(writable_cohort, cli):
    get_scan_path(writable_cohort, CASE, "t1").write_bytes(b"broken")
    assert cli("check", writable_cohort, "--exclude", CASE.lower()).exit_code == 0
    (writable_cohort / "partitioning_2.csv").unlink()
    assert fedseg.check(writable_cohort, exclude=CASE).cohort == "synthetic data, 10 of 11 cases, 1 excluded by name"
    with pytest.raises(fedseg.FedsegError, match=f"no such case. Did you mean {CASE}"):
        fedseg.check(writable_cohort, exclude="FeTS21_Tst_130")


def test_scan_without_orientation_gets_a_warning(writable_cohort):
    for role in (*MODALITIES, "seg"):
        image = nib.Nifti1Image(read_nifti(get_scan_path(writable_cohort, CASE, role))[0], None)
        image.header.set_zooms((4, 4, 4))
        nib.save(image, get_scan_path(writable_cohort, CASE, role))
    (warning,) = fedseg.check(writable_cohort).suspicions
    assert warning.startswith(f"{CASE}: its header has neither a qform nor an sform")


@pytest.mark.parametrize(
    ("copy_id", "is_cropped", "is_error"), [("131", False, False), ("131", True, True), ("010", False, True)], ids=str
)
def test_near_duplicate_is_an_error_only_if_cropped_or_unseen(writable_cohort, copy_id, is_cropped, is_error):
    """Releases contain several visits of a patient, which must be accepted."""
    rng = np.random.default_rng(0)
    for role in (*MODALITIES, "seg"):
        voxels, affine = read_nifti(get_scan_path(writable_cohort, CASE, role))
        voxels = voxels if role == "seg" else voxels * rng.normal(1, 0.05, voxels.shape)
        write_nifti(
            get_scan_path(writable_cohort, f"FeTS21_Test_{copy_id}", role),
            voxels[6:-6] if is_cropped else voxels,
            affine,
        )
    checked = fedseg.check(writable_cohort)
    assert (len(checked.problems), len(checked.suspicions)) == ((1, 0) if is_error else (0, 1))
    assert CASE in (checked.problems + checked.suspicions)[0]


def test_rescaled_copy_of_a_modality_gets_a_warning(writable_cohort):
    shutil.copy(get_scan_path(writable_cohort, CASE, "t1"), get_scan_path(writable_cohort, CASE, "t1ce"))
    rewrite_nifti(get_scan_path(writable_cohort, CASE, "t1ce"), lambda voxels, affine: (voxels * 0.3, affine))
    assert "t1 and t1ce seem to be the same scan" in fedseg.check(writable_cohort / CASE).suspicions[0]


def test_out_of_memory_case_is_reported_and_later_cases_are_processed(cohort, tmp_path, monkeypatch):
    def build_grid_or_fail(path, header, original=nifti._build_grid):
        if "Test_010" in path.name:
            np.empty(2**60, np.uint8)
        return original(path, header)

    def predict_or_fail(self, subject, *options, original=Ensemble.predict):
        if subject.case.id == "FeTS21_Test_011":
            np.empty(2**60, np.uint8)
        return original(self, subject, *options)

    monkeypatch.setattr(nifti, "_build_grid", build_grid_or_fail)
    monkeypatch.setattr(Ensemble, "predict", predict_or_fail)
    (problem,) = fedseg.check(cohort).problems
    assert problem.startswith("FeTS21_Test_010: this machine ran out of memory")
    with pytest.raises(fedseg.FedsegError, match=r"(?s)Test_010: this machine ran out.*Test_011: this machine ran out"):
        fedseg.predict(MODEL, cohort, tmp_path)
    assert len(list(tmp_path.glob("*.nii.gz"))) == 9


@pytest.mark.parametrize("is_corrected", [False, True])
def test_prediction_used_as_label_gets_a_warning_unless_corrected(is_corrected, cohort, tmp_path):
    scans = shutil.copytree(cohort / CASE, tmp_path / CASE, ignore=shutil.ignore_patterns("*_seg*"))
    (path,) = fedseg.predict(MODEL, scans, tmp_path / "labels")
    image = nib.load(path)
    voxels = image.get_fdata()
    if is_corrected:
        voxels[tuple(np.argwhere(voxels)[0])] = 0
    image.header.set_data_dtype(np.float32)  # an editor keeps the description, but not always the data type
    nib.save(nib.Nifti1Image(voxels, image.affine, image.header), path)
    is_flagged = f"{CASE}: its label is a prediction" in " ".join(fedseg.check(tmp_path).suspicions)
    assert is_flagged != is_corrected
