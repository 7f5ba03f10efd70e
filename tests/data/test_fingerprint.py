from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from fedseg.data.cohort.loading import load_cohort
from fedseg.data.config import DataSettings
from fedseg.data.fingerprint import Fingerprint, Histogram, compute_fingerprint
from fedseg.errors import FedsegError, ValidationErrors
from fedseg.planning.planner import with_measured_windows
from tests.helpers import read_nifti, rewrite_nifti
from tests.planning.ct_scans import SITES, write_ct_case

ALL_TRAIN = DataSettings(validation_share=0.0)
HELD_OUT = DataSettings(validation_share=0.3, unseen_institutions=["c"])


@given(st.lists(st.integers(-2000, 9999), min_size=1), st.floats(0, 100))
def test_histogram_statistics_of_hounsfield_units_match_numpy(values, percent):
    histogram = Histogram.from_values(values)
    assert histogram.compute_percentile(percent) == pytest.approx(np.percentile(values, percent), abs=1e-6)
    assert (histogram.mean, histogram.std) == pytest.approx((np.mean(values), np.std(values)))


def test_binning_removes_float32_rounding_error():
    assert Histogram.from_values([0.99999994, 1.0, 1.0000001, np.float32(2.7)]).root == {1.0: 3, 2.7: 1}


def test_sum_of_site_fingerprints_equals_pooled_fingerprint(ct_cohort, tmp_path):
    cohort = load_cohort(ct_cohort, ALL_TRAIN)
    sites = [replace(cohort, members=[member for member in cohort.members if member.client == site]) for site in SITES]
    serialized = [compute_fingerprint(site, tmp_path / "sites").model_dump_json() for site in reversed(sites)]
    summed = Fingerprint.sum([Fingerprint.model_validate_json(text) for text in serialized])
    assert summed.model_dump_json() == compute_fingerprint(cohort, tmp_path / "pooled").model_dump_json()
    assert summed.spacing[0].root == {7.0: 3, 8.0: 3, 9.0: 2, 10.0: 1}


def test_ct_window_uses_labeled_voxels_and_weights_cases_equally(ct_cohort, tmp_path):
    cohort = load_cohort(ct_cohort, ALL_TRAIN)
    window = with_measured_windows(cohort.task, compute_fingerprint(cohort, tmp_path)).channels[0].window
    cases = [member.case for member in cohort.members]
    organs = [read_nifti(case.images["CT"].path)[0][read_nifti(case.label)[0] > 0] for case in cases]
    values = np.concatenate(organs)
    weights = np.concatenate([np.full(organ.size, 1 / organ.size) for organ in organs])
    low, high = np.percentile(values, [0.5, 99.5], weights=weights, method="inverted_cdf")
    assert (window.low, window.high) == pytest.approx((low, high), abs=1)
    assert window.mean == pytest.approx(np.average(values, weights=weights), abs=0.05)
    assert window.deviation == pytest.approx(np.sqrt(np.cov(values, aweights=weights, bias=True)), abs=0.05)


@pytest.mark.parametrize(
    ("values", "message"), [([], "No training case has a labelled voxel"), ([7, 7], "nearly all 7")]
)
def test_degenerate_ct_window_is_rejected(values, message, ct_cohort):
    geometry = [Histogram.from_values(1)] * 3
    fingerprint = Fingerprint(spacing=geometry, extent=geometry, intensities={"CT": Histogram.from_values(values)})
    with pytest.raises(FedsegError, match=message):
        with_measured_windows(load_cohort(ct_cohort, ALL_TRAIN).task, fingerprint)


def test_fingerprint_depends_only_on_training_cases(writable_ct_cohort, tmp_path):
    cohort = load_cohort(writable_ct_cohort, HELD_OUT)
    before = compute_fingerprint(cohort, tmp_path)
    held_out = [member for member in cohort.members if member.split != "train"]
    assert {member.split for member in held_out} == {"validation", "unseen"}
    for member in held_out:
        write_ct_case(writable_ct_cohort, member.case.id, (0.5, 0.5, 0.5), (30, 9, 30), 900)
    assert compute_fingerprint(cohort, tmp_path) == before
    training_id = next(member.case.id for member in cohort.members if member.split == "train")
    write_ct_case(writable_ct_cohort, training_id, organ_hu=900)
    assert compute_fingerprint(cohort, tmp_path).intensities != before.intensities


def test_scans_are_read_once_unless_the_cache_is_corrupt(ct_cohort, tmp_path, monkeypatch):
    cohort = load_cohort(ct_cohort, ALL_TRAIN)
    first = compute_fingerprint(cohort, tmp_path)
    cache_file = next(tmp_path.rglob("*.json.gz"))
    cache_file.write_bytes(cache_file.read_bytes()[:-8] + bytes(8))
    assert compute_fingerprint(cohort, tmp_path) == first
    monkeypatch.delattr("fedseg.data.fingerprint.load_case")
    assert compute_fingerprint(cohort, tmp_path) == first


def test_invalid_training_case_reports_the_errors_of_all_splits(writable_ct_cohort, tmp_path):
    for case in ("a0", "a1", "b2", "c1"):
        rewrite_nifti(writable_ct_cohort / "imagesTr" / f"{case}_0000.nii.gz", lambda scan, affine: (0 * scan, affine))
    with pytest.raises(ValidationErrors) as error:
        compute_fingerprint(load_cohort(writable_ct_cohort, HELD_OUT), tmp_path)
    assert [problem[:2] for problem in error.value.problems] == ["a0", "a1", "b2", "c1"]


@pytest.mark.parametrize("histogram", [{}, {1.0: 2}, {0.0: 1}, {float("nan"): 1}, {1.0: 2, 2.0: -1}])
def test_inconsistent_fingerprint_is_rejected(histogram):
    with pytest.raises(ValidationError):
        Fingerprint(spacing=[{1.0: 1}, {1.0: 1}, histogram], extent=[{9.0: 1}] * 3, intensities={})
