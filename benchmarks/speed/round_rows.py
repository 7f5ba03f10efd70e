"""The overhead of a federated round: time, memory and disk."""

import mmap
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import torch

from benchmarks.cohort import write_cohort
from benchmarks.speed import dummy_networks
from benchmarks.speed.runner import FEDSEG, Row, Runner, parse_result
from benchmarks.speed.timing import time_calls
from fedseg.commands.run import run_on_local_data
from fedseg.config import load_experiment
from fedseg.config.schema import TrainingSettings
from fedseg.federation.context import RunContext
from fedseg.federation.store import TensorStore
from fedseg.federation.transport import Transport
from fedseg.flower import build_simulation_environment
from fedseg.runs.checkpoint_manager import CheckpointSchedule
from fedseg.runs.directory import RunDirectory
from fedseg.runs.lifecycle import open_in_process_engine
from fedseg.support.devices import DeviceConfig
from fedseg.support.parallel import count_usable_cores
from fedseg.training.optimizer import Optimizer

MEASURE = (sys.executable, "-m", "benchmarks.measure")
# In these rounds, both tools start their workers and allocate the memory that they later reuse.
WARM_UP_ROUND_COUNT = 2


class RoundMeasurement(NamedTuple):
    seconds: list[float]
    gib: float
    written_bytes_per_round: float
    """By the whole machine during the run, checkpoints and the model included."""


def compare_rounds(runner: Runner) -> Iterator[Row]:
    fedseg_result = _measure_rounds(runner, "small", client_count=22)
    for workload, peer in (("train", "Flower's FedAvg, same steps"), ("echo", "Flower's FedAvg, no steps or momentum")):
        with tempfile.TemporaryDirectory(prefix="fs") as temporary_directory:
            stock = (sys.executable, "-m", "benchmarks.speed.stock_flower", workload)
            output = runner.run_command(
                *MEASURE, *stock, environment=build_simulation_environment(Path(temporary_directory))
            )
        yield Row(
            "A whole round, 22 clients, 25M weights",
            peer,
            parse_result(output)[WARM_UP_ROUND_COUNT:],
            fedseg_result.seconds,
            10,
        )
        yield Row(
            "Its peak memory, shared memory included", peer, [_parse_peak_gib(output)], [fedseg_result.gib], 3, "GiB"
        )


def compare_copies(runner: Runner) -> Iterator[Row]:
    """Measure a Flower round of fets-federated's algorithm and client count, in units of one copy of the weights."""
    few, many = 2, 11
    algorithm = [f"algorithm.{setting}" for setting in ("name=fednova", "momentum=0.5", "nesterov=true")]
    for network, shape in (("large", "flat tensors"), ("convolutions", "channels-last kernels")):
        base = fmean(_measure_rounds(runner, network, few, *algorithm).seconds)
        round_seconds, peak_gib, written_bytes = _measure_rounds(runner, network, many, *algorithm)
        copy = _time_copy(94_000_000)
        added = [(seconds - base) / (many - few) / copy for seconds in round_seconds]
        per_client = [seconds / many / copy for seconds in round_seconds]
        yield Row(f"What a client adds to a round, 94M weights in {shape}", "the limit", [10], added, 1, "copies")
        step = _time_step(getattr(dummy_networks, f"build_{network}")()) / copy
        yield Row("Of which its bare step, timed alone", "", [], [step], 1, "copies")
        yield Row(f"The whole round of {many} clients, per client", "", [], per_client, 1, "copies")
        yield Row("Written to disk per round", "the limit", [1.5], [written_bytes / 1e9], 1, "GB")
        yield Row("Peak memory, shared memory included", "", [], [peak_gib], 1, "GiB")
        yield Row("One copy of the weights", "", [], [copy], 1)


def compare_disk(runner: Runner) -> Iterator[Row]:
    """Write one checkpoint of fets-federated, and extrapolate to a full run by the checkpoint schedule."""
    sizes: list[int] = []

    @contextmanager
    def open_measured_engine(directory: RunDirectory, context: RunContext) -> Iterator[tuple[TensorStore, Transport]]:
        with open_in_process_engine(directory, context) as engine:
            yield engine
        sizes.extend(path.stat().st_size for path in directory.checkpoint_root.glob("round-*/*"))

    preset = load_experiment("fets-federated")
    overrides = {
        "training.rounds": 1,
        "training.steps": 1,
        "training.patch": 64,
        "training.batch": 1,
        "data.spacing": 8.0,
    }
    experiment = load_experiment(
        "fets-federated", overrides | {"data.definition": "none", "runtime.engine": "inprocess"}
    )
    shutil.rmtree(runner.output_directory, ignore_errors=True)
    model = (
        run_on_local_data(experiment, _create_cohort(runner, 11), runner.output_directory, open_measured_engine)
        .model()
        .stat()
        .st_size
    )
    checkpoint = sum(sizes)
    yield Row("A checkpoint of `fets-federated`", "", [], [checkpoint / 1e9], 1, "GB")
    for seconds in (7, 30):
        round_numbers = list_checkpoint_rounds(
            preset.runtime.checkpoint_share, preset.training.rounds, seconds, checkpoint
        )
        written = (len(round_numbers) * checkpoint + model) / 1e9
        yield Row(f"All that it writes, extrapolated at {seconds} s a round", "the limit", [50], [written], 1, "GB")


