"""A synthetic CT with 117 labels, and weights that segment it. Both sides import this, so it imports neither."""

import itertools
import json
import resource
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from benchmarks.speed.timing import run_function_from_argv

LABEL_GRID = (13, 3, 3)
LABEL_COUNT = 117
SPACING_MM = 0.8
# Both tools clip to [0, MAX_HU] and divide by HU_PER_LABEL. Label k then has the intensity k + _LEVEL_OFFSET.
MAX_HU = 1100
HU_PER_LABEL = 8
_LEVEL_OFFSET = 12
_NOISE_HU = 3
_MIN_EDGE_HU = 24


def write_dataset(directory: Path, case_count: int, shape: list[int]) -> None:
    """Write `case_count` CTs of the (slices, rows, columns) `shape` in nnU-Net's layout: one ellipsoid per label."""
    for index in range(case_count):
        rng = np.random.default_rng(index)
        axes = [np.linspace(-1, 1, size, dtype=np.float32) for size in shape]
        label_map = np.zeros(shape, np.uint8)
        for label, cell in enumerate(itertools.product(*map(range, LABEL_GRID)), start=1):
            half_cell = np.divide((1, 0.6, 0.6), LABEL_GRID)
            center = (2 * np.array(cell) + 1 - LABEL_GRID) * half_cell
            radii = half_cell * rng.uniform(0.8, 1, 3)
            distances = [
                ((axis - middle) / radius) ** 2 for axis, middle, radius in zip(axes, center, radii, strict=True)
            ]
            box = np.ix_(*(np.flatnonzero(distance < 1) for distance in distances))
            label_map[box] = label * (
                sum(distance[indices] for distance, indices in zip(distances, box, strict=True)) < 1
            )
        levels = np.r_[40, HU_PER_LABEL * (np.arange(1, LABEL_COUNT + 1) + _LEVEL_OFFSET)].astype(np.int16)
        image = levels[label_map]
        image[:, axes[1][:, None] ** 2 + axes[2] ** 2 > 0.8] = -1000
        for plane in image:
            plane += np.rint(_NOISE_HU * rng.standard_normal(plane.shape, np.float32)).astype(np.int16)
        for name, voxels in ((f"imagesTr/ct{index}_0000", image), (f"labelsTr/ct{index}", label_map)):
            volume = nib.Nifti1Image(voxels.T, np.diag([-SPACING_MM, -SPACING_MM, SPACING_MM, 1]))
            volume.header["descrip"] = "synthetic"
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            nib.save(volume, directory / f"{name}.nii.gz")
    descriptor = {
        "channel_names": {"0": "CT"},
        "labels": {"background": 0} | {f"organ{label}": label for label in range(1, LABEL_COUNT + 1)},
        "numTraining": case_count,
        "file_ending": ".nii.gz",
    }
    (directory / "dataset.json").write_text(json.dumps(descriptor))


def set_weights(encoder: list[Any], decoder: list[Any], head: Any) -> None:
    """Make a U-Net predict the label of the nearest intensity, and the background at edges, through its top level.

    `encoder` and `decoder` are that level's two convolutions each. The deeper levels run, but have no effect. Random
    weights would predict noise, which no trained network does.
    """
    for layer in (*encoder, *decoder, head):
        for parameter in layer.parameters():
            parameter.detach().zero_()
    # The features are a constant, the mean intensity, and six differences that are positive only at an edge.
    weight, bias = (parameter.detach() for parameter in encoder[0].parameters())
    bias[0], bias[2:8] = 1, -_MIN_EDGE_HU / HU_PER_LABEL
    for channel, (axis, tap) in enumerate(itertools.product(range(3), (0, 2)), start=2):
        neighbor = [tap if index == axis else 1 for index in range(3)]
        weight[1, 0, *neighbor] = 1 / 6
        weight[channel, 0, *neighbor], weight[channel, 0, 1, 1, 1] = 1, -1
    for layer in (encoder[1], *decoder):
        skip_offset = layer.in_channels - layer.out_channels
        for channel in range(8):
            layer.weight.detach()[channel, skip_offset + channel, 1, 1, 1] = 1
    # Up to a term that all labels share, the logit is minus the squared distance to the label's intensity.
    for label, row in enumerate(head.weight.detach().flatten(1)):
        level = label + _LEVEL_OFFSET if label else 40 / HU_PER_LABEL
        row[0], row[1], row[2:8] = -4 * level**2, 8 * level, 0 if label else 20_000


def get_process_cost() -> dict[str, float]:
    """Return the CPU seconds of this process and its children since its start, and their peak resident gigabytes."""
    usages = [resource.getrusage(target) for target in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return {
        "seconds": sum(usage.ru_utime + usage.ru_stime for usage in usages),
        "gigabytes": sum(usage.ru_maxrss for usage in usages) * 1024 / 1e9,
    }


if __name__ == "__main__":
    run_function_from_argv(globals())
