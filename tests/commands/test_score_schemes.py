"""Predictions and ground truth are each decoded with the correct label scheme, or the command fails."""

import json

import numpy as np
import pytest

import fedseg
from fedseg import FedsegError
from fedseg.imaging.nifti import read_volume, write_volume
from fedseg.tasks.brats.task import FETS, GLIOMA
from fedseg.tasks.config import TaskSettings
from tests.helpers import FORMAT_1_RUN, write_nifti

NNUNET_LABELS = {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]}
# The voxels of four tissues, in the order of the `values` of `write_labels`.
VOXEL_COUNTS = (500, 200, 100, 40)


def write_labels(directory, case, *values):
    """Write a mask whose tissues have `values`. For BraTS: edema, core, enhancing tumor, and a cavity or cyst."""
    voxels = np.zeros(1000, np.uint8)
    voxels[: sum(VOXEL_COUNTS[: len(values)])] = np.repeat(values, VOXEL_COUNTS[: len(values)])
    write_nifti(directory / f"{case}.nii.gz", voxels.reshape(10, 10, 10), np.eye(4))


def write_descriptor(directory, labels, channels=("T1", "T1ce", "T2", "FLAIR")):
    (directory / "dataset.json").write_text(json.dumps({"channel_names": dict(enumerate(channels)), "labels": labels}))
    return directory / "dataset.json"


@pytest.fixture
def directories(tmp_path):
    return tmp_path / "predicted", tmp_path / "true"


@pytest.fixture
def score_first_case(directories, tmp_path):
    def score_first_case(metric="dice", **options):
        first = next(iter(fedseg.score(*directories, tmp_path / "scores.csv", **options).cases.values()))
        return {score.region: round(getattr(score, metric), 6) for score in first}

    return score_first_case


@pytest.mark.parametrize(
    ("case", "values", "expected"),
    [
        ("BraTS-SSA-00002-000", (2, 1, 3), {"WT": 0.8, "TC": 0.3, "ET": 0.1}),
        ("BraTS-MEN-00004-000", (2, 1, 3), {"WT": 0.8, "TC": 0.3, "ET": 0.1}),
        ("BraTS-GoAT-00004", (2, 1, 3), {"WT": 0.8, "TC": 0.3, "ET": 0.1}),
        ("BraTS-MET-00004-000", (2, 1, 3), {"WT": 0.8, "TC": 0.3, "ET": 0.1}),
        ("BraTS-MET-00004-000", (2, 1, 3, 4), {"WT": 0.8, "TC": 0.3, "ET": 0.1, "RC": 0.04}),
        ("BraTS-GLI-00005-100", (2, 1, 3, 4), {"WT": 0.8, "TC": 0.3, "ET": 0.1, "RC": 0.04}),
        ("BraTS-PED-00002-000", (4, 2, 1, 3), {"WT": 0.84, "TC": 0.34, "ET": 0.1, "NET": 0.2, "CC": 0.04, "ED": 0.5}),
        ("BraTS-MEN-RT-0002-1_gtv", (1,), {"GTV": 0.5}),
        ("UCSF-PDGM-0004_tumor_segmentation", (2, 1), {"WT": 0.7, "TC": 0.2, "ET": 0}),
        ("p1", (1,), {"foreground": 0.5}),
        ("p1", (255,), {"foreground": 0.5}),
        ("p1", (1, 2), {"label 1": 0.5, "label 2": 0.2}),
        ("p1", (7, 4, 1), {"label 1": 0.1, "label 4": 0.2, "label 7": 0.5}),
    ],
)
def test_regions_follow_the_release(case, values, expected, directories, score_first_case):
    for directory in directories:
        write_labels(directory, case, *values)
    assert score_first_case("truth_ml") == score_first_case("predicted_ml") == expected


def test_binary_masks_with_release_file_names_have_one_region(directories, score_first_case):
    for directory in directories:
        for case in ("FeTS21_Training_001", "FeTS21_Training_002"):
            write_labels(directory, case, 1)
    assert score_first_case() == {"foreground": 1}
    assert list(score_first_case(scheme="fets")) == ["WT", "TC", "ET"]


