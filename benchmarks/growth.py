"""Time the operations that have no peer, at their usual size and at about ten times that, on synthetic inputs.

python -m benchmarks.growth WORKSPACE [BENCHMARK...]
"""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import fedseg
from benchmarks.cohort import write_cohort
from benchmarks.speed.timing import time_calls
from benchmarks.stepping import build_local_training
from fedseg.algorithms import ALGORITHMS
from fedseg.algorithms.aggregation import aggregate_updates
from fedseg.algorithms.base import DELTA, ServerState, Update
from fedseg.config import load_experiment
from fedseg.data.cache import CachedCase, cache_case
from fedseg.data.discovery import discover_cases
from fedseg.data.fingerprint import Fingerprint
from fedseg.federation.context import build_model_metadata
from fedseg.federation.state import TrainingState
from fedseg.inference.predictor import Predictor
from fedseg.inference.segmentation import ModelInput, segment_case
from fedseg.metrics.results import CaseResult, write_results
from fedseg.metrics.scores import Score
from fedseg.models.model_file import Model
from fedseg.models.registry import get_state_dict
from fedseg.planning.planner import plan_experiment
from fedseg.runs.directory import Checkpoint, RunDirectory
from fedseg.support.devices import DeviceConfig
from fedseg.support.settings import Spacing
from fedseg.tasks.brats.task import GLIOMA
from fedseg.tensors import Groups, join_groups, load_tensors, save_tensors, split_groups

Job = Callable[[], object]


def time_sizes(title: str, sizes: tuple[int, int], create_job: Callable[[int], Job]) -> None:
    """Print the faster of two runs at each size, which excludes imports and first page faults."""
    seconds = [min(time_calls(lambda job: job(), [create_job(size)] * 2)) for size in sizes]
    print(f"| {title} | {sizes[0]:,} | {seconds[0]:.3g} | {sizes[1]:,} | {seconds[1]:.3g} |", flush=True)


def _create_cohort(workspace: Path, cases: int) -> Path:
    write_cohort(workspace / f"c{cases}", cases, 22)
    return workspace / f"c{cases}"


def _cache_cases(workspace: Path, count: int, spacing: Spacing) -> list[CachedCase]:
    cases = discover_cases(_create_cohort(workspace, 22), "fets").cases
    return [cache_case(case, GLIOMA, spacing, workspace / "cache") for case in cases[:count]]


def time_check(workspace: Path) -> None:
    time_sizes("`check`, cases", (341, 3410), lambda cases: partial(fedseg.check, _create_cohort(workspace, cases)))


def time_report(workspace: Path) -> None:
    def create_job(cases: int) -> Job:
        rng, runs = np.random.default_rng(0), [workspace / f"scores-{cases}" / f"model-{index}" for index in range(8)]
        for run in runs:
            results = [
                CaseResult("model", f"case-{case}", str(case % 33), str(case % 33 // 2), "unseen", _sample_scores(rng))
                for case in range(cases)
            ]
            write_results(RunDirectory(run).cases, results, "synthetic data")
        return partial(fedseg.report, runs, workspace / "report")

    time_sizes("`report` on 8 models, cases", (1251, 12510), create_job)


def _sample_scores(rng: np.random.Generator) -> list[Score]:
    return [
        Score(region, rng.beta(9, 2), rng.gamma(2, 3), 0.9, 1.0, False, 20.0, 20.0) for region in GLIOMA.region_names
    ]


def time_algorithms(workspace: Path) -> None:
    weights = {str(index): torch.randn(250_000) for index in range(100)}
    save_tensors(workspace / "update", join_groups({DELTA: weights, "control": weights}))

    def read_update() -> Groups:
        return split_groups(load_tensors(workspace / "update"))

    def create_job(name: str, clients: int) -> Job:
        updates = [Update(str(index), 10, 10, 1.0, (1.0, 0.9), read_update) for index in range(clients)]
        state = ServerState({key: tensor.clone() for key, tensor in weights.items()}, {}, clients, 10 * clients)
        return partial(aggregate_updates, ALGORITHMS[name](), updates, state)

    for name in ALGORITHMS:
        time_sizes(f"`{name}` on 25M parameters, clients", (22, 220), partial(create_job, name))


def time_checkpoints(workspace: Path) -> None:
    def write_checkpoint(millions: int) -> None:
        checkpoint = Checkpoint(workspace / "checkpoints", 1)
        checkpoint.create_directory()
        save_tensors(checkpoint.get_tensor_path("model-0"), {"weights": torch.ones(millions * 10**6)})
        checkpoint.commit(TrainingState())
        shutil.rmtree(checkpoint.root)

    time_sizes("A checkpoint, millions of values", (100, 1000), lambda millions: partial(write_checkpoint, millions))


def time_validation(workspace: Path) -> None:
    brain = Fingerprint(spacing=[{1.0: 1}] * 3, extent=[{140.0: 1}, {170.0: 1}, {140.0: 1}], intensities={})
    metadata = build_model_metadata(
        plan_experiment(load_experiment("quick"), GLIOMA, brain, client_count=1).experiment, GLIOMA
    )
    predictor = Predictor(Model(metadata, get_state_dict(metadata.build_network())), DeviceConfig.select("cpu"))
    cases = _cache_cases(workspace, 20, metadata.spacing)

    def create_job(count: int) -> Job:
        inputs = [ModelInput(predictor, case.load_image(), case.record.placement) for case in cases[:count]]
        return partial(time_calls, lambda model_input: segment_case([model_input], metadata), inputs)

    time_sizes("Validation of `quick`, cases", (2, 20), create_job)


def time_networks(workspace: Path) -> None:
    cases = _cache_cases(workspace, 1, 1.0)

    def create_job(name: str, patch_size: int) -> Job:
        experiment = load_experiment(f"networks/{name}", {"training.patch": patch_size, "training.batch": 1})
        return build_local_training(experiment, cases, step_count=1).take_steps

    for name in ("a-nnunet", "extending-nnunet", "nnunetformer-6", "nnunetformer-4-6", "segresnet", "vtunet"):
        time_sizes(f"A step of `{name}` on one patch, patch size", (64, 128), partial(create_job, name))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for benchmark in (time_check, time_report, time_algorithms, time_checkpoints, time_validation, time_networks):
        if benchmark.__name__.removeprefix("time_") in sys.argv[2:] or not sys.argv[2:]:
            benchmark(Path(sys.argv[1]))
