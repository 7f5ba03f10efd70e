"""The cache of preprocessed cases. Entries are keyed by file content and settings, so runs can share them."""

import hashlib
import shutil
from dataclasses import astuple, dataclass, field
from functools import cached_property, lru_cache
from itertools import compress
from pathlib import Path

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path
from pydantic import BaseModel, ValidationError

from fedseg.data.case import Case
from fedseg.data.duplicates import compute_signature
from fedseg.data.io import CtChannels, LoadedCase, load_case
from fedseg.data.preprocessing import CropResampleInfo, preprocess_image, preprocess_label
from fedseg.errors import FedsegError
from fedseg.imaging.geometry import Array, compute_bounding_box, get_origin, make_bounding_box
from fedseg.imaging.readers import has_segments, hash_image
from fedseg.support.files import compute_checksum, matches_checksums
from fedseg.support.settings import Spacing
from fedseg.tasks.supervision import FULL_SUPERVISION, Supervision
from fedseg.tasks.task import Task

# Increment this whenever preprocessing, case validation or the files of an entry change.
CACHE_VERSION = 3
_SAMPLES_PER_REGION = 2000
_LOCK_TIMEOUT_SECONDS = 1800
# Each memory map keeps a file descriptor open.
_MAX_MEMORY_MAPS = 96
_RECORD_FILE = "entry.json"


@dataclass(frozen=True)
class CaseSummary:
    """What cohort validation needs to know of a case, without its voxels."""

    volumes_ml: dict[str, float] | None
    """By name, for the annotated regions. None if the label was not read."""
    signature: str
    grid_shape: tuple[int, ...]
    synthetic: bool
    suspicions: list[str]
    """`LoadedCase.warnings`."""
    ct_channels: CtChannels = field(default_factory=CtChannels)
    supervision: Supervision = FULL_SUPERVISION
    erased_regions: tuple[str, ...] = ()


class CacheRecord(BaseModel):
    """The entry.json of a cache entry."""

    placement: CropResampleInfo
    summary: CaseSummary
    truth_corner: tuple[int, ...]
    """The origin of truth.npy, which is cropped to its labeled voxels."""
    checksums: dict[str, int]


@dataclass(frozen=True)
class CachedCase:
    """A cache entry. Its arrays are read-only memory maps."""

    directory: Path

    @cached_property
    def record(self) -> CacheRecord:
        return CacheRecord.model_validate_json((self.directory / _RECORD_FILE).read_bytes())

    @property
    def supervision(self) -> Supervision:
        return self.record.summary.supervision

    def load_image(self) -> Array:
        """Return the preprocessed (channels, d, h, w) float16 image."""
        return self._load_array("image")

    def load_label_map(self) -> Array:
        """Return the (d, h, w) uint8 label map at the target spacing."""
        return self._load_array("label_map")

    def load_region_coordinates(self) -> Array:
        """Return (regions present, samples, 3) voxel coordinates, evenly sampled from each annotated region."""
        return self._load_array("regions")

    def load_ground_truth(self) -> Array:
        """Return the label map on the original grid, neither cropped nor resampled."""
        cropped = self._load_array("truth")
        label_map = np.zeros(self.record.placement.grid_shape, np.uint8)
        label_map[make_bounding_box(self.record.truth_corner, cropped.shape)] = cropped
        return label_map

    def _load_array(self, name: str) -> Array:
        path = self.directory / f"{name}.npy"
        stat = path.stat()
        return _open_memory_map(path, version=(stat.st_ino, stat.st_mtime_ns, stat.st_size))


@lru_cache(_MAX_MEMORY_MAPS)  # mapping a file costs as much as extracting a small patch
def _open_memory_map(path: Path, version: tuple[int, ...]) -> Array:
    """Map the .npy file at `path`. `version` is only a cache key, which changes when the file is rebuilt."""
    return np.asarray(np.load(path, mmap_mode="r"))


def summarize_case(case: LoadedCase, task: Task) -> CaseSummary:
    volumes_ml = None
    if case.label_map is not None:
        all_volumes_ml = task.compute_volumes_ml(case.label_map, case.grid.spacing)
        volumes_ml = {name: all_volumes_ml[name] for name in case.supervision.list_annotated_regions(task)}
    return CaseSummary(
        volumes_ml=volumes_ml,
        signature=compute_signature(case, task),
        grid_shape=case.grid.shape,
        synthetic=case.is_synthetic,
        suspicions=case.warnings,
        ct_channels=case.ct_channels,
        supervision=case.supervision,
        erased_regions=case.erased_regions,
    )


