import shutil
import subprocess
import sys

import numpy as np
import pytest

import fedseg
from fedseg.support.tables import read_table
from tests.helpers import get_scan_path, read_nifti, write_nifti

CASE = "FeTS21_Test_130"
# MedPy 0.5.2 under the challenge's rules.
EXPECTED_DICE_AND_HD95 = [
    (0.378781, 25.632011),
    (0.166467, 21.189620),
    (0.244011, 21.000000),
    (0.114851, 49.050994),
    (0.002918, 54.166410),
    (0.0, 373.128664),
]


def test_real_predictions_match_the_challenge_scores(real_data, tmp_path):
    fedseg.score(real_data / "predictions", real_data / "brats2018-1mm", tmp_path / "scores.csv")
    scores = [
        (round(float(row["dice"]), 6), round(float(row["hd95"]), 6)) for row in read_table(tmp_path / "scores.csv")
    ]
    assert scores == EXPECTED_DICE_AND_HD95 + [(0, 374)] * 18


def test_brats_2023_float_labels_have_et_at_3(real_data, tmp_path):
    scored = fedseg.score(real_data / "odd", real_data / "odd", tmp_path / "scores.csv").cases
    assert {case: scores[2].truth_ml > 0 for case, scores in scored.items()} == {
        "BraTS-GLI-00591-000": True,
        "BraTS-GLI-01666-000": False,
    }


def test_flat_labels_score_predictions_in_another_scheme_and_orientation(cohort, tmp_path):
    label, affine = read_nifti(get_scan_path(cohort, CASE, "seg"))
    write_nifti(tmp_path / "labels/=one.nii.gz", label, affine)
    flip = np.array([[-1, 0, 0, len(label) - 1], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    write_nifti(tmp_path / "predictions/=one_pred.nii", np.array([0, 2, 1, 0, 3], np.uint8)[label][::-1], affine @ flip)
    arguments = (tmp_path / "predictions", tmp_path / "labels", tmp_path / "scores.csv")
    with pytest.raises(fedseg.FedsegError, match="--prediction-labels"):
        fedseg.score(*arguments)
    assert [score.dice for score in fedseg.score(*arguments, prediction_scheme="decathlon").cases["=one"]] == [1, 1, 1]
    assert (tmp_path / "scores.csv").read_text().splitlines()[1].startswith("'=one,WT,1.0,0.0")


def test_prediction_on_another_grid_is_rejected(cohort, tmp_path):
    write_nifti(tmp_path / f"{CASE}.nii.gz", read_nifti(get_scan_path(cohort, CASE, "seg"))[0], np.eye(4))
    with pytest.raises(fedseg.FedsegError, match=f"{CASE}: .* is not on the grid"):
        fedseg.score(tmp_path, cohort, tmp_path / "scores.csv")


def test_unrelated_csv_is_not_overwritten(writable_cohort):
    with pytest.raises(fedseg.FedsegError, match="not a fedseg score table"):
        fedseg.score(writable_cohort, writable_cohort, writable_cohort / "partitioning_2.csv")


@pytest.mark.parametrize("command", ["--help", "score", "check"])
def test_commands_without_a_network_never_import_torch(command, cohort, tmp_path):
    shutil.copy(get_scan_path(cohort, CASE, "seg"), tmp_path / f"{CASE}.nii.gz")
    arguments = {"score": [tmp_path, cohort, "--out", tmp_path / "scores.csv"], "check": [cohort]}.get(command, [])
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fedseg", command, *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "flwr", "ray", "pandas", "matplotlib"}
