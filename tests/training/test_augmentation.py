from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fedseg.config.schema import AugmentationSettings
from fedseg.imaging.geometry import make_bounding_box
from fedseg.tasks.brats.task import GLIOMA
from fedseg.tasks.task import Channel
from fedseg.training import augmentation
from fedseg.training.augmentation import SpatialTransform, extract_patch, sample_transform
from fedseg.training.sampling import sample_patch_origin

CPU, PATCH = torch.device("cpu"), (12, 16, 20)
PROBABILITIES = AugmentationSettings.model_fields.keys() - {
    "degrees",
    "scales",
    "channel_combinations",
    "combination_dropout",
}
DISABLED = dict.fromkeys(PROBABILITIES, 0.0)
ACQUISITION_SETTINGS = AugmentationSettings(scanner=1.0, blot=0.15)
CT = GLIOMA.model_copy(update={"channels": (Channel(name="CT", normalisation="ct"),)})


def build_case():
    """Return an image and its label map. The first three channels are the masks of its regions."""
    field = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((22, 26, 24)), 2)
    label_map = np.digitize(field, np.quantile(field, (0.4, 0.6, 0.8))).astype(np.uint8)
    return np.stack([label_map > 0, label_map > 1, label_map > 2, field]).astype(np.float16), label_map


@given(st.integers(0, 10_000), st.sampled_from([0.0, 0.5, 1.0]))
def test_image_and_label_stay_aligned(seed, probability):
    rng, (image, label_map) = np.random.default_rng(seed), build_case()
    settings = AugmentationSettings(rotation=probability, scaling=probability, elastic=probability)
    transform = sample_transform(
        sample_patch_origin(label_map.shape, PATCH, None, rng), PATCH, (0, 1, 2), settings, rng
    )
    images, targets = extract_patch(image, label_map, GLIOMA, transform, PATCH, CPU)
    assert targets.shape == (3, *PATCH)
    assert targets.any()
    assert torch.equal(images[:3] >= 0.5, targets.bool())


@given(st.integers(0, 10_000), st.integers(0, 6))
def test_targets_resampled_within_the_foreground_box_equal_a_full_resampling(seed, size):
    rng, label_map = np.random.default_rng(seed), np.zeros((22, 26, 24), np.uint8)
    label_map[make_bounding_box(rng.integers(0, 17, 3), (size,) * 3)] = rng.integers(1, 4, (size,) * 3)
    transform = sample_transform(
        rng.integers(-6, 12, 3), PATCH, (0, 1, 2), AugmentationSettings(rotation=0.7, scaling=1.0, elastic=0.7), rng
    )
    images, targets = extract_patch(
        np.stack([label_map > level for level in range(3)]), label_map, GLIOMA, transform, PATCH, CPU
    )
    is_unambiguous = (images - 0.5).abs() > 1e-4
    assert torch.equal(targets[is_unambiguous], images[is_unambiguous] >= 0.5)


@given(st.integers(0, 10_000))
def test_fused_resampling_matches_scipy(seed):
    rng, (image, label_map) = np.random.default_rng(seed), build_case()
    settings = AugmentationSettings(rotation=1.0, scaling=1.0, elastic=1.0, mirror=0.0)
    transform = sample_transform(rng.integers(-6, 12, 3), PATCH, (0, 1, 2), settings, rng)
    half_size = (np.array(PATCH)[:, None] - 1) / 2
    shifts = np.stack([ndimage.zoom(knots, np.divide(PATCH, knots.shape), order=1) for knots in transform.displacement])
    coordinates = (
        transform.matrix @ (np.indices(PATCH).reshape(3, -1) - half_size)
        + half_size
        + transform.origin[:, None]
        + shifts.reshape(3, -1)
    )
    expected = ndimage.map_coordinates(image[3].astype(float), coordinates, order=1, mode="grid-constant")
    np.testing.assert_allclose(
        extract_patch(image, label_map, GLIOMA, transform, PATCH, CPU)[0][3].ravel(), expected, atol=1e-5
    )


@given(st.integers(0, 10_000))
def test_fused_mirroring_equals_a_subsequent_flip(seed):
    settings = AugmentationSettings(rotation=1.0, scaling=1.0, elastic=1.0)
    transform = sample_transform(np.array([2, 4, 1]), PATCH, (0, 1, 2), settings, np.random.default_rng(seed))
    mirrored, plain = (
        extract_patch(*build_case(), GLIOMA, variant, PATCH, CPU)[0]
        for variant in (transform, replace(transform, mirrored_axes=()))
    )
    torch.testing.assert_close(mirrored, plain.flip([axis + 1 for axis in transform.mirrored_axes]), atol=1e-5, rtol=0)


@given(st.integers(0, 10_000))
def test_rotation_preserves_physical_distances(seed):
    spacing = (2.5, 1.0, 0.9)
    settings = AugmentationSettings(rotation=1.0, scaling=0.0)
    matrix = sample_transform(np.zeros(3), PATCH, (), settings, np.random.default_rng(seed), spacing).matrix
    in_mm = np.diag(spacing) @ matrix @ np.linalg.inv(np.diag(spacing))
    np.testing.assert_allclose(in_mm @ in_mm.T, np.eye(3), atol=1e-12)
    assert in_mm[0, 0] < 1


