"""Recognize Hounsfield units (HU) from a scan's intensity histogram, and convert a scan that has a known offset."""

import math

import numpy as np

from fedseg.errors import FedsegError
from fedseg.imaging.geometry import Array
from fedseg.tasks.task import Channel

SOFT_TISSUE_HU = (-200, 200)
"""The range from fat to contrast-enhanced organs."""

# Left in the voxels by an export that ignores DICOM's rescale intercept, or that stores int16 as uint16.
_OFFSETS = (1024, 32768)
_AIR_HU = (-1100, -800)
# Between lung and fat, a CT has only partial-volume voxels.
_GAP_HU = (-500, -300)
_BODY_HU = (-500, math.inf)
_MAX_HU = 3071
# Bins of 16 HU, of which the second is centered on air. They exclude -1024, which many scanners use as padding.
_AIR_BIN_EDGES = np.r_[-1023.5, np.arange(-1008, -800, 16)]
# The corners outside a reconstruction circle are 21% of a slice.
_MAX_PADDING_FRACTION = 0.3
_MAX_SAMPLE_SIZE = 100_000
_UNITS_HINT = (
    "Export it in HU, or exclude the case. To train on other units, name the channel zscore in dataset.json, or "
    'set its normalisation to "zscore" in task.toml.'
)


