import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedseg.tasks.brats.synthetic import Scanner, write_case

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests" / "tiny.toml"
MINIMAL = ROOT / "tests" / "minimal.toml"
# Made by an earlier version from synthetic data, and trained for long enough to find tumours.
FORMAT_1_RUN = ROOT / "tests" / "stored" / "format-1"
MODALITIES = ("t1", "t1ce", "t2", "flair")
# FeTS 2021's client numbers: 1 and 2 are unseen; 13 and 14 are one institution.
CLIENT_SIZES = {1: 2, 2: 1, 11: 1, 13: 4, 14: 3}


def write_small_cohort(root, sizes=CLIENT_SIZES):
    rows = [(f"FeTS21_Test_{client:02d}{index}", client) for client, size in sizes.items() for index in range(size)]
    for case, client in rows:
        write_case(root / case, Scanner.from_institution(str(client)), has_enhancing=case != "FeTS21_Test_011")
    write_partition(root / "partitioning_2.csv", rows)
    return root


def downsample_cohort(root):
    """Keep every second voxel along each axis, in place."""
    for path in root.glob("*/*.nii.gz"):
        nib.save(nib.load(path).slicer[::2, ::2, ::2], path)
    return root


def skip_reports():
    """Return a context in which a run writes no report, which takes longer than its training."""
    return patch("fedseg.commands.run.write_report", lambda *_: None)


def write_partition(path, rows):
    path.write_text("Subject_ID,Partition_ID\n" + "".join(f"{case},{client}\n" for case, client in rows))
    return path


def get_scan_path(root, case, role):
    return root / case / f"{case}_{role}.nii.gz"


def read_nifti(path):
    image = nib.load(path)
    return np.asarray(image.dataobj).copy(), image.affine


def write_nifti(path, voxels, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, affine), path)


def rewrite_nifti(path, transform):
    write_nifti(path, *transform(*read_nifti(path)))


def has_same_weights(first, second):
    first, second = load_file(first), load_file(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def compute_max_difference(first, second):
    first = load_file(first)
    second = load_file(second)
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def build_set_options(*overrides):
    return [part for override in overrides for part in ("--set", override)]


def build_command(*arguments):
    return [sys.executable, "-m", "fedseg", *map(str, arguments)]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition was false after {seconds} s"
        time.sleep(0.02)
    return result


def find_marked_processes(mark):
    """Return the command line, by process id, of the live processes that inherited FEDSEG_TEST_MARK=`mark`."""
    processes = {}
    for directory in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"FEDSEG_TEST_MARK={mark}".encode() in (directory / "environ").read_bytes().split(b"\0"):
                processes[int(directory.name)] = (directory / "cmdline").read_text().replace("\0", " ")
    return processes


def build_marked_environment(mark):
    # Without the second variable, Ray overwrites a worker's environment with its title.
    return os.environ | {"FEDSEG_TEST_MARK": str(mark), "SPT_NOENV": "1"}


def wrap_in_loopback_namespace(arguments):
    """Return `arguments` wrapped to run in a network namespace that has only loopback."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "--"]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except OSError, subprocess.CalledProcessError:
        pytest.skip("needs a network namespace of its own: unshare and ip")
    return [*prefix, *map(str, arguments)]