@given(st.integers(0, 10_000), st.integers(0, 2))
def test_anisotropic_patches_are_transformed_in_plane_only(seed, axis):
    spacing = tuple(np.roll([4.0, 1.0, 1.0], axis))
    slice_indices = np.indices((60, 60, 60), np.float32)[axis : axis + 1]
    settings = AugmentationSettings(rotation=1.0, scaling=1.0, elastic=1.0)
    transform = sample_transform(np.full(3, 20), PATCH, (), settings, np.random.default_rng(seed), spacing)
    images, _ = extract_patch(slice_indices, np.zeros((60, 60, 60), np.uint8), GLIOMA, transform, PATCH, CPU)
    np.testing.assert_allclose(images, slice_indices[:, *make_bounding_box((20, 20, 20), PATCH)], atol=1e-3)
    assert np.count_nonzero(transform.max_displacement) == 2


@given(st.integers(0, 10_000))
def test_rotation_and_scaling_stay_within_their_ranges(seed):
    settings = AugmentationSettings(rotation=1.0, degrees=0.0, scaling=1.0, scales=(2.0, 1.9))
    matrix = sample_transform(np.zeros(3), PATCH, (), settings, np.random.default_rng(seed)).matrix
    np.testing.assert_allclose(matrix, 1.95 * np.eye(3), atol=0.05)


def test_cropping_equals_resampling_with_the_identity():
    origin = np.array([-3, 14, 2])
    plain, resampled = (
        extract_patch(*build_case(), GLIOMA, SpatialTransform(origin, (0, 2), matrix), PATCH, CPU)
        for matrix in (None, np.eye(3))
    )
    torch.testing.assert_close(plain, resampled, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "name", ["noise", "blur", "brightness", "contrast", "low_resolution", "inverted_gamma", "gamma"]
)
def test_intensity_transforms_change_only_nonzero_voxels(name):
    images = torch.randn(4, 12, 12, 12, generator=torch.Generator().manual_seed(0))
    images[:, :3] = 0
    settings = AugmentationSettings(**DISABLED | {name: 1.0})
    augmented = augmentation.augment_intensity(images.clone(), settings, np.random.default_rng(1))
    assert not augmented[:, :3].any()
    assert 0 < (augmented - images).abs().mean() < 0.8
    assert not augmentation.augment_intensity(images * 0, settings, np.random.default_rng(1)).any()


def test_blur_is_gaussian_and_gamma_preserves_mean_and_std():
    image = torch.randn(9, 10, 11, generator=torch.Generator().manual_seed(0))
    sigma = np.random.default_rng(3).uniform(0.5, 1)
    expected = ndimage.gaussian_filter(image.numpy(), sigma, mode="nearest")
    np.testing.assert_allclose(augmentation.blur_image(image, np.random.default_rng(3)), expected, atol=1e-3)
    corrected = augmentation.adjust_gamma(image, np.random.default_rng(3))
    torch.testing.assert_close(torch.std_mean(corrected), torch.std_mean(image))


def test_modality_dropout_retains_at_least_one_channel():
    channel_counts = [
        augmentation.drop_modalities(torch.ones(4, 1), 0.9, np.random.default_rng(seed)).sum() for seed in range(20)
    ]
    assert min(channel_counts) == 1


def sample_acquisitions(images, task, count=100):
    rngs = map(np.random.default_rng, range(count))
    return torch.stack(
        [augmentation.augment_acquisition(images.clone(), task, ACQUISITION_SETTINGS, rng) for rng in rngs]
    )


def test_disabled_acquisition_augmentation_consumes_no_random_numbers():
    rng = np.random.default_rng(0)
    augmentation.augment_acquisition(torch.ones(4, 2, 2, 2), GLIOMA, AugmentationSettings(), rng)
    assert rng.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize("shape", [(8, 9, 10), (1, 4, 4)])
def test_acquisition_augmentation_preserves_zeros_and_erases_at_most_one_channel(shape):
    images = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    images[1, :, :2] = 0
    augmented = sample_acquisitions(images, GLIOMA)
    assert augmented.isfinite().all()
    assert not augmented[:, 1, :, :2].any()
    assert ((augmented == 0) & (images != 0)).flatten(2).any(dim=2).sum(dim=1).max() == 1
    assert not sample_acquisitions(images * 0, GLIOMA).any()


def test_acquisition_augmentation_shifts_mri_intensities_but_not_ct():
    images = 1 + 0.1 * torch.randn(4, 8, 8, 8, generator=torch.Generator().manual_seed(0))
    assert sample_acquisitions(images, GLIOMA).mean(dim=(2, 3, 4)).std() > 0.3
    assert sample_acquisitions(images[:1], CT).mean(dim=(2, 3, 4)).std() < 0.01


def test_thick_slices_blur_exactly_one_axis():
    ramps = torch.as_tensor(np.indices((12, 12, 12)) % 2, dtype=torch.float32)
    blurred = [augmentation.simulate_thick_slices(stripes, np.random.default_rng(0)) for stripes in ramps]
    assert sorted(bool(image.std() < 0.3) for image in blurred) == [False, False, True]


def test_bias_field_is_smooth_and_multiplicative():
    image = torch.ones(17, 17, 17)
    image[0, 0, 0] = 0
    biased = augmentation.add_bias_field(image, np.random.default_rng(0), std=0.4)
    field = biased[1:].log()
    assert biased[0, 0, 0] == 0
    assert field.std() > 0.1
    assert field.diff().abs().max() < 0.25