def sample_voxels(voxels: Array) -> Array:
    """Return a regular subgrid of the (D, H, W) scan as float32, large enough for a histogram."""
    step = math.ceil(math.cbrt(voxels.size / _MAX_SAMPLE_SIZE))
    return voxels[tuple(slice(min(step, size) // 2, None, step) for size in voxels.shape)].astype(np.float32)


def is_certainly_ct(sample: Array) -> bool:
    """Return whether the sample has the peaks of air and soft tissue, in HU or at a known offset from them."""
    # A skull-stripped MRI on a background of -1000 can have both peaks, but its tissue is brighter.
    is_hounsfield = _has_ct_peaks(sample) and np.median(sample[sample > _BODY_HU[0]]) < 100
    return bool(is_hounsfield or _find_offset(sample))


def can_be_ct(sample: Array) -> bool:
    """Return whether `convert_to_hounsfield` accepts a scan with this sample."""
    return bool(_find_offset(sample)) or _is_plausibly_hounsfield(sample)


def convert_to_hounsfield(voxels: Array, channel: Channel, scan_name: str, warnings: list[str]) -> Array:
    """Return `voxels` in the units that the CT `channel` expects, or raise an error about `scan_name`."""
    window = channel.window
    sample = sample_voxels(voxels)
    if channel.has_other_units or (window and window.is_hounsfield is False):
        if _has_ct_peaks(sample):
            raise FedsegError(
                f"{scan_name} is in Hounsfield units, but the training scans of that channel are not. Check the "
                "channel order, or convert the scan to the units of the training scans."
            )
        return voxels
    offset = _find_offset(sample)
    if not offset and _is_plausibly_hounsfield(sample):
        return voxels
    if window and window.is_hounsfield is None:
        # A model of format 2 does not record its units. Only HU give negative windows, and an offset gives high ones.
        is_hounsfield = window.low < -10 or (offset and window.high < offset + SOFT_TISSUE_HU[0])
        if not is_hounsfield:
            warnings.append(
                f"its {channel.name} scan is not in Hounsfield units: {_describe_units(sample)}. This is correct "
                "only if the model was trained on such scans."
            )
            return voxels
    if not offset:
        raise FedsegError(f"{scan_name} is not in Hounsfield units (HU): {_describe_units(sample)}. {_UNITS_HINT}")
    return voxels.astype(np.float32) - offset


def _count_between(sample: Array, limits: tuple[float, float]) -> int:
    """Count the values of `sample` in the closed interval `limits`."""
    return int(np.count_nonzero((sample >= limits[0]) & (sample <= limits[1])))


def _has_ct_peaks(sample: Array) -> bool:
    """Return whether `sample` has an air peak and a soft-tissue peak in HU, with few values between them."""
    air, gap, soft, body = (_count_between(sample, limits) for limits in (_AIR_HU, _GAP_HU, SOFT_TISSUE_HU, _BODY_HU))
    return bool(air > 0.01 * sample.size and soft > 0.6 * body and gap < min(air, 0.2 * soft))


def _has_air_and_tissue(sample: Array) -> bool:
    """Return whether `sample` has values in the HU range of air or lung, and values of denser tissue."""
    return bool(_count_between(sample, (_AIR_HU[0], _BODY_HU[0])) > 0.005 * sample.size and sample.max() > _GAP_HU[1])


def _remove_padding(sample: Array) -> Array:
    """Drop the minimum of `sample`, a padding that an offset can move to -1000, unless it is as frequent as air."""
    above_minimum = sample[sample > sample.min()]
    return above_minimum if above_minimum.size > (1 - _MAX_PADDING_FRACTION) * sample.size else sample


def _find_offset(sample: Array) -> int:
    """Return the offset after whose subtraction air peaks at -1000 HU and the body is soft tissue, or else 0."""
    if _has_air_and_tissue(_remove_padding(sample)):
        return 0
    for offset in _OFFSETS:
        shifted = sample - offset
        air_counts, _ = np.histogram(shifted, _AIR_BIN_EDGES)
        has_air_peak = air_counts.argmax() in (1, 2) and air_counts.max() > max(
            0.005 * sample.size, 2 * air_counts[3:7].min()
        )
        # The white matter of a T1 scan can peak at the offset too, but has a wider flank.
        is_narrow = _count_between(shifted, (-400, -200)) < 0.07 * _count_between(shifted, (-150, 120))
        if has_air_peak and is_narrow and _has_ct_peaks(shifted):
            return offset
    return 0


def _is_plausibly_hounsfield(sample: Array) -> bool:
    """Return whether `sample` can be in HU, also as a CT that was cropped, clipped or masked and so has no air."""
    if _has_ct_peaks(sample):
        return True
    below_air = sample[sample < -1500]
    if below_air.size > 0.05 * sample.size and np.ptp(np.percentile(below_air, [30, 70])):
        return False  # padding has one value, so this is air with the intercept applied twice
    if _has_shifted_tissue_peak(sample):
        return _has_air_and_tissue(_remove_padding(sample))
    tissue = sample[(sample != 0) & (sample > sample.min())]
    if not tissue.size or np.mean(tissue > _MAX_HU) > 0.2:
        return not tissue.size and _has_air_and_tissue(sample)
    if _has_air_and_tissue(sample) or _AIR_HU[0] <= np.median(tissue) <= _BODY_HU[0]:  # the latter: masked lungs
        return True
    return _is_clipped_to_window(sample) or _is_soft_tissue(sample, tissue)


def _is_clipped_to_window(sample: Array) -> bool:
    """Return whether the sample saturates at the limits of a window such as [-17, 201] or [0, 80] HU."""
    low, high = float(sample.min()), float(sample.max())
    inside = sample[(sample > low) & (sample < high)]
    if not (inside.size and np.mean(sample == low) > 0.02 and 50 <= high <= 600 and np.median(inside) <= 150):
        return False
    if low <= -5:
        return low.is_integer() and low >= SOFT_TISSUE_HU[0]
    # A clipped MRI starts at 0 too, but with the noise of its background, and ends at a percentile or at 255.
    has_tissue_peak = _count_between(inside, (35, 55)) > _count_between(inside, (0, 20))
    is_round_limit = high in (80, 200, 400) or (high % 50 == 0 and has_tissue_peak)
    return bool(is_round_limit and np.count_nonzero(sample == high) > 0.001 * inside.size + 2)


def _is_soft_tissue(sample: Array, tissue: Array) -> bool:
    """Return whether `sample` is a crop or a masked organ in HU. `tissue` is `sample` without its background."""
    low, lower_quartile, median, upper_quartile, high = np.percentile(tissue, [1, 25, 50, 75, 99])
    # Interpolation and noise make an MRI negative too, but around a background peak near 0, below bright tissue.
    has_zero_peak = _count_between(tissue, (-10, 30)) > _count_between(tissue, (30, 70))
    has_fat_peak = _count_between(sample, (-110, -80)) > _count_between(sample, (-65, -35))
    is_bright = np.count_nonzero(tissue > SOFT_TISSUE_HU[1]) > 0.5 * _count_between(tissue, (20, 80))
    if has_zero_peak and is_bright and not has_fat_peak:
        return False
    has_fat = np.count_nonzero(sample <= -20) > 0.005 * tissue.size and abs(median) <= 300
    # A window of 0 to 255 can put soft tissue at any level, but never below 0.
    max_median = 120 if sample.min() >= 0 and sample.max() <= 255 else 300
    is_narrow = high - low < 0.5 * median or (sample.min() <= -5 and upper_quartile - lower_quartile <= 50)
    is_one_organ = 15 <= median <= max_median and high <= 400 and is_narrow
    is_brain = lower_quartile >= 15 and upper_quartile <= 50 and high <= 100 and sample.max() != 255
    return bool(has_fat or is_one_organ or (is_brain and np.mean(sample == 0) > 0.2))


def _has_shifted_tissue_peak(sample: Array) -> bool:
    """Return whether `sample` has a soft-tissue peak at about 1024 instead of 0."""
    shifted = sample - _OFFSETS[0]
    soft = _count_between(shifted, SOFT_TISSUE_HU)
    return bool(soft > 0.03 * sample.size and soft > 0.6 * _count_between(shifted, _BODY_HU) and shifted.max() > 0)


def _describe_units(sample: Array) -> str:
    """Describe the intensity range of `sample`, which is not in HU, and the most probable cause."""
    low, high = float(sample.min()), float(sample.max())
    if low < -1500 and not _has_shifted_tissue_peak(sample):
        cause = "the rescale intercept was probably applied twice"
    elif _has_shifted_tissue_peak(sample):
        cause = "it is probably an MRI, or a CT with an offset of about 1000"
    elif high - low <= 50:
        cause = "it was probably normalized, or is a PET"
    elif low >= 0 and high <= 255:
        cause = "it was probably windowed to 0-255, or is an MRI"
    else:
        cause = "it is probably an MRI or another modality"
    return f"its intensities span about {low:.4g} to {high:.4g}, without air at -1000 and tissue near 0, so {cause}"
