"""The benchmark's inputs, as links to real 1 mm cases in nnU-Net's raw layout, which both tools read."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from fedseg.data.discovery import discover_cases
from fedseg.imaging.geometry import make_bounding_box
from fedseg.imaging.nifti import read_volume, write_volume
from fedseg.tasks.brats.task import FETS, GLIOMA, MODALITIES

DATASET = "Dataset001_Brain"
COPY_COUNT = 12


def prepare_workspace(data: Path, workspace: Path) -> int:
    """Link the cases in `data` into `workspace`, write a synthetic prediction for each, and return their count."""
    raw, cases = workspace / "raw" / DATASET, discover_cases(data.absolute()).cases
    for index, case in enumerate(cases):
        assert case.label
        for channel, modality in enumerate(MODALITIES):
            name = f"{case.id}_{channel:04d}.nii.gz"
            for directory in [raw / "imagesTr", *([workspace / "one/imagesTs"] if index == 0 else [])]:
                create_link(directory / name, case.images[modality].path)
        create_link(raw / "labelsTr" / f"{case.id}.nii.gz", case.label)
        prediction = workspace / "predictions" / f"{case.id}.nii.gz"
        _write_synthetic_prediction(case.label, prediction, index)
        for copy in range(COPY_COUNT):
            create_link(workspace / "many-labels" / f"{case.id}x{copy}.nii.gz", case.label)
            create_link(workspace / "many-predictions" / f"{case.id}x{copy}.nii.gz", prediction)
    descriptor = {
        "channel_names": dict(enumerate(MODALITIES)),
        "labels": {"background": 0, "whole tumor": [1, 2, 4], "tumor core": [1, 4], "enhancing tumor": 4},
        "regions_class_order": [2, 1, 4],
        "numTraining": len(cases),
        "file_ending": ".nii.gz",
    }
    for directory in (raw, workspace / "one"):
        (directory / "dataset.json").write_text(json.dumps(descriptor))
    return len(cases)


def list_decathlon_labels(task_directory: Path) -> list[Path]:
    return sorted(task_directory.absolute().glob("labelsTr/[!.]*.nii.gz"))


def link_decathlon_cases(task_directory: Path, labels: Sequence[Path], raw_directory: Path) -> None:
    """Link the cases with these `labels` of a one-channel Decathlon task into `raw_directory`, in nnU-Net's layout."""
    for label in labels:
        image_name = label.name.replace(".nii.gz", "_0000.nii.gz")
        create_link(raw_directory / "imagesTr" / image_name, label.parents[1] / "imagesTr" / label.name)
        create_link(raw_directory / "labelsTr" / label.name, label)
    decathlon = json.loads((task_directory / "dataset.json").read_text())
    descriptor = {
        "channel_names": decathlon["modality"],
        "labels": {name: int(value) for value, name in decathlon["labels"].items()},
        "numTraining": len(labels),
        "file_ending": ".nii.gz",
    }
    (raw_directory / "dataset.json").write_text(json.dumps(descriptor))


def create_link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def _write_synthetic_prediction(label: Path, path: Path, seed: int) -> None:
    """Write the ground truth in `label` to `path`, smoothed and shifted by a few voxels.

    An odd `seed` adds a distant false positive, which makes HD95 long and slow.
    """
    volume = read_volume(label)
    shift = np.random.default_rng(seed).integers(-3, 4, 3).tolist()
    label_map = np.roll(FETS.decode(volume, GLIOMA, label), shift, (0, 1, 2))
    if seed % 2:
        origin = (np.array(ndimage.center_of_mass(label_map), int) + 50) % (np.array(label_map.shape) - 24)
        label_map[make_bounding_box(origin, (24, 24, 24))] = 3
    smooth = sum(ndimage.uniform_filter((label_map > level).astype(np.float32), 3) > 0.5 for level in range(3))
    write_volume(path, FETS.encode(np.asarray(smooth, np.uint8), GLIOMA), volume.grid)
