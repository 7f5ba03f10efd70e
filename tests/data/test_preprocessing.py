import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fedseg.data.cache import CachedCase, cache_case, compute_content_key
from fedseg.data.case import Case, Source
from fedseg.data.discovery import discover_cases
from fedseg.data.io import load_case
from fedseg.data.preprocessing import preprocess_image, preprocess_label
from fedseg.imaging.geometry import make_bounding_box
from fedseg.imaging.nifti import write_volume
from fedseg.imaging.resampling import apply_separable
from fedseg.tasks.brats.task import BRATS2024, GLIOMA
from tests.helpers import MODALITIES, get_scan_path, read_nifti, rewrite_nifti, write_nifti

CASE = "FeTS21_Test_130"


def discover_case(root):
    return discover_cases(root / CASE).cases[0]


def test_channels_are_z_scored_inside_the_filled_brain_mask_and_zero_outside(cohort):
    case = load_case(discover_case(cohort), GLIOMA, with_label=False)
    case.image[:, 15, 20, 15] = 0
    brain = ndimage.binary_fill_holes((case.image != 0).any(axis=0))
    inside = case.image[:, brain].astype(float)
    image, _ = preprocess_image(case, GLIOMA, spacing=4.0)
    expected = (inside - inside.mean(axis=1, keepdims=True)) / inside.std(axis=1, keepdims=True)
    assert brain[15, 20, 15]
    np.testing.assert_allclose(image[:, brain], expected, atol=1e-5, rtol=1e-3)
    assert not image[:, ~brain].any()


def test_preprocessing_is_invariant_to_dtype_and_intensity_scale(cohort, writable_cohort):
    for modality in MODALITIES:
        rewrite_nifti(
            get_scan_path(writable_cohort, CASE, modality), lambda voxels, affine: (voxels * 1e-4, affine + 1e-8)
        )
    images = [
        preprocess_image(load_case(discover_case(root), GLIOMA, with_label=True), GLIOMA, 8.0)[0]
        for root in (cohort, writable_cohort)
    ]
    np.testing.assert_allclose(*images, atol=5e-3)


@given(
    order=st.permutations(range(3)),
    signs=st.tuples(*[st.sampled_from([-1, 1])] * 3),
    spacing=st.tuples(*[st.sampled_from([0.9, 1.0, 1.5, 2.0])] * 3),
    target_spacing=st.sampled_from([1.0, 2.0]),
)
def test_inverse_preprocessing_restores_label_position_on_the_original_grid(order, signs, spacing, target_spacing):
    affine = np.eye(4)
    affine[:3] = np.c_[np.diag(signs)[:, order] * spacing, (5, -7, 11)]
    label, brain = np.zeros((30, 34, 28), np.uint8), np.zeros((30, 34, 28), np.float32)
    brain[2:27, 3:33, 1:24] = 1
    label[5:17, 16:30, 4:16] = 4
    rng = np.random.default_rng(0)
    volumes = {"seg": label} | {modality: brain * (1 + rng.random(brain.shape)) for modality in MODALITIES}
    with tempfile.TemporaryDirectory() as directory:
        for role, voxels in volumes.items():
            write_nifti(Path(directory, f"FeTS21_1_{role}.nii"), voxels, affine)
        case = load_case(discover_cases(Path(directory)).cases[0], GLIOMA, with_label=True)
        _, crop_info = preprocess_image(case, GLIOMA, target_spacing)
        masks = GLIOMA.labels_to_regions(preprocess_label(case.label_map, GLIOMA, crop_info)).astype(np.float32)
        label_map = np.zeros_like(case.label_map)
        fractions = apply_separable(masks, crop_info.build_inverse_matrices())
        label_map[make_bounding_box(crop_info.box_corner, crop_info.box_shape)] = GLIOMA.regions_to_labels(
            fractions > 0.5
        )
        write_volume(Path(directory, "restored.nii.gz"), label_map, case.grid)
        restored, restored_affine = read_nifti(Path(directory, "restored.nii.gz"))
    np.testing.assert_allclose(restored_affine, affine, atol=1e-5)
    shift = np.subtract(ndimage.center_of_mass(restored > 0), ndimage.center_of_mass(label > 0)) * spacing
    assert restored.shape == label.shape
    assert abs(shift).max() <= max(target_spacing, *spacing) * 0.6


def test_cache_is_keyed_by_content_and_settings(cohort, writable_cohort, tmp_path):
    def get_entry(root, spacing=8.0):
        return cache_case(discover_case(root), GLIOMA, spacing, tmp_path / "cache").directory

    before = sorted(writable_cohort.rglob("*"))
    assert get_entry(cohort) == get_entry(writable_cohort) != get_entry(cohort, 4.0)
    assert sorted(writable_cohort.rglob("*")) == before
    rewrite_nifti(get_scan_path(writable_cohort, CASE, "seg"), lambda voxels, affine: (voxels * (voxels != 4), affine))
    assert get_entry(cohort) != get_entry(writable_cohort)


@pytest.mark.parametrize("name", ["image.npy", "entry.json"])
def test_corrupt_cache_entry_is_rebuilt(cohort, tmp_path, name):
    path = cache_case(discover_case(cohort), GLIOMA, 8.0, tmp_path).directory / name
    expected = path.read_bytes()
    path.write_bytes(expected[:-40] + b"x" * 40)
    cache_case(discover_case(cohort), GLIOMA, 8.0, tmp_path)
    assert path.read_bytes() == expected


def test_rebuilt_entry_is_memory_mapped_again(cohort, tmp_path):
    entry = cache_case(discover_case(cohort), GLIOMA, 8.0, tmp_path)
    expected = np.array(entry.load_image())
    np.save(entry.directory / "image.npy", 0 * expected)
    assert not entry.load_image().any()
    assert np.array_equal(cache_case(discover_case(cohort), GLIOMA, 8.0, tmp_path).load_image(), expected)


def test_open_file_descriptors_are_bounded(tmp_path):
    before = len(list(Path("/dev/fd").iterdir()))
    for index in range(300):
        entry = CachedCase(tmp_path / str(index))
        entry.directory.mkdir()
        np.save(entry.directory / "image.npy", [index])
        assert entry.load_image().tolist() == [index]
    assert len(list(Path("/dev/fd").iterdir())) < before + 100


def test_full_disk_error_names_the_cache_entry_and_the_setting(cohort, tmp_path, monkeypatch):
    def fail_to_save(*_):
        raise OSError("4096 requested and 0 written")

    monkeypatch.setattr(np, "save", fail_to_save)
    with pytest.raises(OSError, match=rf"{tmp_path}/\w+: 4096 requested .* data\.cache"):
        cache_case(discover_cases(cohort).cases[0], GLIOMA, 8.0, tmp_path)


def test_content_key_equals_the_value_in_stored_runs(tmp_path):
    for name in ("t1", "seg"):
        (tmp_path / name).write_text(name)
    case = Case("a", {"t1": Source(tmp_path / "t1", 0)}, tmp_path / "seg", BRATS2024)
    assert compute_content_key(case, GLIOMA, 2.0) == "2dedf58a40d68c4761698618eb778821"
