"""Patch extraction with data augmentation, on the training device.

Spatial: cropping, rotation, scaling, elastic deformation and mirroring share one resampling.
Intensity: nnU-Net's default transforms, in its order.
Acquisition: simulates another scanner, coil or protocol. These transforms are stronger than nnU-Net's, because the few
hospitals of a federation must represent all others.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch.nn import functional

from fedseg.config.schema import AugmentationSettings
from fedseg.imaging.geometry import Array, BoundingBox, compute_bounding_box, get_origin, make_bounding_box
from fedseg.imaging.resampling import find_anisotropic_axis
from fedseg.support.devices import upload_array
from fedseg.support.settings import Spacing
from fedseg.tasks.task import Channel, Task

_ChannelTransform = Callable[[torch.Tensor, np.random.Generator], torch.Tensor]
"""A random transform of one (D, H, W) channel."""

# The maximum standard deviation of the elastic displacement, as a fraction of the patch's shortest edge.
_MAX_ELASTIC_FRACTION = 0.04
_ELASTIC_KNOT_COUNT = 5
# At most this many targets are held as float32 at a time.
_TARGET_GROUP_SIZE = 8

_SLICE_THICKNESS_FACTORS = (1.5, 3.0)
_BIAS_KNOT_COUNT = 3
# The approximate normalized intensity of zero signal. A bias field multiplies the intensity above it.
_ZERO_SIGNAL_LEVEL = -2.0
_ARTIFACT_RADIUS_FRACTIONS = (0.1, 0.3)
_ARTIFACT_INTENSITIES = (-2.0, 6.0)
_ARTIFACT_TRANSPARENCY = 0.2
_LOG_GAINS = (-0.5, 0.4)
_OFFSET_STD = 0.4
_MAX_ACQUISITION_NOISE_STD = 0.3
_CHANNEL_ERASURE_PROBABILITY = 0.15


@dataclass(frozen=True, eq=False)
class SpatialTransform:
    """The mapping from the voxels of one patch to the voxels of its case."""

    origin: Array
    """The patch's first voxel in the case, before `matrix` is applied about the patch's center."""
    mirrored_axes: tuple[int, ...] = ()
    matrix: Array | None = None
    """The (3, 3) rotation and scaling."""
    displacement: Array | None = None
    """The (3, knots, knots, knots) elastic displacement, in voxels."""

    @property
    def matrix_or_identity(self) -> Array:
        return np.eye(3) if self.matrix is None else self.matrix

    @property
    def max_displacement(self) -> Array:
        """The largest elastic displacement along each axis, in voxels."""
        return np.zeros(3) if self.displacement is None else np.asarray(abs(self.displacement).max(axis=(1, 2, 3)))


def sample_transform(
    origin: Array,
    patch: tuple[int, ...],
    mirror_axes: tuple[int, ...],
    settings: AugmentationSettings,
    rng: np.random.Generator,
    spacing: Spacing = 1.0,
) -> SpatialTransform:
    """Sample a transform in physical space. An anisotropic `spacing` restricts it to the slice plane, as in nnU-Net."""
    voxel_size = np.broadcast_to(spacing, 3) / np.min(spacing)
    slice_axis = find_anisotropic_axis(voxel_size.tolist())
    is_warped = np.array([axis != slice_axis for axis in range(3)])
    matrix = None
    if rng.random() < settings.rotation:
        angles = rng.uniform(-settings.degrees, settings.degrees, 3)
        if slice_axis is not None:
            angles[is_warped] = 0
        rotation = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
        # From the patch's voxels to millimeters, and back to the case's voxels.
        matrix = rotation * voxel_size / voxel_size[:, None]
    if rng.random() < settings.scaling:
        scales = np.where(is_warped, rng.uniform(*settings.scales), 1)
        matrix = scales[:, None] * (np.eye(3) if matrix is None else matrix)
    displacement = None
    if rng.random() < settings.elastic:
        min_extent = (voxel_size * patch)[is_warped].min()
        stds = np.where(is_warped, rng.uniform(0, _MAX_ELASTIC_FRACTION) * min_extent / voxel_size, 0)
        knot_shape = (_ELASTIC_KNOT_COUNT,) * 3
        displacement = rng.normal(0, stds.reshape(3, 1, 1, 1), (3, *knot_shape)).astype(np.float32)
    mirrored_axes = tuple(axis for axis in range(3) if rng.random() < settings.mirror and axis in mirror_axes)
    return SpatialTransform(origin, mirrored_axes, matrix, displacement)


def extract_patch(
    image: Array,
    label_map: Array,
    task: Task,
    transform: SpatialTransform,
    patch: tuple[int, ...],
    device: torch.device,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (C, *patch) float image and the boolean targets under `transform`. Both are zero outside the case."""
    if transform.matrix is None and transform.displacement is None:
        images = upload_array(_crop_with_padding(image, transform.origin, np.array(patch)), device)
        (labels,) = _crop_with_padding(label_map[None], transform.origin, np.array(patch))
        flip_axes = [axis + 1 for axis in transform.mirrored_axes]
        return images.flip(flip_axes).float(), upload_array(task.labels_to_targets(labels), device).flip(flip_axes)
    # A target costs as much to resample as an image channel, so targets are resampled only around the foreground.
    foreground_box = compute_bounding_box(label_map)
    source = label_map[foreground_box]
    targets = torch.zeros((len(task.regions) + task.has_ignored, *patch), dtype=torch.bool, device=device)
    patch_box = _map_box_to_patch(foreground_box, transform, patch)
    if source.size and targets[:, *patch_box].numel():
        box_transform = replace(transform, origin=transform.origin - get_origin(foreground_box))
        block_box, grid = _build_sampling_grid(source.shape, box_transform, patch, patch_box, device)
        for group in itertools.batched(task.iter_present_targets(source[block_box]), _TARGET_GROUP_SIZE, strict=False):
            indices, masks = zip(*group, strict=True)
            for index, mask in zip(indices, _sample_block(np.stack(masks), grid) >= 0.5, strict=True):
                targets[index, *patch_box] = mask
    block_box, grid = _build_sampling_grid(
        image.shape[1:], transform, patch, make_bounding_box((0, 0, 0), patch), device
    )
    return _sample_block(np.array(image[:, *block_box]), grid), targets


