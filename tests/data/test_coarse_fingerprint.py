"""A coarse fingerprint keeps the statistics that the planner uses, and nothing that identifies a scan."""

from dataclasses import replace

import numpy as np
import pytest

from fedseg.data.coarse_fingerprint import coarsen_fingerprint, compute_coarse_fingerprints, pool_fingerprints
from fedseg.data.cohort.loading import load_cohort
from fedseg.data.config import DataSettings
from fedseg.data.fingerprint import INTENSITY_SAMPLES, Fingerprint, Histogram, RegionCounts, compute_fingerprint
from fedseg.errors import FedsegError
from fedseg.planning.planner import with_measured_windows

ALL_TRAIN = DataSettings(validation_share=0.0)


def build_case_fingerprint(spacing=0.977, extent=171.3, volume_bin=7, laterality=1):
    histogram = Histogram.from_values(laterality)
    counts = RegionCounts(
        volume_bins=Histogram.from_values(volume_bin), relative_sides=[histogram] * 3, midline_sides=histogram
    )
    geometry = {"spacing": [Histogram.from_values(spacing)] * 3, "extent": [Histogram.from_values(extent)] * 3}
    return Fingerprint(**geometry, intensities={}, regions={"organ": counts})


def coarsen_cases(cases):
    return coarsen_fingerprint(Fingerprint.sum(cases), len(cases))


@pytest.mark.parametrize("patient_count", [4, 12])
@pytest.mark.parametrize(
    "outlier", [{"spacing": 4.321}, {"extent": 402.0}, {"volume_bin": 12}, {"volume_bin": 0}, {"laterality": -1}]
)
def test_distinctive_scan_leaves_the_fingerprint_unchanged(outlier, patient_count):
    others = [build_case_fingerprint(extent=170 + index) for index in range(patient_count - 1)]
    with_outlier, without_outlier = ([*others, build_case_fingerprint(**changes)] for changes in (outlier, {}))
    assert Fingerprint.sum(with_outlier) != Fingerprint.sum(without_outlier)
    assert coarsen_cases(with_outlier) == coarsen_cases(without_outlier)


def test_coarse_fingerprint_keeps_medians_laterality_and_common_volumes():
    cases = [build_case_fingerprint(volume_bin=volume_bin) for volume_bin in [0] * 3 + [3] + [6] * 4 + [7] * 4 + [12]]
    coarse = coarsen_cases(cases)
    assert (coarse.spacing[0].root, coarse.extent[0].root) == ({1.0: 13}, {180.0: 13})
    assert coarse.regions["organ"].volume_bins.root == {0: 3, 5: 5, 8: 5}
    assert coarsen_cases(cases[4:12] * 5).regions["organ"].volume_bins.root == {6: 20, 7: 20}
    assert coarse.regions["organ"].midline_sides.root == {1: 13}
    assert coarsen_cases(cases[:9]).regions["organ"].volume_bins.root == {}


def test_ct_window_is_within_one_step_of_the_exact_window(ct_cohort):
    cohort = load_cohort(ct_cohort, ALL_TRAIN)
    fingerprints = compute_coarse_fingerprints(cohort, None)
    assert all(value % 10 == 0 for fingerprint in fingerprints for value in fingerprint.intensities["CT"].root)
    actual, expected = (
        list(with_measured_windows(cohort.task, fingerprint).windows[0].model_dump().values())
        for fingerprint in (pool_fingerprints(fingerprints), compute_fingerprint(cohort, None))
    )
    np.testing.assert_allclose(actual, expected, atol=10)


@pytest.mark.parametrize("scale", [0.002, 1.0, 3000.0])
def test_intensities_in_other_units_are_rounded_relative_to_their_range(scale):
    values = np.linspace(0.13, 7.77, INTENSITY_SAMPLES) * scale
    case = build_case_fingerprint().model_copy(update={"intensities": {"PET": Histogram.from_values(values)}})
    coarse = coarsen_fingerprint(Fingerprint.sum([case] * 2), 2, non_hounsfield_channels={"PET"}).intensities["PET"]
    assert all(value == float(f"{value:.2g}") for value in coarse.root)
    actual = [coarse.compute_percentile(0.5), coarse.compute_percentile(99.5), coarse.mean, coarse.std]
    np.testing.assert_allclose(actual, [values[0], values[-1], values.mean(), values.std()], atol=0.4 * scale)


def test_visits_of_one_patient_give_no_fingerprint(ct_cohort):
    cohort = load_cohort(ct_cohort, ALL_TRAIN)
    members = [replace(member, case=replace(member.case, patient=member.client)) for member in cohort.members]
    with pytest.raises(FedsegError, match="No client has 2 training patients"):
        pool_fingerprints(compute_coarse_fingerprints(replace(cohort, members=members), None))
