"""The tables of the nnUnetFormer paper, shown only if a method was scored on exactly the paper's cases."""

from collections.abc import Mapping, Sequence

from fedseg.reporting.scores import MethodScores
from fedseg.reporting.table import Cell, Table, format_number_cell
from fedseg.reporting.tables import CLIENT_COLUMN, METHOD_COLUMN, ScoreLayout
from fedseg.tasks.brats import published
from fedseg.tasks.partitions import DEFAULT_PARTITION_SPEC, load_partition_spec

_BRATS_2021_CASE_COUNT = 1251


def build_quoted_tables(method_scores: Sequence[MethodScores]) -> list[Table]:
    """Return those of the paper's tables that are comparable with any of `method_scores`."""
    if set(method_scores[0].regions) != set(published.PAPER_REGIONS):
        return []
    tables = []
    if any(map(_is_fets_2021_test_set, method_scores)):
        tables += [_build_table(4, METHOD_COLUMN, published.TABLE_4), _build_table(3, CLIENT_COLUMN, published.TABLE_3)]
    if any(map(_is_brats_2021_cross_validation, method_scores)):
        tables += [_build_table(1, METHOD_COLUMN, published.TABLE_1), _build_table(2, METHOD_COLUMN, published.TABLE_2)]
    return tables


def _build_table(number: int, first_column: tuple[str, str], values_by_row: Mapping[str, Sequence[float]]) -> Table:
    """Return the paper's table `number`, from its published values in the order of `ScoreLayout`."""
    layout = ScoreLayout(published.PAPER_REGIONS)
    digits = [metric.digits for metric, _ in layout.keys]
    rows = [
        [Cell(name), *map(format_number_cell, values, digits, strict=True)] for name, values in values_by_row.items()
    ]
    title = f"Quoted from Guo et al. 2023, Table {number}"
    note = "Quoted, not measured here. The paper used centralized training."
    return Table(f"quoted-table-{number}", title, note, [first_column, *layout.columns], rows, quoted=True)


def _is_fets_2021_test_set(scores: MethodScores) -> bool:
    """Return whether `scores` cover the paper's held-out institutions, in a run on the complete FeTS 2021 cohort."""
    if scores.split != "unseen":
        return False
    spec = load_partition_spec(DEFAULT_PARTITION_SPEC)
    is_complete = scores.method.cohorts == [f"{spec.title}, {spec.case_count} cases"]
    return is_complete and set(scores.rows["institution"]) == set(spec.unseen_institutions)


def _is_brats_2021_cross_validation(scores: MethodScores) -> bool:
    """Return whether the validation cases of `scores`, over all folds, are the BraTS 2021 training set."""
    cases = scores.by_case.index
    is_complete = len(cases) == _BRATS_2021_CASE_COUNT and all(cases.str.startswith("BraTS2021_"))
    return scores.split == "validation" and is_complete
