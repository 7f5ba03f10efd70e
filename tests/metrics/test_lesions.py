"""BraTS 2023's lesion-wise scores and NSD, against worked examples, DeepMind's library and the official scorer."""

import numpy as np
import pytest
import surface_distance as deepmind
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import fedseg
from fedseg import FedsegError
from fedseg.metrics.lesions import score_lesions
from fedseg.metrics.results import CASE_COLUMNS, SCORE_COLUMNS, CaseResult, write_results
from fedseg.metrics.scores import score_case
from fedseg.metrics.surface import compute_area_weighted_hd95, compute_nsd
from fedseg.support.tables import read_table
from fedseg.tasks.brats.task import BRATS2024, GLIOMA, build_brats_task
from fedseg.tasks.config import ExtraMetrics
from fedseg.tasks.registry import NAMED_LESION_RULES
from fedseg.tasks.task import LesionRule
from tests.helpers import write_nifti

pytestmark = pytest.mark.filterwarnings("ignore:Please import `:DeprecationWarning")

GLIOMAS, MENINGIOMAS, METASTASES = (NAMED_LESION_RULES[f"lesion-{name}"] for name in ("gli", "men", "met"))
ONE_MM = (1.0, 1.0, 1.0)
SPACINGS = st.one_of(st.just(ONE_MM), st.tuples(*[st.floats(0.4, 3)] * 3))


def make_random_mask(rng, foreground_fraction):
    field = ndimage.gaussian_filter(rng.standard_normal((16, 21, 26)), rng.choice([0.8, 1.5, 3]))
    return field > np.quantile(field, 1 - foreground_fraction)


def make_cubes(*offsets, size=4):
    mask = np.zeros((12, 12, 40), bool)
    for offset in offsets:
        mask[2 : 2 + size, 2 : 2 + size, offset : offset + size] = True
    return mask


def compute_reference_distances(first, second, spacing):
    """Return DeepMind's surface distances in NIfTI axis order, as the official scorer does."""
    return deepmind.compute_surface_distances(first.T, second.T, spacing[::-1])


def compute_reference_scores(predicted, ground_truth, spacing, rule):
    """Return (Dice, HD95) by the published procedure, without cropping."""
    element = ndimage.generate_binary_structure(3, 2)
    dilated, lesion_count = ndimage.label(
        ndimage.binary_dilation(ground_truth, element, rule.dilation_count), np.ones((3, 3, 3))
    )
    components, component_count = ndimage.label(predicted, np.ones((3, 3, 3)))
    scores, used = [], set()
    for lesion_id in range(1, lesion_count + 1):
        lesion = ground_truth & (dilated == lesion_id)
        touching = set(components[ndimage.binary_dilation(lesion, element, rule.dilation_count)]) - {0}
        used |= touching
        match = np.isin(components, list(touching))
        if lesion.sum() * np.prod(spacing) <= rule.negligible_mm3:
            continue
        distance = (
            deepmind.compute_robust_hausdorff(compute_reference_distances(lesion, match, spacing), 95)
            if touching
            else 374
        )
        scores.append((deepmind.compute_dice_coefficient(lesion, match), distance))
    scores += [(0, 374)] * (component_count - len(used))
    return tuple(np.mean(scores, axis=0)) if scores else (1, 0)


@given(st.integers(0, 10_000), st.integers(0, 40), SPACINGS)
def test_hd95_and_nsd_match_deepmind(seed, shift, spacing):
    rng = np.random.default_rng(seed)
    ground_truth = np.pad(make_random_mask(rng, 0.3), ((0, 0), (0, 40), (0, 0)))
    predicted = np.roll(ground_truth, shift // rng.choice([1, 20]), axis=1) ^ (
        rng.random(ground_truth.shape) < rng.choice([0, 1e-3])
    )
    distances = compute_reference_distances(ground_truth, predicted, spacing)
    assert compute_area_weighted_hd95(predicted, ground_truth, spacing) == pytest.approx(
        deepmind.compute_robust_hausdorff(distances, 95)
    )
    assert compute_nsd(predicted, ground_truth, spacing, 1) == pytest.approx(
        deepmind.compute_surface_dice_at_tolerance(distances, 1)
    )


@given(st.integers(0, 10_000), st.sampled_from([GLIOMAS, METASTASES, LesionRule(2, 10)]), SPACINGS)
def test_lesion_scores_match_the_published_procedure(seed, rule, spacing):
    rng = np.random.default_rng(seed)
    ground_truth = make_random_mask(rng, 0.02)
    predicted = (np.roll(ground_truth, 1, axis=0) & make_random_mask(rng, 0.7)) | make_random_mask(rng, 0.01)
    assert score_lesions(predicted, ground_truth, spacing, rule) == pytest.approx(
        compute_reference_scores(predicted, ground_truth, spacing, rule)
    )


