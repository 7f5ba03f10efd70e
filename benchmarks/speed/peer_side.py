"""The peers' side, through their public interfaces. It runs in their own environment."""

import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import nibabel as nib
import numpy as np
import torch

from benchmarks.speed.timing import run_function_from_argv, time_calls

DATASET = "Dataset001_Brain"
REGIONS = ([1, 2, 4], [1, 4], [4])


def _list_cases(workspace: Path) -> list[tuple[list[str], str]]:
    raw = workspace / "raw" / DATASET
    labels = sorted((raw / "labelsTr").iterdir())
    return [(sorted(map(str, raw.glob(f"imagesTr/{label.name[:-7]}_000?.nii.gz"))), str(label)) for label in labels]


def _read_preprocessed_json(workspace: Path, name: str) -> Any:
    return json.loads((workspace / "preprocessed" / DATASET / name).read_text())


def create_model(workspace: Path) -> int:
    """Plan and preprocess, and save an untrained network A. Return its parameter count."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api

    api.extract_fingerprints([1], num_processes=1, verbose=False)
    with mock.patch.dict(os.environ, nnUNet_n_proc_DA="1"):  # its planner reads this as a thread count
        api.plan_experiments([1])
    api.preprocess([1], configurations=["3d_fullres"], num_processes=[1])
    trainer = build_trainer(workspace, 128, "cpu")
    trainer.get_dataloaders()
    trainer.save_checkpoint(str(Path(trainer.output_folder, "checkpoint_final.pth")))
    for name, content in (("plans", trainer.plans_manager.plans), ("dataset", trainer.dataset_json)):
        Path(trainer.output_folder_base, f"{name}.json").write_text(json.dumps(content))
    return sum(parameter.numel() for parameter in trainer.network.parameters())


def build_trainer(workspace: Path, patch_size: int, device: str) -> Any:
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    plans = _read_preprocessed_json(workspace, "nnUNetPlans.json") | {"continue_training": False}
    configuration = plans["configurations"]["3d_fullres"]
    configuration |= {"patch_size": [patch_size] * 3, "batch_size": 2}
    configuration["architecture"]["arch_kwargs"] |= {
        "n_stages": 6,
        "features_per_stage": [32, 64, 128, 256, 320, 320],
        "kernel_sizes": [[3] * 3] * 6,
        "strides": [[1] * 3] + [[2] * 3] * 5,
        "n_conv_per_stage": [2] * 6,
        "n_conv_per_stage_decoder": [2] * 5,
        "norm_op": "torch.nn.BatchNorm3d",
    }
    trainer = nnUNetTrainer(
        plans, "3d_fullres", "all", _read_preprocessed_json(workspace, "dataset.json"), torch.device(device)
    )
    trainer.enable_deep_supervision = False
    trainer.initialize()
    return trainer


def time_preprocessing(workspace: Path) -> list[float]:
    from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    plans, descriptor = (
        PlansManager(_read_preprocessed_json(workspace, "nnUNetPlans.json")),
        _read_preprocessed_json(workspace, "dataset.json"),
    )
    configuration = plans.get_configuration("3d_fullres")
    preprocessor = configuration.preprocessor_class(verbose=False)

    def process_case(case: tuple[list[str], str]) -> None:
        DatasetFingerprintExtractor.analyze_case(*case, plans.image_reader_writer_class)
        preprocessor.run_case_save(
            str(Path(temporary_directory, Path(case[1]).stem)), *case, plans, configuration, descriptor
        )

    with tempfile.TemporaryDirectory(dir=workspace) as temporary_directory:
        return time_calls(process_case, _list_cases(workspace), time.process_time)


def time_patches(workspace: Path, batch_count: int) -> list[float]:
    np.random.seed(0)  # noqa: NPY002
    loader, _ = build_trainer(workspace, 128, "cpu").get_dataloaders()
    return [seconds / 2 for seconds in time_calls(lambda _: next(loader), range(batch_count))]


def time_elastic_patches(workspace: Path, batch_count: int) -> list[float]:
    from monai import transforms

    keys, modes = ["image", "label"], ["bilinear", "nearest"]
    load = transforms.Compose(
        [
            transforms.LoadImaged(keys, ensure_channel_first=True),
            transforms.CropForegroundd(keys, "image"),
            transforms.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
            transforms.SpatialPadd(keys, 128),
        ]
    )
    cases = [load({"image": images, "label": label}) for images, label in _list_cases(workspace)]
    augment = transforms.Compose(
        [
            transforms.RandSpatialCropd(keys, 128),
            transforms.RandAffined(keys, prob=0.36, rotate_range=[0.52] * 3, scale_range=[(-0.3, 0.4)] * 3, mode=modes),
            transforms.Rand3DElasticd(keys, (9, 13), (0, 900), prob=0.2, mode=modes),
            *(transforms.RandFlipd(keys, 0.5, axis) for axis in range(3)),
            transforms.RandAdjustContrastd("image", 0.3, (0.7, 1.5), retain_stats=True),
        ]
    ).set_random_state(0)
    return time_calls(lambda index: augment(cases[index % len(cases)]), range(2 * batch_count))


def time_steps(workspace: Path, patch_size: int, step_count: int, clock_name: str) -> list[float]:
    trainer = build_trainer(workspace, patch_size, "cpu")
    loader, _ = trainer.get_dataloaders()
    return time_calls(lambda _: trainer.train_step(next(loader)), range(step_count), getattr(time, clock_name))


def _read_mask_pairs(workspace: Path) -> list[tuple[Any, Any]]:
    pairs = [(workspace / "predictions" / Path(label).name, Path(label)) for _, label in _list_cases(workspace)]
    volumes = [[np.asarray(nib.Nifti1Image.from_filename(path).dataobj) for path in pair] for pair in pairs]
    return [tuple(np.stack([np.isin(volume, values) for values in REGIONS]) for volume in pair) for pair in volumes]


def time_monai_scores(workspace: Path) -> list[float]:
    from monai import metrics

    def process_case(masks: tuple[Any, Any]) -> None:
        predicted, ground_truth = (torch.from_numpy(mask)[None] for mask in masks)
        metrics.compute_dice(predicted, ground_truth)
        metrics.compute_hausdorff_distance(predicted, ground_truth, include_background=True, percentile=95)

    cases = _read_mask_pairs(workspace)
    process_case(cases[0])
    return time_calls(process_case, cases)


def time_medpy_scores(workspace: Path) -> dict[str, list[float]]:
    from medpy.metric import binary

    values: list[float] = []

    def process_case(masks: tuple[Any, Any]) -> None:
        for pair in zip(*masks, strict=True):
            if all(mask.any() for mask in pair):
                values.extend([binary.dc(*pair), float(binary.hd95(*pair))])

    return {"seconds": time_calls(process_case, _read_mask_pairs(workspace)), "values": values}


if __name__ == "__main__":
    run_function_from_argv(globals())
