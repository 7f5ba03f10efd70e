"""fedseg's side of the rows that are timed inside one process."""

import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

import fedseg
from benchmarks.speed.timing import run_function_from_argv, time_calls
from benchmarks.speed.workspace import DATASET
from benchmarks.stepping import build_local_training
from fedseg.config import Experiment, load_experiment
from fedseg.data import cache
from fedseg.data.case import Case
from fedseg.data.discovery import discover_cases
from fedseg.data.io import read_label
from fedseg.federation.context import build_model_metadata
from fedseg.metrics.scores import score_case
from fedseg.models.model_file import Model, save_model
from fedseg.models.registry import get_state_dict
from fedseg.support.devices import DeviceConfig
from fedseg.tasks.brats.task import GLIOMA
from fedseg.training.sampling import sample_batch

NETWORK_A = "networks/a-nnunet"
# Overrides that match the augmentation of nnU-Net's loader and of the MONAI pipeline.
NNUNET_AUGMENTATION = {"augmentation.elastic": 0.0}
MONAI_AUGMENTATION = {
    f"augmentation.{name}": 0.0
    for name in ("noise", "blur", "brightness", "contrast", "low_resolution", "inverted_gamma")
}


def _list_cases(workspace: Path) -> list[Case]:
    return discover_cases(workspace / "raw" / DATASET).cases


def _cache_cases(workspace: Path) -> list[cache.CachedCase]:
    return [cache.cache_case(case, GLIOMA, 1.0, workspace / "cache") for case in _list_cases(workspace)]


def create_model(workspace: Path) -> int:
    """Save an untrained network A. Return its parameter count."""
    metadata = build_model_metadata(load_experiment(NETWORK_A), GLIOMA)
    network = metadata.build_network()
    save_model(workspace / "a.safetensors", Model(metadata, get_state_dict(network)))
    return sum(parameter.numel() for parameter in network.parameters())


def time_preprocessing(workspace: Path) -> list[float]:
    shutil.rmtree(workspace / "cache", ignore_errors=True)
    return time_calls(
        lambda case: cache.cache_case(case, GLIOMA, 1.0, workspace / "cache"), _list_cases(workspace), time.process_time
    )


def _time_sampling(
    workspace: Path, batch_count: int, experiment: Experiment, device_config: DeviceConfig
) -> list[float]:
    cases, rng = _cache_cases(workspace), np.random.default_rng(0)
    return [
        duration / 2
        for duration in time_calls(
            lambda _: sample_batch(cases, GLIOMA, experiment, rng, device_config.device), range(batch_count)
        )
    ]


def time_patches(workspace: Path, batch_count: int) -> list[float]:
    return _time_sampling(
        workspace, batch_count, load_experiment(NETWORK_A, NNUNET_AUGMENTATION), DeviceConfig.select("cpu")
    )


def time_elastic_patches(workspace: Path, batch_count: int) -> list[float]:
    return _time_sampling(
        workspace, batch_count, load_experiment(NETWORK_A, MONAI_AUGMENTATION), DeviceConfig.select("cpu")
    )


def time_steps(
    workspace: Path, patch_size: int, step_count: int, clock_name: str, precision: str = "auto"
) -> list[float]:
    overrides = {"training.patch": patch_size, "runtime.device": "cpu", "runtime.precision": precision}
    experiment = load_experiment(NETWORK_A, NNUNET_AUGMENTATION | overrides)
    clock = getattr(time, clock_name)
    timestamps: list[float] = []
    local = build_local_training(experiment, _cache_cases(workspace), step_count, lambda: timestamps.append(clock()))
    timestamps.append(clock())
    local.take_steps()
    return np.diff(timestamps).tolist()


def time_scores(workspace: Path) -> dict[str, list[float]]:
    def read_label_map(case: Case, path: Path | None) -> Any:
        return read_label(Case(case.id, label=path, scheme=case.scheme), GLIOMA)[0]

    pairs = [
        (read_label_map(case, workspace / "predictions" / f"{case.id}.nii.gz"), read_label_map(case, case.label))
        for case in _list_cases(workspace)
    ]
    results = [score for pair in pairs for score in score_case(*pair, GLIOMA, (1.0, 1.0, 1.0))]
    matched = [score for score in results if score.truth_ml and score.predicted_ml]
    values = [value for score in matched for value in (score.dice, score.hd95) if value is not None]
    return {"seconds": time_calls(lambda pair: score_case(*pair, GLIOMA, (1.0, 1.0, 1.0)), pairs), "values": values}


def time_file_scoring(workspace: Path, repeat_count: int) -> list[float]:
    labels, score = workspace / "raw" / DATASET / "labelsTr", fedseg.score
    seconds = time_calls(
        lambda _: score(workspace / "predictions", labels, workspace / "scores.csv", "fets"), range(repeat_count)
    )
    return [duration / len(_list_cases(workspace)) for duration in seconds]


if __name__ == "__main__":
    run_function_from_argv(globals())
