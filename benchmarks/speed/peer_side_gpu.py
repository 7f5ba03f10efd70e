"""nnU-Net's side of the rows on a GPU, as it runs by default: compiled, in float16, with a pool of loaders."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.peer_side import build_trainer
from benchmarks.speed.timing import run_function_from_argv, time_calls

TASK_DATASET = "Dataset002_Task"
REPEAT_COUNT = 3


def measure_network_a(workspace: Path) -> dict[str, Any]:
    del os.environ["nnUNet_n_proc_DA"]  # noqa: SIM112
    return _measure_steps(build_trainer(workspace, 128, "cuda"), step_count=15)


def measure_default_plan(workspace: Path) -> dict[str, Any]:
    """Plan and preprocess `TASK_DATASET`, and time its default `3d_fullres` trainer."""
    del os.environ["nnUNet_n_proc_DA"]  # noqa: SIM112
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    directory = workspace / "preprocessed" / TASK_DATASET
    if not directory.exists():
        api.extract_fingerprints([2], num_processes=4, verbose=False)
        api.plan_experiments([2])
        api.preprocess([2], configurations=["3d_fullres"], num_processes=[4])
    plans, descriptor = (json.loads((directory / name).read_text()) for name in ("nnUNetPlans.json", "dataset.json"))
    trainer = nnUNetTrainer(plans | {"continue_training": False}, "3d_fullres", "all", descriptor, torch.device("cuda"))
    trainer.initialize()
    return _measure_steps(trainer, step_count=60)


def _measure_steps(trainer: Any, step_count: int) -> dict[str, Any]:
    """Return the seconds of a step with batches from the loaders and with a ready batch, and the batch size."""
    torch.backends.cudnn.benchmark = True
    loader, _ = trainer.get_dataloaders()
    ready_batch = next(loader)

    def time_steps(get_batch: Any) -> list[float]:
        def run_steps(_: int) -> None:
            for _ in range(step_count):
                trainer.train_step(get_batch())
            torch.cuda.synchronize()

        # The first pass compiles, and empties the queue that the loaders filled meanwhile.
        return [seconds / step_count for seconds in time_calls(run_steps, range(REPEAT_COUNT + 1))[1:]]

    seconds = time_steps(lambda: next(loader))
    return {"seconds": seconds, "ready_seconds": time_steps(lambda: ready_batch), "batch_size": trainer.batch_size}


if __name__ == "__main__":
    run_function_from_argv(globals())