def _crop_with_padding(volumes: Array, origin: Array, shape: Array) -> Array:
    """Return the block of `shape` at `origin` in the (C, D, H, W) `volumes`, zero-padded outside them."""
    start = origin.clip(0, volumes.shape[1:])
    stop = (origin + shape).clip(0, volumes.shape[1:])
    block = np.zeros((len(volumes), *shape), volumes.dtype)
    if (stop > start).all():
        overlap = volumes[:, *map(slice, start, stop, strict=True)]
        block[:, *map(slice, start - origin, stop - origin, strict=True)] = overlap
    return block


def _map_box_to_patch(box: BoundingBox, transform: SpatialTransform, patch: tuple[int, ...]) -> BoundingBox:
    """Return a bounding box of the patch voxels that `transform` can sample from the case's `box`."""
    inverse = np.linalg.inv(transform.matrix_or_identity)
    half_size = (np.array(patch) - 1) / 2
    low, high = np.array([(interval.start - 1, interval.stop) for interval in box]).T
    signs = [-1 if axis in transform.mirrored_axes else 1 for axis in range(3)]
    center = half_size + signs * (inverse @ ((low + high) / 2 - transform.origin - half_size))
    radius = abs(inverse) @ ((high - low) / 2 + transform.max_displacement)
    start, stop = (np.ceil(edge).astype(int).clip(0, patch).tolist() for edge in (center - radius, center + radius))
    return tuple(map(slice, start, stop, strict=True))