def test_pediatric_labels_that_match_two_schemes_are_rejected(directories, score_first_case):
    for directory in directories:
        write_labels(directory, "BraTS-PED-00002-000", 2, 1, 3)
    with pytest.raises(FedsegError, match=r"match brats2023 .* brats-peds2024 .*--labels"):
        score_first_case()
    assert score_first_case("truth_ml", scheme="brats2023")["ET"] == 0.1
    assert score_first_case("truth_ml", scheme="brats-peds2024")["ET"] == 0.2


def test_adult_core_is_scored_against_solid_core_and_cyst(directories, score_first_case):
    write_labels(directories[0], "BraTS-PED-00002-000", 2, 1, 4, 1)
    write_labels(directories[1], "BraTS-PED-00002-000", 4, 2, 1, 3)
    assert score_first_case(prediction_scheme="fets") == {"WT": 1, "TC": 1, "ET": 1}


@pytest.mark.parametrize("subdirectory", ["", "fold_0/validation"])
def test_dataset_json_beside_predictions_sets_their_scheme(
    subdirectory, directories, score_first_case, caplog, tmp_path
):
    write_labels(directories[0] / subdirectory, "BraTS-GLI-00000-000", 1, 2, 3)
    write_labels(directories[1], "BraTS-GLI-00000-000", 2, 1, 3)
    path = write_descriptor(directories[0], NNUNET_LABELS)
    assert score_first_case() == score_first_case(prediction_scheme=path) == {"WT": 1, "TC": 1, "ET": 1}
    assert "Labels are read in the scheme brats2023" in caplog.text
    assert f"Predictions are read in the scheme decathlon (1 oedema, 2 core, 3 enhancing), from {path}" in caplog.text
    with pytest.raises(FedsegError, match=r"--prediction-labels names .*dataset\.json describes"):
        fedseg.score(
            directories[0] / subdirectory, directories[1], tmp_path / "scores.csv", prediction_scheme="brats2023"
        )


@pytest.mark.parametrize(
    ("case", "true_values", "predicted_values", "scheme"),
    [
        ("BraTS-GLI-00005-100", (2, 1, 3, 4), (2, 1, 4), "fets"),
        ("BraTS-GLI-00005-100", (2, 1, 3), (2, 1, 4), "fets"),
        ("BraTS-GLI-00000-000", (2, 1, 3), (1, 2, 3), "decathlon"),
        ("FeTS21_Training_001", (2, 1), (1, 2), "decathlon"),
    ],
)
def test_predictions_that_match_another_scheme_better_are_rejected(
    case, true_values, predicted_values, scheme, directories, score_first_case
):
    write_labels(directories[0], case, *predicted_values)
    write_labels(directories[1], case, *true_values)
    with pytest.raises(FedsegError, match=f"better as {scheme} .*--prediction-labels"):
        score_first_case()
    assert score_first_case(prediction_scheme=scheme) == {"WT": 1, "TC": 1, "ET": 1}


def test_prediction_that_only_lacks_a_label_is_scored(directories, score_first_case):
    write_labels(directories[0], "BraTS-GLI-00005-100", 2, 1, 1)
    write_labels(directories[1], "BraTS-GLI-00005-100", 2, 1, 3, 4)
    assert score_first_case() == {"WT": 1, "TC": 1, "ET": 0, "RC": 0}
    assert score_first_case(regions=["tc", "WT"]) == {"WT": 1, "TC": 1}


@pytest.mark.parametrize("regions", [["WT"], ["TC"], ["ET"], ["WT", "ET"], ["TC", "ET"]])
def test_model_of_a_region_subset_is_scored_on_that_subset(regions, directories, score_first_case):
    write_labels(directories[1], "FeTS21_1", 2, 1, 4)
    ground_truth = read_volume(directories[1] / "FeTS21_1.nii.gz")
    task = TaskSettings(regions=regions).apply(GLIOMA)
    perfect = task.regions_to_labels(task.labels_to_regions(FETS.decode(ground_truth, task, directories[1])))
    write_volume(
        directories[0] / "FeTS21_1.nii.gz", FETS.encode(perfect, task), ground_truth.grid, FETS.format_description(task)
    )
    assert score_first_case() == dict.fromkeys(regions, 1)


