"""The comparisons on a synthetic CT with 117 labels, in CPU seconds on one thread. They need no real data."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.speed.runner import ONE_THREAD, Row, Runner, parse_result

FEDSEG_SIDE, PEER_SIDE = "fedseg_side_whole_body", "peer_side_whole_body"
SHAPE = (600, 512, 512)
# The spacing of TotalSegmentator's fast model. The network is narrow, so that the rest of the work shows.
SPACING_MM = 3.0
WIDTHS = (16, 32, 64)
_MIN_DICE = 0.5


def call_script(runner: Runner, script: str, function_name: str, dataset: Path, *arguments: object) -> Any:
    python = runner.peers / "bin/python" if script == PEER_SIDE else sys.executable
    command = [python, "-m", f"benchmarks.speed.{script}", function_name, dataset, *map(json.dumps, arguments)]
    return parse_result(runner.run_command(*command, environment=ONE_THREAD))


def measure_fedseg(runner: Runner, dataset: Path, spacing: float, widths: tuple[int, ...]) -> list[dict[str, float]]:
    """Return the costs of preparing, predicting and scoring `dataset`."""
    call_script(runner, FEDSEG_SIDE, "create_model", dataset, spacing, widths)
    stages = (("prepare_cases", spacing), ("predict_cases",), ("score_cases", "fedseg"))
    return [call_script(runner, FEDSEG_SIDE, name, dataset, *arguments) for name, *arguments in stages]


def compare_whole_body(runner: Runner) -> Iterator[Row]:
    dataset, planning_dataset = runner.workspace / "whole-body", runner.workspace / "raw/Dataset002_Planning"
    call_script(runner, "whole_body", "write_dataset", dataset, 1, SHAPE)
    call_script(runner, "whole_body", "write_dataset", planning_dataset, 1, (104, 48, 48))
    call_script(runner, PEER_SIDE, "create_plans", dataset, planning_dataset.name, SPACING_MM, WIDTHS)
    peer_costs = [call_script(runner, PEER_SIDE, name, dataset) for name in ("prepare_cases", "predict_cases")]
    *costs, scoring = measure_fedseg(runner, dataset, SPACING_MM, WIDTHS)
    peer_scoring = call_script(runner, FEDSEG_SIDE, "score_cases", dataset, "nnunet")
    assert min(scoring["dice"], peer_scoring["dice"]) > _MIN_DICE, f"a mask is wrong: {scoring}, {peer_scoring}"

    for title, stages in (("Prepare", slice(1)), ("Predict", slice(1, 2)), ("Prepare and predict", slice(2))):
        seconds = ([sum(cost["seconds"] for cost in side[stages])] for side in (peer_costs, costs))
        yield Row(f"{title} a CT with 117 labels, synthetic", "nnU-Net", next(seconds), next(seconds), 2)
    yield Row("Score it: Dice, HD95 and NSD", "", [], [scoring["seconds"]], 1)
    peer_peak, peak = (max(cost["gigabytes"] for cost in side) for side in (peer_costs, [*costs, scoring]))
    yield Row("Peak memory of these", "nnU-Net", [peer_peak], [peak], 1, "GB")


def compare_whole_body_growth(runner: Runner) -> Iterator[Row]:
    """Compare ten cases with one, at a quarter of the size along each axis, at 1.5 mm, with a narrower network."""
    seconds = {}
    for case_count in (1, 10):
        dataset = runner.workspace / f"whole-body-{case_count}"
        call_script(runner, "whole_body", "write_dataset", dataset, case_count, [size // 4 for size in SHAPE])
        seconds[case_count] = sum(cost["seconds"] for cost in measure_fedseg(runner, dataset, 1.5, (8, 8)))
    yield Row("Prepare, predict and score 10 smaller CTs", "10 times one", [10 * seconds[1]], [seconds[10]], 1)


ROWS = (compare_whole_body, compare_whole_body_growth)
