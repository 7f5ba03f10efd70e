"""Complete reports, and their statistics."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedseg
from fedseg.metrics.results import CaseResult, write_results
from fedseg.metrics.scores import Score
from fedseg.reporting.results import load_methods
from fedseg.reporting.scores import apply_holm_correction, compute_bootstrap_interval, compute_wilcoxon_p_value
from fedseg.support.tables import read_table
from fedseg.tasks.brats import published
from fedseg.tasks.partitions import load_partition_spec
from tests.helpers import write_partition
from tests.reporting.fixtures import build_report_items

COMPLETE_COHORT = "FeTS 2021, 341 cases"


def write_table_3_run(directory, cohort=COMPLETE_COHORT, change=0.0, excluded_client=None):
    """Write an evaluation in which every case has the scores of its client in the paper's Table 3."""
    results = []
    for client, entry in load_partition_spec("fets2021").clients.items():
        if client in published.TABLE_3 and client != excluded_client:
            row = published.TABLE_3[client]
            scores = [
                Score(region, row[index] + change, row[4 + index], 1, 1, False, 1, 1)
                for index, region in enumerate(("WT", "TC", "ET"))
            ]
            results += [
                CaseResult("m", f"{client}-{number}", client, entry.institution, "unseen", scores)
                for number in range(entry.cases)
            ]
    write_results(directory / "evaluation" / "cases.csv", results, cohort)
    return directory


def test_client_rows_of_table_3_average_to_its_all_row(tmp_path):
    name, cases, *means = build_report_items(write_table_3_run(tmp_path / "paper"))["unseen-clients-paper"].rows[-1]
    assert (name.text, cases.value) == ("All", 84)
    assert [mean.value for mean in means[:4]] == pytest.approx([0.912, 0.872, 0.759, 0.848], abs=0.001)
    assert [mean.value for mean in means[4:]] == pytest.approx([6.16, 8.81, 38.50, 17.82], abs=0.01)


@pytest.mark.parametrize(
    ("cohort", "quoted"),
    [(COMPLETE_COHORT, True), ("FeTS 2021, 340 of 341 cases", False), ("synthetic data, 341 cases", False)],
)
def test_paper_is_quoted_only_for_its_complete_cohort(cohort, quoted, tmp_path):
    assert ("quoted-table-4" in build_report_items(write_table_3_run(tmp_path, cohort))) == quoted


def test_cells_are_ranked_and_significant_differences_marked(tmp_path):
    runs = [
        write_table_3_run(tmp_path / name, change=change) for name, change in {"a": 0, "b": 0.01, "c": -0.01}.items()
    ]
    rows = build_report_items(*runs)["unseen-methods"].rows
    assert [(row[2].rank, row[2].significant) for row in rows] == [("second", False), ("best", True), (None, True)]
    assert not any(row[6].significant for row in rows)


def test_runs_on_different_cases_are_not_paired(tmp_path):
    items = build_report_items(
        write_table_3_run(tmp_path / "a"), write_table_3_run(tmp_path / "b", change=0.01, excluded_client="9")
    )
    assert "different cases" in items["unseen-methods"].note
    assert "unseen-p-values" not in items
    assert not any(cell.rank or cell.significant for row in items["unseen-methods"].rows for cell in row)


def test_holm_correction_excludes_missing_p_values():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.6])
    np.testing.assert_allclose(apply_holm_correction([0.04, np.nan, 0.01]), [0.04, np.nan, 0.02])


def test_wilcoxon_p_value_matches_scipy():
    first, second = map(pd.Series, np.random.default_rng(0).random((2, 30)))
    assert compute_wilcoxon_p_value(first, second) == pytest.approx(stats.wilcoxon(first, second).pvalue)
    assert compute_wilcoxon_p_value(first, first) == 1
    tied, other = map(pd.Series, np.random.default_rng(0).integers(9, size=(2, 200)))
    assert compute_wilcoxon_p_value(tied + 1, other) == pytest.approx(stats.wilcoxon(tied + 1, other).pvalue, rel=1e-9)


def test_bootstrap_interval_spans_cases_and_institutions():
    index = pd.MultiIndex.from_arrays([np.arange(100) // 50, np.arange(100)], names=["institution", "case"])
    dice = pd.DataFrame({"organ": np.arange(100) // 50}, index, dtype=float)
    assert compute_bootstrap_interval(dice, ["case", "institution"]) == (0, 1)
    assert compute_bootstrap_interval(dice, ["case"]) == pytest.approx((0.4, 0.6), abs=0.02)


def test_only_runs_that_differ_in_seed_form_one_method(train, finished_run, tmp_path):
    runs = [finished_run.path, train("again", "seed=1").path, train("other", "training.steps=1").path]
    assert [(method.name, len(method.runs)) for method in load_methods(runs)] == [("tiny", 2), ("other", 1)]
    rows = [(case.case, "14" if case.client == "11" else case.client) for case in finished_run.read_manifest().cases]
    repartitioned = train("moved", f"data.partition={write_partition(tmp_path / 'other.csv', rows)}")
    assert len(load_methods([finished_run.path, repartitioned.path])) == 2


def test_client_names_are_escaped_in_every_format(train, writable_cohort, tmp_path):
    special_name = r"=<b>$x_1$ & \input 5%|"
    cases = sorted(path.name for path in writable_cohort.iterdir() if path.is_dir())
    write_partition(
        writable_cohort / "partitioning_2.csv",
        [(case, special_name if index < 5 else "../b") for index, case in enumerate(cases)],
    )
    run = train("run", "data.definition=none", "mode=local", data=writable_cohort)
    page = fedseg.report([run.path], tmp_path / "report").read_text()
    exported = {
        suffix: (tmp_path / f"report/tables/validation-clients-run.{suffix}").read_text()
        for suffix in ("csv", "md", "tex")
    }
    assert "=&lt;b&gt;$x_1$ &amp; " in page
    assert f"\n'{special_name}," in exported["csv"]
    assert r"=\<b\>\$x\_1\$ \& \\input 5%\|" in exported["md"]
    assert r"\$x\_1\$ \& \textbackslash{}input 5\%" in exported["tex"]
    assert special_name in {row["client"] for row in read_table(run.cases)}
    assert len(list((run.path / "models").iterdir())) == 2
    assert (tmp_path / "report/figures/cross-client-run.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.usefixtures("stub_figures")
def test_report_is_self_contained_and_needs_only_the_run_directory(finished_run, tmp_path):
    page = fedseg.report([shutil.copytree(finished_run.path, tmp_path / "moved")], tmp_path / "report").read_text()
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:", "#part"}
    assert "Best, median and worst" in page
    assert "Synthetic data." in page
    assert all("synthetic" in path.read_text() for path in (tmp_path / "report/tables").iterdir())


def test_tensorboard_reads_the_loss_curve(finished_run):
    events = EventAccumulator(str(finished_run.path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss/all")] == pytest.approx(
        [metrics.loss for metrics in finished_run.read_rounds()]
    )
