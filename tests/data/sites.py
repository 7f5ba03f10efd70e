"""Tiny synthetic data sets of sites that differ in their labels and channels."""

import json

import numpy as np

from fedseg.support.seeding import derive_rng
from tests.helpers import write_nifti

STRUCTURES = {"RV": np.s_[2:6, 2:7, 2:7], "MYO": np.s_[7:10, 5:9, 5:9], "LV": np.s_[11:13, 9:12, 9:12]}
ALL_LABELS = {"RV": 1, "MYO": 2, "LV": 3}
SETTINGS = ("data.spacing=2", "data.validation_share=0.25")


def write_site(root, name, labels=ALL_LABELS, channels=("cine", "lge"), case_count=4, drawn=None):
    """Write an nnU-Net data set whose dataset.json has `labels`. Its label files have `drawn`, by default the same."""
    drawn = labels if drawn is None else drawn
    for index in range(case_count):
        case_id = f"{name}{index}"
        label_map = np.zeros((16, 16, 16), np.uint8)
        for label, value in drawn.items():
            label_map[STRUCTURES[label.upper()]] = value
        if drawn:
            write_nifti(root / name / "labelsTr" / f"{case_id}.nii.gz", label_map, np.eye(4))
        for number, channel in enumerate(channels):
            image = derive_rng(case_id, channel.lower()).uniform(50, 150, label_map.shape).astype(np.float32)
            for brightness, box in enumerate(STRUCTURES.values(), start=1):
                image[box] += 100 * brightness
            write_nifti(root / name / "imagesTr" / f"{case_id}_{number:04d}.nii.gz", image, np.eye(4))
    descriptor = {"channel_names": dict(enumerate(channels)), "labels": {"background": 0, **labels}}
    (root / name / "dataset.json").write_text(json.dumps(descriptor))
    return root / name


def write_heterogeneous_sites(root):
    """Write three labeled sites that disagree on label values, spelling and channel order, and an unlabeled one."""
    write_site(root, "a", {"RV": 1, "MYO": 2})
    write_site(root, "b", {"lv": 1}, ["LGE", "cine"])
    write_site(root, "c", {"LV": 2, "rv": 5}, ["cine"])
    write_site(root, "d", {}, ["lge"])
    return root


def write_declarations(root, columns="", **cells_by_site):
    """Write a partition.csv in which each site's rows have its entry of `cells_by_site` under `columns`."""
    rows = [
        f"{path.name.removesuffix('_0000.nii.gz')},{path.parts[-3]},{cells_by_site.get(path.parts[-3], '')}\n"
        for path in sorted(root.glob("*/imagesTr/*_0000.nii.gz"))
    ]
    (root / "partition.csv").write_text(f"case,client,{columns}\n{''.join(rows)}")
    return root
