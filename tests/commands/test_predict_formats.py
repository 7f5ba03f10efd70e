"""`predict --format`: masks leave as NRRD or DICOM-SEG, are corrected, and come back as labels."""

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import fedseg
from fedseg import FedsegError, Inference
from fedseg.imaging.readers import read_segmentation
from fedseg.inference.writer import JOURNAL_NAME
from tests.dicom_files import PATIENT_NAME, write_series
from tests.helpers import FORMAT_1_RUN, MODALITIES, get_scan_path

FORMATS = ["nrrd", "dicom-seg"]


def write_manifest(root, cohort, case="FeTS21_Test_010", **tags):
    """Convert `case` to one DICOM series per modality, and return a manifest that names it p1."""
    for number, modality in enumerate(MODALITIES):
        voxels = np.asarray(nib.load(get_scan_path(cohort, case, modality)).dataobj).T[::2, ::2, ::2]
        write_series(root / modality, voxels, number=number, spacing=(8, 8, 8), **tags)
    (root / "cases.csv").write_text(f"case,{','.join(MODALITIES)}\np1,{','.join(MODALITIES)}\n")
    return root / "cases.csv"


@pytest.fixture(scope="module")
def manifest(cohort, tmp_path_factory):
    return write_manifest(tmp_path_factory.mktemp("dicom"), cohort)


def erase_last_slice(path):
    """Erase the last non-empty slice of an NRRD, or frame of a SEG, and keep the header. Return the file's bytes."""
    if path.suffix == ".dcm":
        seg = pydicom.dcmread(path)
        frames = seg.pixel_array
        frames[-1] = 0
        seg.PixelData = pydicom.pixels.pack_bits(frames)
        seg.save_as(path)
    else:
        image = sitk.ReadImage(path)
        image[:, :, int(sitk.GetArrayViewFromImage(image).nonzero()[0].max())] = 0
        sitk.WriteImage(image, path)
    return path.read_bytes()


@pytest.mark.parametrize("mask_format", FORMATS)
def test_mask_scores_like_nifti_as_prediction_and_as_corrected_label(cli, manifest, tmp_path, mask_format):
    fedseg.predict(FORMAT_1_RUN, manifest, tmp_path / "nifti")
    result = cli("predict", FORMAT_1_RUN, manifest, "--out", tmp_path / "named", "--format", mask_format)
    assert result.exit_code == 0, result.stderr
    (path,) = (tmp_path / "named").glob("p1.*")

    def compute_dice(predictions, label):
        cells = [manifest.parent / modality for modality in MODALITIES]
        (tmp_path / "labels.csv").write_text(f"case,{','.join(MODALITIES)},seg\np1,{','.join(map(str, cells))},{label}")
        sheet = fedseg.score(predictions, tmp_path / "labels.csv", tmp_path / "scores.csv", "fets")
        assert all(score.truth_ml for score in sheet.cases["p1"])
        return [score.dice for score in sheet.cases["p1"]]

    assert compute_dice(path.parent, tmp_path / "nifti" / "p1.nii.gz") == [1, 1, 1]
    assert compute_dice(tmp_path / "nifti", path) == [1, 1, 1]
    erase_last_slice(path)
    assert 0 < min(compute_dice(tmp_path / "nifti", path)) < 1


@pytest.mark.parametrize("mask_format", FORMATS)
def test_resuming_changes_no_byte_and_keeps_corrections(manifest, tmp_path, mask_format):
    def predict(**options):
        return fedseg.predict(FORMAT_1_RUN, manifest, tmp_path, format=mask_format, **options)

    (path,) = predict()
    original = path.read_bytes()
    predict()
    (tmp_path / JOURNAL_NAME).unlink()
    predict()
    assert path.read_bytes() == original

    corrected = erase_last_slice(path)
    with pytest.raises(FedsegError, match="is kept"):
        predict()
    with pytest.raises(FedsegError, match="were modified"):
        fedseg.predict(FORMAT_1_RUN, manifest, tmp_path, inference=Inference(one_pass=True))
    assert path.read_bytes() == corrected


def test_labels_that_the_model_cannot_distinguish_are_one_segment(train, cohort, tmp_path):
    run = train("run", 'task.regions=["WT"]', "training.rounds=1")
    case = cohort / "FeTS21_Test_010"
    (path,) = fedseg.predict(run.path, case, tmp_path / "nrrd", format="nrrd")
    assert [segment.name for segment in read_segmentation(path).segments] == ["WT"]
    fedseg.predict(run.path, case, tmp_path / "nifti")
    actual, expected = (
        fedseg.score(tmp_path / name, case, tmp_path / "scores.csv").cases for name in ("nrrd", "nifti")
    )
    assert actual == expected
    assert expected[case.name][0].dice > 0


def test_other_format_does_not_replace_another_patients_mask(manifest, cohort, tmp_path):
    (path,) = fedseg.predict(FORMAT_1_RUN, manifest, tmp_path / "out", format="nrrd")
    other_manifest = write_manifest(tmp_path, cohort, "FeTS21_Test_020")
    with pytest.raises(FedsegError, match="another patient's"):
        fedseg.predict(FORMAT_1_RUN, other_manifest, tmp_path / "out")
    assert list(path.parent.glob("p1.*")) == [path]


def test_invalid_format_is_rejected_before_any_output(cohort, tmp_path):
    anonymized = write_manifest(tmp_path, cohort, StudyInstanceUID="")
    for data, mask_format, message in [
        (cohort, "dicom-seg", "needs DICOM input.*11 case"),
        (anonymized, "dicom-seg", "lack the UIDs.*p1"),
        (cohort, "dicom", "must be one of nifti, nrrd, dicom-seg"),
    ]:
        with pytest.raises(FedsegError, match=message):
            fedseg.predict(FORMAT_1_RUN, data, tmp_path / "out", format=mask_format)
    assert not (tmp_path / "out").exists()


def test_review_page_has_no_identifying_tag_and_replaces_no_other_file(manifest, tmp_path):
    fedseg.predict(FORMAT_1_RUN, manifest, tmp_path, overlays=True)
    page, script = tmp_path / "overlays" / "review.html", tmp_path / "overlays" / "p1.js"
    header = pydicom.dcmread(next((manifest.parent / "t1").iterdir()))
    text = page.read_text() + script.read_text()
    assert '"file": "p1.js"' in text
    for value in (PATIENT_NAME, header.PatientID, header.StudyInstanceUID, header.SeriesInstanceUID, manifest.parent):
        assert str(value) not in text

    page.write_text("my notes")
    with pytest.raises(FedsegError, match="not a fedseg review page"):
        fedseg.predict(FORMAT_1_RUN, manifest, tmp_path, overlays=True)
    fedseg.predict(FORMAT_1_RUN, manifest, tmp_path, inference=Inference(one_pass=True))
    assert page.read_text() == "my notes"
