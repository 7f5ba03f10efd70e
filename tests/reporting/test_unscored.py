"""Regions and cases without a score, and the statistics of small cohorts."""

import shutil
from statistics import fmean

import numpy as np
import pandas as pd
import pytest

import fedseg
from fedseg.commands.report import build_summary_tables
from fedseg.metrics.results import CaseResult, MeanResult, compute_mean_scores, write_means, write_results
from fedseg.metrics.scores import score_case
from fedseg.reporting.charts import Chart
from fedseg.reporting.scores import compute_wilcoxon_p_value
from fedseg.tasks.brats.task import GLIOMA
from fedseg.tasks.config import ExtraMetrics, TaskSettings
from fedseg.tasks.spec import build_task
from fedseg.tasks.task import IGNORED
from tests.helpers import write_nifti
from tests.reporting.fixtures import build_report_items, get_table_frame, make_case_rows, write_run

TASK = build_task([], ["organ", "lesion", "placeholder"])
# (prediction, ground truth). The organ scores 1, 0.5 and 1; the lesion 0, in the first case only.
CASES = {
    "missed": ([1, 1, 0, 0], [1, 1, 2, 0]),
    "shifted": ([0, 1, 1, 0], [1, 1, 0, 0]),
    "exact": ([1, 1, 0, 0], [1, 1, 0, 0]),
    "ignored": ([1, 1, 0, 0], [IGNORED] * 4),
}
ORGAN_DICE = 2.5 / 3


def to_volume(voxels):
    return np.array(voxels, np.uint8).reshape(1, 2, 2)


def score_voxels(prediction, ground_truth, task=TASK):
    return score_case(
        prediction and to_volume(prediction), to_volume(ground_truth), task, (1, 1, 1), ExtraMetrics(nsd=True)
    )


def test_two_empty_masks_have_a_score_only_in_brats():
    assert [score.dice for score in score_voxels([1, 0, 0, 3], [1, 0, 0, 0])] == [1, None, 0]
    assert [score.dice for score in score_voxels([1, 0, 0, 0], [1, 0, 0, 0], GLIOMA)] == [1, 1, 1]
    assert score_voxels([0] * 4, [0] * 4, TaskSettings(regions="ET").apply(GLIOMA))[0].dice == 1


@pytest.mark.parametrize("task", [TASK, GLIOMA])
@pytest.mark.parametrize("prediction", [[1, 1, 0, 0], None])
def test_fully_ignored_case_has_no_score(task, prediction):
    scores = score_voxels(prediction, [IGNORED] * 4, task)
    assert {(score.dice, score.hd95, score.nsd, score.penalised) for score in scores} == {(None, None, None, False)}


def test_score_averages_each_region_over_its_scored_cases(tmp_path):
    (tmp_path / "task.toml").write_text("labels = { organ = 1, lesion = 2, placeholder = 3 }\nignore = 255")
    for case, volumes in CASES.items():
        for directory, voxels in zip(("predictions", "labels"), volumes, strict=True):
            write_nifti(tmp_path / directory / f"{case}.nii.gz", to_volume(voxels), np.eye(4))
    output = tmp_path / "scores.csv"
    sheet = fedseg.score(tmp_path / "predictions", tmp_path / "labels", output, tmp_path / "task.toml", metrics="nsd")
    summary = sheet.summary.to_frame()
    assert summary["Scored cases"].tolist() == [3, 1, 0]
    np.testing.assert_allclose(summary["Dice mean"], [ORGAN_DICE, 0, np.nan])
    for scores in (sheet.to_frame(), fedseg.read_scores(output)):
        np.testing.assert_allclose(scores.groupby("region", sort=False)["dice"].mean(), summary["Dice mean"])
        assert scores["nsd"].count() == 4


@pytest.fixture
def run_directory(tmp_path):
    """A run with CASES at one held-out institution, out of a cohort of 20."""
    directory = write_run(tmp_path / "run", make_case_rows([1]), cohort="synthetic data, 20 cases")
    results = [
        CaseResult("federated", case, "a", "a", "unseen", score_voxels(*CASES[case]), confidence=0.5) for case in CASES
    ]
    write_results(directory / "evaluation" / "cases.csv", results, "synthetic data, 20 cases")
    return directory