def _build_sampling_grid(
    case_shape: tuple[int, ...],
    transform: SpatialTransform,
    patch: tuple[int, ...],
    box: BoundingBox,
    device: torch.device,
) -> tuple[BoundingBox, torch.Tensor]:
    """Return the block of a case from which the patch's voxels in `box` are sampled, and their coordinates in it."""
    half_size = (np.array(patch) - 1) / 2
    center = transform.origin + half_size
    radius = abs(transform.matrix_or_identity) @ half_size + transform.max_displacement
    start = np.floor(center - radius).astype(int).clip(0, np.array(case_shape) - 1)
    shape = ((np.ceil(center + radius).astype(int) + 1).clip(max=case_shape) - start).clip(min=1)

    def upload_float32(array: Array) -> torch.Tensor:
        return upload_array(array.astype(np.float32), device)

    # grid_sample's coordinates span the block from -1 to 1, in reverse axis order.
    grid_scale = 2 / shape
    affine = np.c_[transform.matrix_or_identity, center - start + 0.5] * grid_scale[:, None] - [0, 0, 0, 1]
    z_step, y_step, x_step, translation = upload_float32(affine[::-1].T)
    # From 0 to 1 along each axis of the patch, or from 1 to 0 along a mirrored axis.
    directions = [-1 if axis in transform.mirrored_axes else 1 for axis in range(3)]
    ramps = [np.linspace(0, 1, patch[axis])[:: directions[axis]][box[axis]] for axis in range(3)]
    z, y, x = (upload_float32((ramps[axis] - 0.5) * 2 * half_size[axis]) for axis in range(3))
    grid = (z.view(-1, 1, 1, 1) * z_step + translation) + (y.view(-1, 1, 1) * y_step + x.view(-1, 1) * x_step)
    if transform.displacement is not None:
        knots = np.moveaxis((transform.displacement * grid_scale.reshape(3, 1, 1, 1))[::-1], 0, -1)
        # Separable linear interpolation between the knots. Only the last product is large, so it runs on the device.
        count = _ELASTIC_KNOT_COUNT
        weights = [(1 - abs(ramp[:, None] * (count - 1) - np.arange(count))).clip(min=0) for ramp in ramps]
        planes = np.einsum("yj,xk,ijkc->iyxc", weights[1], weights[2], knots, optimize=True).reshape(count, -1)
        grid.view(len(z), -1).addmm_(upload_float32(weights[0]), upload_float32(planes))
    return make_bounding_box(tuple(start.tolist()), tuple(shape.tolist())), grid


def _sample_block(volumes: Array, grid: torch.Tensor) -> torch.Tensor:
    """Upload the (C, D, H, W) `volumes`, and interpolate them trilinearly at `grid`."""
    # The block is channels-last, since a rotated grid has poor memory locality.
    block = torch.empty((*volumes.shape[1:], len(volumes)), device=grid.device).movedim(-1, 0)
    block.copy_(upload_array(volumes, grid.device))
    return functional.grid_sample(block[None], grid[None], align_corners=False)[0]


def augment_intensity(images: torch.Tensor, settings: AugmentationSettings, rng: np.random.Generator) -> torch.Tensor:
    """Augment the (C, D, H, W) `images` in place. Voxels that are zero in all channels stay zero, as in inference."""
    # Each transform has a probability per patch, and then a probability per channel.
    transforms: list[tuple[_ChannelTransform, float, float]] = [
        (add_noise, settings.noise, 1),
        (blur_image, settings.blur, 0.5),
        (adjust_brightness, settings.brightness, 1),
        (adjust_contrast, settings.contrast, 1),
        (simulate_low_resolution, settings.low_resolution, 0.5),
        (adjust_inverted_gamma, settings.inverted_gamma, 1),
        (adjust_gamma, settings.gamma, 1),
    ]
    selected = [
        (transform, per_channel) for transform, per_patch, per_channel in transforms if rng.random() < per_patch
    ]
    if not selected:
        return images
    nonzero_mask = functools.reduce(torch.maximum, (image.abs() for image in images)).sign_()
    for transform, probability in selected:
        for index in range(len(images)):
            if rng.random() < probability:
                images[index] = transform(images[index], rng)
    return images.mul_(nonzero_mask)


def add_noise(image: torch.Tensor, rng: np.random.Generator, max_std: float = 0.1) -> torch.Tensor:
    """Add Gaussian noise whose standard deviation is uniform between 0 and `max_std`."""
    generator = torch.Generator(image.device).manual_seed(int(rng.integers(2**63)))
    return image + rng.uniform(0, max_std) * torch.randn(image.shape, generator=generator, device=image.device)


