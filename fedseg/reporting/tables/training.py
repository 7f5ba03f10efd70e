"""Tables about training: its cost, the effect of fine-tuning, missed rounds and the privacy budget."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from fedseg.reporting.results import Method
from fedseg.reporting.table import Cell, Table, format_number_cell
from fedseg.reporting.tables import METHOD_COLUMN


def build_cost_table(methods: Sequence[Method]) -> Table:
    """Return the steps, time and communication of `methods`, as means over their runs."""
    rows = list(map(_build_cost_row, methods))
    note = "Mean per run. The simulated clock and convergence score approximate those of the FeTS challenge."
    return Table("cost", "Cost of training", note, list(rows[0]), [list(row.values()) for row in rows])


def _build_cost_row(method: Method) -> dict[tuple[str, str], Cell]:
    """Return the cells of `method` in the cost table, by column."""
    runs = [run for run in method.runs if run.rounds]
    totals = [run.record if run.record and run.finished else run.rounds[-1] for run in runs]
    seconds = fmean(sum(metrics.seconds for metrics in run.rounds) for run in runs)
    scores = [run.record.convergence_score for run in runs if run.record and run.record.convergence_score is not None]
    return {
        METHOD_COLUMN: Cell(method.label),
        ("", "Runs"): format_number_cell(len(runs), 0),
        ("", "Steps"): format_number_cell(fmean(total.gradient_steps for total in totals), 0),
        ("", "Minutes"): format_number_cell(seconds / 60, 1),
        ("GB", "up"): format_number_cell(fmean(total.bytes_up for total in totals) / 1e9, 3),
        ("GB", "down"): format_number_cell(fmean(total.bytes_down for total in totals) / 1e9, 3),
        ("Simulated clock", "hours"): format_number_cell(fmean(total.simulated_seconds for total in totals) / 3600, 1),
        ("Simulated clock", "convergence score"): format_number_cell(fmean(scores) if scores else None, 3),
    }


def build_fine_tuning_table(methods: Sequence[Method]) -> Table:
    """Return the validation Dice of the initial and of the latest model, for each fine-tuned run."""
    rows = []
    for method in methods:
        for run in method.runs:
            validated = [metrics for metrics in run.rounds if metrics.dice is not None]
            if validated and validated[0].round == 0:
                dice = [format_number_cell(metrics.dice, 3) for metrics in (validated[0], validated[-1])]
                rows.append([Cell(f"{method.name}, seed {run.seed}"), *dice])
    columns = [("", "Run"), ("Validation Dice", "round 0"), ("Validation Dice", "latest")]
    return Table("fine-tuning", "Before and after fine-tuning", "Round 0 is the initial model.", columns, rows)


def build_missed_rounds_table(methods: Sequence[Method]) -> Table:
    """Return a row for each round in which a selected client contributed no update."""
    rows = [
        [Cell(f"{method.name}, seed {run.seed}"), format_number_cell(metrics.round, 0), Cell(client), Cell(reason)]
        for method in methods
        for run in method.runs
        for metrics in run.rounds
        for client, reason in metrics.missed.items()
    ]
    columns = [("", name) for name in ("Run", "Round", "Client", "Reason")]
    return Table("missed", "Missed rounds", "These clients were selected but contributed no update.", columns, rows)


def build_privacy_tables(methods: Sequence[Method]) -> Iterator[Table]:
    """Yield the privacy budget that each client spent, and the list of what the guarantee does not cover."""
    reports = [
        (f"{method.name}, seed {run.seed}", run.record.privacy)
        for method in methods
        for run in method.runs
        if run.record and run.record.privacy
    ]
    rows = [
        [
            Cell(run_name),
            Cell(client),
            Cell(f"{'at most ' if spent.at_most else ''}{spent.epsilon:,.2f}", spent.epsilon),
            Cell(f"{spent.delta:g}", spent.delta),
            format_number_cell(spent.steps, 0),
            format_number_cell(report.sampling_rate, 3),
            format_number_cell(report.noise_multiplier, 2),
        ]
        for run_name, report in reports
        for client, spent in report.spent.items()
    ]
    names = ("Run", "Client", "Epsilon", "Delta", "Steps", "Sampling rate", "Noise multiplier")
    note = "Patient-level, over all visits, from Opacus's Renyi DP accountant. Repeated steps are counted."
    yield Table("privacy", "Differential privacy budget spent", note, [("", name) for name in names], rows)

    rows = [[Cell(item)] for item in dict.fromkeys(item for _, report in reports for item in report.outside)]
    note = "Epsilon covers the clients' updates and the global model that is aggregated from them."
    yield Table("outside-the-guarantee", "Outside the privacy guarantee", note, [("", "Not covered")], rows)
