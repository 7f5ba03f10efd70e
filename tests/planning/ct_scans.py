"""A synthetic CT data set in nnU-Net's layout: an organ of about 100 HU, in soft tissue, in air."""

import json

import numpy as np

from tests.helpers import write_nifti

SITES = {"a": 4, "b": 3, "c": 2}


def write_ct_case(root, name, spacing=(2.0, 2.0, 7.0), shape=(24, 24, 10), organ_hu=100):
    rng = np.random.default_rng(list(name.encode()))
    coordinates = np.indices(shape).T / shape - rng.uniform(0.4, 0.6, 3)
    distance = np.linalg.norm(coordinates, axis=-1).T
    organ = distance < rng.uniform(0.2, 0.3)
    tissue = np.select([organ, distance < 0.55], [organ_hu, -50], -1000)
    affine = np.diag([*spacing, 1.0])
    scan = tissue + rng.normal(0, 20, shape)
    write_nifti(root / "imagesTr" / f"{name}_0000.nii.gz", scan.astype(np.int16), affine)
    write_nifti(root / "labelsTr" / f"{name}.nii.gz", organ.astype(np.uint8), affine)


def write_ct_cohort(root):
    """Write a cohort whose sites differ in spacing and organ intensity."""
    rows = ["case,client"]
    for site_index, (site, case_count) in enumerate(SITES.items()):
        for index in range(case_count):
            spacing = (1.5 + 0.2 * site_index, 1.5 + 0.2 * site_index, 7.0 + index)
            write_ct_case(root, f"{site}{index}", spacing, (24 + index, 24, 10), 100 + 10 * site_index)
            rows.append(f"{site}{index},{site}")
    (root / "partition.csv").write_text("\n".join(rows))
    descriptor = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "organ": 1}, "file_ending": ".nii.gz"}
    (root / "dataset.json").write_text(json.dumps(descriptor))
    return root
