"""fedseg's side of the rows on a GPU."""

import logging
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import fedseg
from benchmarks.speed.timing import run_function_from_argv
from fedseg.commands.benchmark import measure_steps, prepare_context
from fedseg.config import load_experiment
from fedseg.runs.resources import GIB
from fedseg.support.logging import get_progress, log
from fedseg.support.nvml import sample_gpu_utilization

# The first round compiles, and the second allocates the store's last files.
WARM_UP_ROUND_COUNT = 2


def measure_step(_workspace: Path, preset: str, data: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the seconds of a step, with sampling and augmentation, and its peak GiB."""
    settings = {"runtime.device": "cuda", "mode": "centralized", "data.validation_share": 0.0} | overrides
    measurement = measure_steps(prepare_context(load_experiment(preset, settings), Path(data)))
    return {"seconds": [measurement.seconds], "gib": [(measurement.gpu_bytes or 0) / GIB]}


def measure_rounds(workspace: Path, data: str, overrides: dict[str, Any]) -> dict[str, list[float]]:
    """Run `fets-federated`. Return the GPU's utilization and the seconds per step, from round to round."""
    round_ends: list[tuple[float, int]] = []

    def record_round_end(record: logging.LogRecord) -> bool:
        if (progress := get_progress(record)) and progress.stage == "Round":
            round_ends.append((record.created, len(utilization)))
        return True

    log.addFilter(record_round_end)
    with sample_gpu_utilization(torch.device("cuda")) as utilization:
        run = fedseg.run("fets-federated", data, workspace / "out", {"runtime.device": "cuda", **overrides})
    first, last = WARM_UP_ROUND_COUNT - 1, -2  # the last round also validates and writes a checkpoint
    (start, first_sample), (end, last_sample) = round_ends[first], round_ends[last]
    step_count = run.read_rounds()[last].gradient_steps - run.read_rounds()[first].gradient_steps
    return {"utilization": [fmean(utilization[first_sample:last_sample])], "seconds": [(end - start) / step_count]}


if __name__ == "__main__":
    run_function_from_argv(globals())