def test_lesion_scores_of_worked_examples():
    def compute_scores(predicted, ground_truth, rule=GLIOMAS):
        return tuple(score_lesions(predicted, ground_truth, ONE_MM, rule))

    assert compute_scores(make_cubes(), make_cubes()) == (1, 0)
    assert compute_scores(make_cubes(), make_cubes(2)) == compute_scores(make_cubes(2), make_cubes()) == (0, 374)
    # One false-positive voxel halves a perfect score.
    assert compute_scores(make_cubes(2) | make_cubes(30, size=1), make_cubes(2)) == (0.5, 187)
    # 27 mm^3 is below the minimum volume for gliomas, but not for metastases.
    ground_truth = make_cubes(2) | make_cubes(30, size=3)
    assert compute_scores(make_cubes(2), ground_truth) == compute_scores(ground_truth, ground_truth) == (1, 0)
    assert compute_scores(make_cubes(2), ground_truth, METASTASES) == (0.5, 187)
    # Three dilations close a gap of six voxels, and one does not.
    assert compute_scores(make_cubes(2), make_cubes(2, 12))[0] == pytest.approx(2 / 3)
    assert (
        compute_scores(make_cubes(2), make_cubes(2, 13))
        == compute_scores(make_cubes(2), make_cubes(2, 12), MENINGIOMAS)
        == (0.5, 187)
    )


def test_optional_metrics_of_empty_and_missing_masks():
    def compute_extras(predicted, ground_truth):
        score = score_case(predicted, ground_truth, GLIOMA, ONE_MM, ExtraMetrics(GLIOMAS, nsd=True))[0]
        return score.lesion_dice, score.lesion_hd95, score.nsd

    empty, tumor = make_cubes().view(np.uint8), make_cubes(2).view(np.uint8)
    assert compute_extras(empty, empty) == compute_extras(tumor, tumor) == (1, 0, 1)
    assert compute_extras(None, tumor) == compute_extras(empty, tumor) == compute_extras(tumor, empty) == (0, 374, 0)


@pytest.mark.parametrize(
    ("case", "requested", "rule"),
    [
        ("BraTS-GLI-00001-000", [], GLIOMAS),
        ("BraTS-SSA-00001-000", [], GLIOMAS),
        ("BraTS-PED-00001-000", ["nsd"], GLIOMAS),
        ("BraTS-MEN-00001-000", [], MENINGIOMAS),
        ("BraTS-MET-00001-000", ["lesion"], METASTASES),
        ("BraTS-GLI-00001-100", [], None),
        ("FeTS21_Training_001", [], None),
        ("FeTS21_Training_001", "lesion", GLIOMAS),
        ("own", ["lesion", "lesion-met"], METASTASES),
    ],
)
def test_lesion_rule_follows_the_sub_challenge(case, requested, rule):
    assert ExtraMetrics.select(requested, case, GLIOMA).lesion_rule == rule


def test_later_release_with_the_same_ids_gets_no_default_lesion_scores():
    assert ExtraMetrics.select([], "BraTS-MET-00001-000", build_brats_task(BRATS2024.values)).lesion_rule is None


def test_results_have_only_the_columns_that_every_case_has(tmp_path):
    tumor = make_cubes(2).view(np.uint8)
    results = [
        CaseResult("m", "c", "1", "1", "unseen", score_case(tumor, tumor, GLIOMA, ONE_MM, extras))
        for extras in (ExtraMetrics(GLIOMAS, nsd=True), ExtraMetrics(nsd=True))
    ]
    write_results(tmp_path / "cases.csv", results, "")
    assert set(read_table(tmp_path / "cases.csv")[0]) == {*CASE_COLUMNS, *SCORE_COLUMNS, "cohort", "nsd"}


def test_score_adds_lesion_metrics_for_brats_2023_by_default(cli, tmp_path):
    ground_truth = 3 * (make_cubes(2) | make_cubes(30, size=3)).astype(np.uint8)
    write_nifti(tmp_path / "labels" / "BraTS-MET-00001-000-seg.nii.gz", ground_truth, np.eye(4))
    write_nifti(tmp_path / "predicted" / "BraTS-MET-00001-000.nii.gz", ground_truth * make_cubes(2), np.eye(4))
    result = cli("score", tmp_path / "predicted", tmp_path / "labels", "--out", tmp_path / "scores.csv")
    assert "BraTS 2023" in " ".join(result.output.split())
    row = read_table(tmp_path / "scores.csv")[0]
    assert (row["lesion_dice"], row["lesion_hd95"], row.get("nsd")) == ("0.5", "187.0", None)
    with pytest.raises(FedsegError, match="'lesions' is not an optional metric"):
        fedseg.score(tmp_path / "predicted", tmp_path / "labels", tmp_path / "scores.csv", metrics=["lesions"])


def test_real_predictions_match_the_official_scorer(real_data, tmp_path):
    sheet = fedseg.score(
        real_data / "predictions", real_data / "brats2018-1mm", tmp_path / "scores.csv", metrics=["lesion", "nsd"]
    )
    official = {
        "Brats18_2013_11_1": [(0.378781, 26.419690), (0.083280, 197.677078), (0.122211, 197.136567)],
        "Brats18_2013_20_1": [(0.114851, 49.203658), (0.002918, 54.009258), (0, 374)],
    }
    for case, expected in official.items():
        scores = sheet.to_frame().set_index("case").loc[case, ["lesion_dice", "lesion_hd95"]]
        np.testing.assert_allclose(scores, expected, atol=1e-6)
