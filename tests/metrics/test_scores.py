"""Dice, HD95, sensitivity and specificity, and the threshold of small-region suppression."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from medpy.metric import binary
from scipy import ndimage

from fedseg.metrics.results import (
    CaseResult,
    apply_volume_threshold,
    choose_volume_threshold,
    coarsen_mean,
    compute_mean_scores,
)
from fedseg.metrics.scores import score_case
from fedseg.tasks.brats.task import GLIOMA
from fedseg.tasks.registry import get_small_region_rule

ONE_MM = (1.0, 1.0, 1.0)


def make_nested_labels(rng, smoothness):
    field = ndimage.gaussian_filter(rng.standard_normal((14, 17, 12)), smoothness)
    return np.digitize(field, np.quantile(field, (0.5, 0.7, 0.9))).astype(np.uint8)


@given(st.integers(0, 10_000), st.sampled_from([0, 1, 3]), st.tuples(*[st.floats(0.5, 3)] * 3))
def test_scores_match_medpy(seed, smoothness, spacing):
    rng = np.random.default_rng(seed)
    predicted, ground_truth = make_nested_labels(rng, smoothness), make_nested_labels(rng, smoothness)
    for level, score in enumerate(score_case(predicted, ground_truth, GLIOMA, spacing)):
        masks = predicted > level, ground_truth > level
        expected = (
            binary.dc(*masks),
            binary.hd95(*masks, spacing),
            binary.sensitivity(*masks),
            binary.specificity(*masks),
        )
        assert (score.dice, score.hd95, score.sensitivity, score.specificity) == pytest.approx(expected, abs=1e-9)


@given(st.integers(0, 10_000), st.integers(0, 30), st.tuples(*[st.floats(0.5, 3)] * 3))
def test_hd95_matches_medpy_at_any_distance(seed, shift, spacing):
    rng = np.random.default_rng(seed)
    ground_truth = np.pad(make_nested_labels(rng, 3), ((0, 0), (0, 30), (0, 9)))
    predicted = np.roll(ground_truth, shift, axis=1) * (rng.random(ground_truth.shape) < 0.98)
    predicted[rng.random(ground_truth.shape) < rng.choice([0, 1e-3, 1e-2])] = 1
    expected = binary.hd95(predicted > 0, ground_truth > 0, spacing)
    assert score_case(predicted, ground_truth, GLIOMA, spacing)[0].hd95 == pytest.approx(expected, abs=1e-9)


def test_empty_and_missing_masks_follow_the_challenge_rules():
    empty = np.zeros((155, 240, 240), np.uint8)
    one_voxel = empty.copy()
    one_voxel[70, 100, 100] = 3

    def compute_scores(predicted, ground_truth):
        score = score_case(predicted, ground_truth, GLIOMA, ONE_MM)[2]
        return score.dice, round(score.hd95, 6), score.sensitivity, score.penalised

    assert compute_scores(empty, empty) == (1, 0, 1, False)
    assert compute_scores(one_voxel, empty) == compute_scores(empty, one_voxel) == (0, 373.128664, 0, True)
    assert compute_scores(None, one_voxel) == (0, 374, 0, True)


def test_hd95_can_be_skipped_without_changing_other_metrics():
    rng = np.random.default_rng(0)
    arguments = (make_nested_labels(rng, 1), make_nested_labels(rng, 1), GLIOMA, ONE_MM)
    scores = score_case(*arguments, with_hd95=False)
    assert scores == [replace(score, hd95=None) for score in score_case(*arguments)]
    mean = coarsen_mean(compute_mean_scores([scores])[0], patient_count=1)
    assert (mean.dice, mean.hd95) == (round(scores[0].dice, 3), None)


def make_result(predicted_voxels, true_voxels, split):
    predicted, ground_truth = np.zeros((2, 12, 12, 12), np.uint8)
    predicted.flat[:predicted_voxels], ground_truth.flat[:true_voxels] = 3, 3
    suppressed_score = score_case(predicted * 0, ground_truth, GLIOMA, ONE_MM)[-1]
    return (
        CaseResult("m", "c", "1", "1", split, score_case(predicted, ground_truth, GLIOMA, ONE_MM), suppressed_score),
        predicted,
        ground_truth,
    )


@pytest.mark.parametrize(("voxels", "true_voxels"), [(99, 0), (100, 0), (99, 300), (0, 0)])
def test_rescoring_equals_scoring_the_postprocessed_mask(voxels, true_voxels):
    scored, predicted, ground_truth = make_result(voxels, true_voxels, "unseen")
    processed = get_small_region_rule(GLIOMA).apply(predicted, ONE_MM, 100)
    assert apply_volume_threshold(scored, 100).scores == score_case(processed, ground_truth, GLIOMA, ONE_MM)
    assert (processed == 3).any() == (voxels >= 100)


def test_only_validation_cases_choose_the_volume_threshold():
    validation = [make_result(70, 0, "validation")[0], make_result(600, 600, "validation")[0]]
    assert (
        choose_volume_threshold(validation)
        == choose_volume_threshold([*validation, *[make_result(400, 0, "unseen")[0]] * 5])
        == 100
    )
