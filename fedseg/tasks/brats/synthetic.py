"""A synthetic cohort in the FeTS 2021 layout: its 22 clients at their real sizes, with simulated brains."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from fedseg.imaging.geometry import Array, Grid
from fedseg.imaging.nifti import SYNTHETIC_DESCRIPTION, write_volume
from fedseg.imaging.resampling import resample
from fedseg.support.logging import track_progress
from fedseg.support.parallel import map_in_threads
from fedseg.support.seeding import derive_rng
from fedseg.support.tables import write_table
from fedseg.tasks.brats.task import FETS, GLIOMA, MODALITIES
from fedseg.tasks.partitions import DEFAULT_PARTITION_SPEC, load_partition_spec
from fedseg.tasks.spec import LABEL_ROLE

SPACING = 4.0
GRID = Grid((44, 52, 40), np.diag([-SPACING, -SPACING, SPACING, 1.0]))
# By client. The unseen clients' counts are those of FeTS; its 9 such training cases go to its low-grade clients.
CASES_WITHOUT_ET = {"9": 4, "10": 2, "12": 4, "11": 3, "19": 3, "20": 3}

_WHITE, _GRAY, _FLUID, _EDEMA, _CORE, _ENHANCING = range(6)
_BRIGHTNESS = np.array(
    [  # white, gray, fluid, edema, core, enhancing
        [1.00, 0.75, 0.30, 0.80, 0.55, 0.70],  # t1
        [1.00, 0.80, 0.30, 0.80, 0.55, 1.55],  # t1ce
        [0.55, 0.75, 1.50, 1.05, 1.35, 0.95],  # t2
        [0.70, 0.85, 0.25, 1.30, 1.00, 1.15],  # flair
    ]
)


@dataclass(frozen=True, eq=False)
class Scanner:
    """The simulated acquisition of one institution."""

    brightness: Array
    """(modalities, tissues) relative intensities."""
    gain: Array
    noise: float
    bias: float
    blur: float

    @classmethod
    def from_institution(cls, institution: str) -> Scanner:
        """Return a scanner with random parameters, seeded by the name `institution`."""
        rng = derive_rng("synthetic scanner", institution)
        contrast = _BRIGHTNESS ** rng.uniform(0.7, 1.3, (4, 1)) * rng.normal(1, 0.05, _BRIGHTNESS.shape)
        return cls(contrast, rng.uniform(200, 2000, 4), *rng.uniform((0.03, 0.03, 0.3), (0.1, 0.12, 0.7)))


def write_cohort(directory: Path) -> Path:
    """Write the cases and their partitioning_2.csv to `directory`, unless that file exists, and return `directory`."""
    spec = load_partition_spec(DEFAULT_PARTITION_SPEC)
    partition = directory / str(spec.file)
    if partition.exists():
        return directory
    indices = [(client, index) for client, entry in spec.clients.items() for index in range(entry.cases)]
    cases = {f"FeTS21_Synthetic_{number:03d}": index for number, index in enumerate(indices, start=1)}

    def write_client_case(case_id: str) -> None:
        client, index = cases[case_id]
        scanner = Scanner.from_institution(spec.clients[client].institution)
        write_case(directory / case_id, scanner, has_enhancing=index >= CASES_WITHOUT_ET.get(client, 0))

    for _ in track_progress(map_in_threads(write_client_case, cases), "Making synthetic cases", len(cases)):
        pass
    rows = [{"Subject_ID": case_id, "Partition_ID": f"{client:0>2}"} for case_id, (client, _) in cases.items()]
    write_table(partition, ("Subject_ID", "Partition_ID"), rows)  # last, since it marks the cohort as complete
    return directory


def write_case(directory: Path, scanner: Scanner, has_enhancing: bool = True) -> None:
    """Write four scans and a label to `directory`, whose name is the case id and seeds the anatomy."""
    rng = derive_rng("synthetic case", directory.name)
    tissue, brain = _sample_anatomy(rng, has_enhancing)
    for modality, brightness, gain in zip(MODALITIES, scanner.brightness, scanner.gain, strict=True):
        scan = ndimage.gaussian_filter((brightness * rng.normal(1, 0.04, 6))[tissue], scanner.blur)
        scan = scan * np.exp(scanner.bias * _sample_smooth_noise(rng, 16)) + rng.normal(0, scanner.noise, scan.shape)
        voxels = np.where(brain, (gain * scan).clip(min=1), 0).astype(np.int16)
        write_volume(directory / f"{directory.name}_{modality}.nii.gz", voxels, GRID, SYNTHETIC_DESCRIPTION)
    label_map = np.where(brain, (tissue - _FLUID).clip(min=0), 0).astype(np.uint8)
    label_path = directory / f"{directory.name}_{LABEL_ROLE}.nii.gz"
    write_volume(label_path, FETS.encode(label_map, GLIOMA), GRID, SYNTHETIC_DESCRIPTION)


def _sample_anatomy(rng: np.random.Generator, has_enhancing: bool) -> tuple[Array, Array]:
    """Return a random tissue index map on GRID, and the brain mask."""
    coordinates_mm = (np.moveaxis(np.indices(GRID.shape), 0, -1) - (np.array(GRID.shape) - 1) / 2) * SPACING

    def compute_radius(center: object, semi_axes: object) -> Array:
        return np.asarray(np.linalg.norm((coordinates_mm - np.array(center)) / np.array(semi_axes), axis=-1))

    head = compute_radius(0, np.array((62, 82, 66)) * rng.uniform(0.92, 1.04, 3))
    tissue = np.where(head + 0.15 * _sample_smooth_noise(rng, 2) > 0.8, _GRAY, _WHITE)
    for offset_mm in (-11, 11):
        tissue[compute_radius((4, 0, offset_mm), np.array((10, 26, 7)) * rng.uniform(0.8, 1.3)) < 1] = _FLUID

    center = rng.uniform((-20, -40, 15), (25, 40, 32)) * (1, 1, rng.choice((-1, 1)))
    tumor = compute_radius(center, rng.uniform(20, 32) * rng.uniform(0.8, 1.2, 3))
    core = (tumor + 0.08 * _sample_smooth_noise(rng, 3)) / rng.uniform(0.5, 0.75)
    tissue[tumor + 0.15 * _sample_smooth_noise(rng, 4) < 1] = _EDEMA
    tissue[core < 1] = _ENHANCING if has_enhancing else _CORE
    tissue[core < rng.uniform(0.4, 0.65)] = _CORE
    return tissue, head < 1


def _sample_smooth_noise(rng: np.random.Generator, wavelength: int) -> Array:
    """Return noise on GRID with a correlation length of `wavelength` voxels and a standard deviation of about 1."""
    knots = rng.standard_normal((1, *(size // wavelength + 2 for size in GRID.shape)), np.float32)
    return np.asarray(1.8 * resample(knots, (1 / wavelength,) * 3, GRID.shape)[0])