@pytest.mark.usefixtures("stub_figures")
def test_report_averages_regions_over_scored_cases_and_captions_their_count(run_directory, tmp_path):
    (row,) = get_table_frame("unseen-methods", run_directory).to_dict("records")
    assert (row["Cases"], row["Dice lesion"]) == (3, 0)
    assert (row["Dice organ"], row["Dice AVG"]) == pytest.approx((ORGAN_DICE, fmean([ORGAN_DICE, 0])))
    assert np.isnan(row["Dice placeholder"])
    assert list(get_table_frame("unseen-absent-regions", run_directory).index) == [
        "run, with lesion",
        "run, without lesion",
    ]
    caption = "3 unseen cases; data set: synthetic data, 20 cases"
    assert build_summary_tables([run_directory])[0][1] == caption
    fedseg.report(run_directory, tmp_path / "report")
    assert caption in (tmp_path / "report" / "tables" / "unseen-methods.md").read_text()


def test_region_without_scores_has_no_p_value(run_directory, tmp_path):
    other_directory = write_run(tmp_path / "other", make_case_rows([1]))
    shutil.copy(run_directory / "evaluation" / "cases.csv", other_directory / "evaluation")
    table = build_report_items(run_directory, other_directory)["unseen-p-values"]
    cells = dict(zip(table.column_names, table.rows[0], strict=True))
    assert (cells["Dice organ"].text, cells["Dice placeholder"].text) == ("1", "n/a")
    assert np.isnan(table.to_frame().loc[0, "HD95 (mm) placeholder"])


def test_split_without_scores_has_tables_but_no_charts(run_directory):
    result = CaseResult("federated", "ignored", "a", "a", "unseen", score_voxels(*CASES["ignored"]), confidence=0.5)
    write_results(run_directory / "evaluation" / "cases.csv", [result], "synthetic data")
    items = build_report_items(run_directory)
    assert items["unseen-methods"].scope == "0 unseen cases"
    assert not [slug for slug, item in items.items() if slug.startswith("unseen") and isinstance(item, Chart)]


def test_client_means_are_weighted_by_their_scored_cases(tmp_path):
    directory = write_run(tmp_path / "run", make_case_rows([1], regions=TASK.region_names))
    scores = [score_voxels(*volumes) for volumes in CASES.values()]
    means = [
        MeanResult("federated", client, "unseen", 2, compute_mean_scores(cases))
        for client, cases in {"a": scores[:2], "b": scores[2:]}.items()
    ]
    write_means(directory / "evaluation" / "means.csv", means, "synthetic data")
    row = get_table_frame("run-means", directory).loc["All, unseen"]
    np.testing.assert_allclose(row[["Dice organ", "Dice lesion", "Dice placeholder"]], [ORGAN_DICE, 0, np.nan])


def test_format_2_client_means_are_weighted_by_their_cases(tmp_path):
    directory = write_run(tmp_path / "run", make_case_rows([1], regions=["organ"]))
    (directory / "evaluation" / "means.csv").write_text(
        "model,client,split,cases,region,dice,hd95\nm,a,unseen,1,organ,0.2,1\nm,b,unseen,3,organ,0.6,1\n"
    )
    assert get_table_frame("run-means", directory).loc["All, unseen", "Dice organ"] == pytest.approx(0.5)


@pytest.mark.parametrize("clients", [("a",), ("a", "b")], ids=["one hospital", "two with equal means"])
def test_interval_is_at_least_as_wide_as_that_over_cases(clients, tmp_path):
    directory = write_run(tmp_path / "run", make_case_rows([0, 0, 1, 1] * 25, clients=clients, split="unseen"))
    (interval,) = get_table_frame("unseen-reliability", directory)["Dice 95% interval"]
    assert list(map(float, interval.split(" to "))) == pytest.approx([0.4, 0.6], abs=0.02)


@pytest.mark.parametrize("zero_count", [0, 20])
def test_wilcoxon_stays_exact_with_ties(zero_count):
    differences = pd.Series([1, 1, 2, 3, 4] + [0] * zero_count)
    assert compute_wilcoxon_p_value(differences, 0 * differences) == pytest.approx(2 / 2**5)
