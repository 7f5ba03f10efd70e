"""Write a synthetic cohort of any size, to measure how a command scales.

python -m benchmarks.cohort DIRECTORY CASE_COUNT CLIENT_COUNT
"""

import sys
from pathlib import Path

from fedseg.support.tables import write_table
from fedseg.tasks.brats.synthetic import Scanner, write_case


def write_cohort(directory: Path, case_count: int, client_count: int) -> None:
    rows = [{"case": f"synthetic_{index}", "client": f"site-{index % client_count}"} for index in range(case_count)]
    for row in rows:
        if not (directory / row["case"]).exists():
            write_case(directory / row["case"], Scanner.from_institution(row["client"]))
    write_table(directory / "partition.csv", ("case", "client"), rows)


if __name__ == "__main__":
    write_cohort(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
