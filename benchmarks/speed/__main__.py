"""Time fedseg beside its peers, and print the manual's table. `make benchmark` runs this."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.speed import cpu_rows, gpu_rows, round_rows, whole_body_rows
from benchmarks.speed.runner import Row, Runner

CPU_ROWS = (*cpu_rows.ROWS, *round_rows.ROWS, *whole_body_rows.ROWS)


def format_mean(values: list[float], unit: str) -> str:
    if len(values) < 2:
        return "".join(f"{value:.3g} {unit}" for value in values)
    return f"{fmean(values):.3g} ± {stdev(values) / len(values) ** 0.5:.1g} {unit}"


def format_row(row: Row) -> str:
    verdict = ["", ""]
    if row.peer_values:
        ratio = fmean(row.peer_values) / fmean(row.fedseg_values)
        verdict = [f"{ratio:.3g}", f"{row.target:g}, {'met' if ratio >= row.target else '**missed**'}"]
    means = [format_mean(values, row.unit) for values in (row.peer_values, row.fedseg_values)]
    return f"| {' | '.join([row.title, row.peer, *means, *verdict])} |"


def main() -> None:
    comparisons = {function.__name__.removeprefix("compare_"): function for function in (*CPU_ROWS, *gpu_rows.ROWS)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a few labeled 1 mm cases with FeTS's labels")
    parser.add_argument("--peers", type=Path, required=True, help="the peers' virtual environment")
    parser.add_argument("--small-data", type=Path, help="a partitioned cohort for the row on `quick`")
    parser.add_argument("--task-data", type=Path, help="a one-channel Decathlon task for the row on `auto`")
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=comparisons,
        default=[function.__name__.removeprefix("compare_") for function in CPU_ROWS],
    )
    parser.add_argument("--workspace", type=Path, help="a persistent directory, so that nnU-Net is set up only once")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace, small_data = (arguments.workspace or Path(temporary_directory)).absolute(), arguments.small_data
        task_data = arguments.task_data and arguments.task_data.absolute()
        runner = Runner(
            arguments.data, small_data and small_data.absolute(), arguments.peers.absolute(), workspace, task_data
        )
        print("| Work | Peer | Peer's | fedseg | Ratio | Target |\n|---|---|---|---|---|---|")
        for name in arguments.rows:
            for row in comparisons[name](runner):
                print(format_row(row), flush=True)


if __name__ == "__main__":
    main()
