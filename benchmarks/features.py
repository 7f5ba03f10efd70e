"""Time whole commands, from the shell and from Python, on a synthetic cohort and on one ten times as large.

python -m benchmarks.features WORKSPACE [FILTER...]
"""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import fedseg
from benchmarks.cohort import write_cohort
from fedseg.support.processes import build_module_command

CASE_COUNTS = (22, 220)
CASES_PER_CLIENT = 5
SHORT_RUN = ("training.rounds=2", "training.steps=2", "runtime.engine=inprocess")
RUN_FEATURES = (
    "algorithm.name=fedavg",
    "algorithm.name=ditto",
    "algorithm.name=moon",
    "algorithm.name=fedper",
    "algorithm.name=flower:FedMedian",
    "privacy.secure_aggregation=true",
    "privacy.epsilon=8",
)


class Feature(NamedTuple):
    title: str
    command: list[object]
    call: Callable[[], object]


def list_features(workspace: Path, case_count: int, output_directory: Path) -> Iterator[Feature]:
    data = workspace / f"cohort-{case_count}"
    write_cohort(data, case_count, case_count // CASES_PER_CLIENT)
    overrides = [*SHORT_RUN, f"data.cache={workspace / 'cache'}"]
    model = fedseg.run(
        "quick", workspace / f"cohort-{CASE_COUNTS[0]}", workspace / "model", [*overrides, "training.steps=40"]
    ).path
    masks = workspace / f"masks-{case_count}"
    fedseg.predict(model, data, masks)

    yield Feature("check", ["check", data], partial(fedseg.check, data))
    run = ["run", "quick", "--data", data, "--out", output_directory, *(f"--set={override}" for override in overrides)]
    yield Feature("run --dry-run", [*run, "--dry-run"], partial(fedseg.dry_run, "quick", data, overrides))
    for setting in RUN_FEATURES:
        call = partial(fedseg.run, "quick", data, output_directory, [*overrides, setting])
        yield Feature(f"run --set {setting}", [*run, f"--set={setting}"], call)
    yield Feature(
        "predict",
        ["predict", model, data, "--out", output_directory],
        partial(fedseg.predict, model, data, output_directory),
    )
    yield Feature(
        "evaluate",
        ["evaluate", model, data, "--out", output_directory],
        partial(fedseg.evaluate, model, data, output_directory),
    )
    for metric in ("lesion", "nsd"):
        command = ["score", masks, data, "--out", output_directory / "scores.csv", "--metrics", metric]
        score = partial(fedseg.score, masks, data, output_directory / "scores.csv", metrics=[metric])
        yield Feature(f"score --metrics {metric}", command, score)
    yield Feature(
        "export", ["export", model, "--out", output_directory], partial(fedseg.export, model, output_directory)
    )


def time_job(job: Callable[[], object], output_directory: Path) -> str:
    shutil.rmtree(output_directory, ignore_errors=True)
    start_time = time.perf_counter()
    job()
    return f"{time.perf_counter() - start_time:.3g}"


def main(workspace: Path, filters: list[str]) -> None:
    output_directory = workspace / "out"
    for variants in zip(
        *(list_features(workspace, case_count, output_directory) for case_count in CASE_COUNTS), strict=True
    ):
        if filters and not any(text in variants[0].title for text in filters):
            continue
        time_job(variants[0].call, output_directory)  # a warm-up, so that the Python times exclude imports
        cells = []
        for feature in variants:
            command = [*build_module_command("fedseg"), *map(str, feature.command)]
            cells.append(time_job(partial(subprocess.run, command, check=True, capture_output=True), output_directory))
            cells.append(time_job(feature.call, output_directory))
        print(f"| `{variants[0].title}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
