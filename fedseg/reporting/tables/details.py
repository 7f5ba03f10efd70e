"""Tables that supplement the means: confidence intervals, HD95 penalties, absent regions and post-processing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from fedseg.reporting.scores import (
    MEAN_DICE,
    MethodScores,
    collect_global_scores,
    compute_bootstrap_interval,
    select_global_rows,
)
from fedseg.reporting.table import MAX_REGION_COLUMNS, MISSING, Cell, Table, format_number_cell
from fedseg.reporting.tables import CASES_COLUMN, METHOD_COLUMN, ScoreLayout
from fedseg.tasks.registry import has_builtin_regions


def build_reliability_table(method_scores: Sequence[MethodScores]) -> Table:
    """Return each method's mean Dice with its bootstrap interval, its spread over seeds and its worst client."""
    split = method_scores[0].split
    rows = list(map(_build_reliability_row, method_scores))
    if split == "validation":
        note = "The interval is from a bootstrap over cases. With few cases it is too narrow."
    elif all(scores.rows["institution"].nunique() == 1 for scores in method_scores):
        note = "The interval is from a bootstrap over the cases of one institution, and applies only to it."
    else:
        note = "The interval spans a bootstrap over cases and one over institutions. With few of them it is too narrow."
    if split == "unseen":
        note += " Seen minus unseen is the generalization gap: validation Dice minus Dice on held-out test cases."
    title = f"Reliability on the {split} cases"
    return Table(f"{split}-reliability", title, note, list(rows[0]), [list(row.values()) for row in rows])


def _build_reliability_row(scores: MethodScores) -> dict[tuple[str, str], Cell]:
    """Return the cells of one method in the reliability table, by column."""
    units = ["case"] if scores.split == "validation" else ["case", "institution"]
    interval = compute_bootstrap_interval(scores.by_seed_and_case["dice"][scores.regions], units)
    client_dice = scores.by_client[MEAN_DICE].dropna()
    row = {
        METHOD_COLUMN: Cell(scores.name),
        ("Dice", "mean"): format_number_cell(scores.mean[MEAN_DICE], 3),
        ("Dice", "95% interval"): Cell("{:.3f} to {:.3f}".format(*interval) if interval else MISSING),
        ("Seeds", "count"): format_number_cell(len(scores.by_seed), 0),
        ("Seeds", "deviation"): format_number_cell(scores.by_seed[MEAN_DICE].std(), 3),
        ("Worst client", "name"): Cell(client_dice.idxmin() if len(client_dice) else MISSING),
        ("Worst client", "Dice"): format_number_cell(client_dice.min(), 3),
    }
    if scores.split == "unseen":
        validation = collect_global_scores([scores.method], "validation")
        gap = validation[0].mean[MEAN_DICE] - scores.mean[MEAN_DICE] if validation else None
        row["", "Seen minus unseen"] = format_number_cell(gap, 3)
    return row


def build_hd95_table(method_scores: Sequence[MethodScores]) -> Table:
    """Return the mean and median HD95 per method and region, and how many scores are the empty-mask penalty."""
    split, regions = method_scores[0].split, method_scores[0].regions
    rows = []
    for scores in method_scores:
        row = [Cell(scores.name)]
        for region in regions:
            region_rows = scores.rows[scores.rows["region"] == region]
            row += [
                format_number_cell(scores.mean["hd95", region], 2),
                format_number_cell(region_rows["hd95"].median(), 2),
                Cell(f"{region_rows['penalised'].sum()} of {region_rows['hd95'].count()}"),
            ]
        rows.append(row)
    columns = [METHOD_COLUMN, *((region, name) for region in regions for name in ("mean", "median", "penalised"))]
    note = "If exactly one of prediction and ground truth is empty, HD95 is the image diagonal, which skews the mean."
    return Table(f"{split}-hd95", f"HD95 in mm on the {split} cases", note, columns, rows, regions=regions)


def build_absent_regions_table(method_scores: Sequence[MethodScores]) -> Table:
    """Return the mean scores of the cases with and without each region that is absent from some ground truth."""
    split, layout = method_scores[0].split, ScoreLayout(method_scores[0].regions)
    subsets = [subset for scores in method_scores for subset in _split_by_presence(scores)]
    if len(layout.regions) > MAX_REGION_COLUMNS:
        # All regions' scores in each row would make the table quadratic in their number.
        columns = [(metric.display_name, "of that region") for metric in layout.metric_set.metrics]
        rows = [_build_region_row(subset, region) for region, subset in subsets]
    else:
        columns = layout.columns
        rows = [
            [Cell(subset.name), format_number_cell(subset.case_count, 0), *layout.format_cells(subset.mean)]
            for _, subset in subsets
        ]
    absent_rows = pd.concat([scores.rows.query("truth_ml == 0") for scores in method_scores])
    outcome = "Dice 1" if absent_rows["dice"].eq(1).any() or has_builtin_regions(layout.regions) else "no score"
    note = f"A region that is absent from the ground truth has {outcome} if it is not predicted, and Dice 0 otherwise."
    title = f"{split.capitalize()} cases by presence of each region in the ground truth"
    return Table(f"{split}-absent-regions", title, note, [METHOD_COLUMN, CASES_COLUMN, *columns], rows)


def _split_by_presence(scores: MethodScores) -> Iterator[tuple[str, MethodScores]]:
    """For each region that some ground truth lacks, yield it with the scores of the cases with it, and without it."""
    scored_rows = scores.rows[scores.rows["case"].isin(scores.by_case[MEAN_DICE].dropna().index)]
    for region, region_rows in scored_rows.dropna(subset="truth_ml").groupby("region", sort=False):
        cases, is_absent = region_rows["case"], region_rows["truth_ml"] == 0
        if is_absent.any() and region_rows["dice"].count():
            for word, case_ids in (("with", cases[~is_absent]), ("without", cases[is_absent])):
                if len(case_ids):
                    yield region, scores.select_cases(f"{scores.name}, {word} {region}", case_ids)


def _build_region_row(scores: MethodScores, region: str) -> list[Cell]:
    """Return the name of `scores`, and the case count and mean scores of `region` alone."""
    scores = replace(scores, rows=scores.rows[scores.rows["region"] == region])
    return [
        Cell(scores.name),
        format_number_cell(scores.case_count, 0),
        *ScoreLayout([region]).format_cells(scores.mean),
    ]


def build_postprocessing_table(method_scores: Sequence[MethodScores]) -> Table:
    """Return the mean scores with and without post-processing, for the methods that have any."""
    split, layout = method_scores[0].split, ScoreLayout(method_scores[0].regions)
    rows = []
    for scores in method_scores:
        if scores.method.raw_rows is not None:
            raw_scores = replace(scores, rows=select_global_rows(scores.method, scores.method.raw_rows, split))
            rows.append([Cell(f"{scores.name}, with"), *layout.format_cells(scores.mean)])
            rows.append([Cell(f"{scores.name}, without"), *layout.format_cells(raw_scores.mean)])
    title = f"{split.capitalize()} cases with and without post-processing"
    note = "All other tables include post-processing. A threshold tuned on validation cases biases their scores upward."
    columns = [METHOD_COLUMN, *layout.columns]
    return Table(f"{split}-postprocessing", title, note, columns, rows, regions=layout.regions)
