"""nnU-Net with its own plan, trainer and predictor. It runs in the peers' environment."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.speed.timing import run_function_from_argv

DATASET = "Dataset002_Task"
SECONDS_BETWEEN_CHECKPOINTS = 60


class BudgetExceededError(Exception):
    pass


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and its finished children."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def train_model(workspace: Path, max_seconds: float) -> list[dict[str, Any]]:
    """Plan, preprocess and train on the default schedule for `max_seconds` of CPU time. Return the checkpoints."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.run.run_training import get_trainer_from_args

    api.extract_fingerprints([2], num_processes=1, verbose=False)
    with mock.patch.dict(os.environ, nnUNet_n_proc_DA="1"):  # its planner reads this as a thread count
        api.plan_experiments([2])
    api.preprocess([2], configurations=["3d_fullres"], num_processes=[1])
    trainer = get_trainer_from_args(DATASET, "3d_fullres", "all", device=torch.device("cpu"))
    checkpoints: list[dict[str, Any]] = []
    train_step = trainer.train_step
    step_count = 0
    # Its validation after each epoch is scoring, which does not count. One batch is the minimum.
    trainer.num_val_iterations_per_epoch = 1

    def take_step(batch: Any) -> Any:
        nonlocal step_count
        result = train_step(batch)
        step_count += 1
        seconds = get_cpu_seconds()
        if seconds >= min(SECONDS_BETWEEN_CHECKPOINTS * (len(checkpoints) + 1), max_seconds):
            name = f"step_{step_count}.pth"
            trainer.save_checkpoint(str(Path(trainer.output_folder, name)))
            checkpoints.append({"name": name, "steps": step_count, "seconds": seconds})
            print(json.dumps(checkpoints[-1]), flush=True)
        if seconds >= max_seconds:
            raise BudgetExceededError
        return result

    trainer.train_step = take_step
    with suppress(BudgetExceededError):
        trainer.run_training()
    return checkpoints


def predict_test_cases(workspace: Path, checkpoint: str, output_directory: str) -> None:
    """Predict the test cases with the predictor's defaults, which include mirroring."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    model = workspace / "results" / DATASET / "nnUNetTrainer__nnUNetPlans__3d_fullres"
    predictor.initialize_from_trained_model_folder(str(model), ["all"], checkpoint)
    Path(output_directory).mkdir(parents=True)
    predictor.predict_from_files_sequential(str(workspace / "held-out/imagesTr"), output_directory)


if __name__ == "__main__":
    run_function_from_argv(globals())
