"""A prediction directory has one model's output and one patient per file, and keeps the user's edits."""

import errno
import gzip
import shutil

import nibabel as nib
import numpy as np
import pytest

import fedseg
from fedseg import FedsegError, Inference
from fedseg.inference.writer import JOURNAL_NAME
from fedseg.support.tables import read_table
from tests.helpers import FORMAT_1_RUN, MODALITIES, get_scan_path

FIRST, SECOND = "FeTS21_Test_010", "FeTS21_Test_020"


@pytest.fixture
def two_cases(cohort, tmp_path):
    for case in (FIRST, SECOND):
        shutil.copytree(cohort / case, tmp_path / "pair" / case)
    return tmp_path / "pair"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_files(directory):
    """Return the decompressed bytes by path, since equal voxels do not always compress to equal bytes."""
    files = {path.relative_to(directory): path.read_bytes() for path in directory.rglob("[!.]*.*")}
    return {path: gzip.decompress(content) if path.suffix == ".gz" else content for path, content in files.items()}


def edit_mask(path):
    """Change one voxel and keep the header, as a segmentation editor does. Return the file's bytes."""
    image = nib.load(path)
    voxels = np.asarray(image.dataobj).copy()
    voxels[0, 0, 0] = 2
    nib.save(nib.Nifti1Image(voxels, image.affine, image.header), path)
    return path.read_bytes()


def test_repeating_a_prediction_with_a_moved_model_changes_nothing(two_cases, output_directory, tmp_path):
    fedseg.predict(FORMAT_1_RUN, two_cases, output_directory, probabilities=True, overlays=True)
    before = read_files(output_directory)
    copy = shutil.copy(FORMAT_1_RUN / "model.safetensors", tmp_path / "copy.safetensors")
    assert len(fedseg.predict(copy, two_cases, output_directory, probabilities=True, overlays=True)) == 2
    assert read_files(output_directory) == before


@pytest.mark.parametrize("journal", [True, False], ids=["with-journal", "without-journal"])
def test_edited_mask_is_kept_and_other_cases_are_predicted(two_cases, output_directory, journal):
    first, second = fedseg.predict(FORMAT_1_RUN, two_cases, output_directory)
    corrected = edit_mask(first)
    (output_directory / JOURNAL_NAME if not journal else second).unlink()
    for _ in range(2):
        with pytest.raises(FedsegError, match=rf"^{FIRST}: .* is kept"):
            fedseg.predict(FORMAT_1_RUN, two_cases, output_directory)
    with pytest.raises(FedsegError, match=r"another model|is kept"):
        fedseg.predict(FORMAT_1_RUN, two_cases, output_directory, inference=Inference(one_pass=True))
    assert first.read_bytes() == corrected
    assert second.exists()


def test_only_the_same_model_and_options_can_add_cases(finished_run, two_cases, output_directory):
    fedseg.predict(FORMAT_1_RUN, two_cases / FIRST, output_directory)
    before = read_files(output_directory)
    for model, options in [
        (finished_run.path, {}),
        ([FORMAT_1_RUN, finished_run.path], {}),
        (FORMAT_1_RUN, {"inference": Inference(mirror=True)}),
        (FORMAT_1_RUN, {"labels": "brats2023"}),
    ]:
        with pytest.raises(FedsegError, match=f"another model or with other options.*{FIRST}"):
            fedseg.predict(model, two_cases / SECOND, output_directory, **options)
    assert read_files(output_directory) == before
    fedseg.predict(FORMAT_1_RUN, two_cases / SECOND, output_directory)
    assert [row["case"] for row in read_table(output_directory / "volumes.csv")] == [FIRST, SECOND]


def test_another_model_replaces_all_files_or_none(finished_run, two_cases, output_directory, tmp_path):
    fedseg.predict(FORMAT_1_RUN, two_cases, output_directory, probabilities=True, overlays=True)
    before = read_files(output_directory)
    broken = shutil.copytree(two_cases, tmp_path / "broken")
    for case in (FIRST, SECOND):
        get_scan_path(broken, case, "t2").unlink()
    with pytest.raises(FedsegError, match="no t2 scan"):
        fedseg.predict(finished_run.path, broken, output_directory)
    assert read_files(output_directory) == before

    fedseg.predict(finished_run.path, two_cases, output_directory)
    fedseg.predict(finished_run.path, two_cases, tmp_path / "fresh")
    assert read_files(output_directory) == read_files(tmp_path / "fresh")


def test_directory_without_a_journal_accepts_only_identical_predictions(finished_run, two_cases, output_directory):
    fedseg.predict(FORMAT_1_RUN, two_cases / FIRST, output_directory)
    (output_directory / JOURNAL_NAME).unlink()
    with pytest.raises(FedsegError, match="unknown model"):
        fedseg.predict(FORMAT_1_RUN, two_cases / SECOND, output_directory)
    with pytest.raises(FedsegError, match="is kept"):
        fedseg.predict(finished_run.path, two_cases / FIRST, output_directory)
    assert fedseg.predict(FORMAT_1_RUN, two_cases / FIRST, output_directory)
    assert fedseg.predict(FORMAT_1_RUN, two_cases / SECOND, output_directory)


def test_patients_with_the_same_id_never_overwrite_each_other(finished_run, cohort, output_directory, tmp_path):
    def copy_case(case):
        (tmp_path / case).mkdir()
        for modality in MODALITIES:
            shutil.copy(get_scan_path(cohort, case, modality), tmp_path / case / f"P1_{modality}.nii.gz")
        return tmp_path / case

    first, second = copy_case(FIRST), copy_case(SECOND)
    (mask,) = fedseg.predict(FORMAT_1_RUN, first, output_directory, overlays=True)
    before = read_files(output_directory)
    for model in (FORMAT_1_RUN, finished_run.path):
        with pytest.raises(FedsegError, match=r"another patient's|other cases"):
            fedseg.predict(model, second, output_directory)
    assert read_files(output_directory) == before

    # Replacing one scan does not make it another patient, but the outdated overlay is deleted.
    nib.save(nib.load(first / "P1_t2.nii.gz"), first / "P1_t2.nii")
    (first / "P1_t2.nii.gz").unlink()
    assert fedseg.predict(FORMAT_1_RUN, first, output_directory) == [mask]
    assert not list(output_directory.glob("overlays/*"))


def test_evaluate_keeps_edited_masks_and_deletes_stale_scores(finished_run, two_cases, output_directory, monkeypatch):
    monkeypatch.setattr("fedseg.commands.evaluate.write_report", lambda *_: None)
    directory = fedseg.evaluate(FORMAT_1_RUN, two_cases, output_directory)
    mask = output_directory / "predictions" / f"{FIRST}.nii.gz"
    original = mask.read_bytes()
    corrected = edit_mask(mask)
    with pytest.raises(FedsegError, match="is kept"):
        fedseg.evaluate(FORMAT_1_RUN, two_cases, output_directory)
    assert mask.read_bytes() == corrected

    mask.write_bytes(original)
    get_scan_path(two_cases, SECOND, "t2").unlink()
    with pytest.raises(FedsegError, match="no t2 scan"):
        fedseg.evaluate(finished_run.path, two_cases, output_directory)
    assert not directory.cases.exists()
    assert list(mask.parent.glob("*.nii.gz")) == [mask]


def test_disk_full_error_names_the_mask(two_cases, output_directory, monkeypatch):
    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", fail_to_write)
    with pytest.raises(OSError, match=f"No space left on device: '{output_directory / FIRST}.nii.gz'"):
        fedseg.predict(FORMAT_1_RUN, two_cases, output_directory)
    assert read_files(output_directory) == {}