def test_labels_option_accepts_a_descriptor_of_any_task(directories, score_first_case, tmp_path):
    write_labels(directories[0], "p1", 3, 1, 2)
    write_labels(directories[1], "p1", 1, 2, 3)
    with pytest.raises(FedsegError, match="--labels"):
        score_first_case()
    (tmp_path / "a").mkdir()
    path = write_descriptor(tmp_path / "a", {"liver": 1, "spleen": 2, "stomach": 3}, ["CT"])
    write_descriptor(directories[0], {"Liver": 3, "Spleen": 1, "Stomach": 2}, ["CT"])
    assert score_first_case(scheme=path) == {"liver": 1, "spleen": 1, "stomach": 1}


@pytest.mark.parametrize("values", [(1, 2, 3), (2, 1, 3)], ids=["labels converted", "predictions converted back"])
def test_same_label_values_under_different_schemes_are_rejected(values, directories, score_first_case):
    for directory in directories:
        write_labels(directory, "BraTS-GLI-00000-000", *values)
    path = write_descriptor(directories[0], NNUNET_LABELS)
    with pytest.raises(FedsegError, match="same label values"):
        score_first_case()
    assert score_first_case(scheme="decathlon") == {"WT": 1, "TC": 1, "ET": 1}
    assert score_first_case(prediction_scheme=path)["TC"] < 0.5


@pytest.mark.parametrize("release", ["BraTS-GLI-0000{}-100", "BraTS-MET-0000{}-000"])
def test_et_relabeled_to_4_is_not_read_as_a_cavity(release, directories, score_first_case):
    for directory in directories:
        for patient in (1, 2):
            write_labels(directory, release.format(patient), 2, 1, 4)
    with pytest.raises(FedsegError, match=r"match brats2024 .* fets .*--labels"):
        score_first_case()
    write_labels(directories[1], release.format(3), 2, 1, 3)
    assert score_first_case("truth_ml")["RC"] == 0.1


@pytest.mark.parametrize(("region", "mask"), [("WT", (1, 1, 1)), ("TC", (0, 1, 1)), ("ET", (0, 0, 1))])
def test_binary_mask_is_scored_as_the_selected_region(region, mask, directories, score_first_case):
    write_labels(directories[0], "FeTS21_1", *mask)
    write_labels(directories[1], "FeTS21_1", 2, 1, 4)
    with pytest.raises(FedsegError, match="--regions"):
        score_first_case(prediction_scheme="binary")
    assert score_first_case(prediction_scheme="binary", regions=region) == {region: 1}
    write_descriptor(directories[0], {"background": 0, "tumour": 1})
    assert score_first_case(regions=region) == {region: 1}


@pytest.mark.parametrize(
    "names",
    [("non-contrast-enhancing tumor", "contrast-enhancing tumor"), ("nCET", "CET"), ("necrosis", "active tumor")],
)
def test_tissue_name_synonyms_are_recognized(names, directories, score_first_case):
    write_labels(directories[0], "FeTS21_1", 1, 2, 3)
    write_labels(directories[1], "FeTS21_1", 2, 1, 4)
    write_descriptor(directories[0], {"edema": 1, names[0]: 2, names[1]: 3})
    assert score_first_case() == {"WT": 1, "TC": 1, "ET": 1}


def test_evaluate_rejects_a_scheme_that_lacks_model_labels(cohort, tmp_path):
    with pytest.raises(FedsegError, match=r"^\S+ is in the label scheme binary .* use predict and then score"):
        fedseg.evaluate(FORMAT_1_RUN, cohort, tmp_path / "out", labels="binary")