def compare_shared_host(runner: Runner) -> Iterator[Row]:
    """Time centralized `quick` alone, and beside one busy process per core, which halves its CPU time."""

    def time_rounds() -> list[float]:
        shutil.rmtree(runner.output_directory, ignore_errors=True)
        overrides = ("mode=centralized", "training.rounds=10", "training.steps=3", "evaluation.every=10")
        settings = [f"--set={override}" for override in (*overrides, "runtime.device=cpu")]
        runner.run_command(
            FEDSEG,
            "run",
            "quick",
            "--data",
            runner.small_data or runner.data,
            "--out",
            runner.output_directory,
            *settings,
        )
        # The last round includes a validation.
        return [
            record.seconds for record in RunDirectory(runner.output_directory).read_rounds()[WARM_UP_ROUND_COUNT:-1]
        ]

    alone = time_rounds()
    with ExitStack() as competitors:
        for _ in range(count_usable_cores()):
            process = competitors.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            competitors.callback(process.kill)
        shared = time_rounds()
    yield Row("A round of centralized `quick` on half the CPU", "the same on an idle machine", alone, shared, 0.4)


def list_checkpoint_rounds(time_fraction: float, rounds: int, seconds: float, written: int) -> list[int]:
    """Return the rounds that write a checkpoint of `written` bytes, if a round takes `seconds` and writing none."""
    schedule = CheckpointSchedule(time_fraction, rounds)
    schedule.record_checkpoint(0, 0, 0, written)
    round_numbers = []
    for round_number in range(1, rounds + 1):
        if schedule.is_due(round_number, round_number * seconds) or round_number == rounds:
            schedule.record_checkpoint(round_number, round_number * seconds, 0, written)
            round_numbers.append(round_number)
    return round_numbers


def _measure_rounds(runner: Runner, network: str, client_count: int, *overrides: str) -> RoundMeasurement:
    shutil.rmtree(runner.output_directory, ignore_errors=True)
    run = [
        "run",
        "benchmarks/speed/overhead.toml",
        "--data",
        _create_cohort(runner, client_count),
        "--out",
        runner.output_directory,
    ]
    run += [
        f"--set={override}"
        for override in (f"network.name=benchmarks/speed/dummy_networks.py:build_{network}", *overrides)
    ]
    written_before = _read_written_bytes()
    output = runner.run_command(*MEASURE, FEDSEG, *run)
    written = _read_written_bytes() - written_before
    records = RunDirectory(runner.output_directory).read_rounds()
    return RoundMeasurement(
        [record.seconds for record in records[WARM_UP_ROUND_COUNT:]], _parse_peak_gib(output), written / len(records)
    )


def _read_written_bytes() -> int:
    """Return the bytes written to disk-backed files since boot, including files deleted before writeback."""
    return mmap.PAGESIZE * int(re.findall(r"nr_dirtied (\d+)", Path("/proc/vmstat").read_text())[0])


def _create_cohort(runner: Runner, client_count: int) -> Path:
    directory = runner.workspace / f"clients-{client_count}"
    write_cohort(directory, client_count, client_count)
    return directory


def _time_copy(weights: int) -> float:
    """Return the seconds to copy `weights` values on all cores, without page faults."""
    source = torch.ones(weights)
    return median(time_calls(torch.ones(weights).copy_, [source] * 15))


def _time_step(network: torch.nn.Module) -> float:
    """Return the seconds of one training step on all cores."""
    optimizer = Optimizer(network, TrainingSettings(), DeviceConfig.select("cpu", "float32"), {})

    def take_step(images: torch.Tensor) -> None:
        optimizer.backward(network(images).mean())
        optimizer.step(0.01)

    return median(time_calls(take_step, [torch.ones(1, 4, 8, 8, 8)] * 15))


def _parse_peak_gib(output: str) -> float:
    return float(re.findall(r"peak ([\d.]+) GiB", output)[-1])


ROWS = (compare_rounds, compare_copies, compare_disk, compare_shared_host)
