"""Outputs that identify patients are readable by their owner only."""

import os
import stat

import pytest

import fedseg
from fedseg.support.files import write_atomically, write_text


@pytest.fixture(autouse=True)
def permissive_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def is_private(path):
    return not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def test_run_directory_and_patient_files_are_owner_only(finished_run):
    slices = list(finished_run.slice_directory.rglob("*.npz"))
    paths = [finished_run.path, finished_run.report, finished_run.cases, finished_run.path / "split.csv", *slices]
    assert slices
    assert [path for path in paths if not is_private(path)] == []


def test_existing_run_directory_is_restricted_when_empty_or_resumed(train, tmp_path):
    (tmp_path / "run").mkdir()
    run = train("run", "training.rounds=1")
    assert is_private(run.path)
    run.path.chmod(0o755)
    assert is_private(train("run", "training.rounds=1").path)


def test_missing_parents_such_as_a_study_directory_are_owner_only(tmp_path):
    write_text(tmp_path / "study" / "tables" / "cases.csv", "")
    assert [is_private(path) for path in tmp_path.rglob("*")] == [True] * 3


def test_writing_a_file_leaves_an_existing_directory_unchanged_and_never_exposes_the_file(tmp_path):
    tmp_path.chmod(0o1777)
    with write_atomically(tmp_path / "scores.csv") as temporary_path:
        temporary_path.write_text("case")
        assert is_private(temporary_path)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o1777


def test_empty_prediction_directory_is_restricted(finished_run, cohort, tmp_path):
    (tmp_path / "predictions").mkdir()
    fedseg.predict(finished_run.path, cohort / "FeTS21_Test_010", tmp_path / "predictions")
    assert is_private(tmp_path / "predictions")


@pytest.mark.parametrize("command", [fedseg.predict, fedseg.evaluate])
def test_outputs_in_a_shared_directory_are_owner_only(command, finished_run, cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("fedseg.reporting.html._render_figures", lambda *_: {})
    monkeypatch.setattr("fedseg.reporting.html._render_page", lambda *_: "")
    shared_directory = tmp_path / "shared"
    shared_directory.mkdir()
    (shared_directory / "notes.txt").touch()
    command(finished_run.path, cohort / "FeTS21_Test_010", shared_directory)
    assert list(shared_directory.rglob("*.nii.gz"))
    assert not is_private(shared_directory)
    assert [path.name for path in shared_directory.rglob("*") if not is_private(path)] == ["notes.txt"]
