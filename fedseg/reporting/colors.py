"""The colors of methods, labels and splits, and label overlays on slices.

A color has one meaning throughout a report. Clients are identified by name, never by color.
"""

import colorsys
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedseg.imaging.geometry import Array
from fedseg.metrics.slices import OverlaySlice
from fedseg.tasks import registry
from fedseg.tasks.task import IGNORED

SPLIT_COLORS = {"train": "#c8c8c8", "validation": "#858585", "unseen": "#262626"}
_IGNORED_COLOR = "#ffffff"
# Method colors are muted and label colors bright, so that the two cannot be confused.
_METHOD_PALETTE = ("#0072b2", "#e07b00", "#7b52ab", "#00918a", "#cc79a7", "#8c564b", "#56b4e9", "#1b2a6b", "#8a8a2a")
_LABEL_PALETTE = ("#2ca02c", "#d62728", "#ffd92f", "#00f0ff", "#ff30ff", "#b0ff40")
_GOLDEN_RATIO = 0.618
# The weights of red, green and blue in an approximately perceptual distance.
_COLOR_DISTANCE_WEIGHTS = (3, 4, 2)
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_OVERLAY_OPACITY = 0.6
_OVERLAY_HEIGHT_PIXELS = 400


def get_method_color(index: int) -> str:
    """Return the color of a method. Beyond the palette, golden-ratio steps in hue keep the colors distinct."""
    if index < len(_METHOD_PALETTE):
        return _METHOD_PALETTE[index]
    return _format_color([round(255 * value) for value in colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.6, 0.6)])


def get_label_colors(labels: Sequence[str]) -> dict[str, str]:
    """Return a color by display name, in the order of `labels`. Built-in labels get their customary colors."""
    return registry.get_label_colors(labels) or dict(zip(labels, _build_label_palette(len(labels)), strict=False))


@functools.cache
def _build_label_palette(color_count: int) -> list[str]:
    """Extend _LABEL_PALETTE to `color_count` colors, each as far as possible from all before it."""
    candidates = np.indices((16, 16, 16)).reshape(3, -1).T * 17
    # A dark or gray color would be invisible on a scan.
    candidates = candidates[(candidates @ _LUMA_WEIGHTS > 75) & (np.ptp(candidates, axis=1) > 60)]
    palette = list(_LABEL_PALETTE)
    distances = np.full(len(candidates), np.inf)
    for index in range(color_count):
        if index == len(palette):
            palette.append(_format_color(candidates[distances.argmax()].tolist()))
        distances = np.minimum(distances, (candidates - parse_color(palette[index])) ** 2 @ _COLOR_DISTANCE_WEIGHTS)
    return palette


def parse_color(color: str) -> tuple[int, ...]:
    """Return the red, green and blue of the `color` "#rrggbb", from 0 to 255."""
    return tuple(bytes.fromhex(color.removeprefix("#")))


def _format_color(components: Sequence[int]) -> str:
    return f"#{bytes(components).hex()}"


def blend_overlay(overlay_slice: OverlaySlice, label_map: Array) -> Array:
    """Return the scan of `overlay_slice` with the (H, W) `label_map` blended over it, as (H, W, 3) RGB from 0 to 1."""
    colors = np.tile(parse_color(_IGNORED_COLOR), (IGNORED + 1, 1))
    for index, color in enumerate(get_label_colors(overlay_slice.labels).values(), start=1):
        colors[index] = parse_color(color)
    opacity = _OVERLAY_OPACITY * (label_map > 0)[..., None]
    return np.asarray((1 - opacity) * overlay_slice.scan[..., None] + opacity * colors[label_map]) / 255


def save_overlay(path: Path, overlay_slice: OverlaySlice) -> None:
    """Write a PNG of the scan beside its prediction overlay. Anterior is up and the patient's right is on the left."""
    from matplotlib.image import imsave  # slow to import, and `predict` otherwise needs only the colors

    predicted, aspect = overlay_slice.predicted, overlay_slice.aspect
    image = np.hstack([blend_overlay(overlay_slice, np.zeros_like(predicted)), blend_overlay(overlay_slice, predicted)])
    zoom = max(_OVERLAY_HEIGHT_PIXELS / (len(image) * aspect), 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    imsave(path, image.repeat(max(round(zoom * aspect), 1), axis=0).repeat(round(zoom), axis=1), format="png")
