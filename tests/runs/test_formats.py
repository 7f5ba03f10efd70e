"""Runs and models that earlier versions saved must open in every later one. Never regenerate tests/stored."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import fedseg
from fedseg.support.tables import read_table
from tests.helpers import ROOT

STORED_RUNS = sorted((ROOT / "tests" / "stored").glob("format-*"))
UNFINISHED_FORMAT_2 = ROOT / "tests" / "stored" / "unfinished-format-2"
UNFINISHED_SCANS = ROOT / "tests" / "stored" / "unfinished-format-1" / "scans"


@pytest.mark.parametrize("run", STORED_RUNS, ids=lambda path: path.name)
def test_stored_run_reports_and_reproduces_its_scores(run, cohort, tmp_path):
    assert "Cost of training" in fedseg.report([run], tmp_path / "report").read_text()
    actual_rows = {
        (row["case"], row["region"]): row
        for row in read_table(fedseg.evaluate(run, cohort, tmp_path / "evaluation").cases)
    }
    for row in read_table(run / "evaluation" / "cases.csv"):
        actual = actual_rows[row["case"], row["region"]]
        assert (actual["split"], float(actual["dice"])) == (row["split"], pytest.approx(float(row["dice"]), abs=0.01))


def test_newer_run_format_is_rejected(tmp_path):
    run = shutil.copytree(STORED_RUNS[0], tmp_path / "run")
    (run / "run.json").write_text((run / "run.json").read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(fedseg.FedsegError, match=r"run format 99.*Upgrade fedseg"):
        fedseg.report([run], tmp_path / "report")


def test_format_1_run_resumes_to_the_released_weights(tmp_path, without_reports):
    stored = ROOT / "tests" / "stored" / "unfinished-format-1"
    run = shutil.copytree(stored / "run", tmp_path / "run")
    resumed = fedseg.run(run / "config.toml", stored / "scans", run)
    assert "Resuming after round 2" in (run / "log.txt").read_text()
    # Rounding differs between processors.
    torch.testing.assert_close(
        load_file(resumed.model()), load_file(stored / "finished.safetensors"), atol=1e-5, rtol=0
    )


def resume_format_2_run(name, tmp_path):
    run = shutil.copytree(UNFINISHED_FORMAT_2 / name / "run", tmp_path / "run")
    fedseg.run(run / "config.toml", UNFINISHED_SCANS, run)
    assert "Resuming after round 2" in (run / "log.txt").read_text()
    return run


@pytest.mark.parametrize("name", ["scaffold", "fedadam", "ditto", "fedper"])
def test_format_2_run_resumes_to_the_released_weights(name, tmp_path, without_reports):
    run = resume_format_2_run(name, tmp_path)
    expected_directory = UNFINISHED_FORMAT_2 / name / "finished"
    expected_paths = list(expected_directory.rglob("*.safetensors"))
    assert len(expected_paths) == (3 if name in ("ditto", "fedper") else 1)
    for path in expected_paths:
        actual = load_file(run / path.relative_to(expected_directory))
        # AdamW's normalization and bfloat16 compression amplify rounding differences between processors.
        tolerance = 1e-5 if name in ("ditto", "fedper") else 1e-4
        torch.testing.assert_close(actual, load_file(path), atol=tolerance, rtol=0)


def test_format_2_private_run_resumes_with_its_ledgers(tmp_path, without_reports):
    """DP noise is not seeded, so there are no reference weights."""
    before = json.loads((UNFINISHED_FORMAT_2 / "private" / "run" / "run.json").read_text())["privacy"]
    after = json.loads((resume_format_2_run("private", tmp_path) / "run.json").read_text())["privacy"]
    assert after["noise_multiplier"] == pytest.approx(before["noise_multiplier"])
    assert [spent["steps"] for spent in before["spent"].values()] == [4, 4]
    assert [spent["steps"] for spent in after["spent"].values()] == [6, 6]


@pytest.mark.parametrize("model", ["fedadam/run", "fedadam/run/best.safetensors", "private/run"])
def test_format_2_unfinished_run_predicts(model, tmp_path):
    fedseg.predict(UNFINISHED_FORMAT_2 / model, UNFINISHED_SCANS / "FeTS21_Test_010", tmp_path / "masks")
    assert len(list((tmp_path / "masks").glob("*.nii.gz"))) == 1