def blur_image(image: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Apply a Gaussian blur with a sigma between 0.5 and 1 voxel."""
    sigma = rng.uniform(0.5, 1)
    radius = math.ceil(3 * sigma)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    kernel /= kernel.sum()
    blurred = functional.pad(image[None], (radius,) * 6, mode="replicate")[0]
    # Summing shifted views is faster than a one-channel convolution, which has no optimized kernel.
    for axis, size in enumerate(image.shape):
        source = blurred
        blurred = source.narrow(axis, 0, size) * kernel[0]
        for shift in range(1, len(kernel)):
            blurred.add_(source.narrow(axis, shift, size), alpha=kernel[shift])
    return blurred


def adjust_brightness(image: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    return image * rng.uniform(0.75, 1.25)


def adjust_contrast(image: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Scale the intensities about their mean, preserving their range."""
    mean = image.mean()
    return ((image - mean) * rng.uniform(0.75, 1.25) + mean).clamp(image.min(), image.max())


def simulate_low_resolution(image: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Downsample `image` by a factor of up to 2, and upsample it again."""
    scale = rng.uniform(0.5, 1)
    shape = [round(size * scale) for size in image.shape]
    downsampled = functional.interpolate(image[None, None], shape, mode="nearest-exact")
    return functional.interpolate(downsampled, image.shape, mode="trilinear")[0, 0]


def adjust_gamma(image: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Apply a gamma correction, equally often below and above 1, preserving the mean and standard deviation."""
    gamma = rng.uniform(0.7, 1) if rng.random() < 0.5 else rng.uniform(1, 1.5)
    minimum, maximum = image.aminmax()
    corrected = (image - minimum).div_((maximum - minimum).clamp(min=1e-7)).pow_(gamma)
    corrected -= corrected.mean()
    mean = image.mean()
    # Tensor.std takes four times as long.
    std, corrected_std = ((centered * centered).mean().sqrt() for centered in (image - mean, corrected))
    return corrected.mul_(std / corrected_std.clamp(min=1e-7)).add_(mean)


def adjust_inverted_gamma(image: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    return -adjust_gamma(-image, rng)


def augment_channels(
    images: torch.Tensor, task: Task, present: Sequence[str], settings: AugmentationSettings, rng: np.random.Generator
) -> torch.Tensor:
    """Augment the (C, D, H, W) `images` in place. Only the `present` channels take part, and one always remains."""
    if settings.combination_dropout and rng.random() < settings.combination_dropout:
        subsets = [channels for channels in settings.channel_combinations if set(channels) < set(present)]
        present = subsets[rng.integers(len(subsets))] if subsets else present
    indices = [index for index, name in enumerate(task.channel_names) if name in present]
    is_complete = len(indices) == len(images)
    if not is_complete:
        task = task.model_copy(update={"channels": tuple(task.channels[index] for index in indices)})
    augmented = augment_intensity(images if is_complete else images[indices], settings, rng)
    augmented = drop_modalities(augment_acquisition(augmented, task, settings, rng), settings.modality_dropout, rng)
    if is_complete:
        return augmented
    images.zero_()[indices] = augmented
    return images


def drop_modalities(images: torch.Tensor, probability: float, rng: np.random.Generator) -> torch.Tensor:
    """Zero each channel of `images` in place with `probability`, like a missing modality, but never all of them."""
    if probability:
        dropped_indices = np.flatnonzero(rng.random(len(images)) < probability)
        for index in rng.permutation(dropped_indices)[: len(images) - 1]:
            images[int(index)] = 0
    return images


def augment_acquisition(
    images: torch.Tensor, task: Task, settings: AugmentationSettings, rng: np.random.Generator
) -> torch.Tensor:
    """Simulate another scanner on the (C, D, H, W) `images`, in place. Zero voxels stay zero, as in inference."""
    if not settings.scanner or rng.random() >= settings.scanner:
        return images
    for image, channel in zip(images, task.channels, strict=True):
        augmented = image
        for transform, probability in _list_acquisition_transforms(channel, settings):
            if rng.random() < probability:
                augmented = transform(augmented, rng)
        if augmented is not image:
            torch.mul(augmented, image != 0, out=image)
    if len(images) > 1 and rng.random() < _CHANNEL_ERASURE_PROBABILITY:
        _zero_field_of_view(images[int(rng.integers(len(images)))], rng)
    return images


def _list_acquisition_transforms(
    channel: Channel, settings: AugmentationSettings
) -> list[tuple[_ChannelTransform, float]]:
    """Return (transform, probability) pairs. A channel in calibrated units, such as CT, keeps its intensity scale."""
    intensity_transforms: list[tuple[_ChannelTransform, float]] = [
        (adjust_gamma, 0.3),
        (functools.partial(add_bias_field, std=settings.bias_field), 0.5),
        (add_spherical_artifact, settings.blot),
        (adjust_gain, 0.5),
    ]
    return [
        (simulate_thick_slices, 0.15),
        *(intensity_transforms if channel.is_standardized else []),
        (functools.partial(add_noise, max_std=_MAX_ACQUISITION_NOISE_STD), 0.1),
    ]


def simulate_thick_slices(image: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Average `image` into thicker slices along a random axis, and interpolate it back to its shape."""
    axis = int(rng.integers(3))
    size = image.shape[axis]
    slice_count = max(round(size / rng.uniform(*_SLICE_THICKNESS_FACTORS)), 1)
    downsampling = _build_pooling_matrix(size, slice_count, image.device)
    resampling = _build_interpolation_matrix(slice_count, size, image.device) @ downsampling
    return (image.movedim(axis, -1) @ resampling.T).movedim(-1, axis)


def add_bias_field(image: torch.Tensor, rng: np.random.Generator, std: float) -> torch.Tensor:
    """Multiply the signal by a smooth field, whose logarithm has standard deviation `std` at its knots."""
    knots = upload_array(rng.normal(0, std, (_BIAS_KNOT_COUNT,) * 3).astype(np.float32), image.device)
    z, y, x = (_build_interpolation_matrix(_BIAS_KNOT_COUNT, size, image.device, True) for size in image.shape)
    log_field = (z @ (y @ knots @ x.T).flatten(1)).view(image.shape)
    zero_level = image.min().clamp(min=_ZERO_SIGNAL_LEVEL)
    return log_field.exp_().mul_(image - zero_level).add_(zero_level)


def add_spherical_artifact(image: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Blend in a bright or dark sphere, as from a surface coil, a clip or incomplete skull stripping."""
    radius = rng.uniform(*_ARTIFACT_RADIUS_FRACTIONS) * max(image.shape)
    z, y, x = ((torch.arange(size, device=image.device) - rng.uniform(0, size)) ** 2 for size in image.shape)
    is_inside = z[:, None, None] + y[:, None] + x < radius**2
    return torch.where(is_inside, _ARTIFACT_TRANSPARENCY * image + rng.uniform(*_ARTIFACT_INTENSITIES), image)


def adjust_gain(image: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Apply a random gain and offset."""
    return image * math.exp(rng.uniform(*_LOG_GAINS)) + rng.normal(0, _OFFSET_STD)


def _zero_field_of_view(image: torch.Tensor, rng: np.random.Generator) -> None:
    """Zero either all of `image`, or the half-space beyond a random plane, as with a truncated field of view."""
    if rng.random() < 0.5:
        axis = int(rng.integers(3))
        half_spaces = image.tensor_split([int(rng.integers(image.shape[axis]))], axis)
        image = half_spaces[rng.integers(2)]
    image.zero_()


@functools.lru_cache
def _build_pooling_matrix(input_size: int, output_size: int, device: torch.device) -> torch.Tensor:
    """Return the (output_size, input_size) matrix of 1-D average pooling."""
    return functional.adaptive_avg_pool1d(torch.eye(input_size, device=device), output_size).T


@functools.lru_cache
def _build_interpolation_matrix(
    input_size: int, output_size: int, device: torch.device, align_corners: bool = False
) -> torch.Tensor:
    """Return the (output_size, input_size) matrix of 1-D linear interpolation."""
    identity = torch.eye(input_size, device=device)[None]
    return functional.interpolate(identity, output_size, mode="linear", align_corners=align_corners)[0].T
