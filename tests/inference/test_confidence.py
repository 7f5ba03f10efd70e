"""The confidence score of a prediction without ground truth."""

import numpy as np
import pytest

import fedseg
from fedseg.inference.postprocessing import HIGH_PROBABILITY, LOW_PROBABILITY, compute_confidence, is_doubtful
from fedseg.support.tables import read_table
from fedseg.tasks.task import RegionPrior
from tests.helpers import FORMAT_1_RUN, MODALITIES, get_scan_path, read_nifti

CASE = "FeTS21_Test_130"


def compute_from_voxels(*regions, **prior):
    """Each region lists the probabilities of the first of 100 voxels of 1 mL. All regions get the same `prior`."""
    probabilities = np.array([np.pad(np.array(region, float), (0, 100 - len(region))) for region in regions])
    volumes_ml = {str(index): float((region > 0.5).sum()) for index, region in enumerate(probabilities)}
    priors = [RegionPrior(region=name, **prior) for name in volumes_ml if prior]
    counts = np.stack([(probabilities > limit).sum(axis=1) for limit in (LOW_PROBABILITY, HIGH_PROBABILITY)], axis=1)
    return compute_confidence(counts, volumes_ml, (probabilities > 0.5).any(axis=0).mean(), priors)


def test_confidence_falls_with_the_fraction_of_uncertain_voxels():
    assert compute_from_voxels([1, 1, 1]) == 1
    assert compute_from_voxels([1, 1, 1, 0.3]) == pytest.approx(6 / 7, abs=1e-4)


@pytest.mark.parametrize(
    ("prior", "expected"), [({"presence": 1.0}, 1 / 13), ({}, 1 / 7), ({"presence": 0.5}, 1), ({"presence": 0.1}, 1)]
)
def test_missing_region_is_weighted_by_its_training_prevalence(prior, expected):
    assert compute_from_voxels([1, 1], *[[]] * 12, **prior) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("voxel_count", "expected"), [(1, 2 / 5), (4, 1), (16, 1), (64, 2 / 5)])
def test_volume_outside_the_training_range_bounds_the_confidence(voxel_count, expected):
    assert compute_from_voxels([1] * voxel_count, presence=1.0, min_ml=4.0, max_ml=16.0) == pytest.approx(expected)


@pytest.mark.parametrize("voxels", [[], [1] * 99])
def test_empty_and_full_masks_are_doubtful_without_priors(voxels):
    assert is_doubtful(compute_from_voxels(voxels))


def test_confidence_is_invariant_to_upsampling(cohort):
    model = fedseg.load(FORMAT_1_RUN)
    scans, affines = zip(*(read_nifti(get_scan_path(cohort, CASE, channel)) for channel in MODALITIES), strict=True)
    finer = [np.kron(scan, np.ones((2, 2, 2), scan.dtype)) for scan in scans]
    expected = model.segment(scans, affines[0]).confidence
    assert model.segment(finer, affines[0] @ np.diag([0.5, 0.5, 0.5, 1])).confidence == pytest.approx(
        expected, abs=1e-3
    )


def test_run_predict_and_segment_report_the_same_confidence(finished_run, cohort, tmp_path):
    row = read_table(finished_run.cases)[0]
    fedseg.predict(finished_run.path, cohort / row["case"], tmp_path)
    in_memory = fedseg.load(finished_run.path).segment(
        [get_scan_path(cohort, row["case"], channel) for channel in MODALITIES]
    )
    (written,) = read_table(tmp_path / "volumes.csv")
    assert float(written["confidence"]) == in_memory.confidence == pytest.approx(float(row["confidence"]), abs=1e-3)


@pytest.mark.parametrize("threshold", [0.0, 1.0])
def test_predict_flags_cases_below_the_confidence_threshold(threshold, cohort, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("fedseg.inference.postprocessing.MIN_CONFIDENCE", threshold)
    fedseg.predict(FORMAT_1_RUN, cohort / CASE, tmp_path)
    (row,) = read_table(tmp_path / "volumes.csv")
    assert 0 < float(row["confidence"]) < 1
    assert row["doubtful"] == str(bool(threshold))
    assert (f"review them first: {CASE}" in caplog.text) == bool(threshold)
