"""Commands scan directories in which an active run may be deleting its old checkpoints."""

import os
import shutil
from pathlib import Path

import pytest

import fedseg
from fedseg.data.discovery import discover_cases
from fedseg.reporting.results import load_methods
from tests.helpers import get_scan_path


@pytest.fixture
def add_active_run(monkeypatch):
    """Return a function that adds a checkpoint to a directory, and deletes it just before it is listed."""

    def add_active_run(directory):
        checkpoint, scandir = directory / "live" / "checkpoints" / "round-000001", os.scandir
        checkpoint.mkdir(parents=True)

        def prune_and_list(path="."):
            if not isinstance(path, int) and Path(path) == checkpoint and checkpoint.exists():
                checkpoint.rmdir()
            return scandir(path)

        monkeypatch.setattr(os, "scandir", prune_and_list)
        return directory

    return add_active_run


def test_study_loads_while_a_run_is_active(finished_run, add_active_run, tmp_path):
    finished = shutil.copytree(finished_run.path, tmp_path / "study" / "done")
    (method,) = load_methods([add_active_run(tmp_path / "study")])
    assert [run.directory.path for run in method.runs] == [finished]


def test_cases_are_discovered_beside_an_active_run(writable_cohort, add_active_run):
    assert len(discover_cases(add_active_run(writable_cohort)).cases) == 11


def test_predictions_are_found_beside_an_active_run(cohort, add_active_run, tmp_path):
    case, predictions = "FeTS21_Test_130", add_active_run(tmp_path / "work")
    shutil.copy(get_scan_path(cohort, case, "seg"), predictions / f"{case}.nii.gz")
    sheet = fedseg.score(predictions, cohort / case, tmp_path / "scores.csv")
    assert [score.dice for score in sheet.cases[case]] == [1, 1, 1]