def get_cache_directory(cache_root: Path | None, task: Task) -> Path:
    """Return the directory for the entries of `task` under `cache_root`, which defaults to the user's cache."""
    try:
        cache_root = cache_root or user_cache_path("fedseg")
    except RuntimeError as error:
        raise FedsegError(
            "There is no home directory for the default cache. Set data.cache or XDG_CACHE_HOME to a directory."
        ) from error
    # The version and the task are not in the entry keys, so that a run's keys stay valid after an upgrade.
    task_key = hashlib.sha256(task.model_dump_json(exclude={"mirror_axes"}).encode()).hexdigest()[:16]
    return cache_root.expanduser().resolve() / f"cases-{CACHE_VERSION}-{task_key}"


def cache_case(case: Case, task: Task, spacing: Spacing, cache_directory: Path) -> CachedCase:
    """Return the entry of `case` in `cache_directory`, and build it first if it is missing or corrupt."""
    directory = cache_directory / compute_content_key(case, task, spacing)
    try:
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # private: it contains patients' scans
        with FileLock(directory.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_SECONDS):
            if not _is_valid_entry(directory):
                loaded_case = load_case(case, task, with_label=True)
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir(mode=0o700)
                _write_entry(directory, loaded_case, task, spacing)
    except OSError as error:
        # NumPy reports a full disk as a short write, without an errno or a path.
        raise OSError(
            f"Cannot write the cache entry {directory}: {error.strerror or error}. If its disk is full, free some "
            "space or set data.cache to another directory."
        ) from error
    return CachedCase(directory)


def compute_content_key(case: Case, task: Task, variant: Spacing | str) -> str:
    """Hash the files of `case`, its label scheme, its channels and `variant`, which distinguishes derived data.

    Run directories store these keys. If their values changed, unfinished runs could not be resumed.
    """
    sources = case.get_sources(task)
    scheme = None
    if case.scheme:
        values = case.scheme.values
        unused = sorted(value for label, value in values.items() if label not in task.labels)
        scheme = ((0, *map(values.get, task.labels)), tuple(unused))
    channels = [(name, source.channel) for name, source in sources.items()]
    digest = hashlib.sha256(repr((variant, scheme, channels)).encode())
    if case.supervision != FULL_SUPERVISION or case.label_noise:
        digest.update(repr((astuple(case.supervision), tuple(case.label_noise or ()))).encode())
    for path in [*(source.path for source in sources.values()), case.label]:
        if path:
            digest.update(hash_image(path))
    if case.label and case.scheme and has_segments(case.label):
        digest.update(repr(case.scheme.values).encode())  # segments are matched by name
    return digest.hexdigest()[:32]


def _is_valid_entry(directory: Path) -> bool:
    try:
        return matches_checksums(directory, CachedCase(directory).record.checksums)
    except OSError, ValidationError:
        return False


def _write_entry(directory: Path, case: LoadedCase, task: Task, spacing: Spacing) -> None:
    assert case.label_map is not None
    image, crop_info = preprocess_image(case, task, spacing)
    label_map = preprocess_label(case.label_map, task, crop_info)
    label_box = compute_bounding_box(case.label_map)
    arrays = {
        "image.npy": image,
        "label_map.npy": label_map,
        "regions.npy": sample_region_coordinates(label_map, task, case.supervision),
        "truth.npy": case.label_map[label_box],
    }
    for name, array in arrays.items():
        np.save(directory / name, array)
    checksums = {name: compute_checksum(directory / name) for name in arrays}
    summary = summarize_case(case, task)
    record = CacheRecord(placement=crop_info, summary=summary, truth_corner=get_origin(label_box), checksums=checksums)
    (directory / _RECORD_FILE).write_text(record.model_dump_json())


def sample_region_coordinates(label_map: Array, task: Task, supervision: Supervision) -> Array:
    """Return the value of `CachedCase.load_region_coordinates` for `label_map`."""
    samples = []
    regions = zip(task.regions, task.find_region_boxes(label_map), strict=True)
    for region, box in compress(regions, supervision.get_annotation_flags(task)):
        mask = task.compute_region_mask(label_map[box], region)
        if len(indices := np.flatnonzero(mask)):
            sampled = indices[np.linspace(0, len(indices) - 1, _SAMPLES_PER_REGION).astype(int)]
            samples.append(np.column_stack(np.unravel_index(sampled, mask.shape)) + get_origin(box))
    return np.array(samples, np.int16).reshape(-1, _SAMPLES_PER_REGION, 3)
