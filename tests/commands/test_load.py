"""The Python interface for images and arrays matches the commands on files."""

import inspect

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import fedseg
from fedseg import FedsegError
from tests.helpers import FORMAT_1_RUN, MODALITIES, get_scan_path, read_nifti

CASE = "FeTS21_Test_010"


@pytest.fixture(scope="module")
def model():
    return fedseg.load(FORMAT_1_RUN)


@pytest.fixture(scope="module")
def images(cohort):
    """A case in a non-default orientation, so that swapped axes change the result."""
    orientation = np.array([[2, -1], [0, 1], [1, -1]])
    return {
        role: nib.load(get_scan_path(cohort, CASE, role)).as_reoriented(orientation) for role in (*MODALITIES, "seg")
    }


@pytest.fixture(scope="module")
def case_directory(images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("in-memory")
    (directory / "data").mkdir()
    for role, image in images.items():
        nib.save(image, directory / "data" / f"{CASE}_{role}.nii.gz")
    fedseg.predict(FORMAT_1_RUN, directory / "data", directory / "out", probabilities=True)
    return directory


def test_images_arrays_and_paths_match_the_predict_command(model, images, case_directory):
    expected, affine = read_nifti(case_directory / "out" / f"{CASE}.nii.gz")
    assert set(np.unique(expected)) <= {0, *model.labels.values()} == {0, 1, 2, 4}
    assert expected.any()
    scans = {name.upper(): images[name] for name in reversed(model.channels)}
    arrays = [images[name].get_fdata() for name in model.channels]
    stacked = np.stack(arrays)
    paths = [case_directory / "data" / f"{CASE}_{name}.nii.gz" for name in model.channels]
    for mask in (model.predict(scans), model.predict(paths)):
        assert np.array_equal(mask.dataobj, expected)
        assert np.array_equal(mask.affine, affine)
    assert np.array_equal(model.predict(arrays, affine), expected)
    assert np.array_equal(model.predict(stacked, affine), expected)
    assert np.array_equal(arrays, stacked)
    maps = read_nifti(case_directory / "out" / "probabilities" / f"{CASE}_probabilities.nii.gz")[0]
    assert np.array_equal(model.probabilities(scans).dataobj, maps)


def test_invalid_scans_or_affine_are_rejected(model, images):
    arrays = [images[name].get_fdata() for name in model.channels]
    for scans, affine, message in [
        (arrays, None, "needs a 4 x 4 affine"),
        (arrays, np.zeros((4, 4)), "needs a 4 x 4 affine"),
        (np.stack(arrays, axis=-1), np.eye(4), "expects the channels t1, t1ce, t2, flair"),
        (images, None, "has the keys t1, t1ce, t2, flair, seg"),
        ({"t1": images["t1"]}, None, "no t1ce, t2, flair scan"),
        ([array * np.nan for array in arrays], np.eye(4), "NaN"),
        ([None] * 4, np.eye(4), "not a nibabel image"),
        ([images[name] for name in model.channels], np.eye(4), "applies only to arrays"),
    ]:
        with pytest.raises(FedsegError, match=message):
            model.predict(scans, affine)


def test_masks_in_memory_match_the_score_command(model, images, case_directory):
    metrics = ["lesion", "nsd"]
    sheet = fedseg.score(
        case_directory / "out", case_directory / "data", case_directory / "scores.csv", metrics=metrics
    )
    pd.testing.assert_frame_equal(fedseg.read_scores(case_directory / "scores.csv"), sheet.to_frame())
    expected = sheet.to_frame().drop(columns=["case", "cohort"]).set_index("region")
    mask, ground_truth = nib.load(case_directory / "out" / f"{CASE}.nii.gz"), images["seg"]
    as_2023 = np.minimum(mask.dataobj, 3).astype(np.int64)
    for scores in (
        model.score(mask, ground_truth, metrics=metrics),
        fedseg.score_masks(mask, ground_truth, "fets", metrics=metrics),
        fedseg.score_masks(as_2023, ground_truth, "fets", prediction_labels="brats2023", metrics=metrics),
    ):
        pd.testing.assert_frame_equal(scores, expected)
    with pytest.raises(FedsegError, match="label value 3"):
        fedseg.score_masks(as_2023, ground_truth, "fets")


def test_arrays_are_scored_with_their_spacing_and_custom_regions():
    ground_truth = np.zeros((8, 9, 10), np.uint8)
    ground_truth[4, 4, 2:4] = (1, 2)
    predicted = np.roll(ground_truth, 3, axis=2)
    scores = fedseg.score_masks(predicted, ground_truth, {"gland": [1, 2], "zone": 2}, spacing=(1, 1, 5))
    assert scores["hd95"].to_dict() == {"gland": 15, "zone": 15}
    assert scores["truth_ml"].to_dict() == {"gland": 0.01, "zone": 0.005}
    assert (
        fedseg.score_masks(ground_truth > 0, ground_truth > 0, {"organ": 1}, spacing=(1, 1, 1)).loc["organ", "dice"]
        == 1
    )
    with pytest.raises(FedsegError, match="voxel size"):
        fedseg.score_masks(predicted, ground_truth, {"gland": [1, 2]})
    with pytest.raises(FedsegError, match="not on the grid"):
        fedseg.score_masks(predicted[1:], ground_truth, {"gland": [1, 2]}, spacing=(1, 1, 1))


def test_read_scores_returns_a_typed_data_frame():
    scores = fedseg.read_scores(FORMAT_1_RUN)
    assert (len(scores), scores["client"][0], scores["dice"].dtype, scores["penalised"].dtype) == (15, "1", float, bool)


def test_public_names_have_docstrings_and_are_in_the_manual():
    names = [name for name in dir(fedseg) if name != "__version__"]
    assert {"run", "predict", "load", "score_masks"} <= set(names)
    page = (FORMAT_1_RUN.parents[2] / "docs" / "python.md").read_text()
    for name in names:
        assert inspect.getdoc(getattr(fedseg, name)), name
        assert f"`{name}" in page
