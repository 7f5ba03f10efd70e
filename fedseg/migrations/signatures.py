"""The scan signatures of format 1: a BraTS scan's coarse intensity pattern and a sample of its texture.

They are invariant to renaming, rescaling and resampling, but not to a change of the bounding box.
"""

from collections.abc import Sequence

import numpy as np

from fedseg.imaging.geometry import Array
from fedseg.imaging.resampling import resize_to_cube
from fedseg.tasks.brats.task import MODALITIES

# In cells per axis.
_COARSE_SIZE = 6
_FINE_SIZE = 24
# Two signatures match if both correlations exceed these.
_MIN_PATTERN_CORRELATION = 0.97
_MIN_TEXTURE_CORRELATION = 0.6


def compute_format_1_signature(image: Array, mask: Array, channel_names: Sequence[str]) -> str:
    """Return the hex signature of (channels, D, H, W) `image` with non-zero `mask`, or "" without a BraTS modality."""
    if not set(channel_names) & set(MODALITIES):
        return ""
    channels = dict(zip(channel_names, resize_to_cube(image, _FINE_SIZE), strict=True))
    fine = np.stack([channels.get(name, np.zeros((_FINE_SIZE,) * 3, np.float32)) for name in MODALITIES])
    fine_mask = resize_to_cube(mask[None].astype(np.float32), _FINE_SIZE)

    cells = resize_to_cube(fine, _COARSE_SIZE).reshape(len(fine), -1)
    coverage = resize_to_cube(fine_mask, _COARSE_SIZE).ravel()
    pattern = cells - coverage * cells.sum(axis=1, keepdims=True) / coverage.sum()
    pattern *= 127 / abs(pattern).max(axis=1, keepdims=True).clip(min=1e-12)

    center = slice(_FINE_SIZE // 4, 3 * _FINE_SIZE // 4, 2)
    texture = np.sign(np.diff(fine, axis=1)[:, center, center, center])
    return np.concatenate([pattern.round().ravel(), texture.ravel()]).astype(np.int8).tobytes().hex()


def match_format_1_signatures(queries: Sequence[str], references: Sequence[str]) -> list[tuple[int, int]]:
    """Return the index pairs of `queries` and `references` that are the same scan in the modalities that both have."""
    right = _decode_signatures(references)
    right_energy = np.vecdot(right, right)
    pairs = []
    for row, left in enumerate(_decode_signatures(queries)):
        left_energy = np.vecdot(left, left)
        in_both = (left_energy > 0) & (right_energy > 0)
        norms = np.sqrt((in_both * left_energy).sum(axis=-1) * (in_both * right_energy).sum(axis=-1))
        pattern, texture = (np.vecdot(left, right).sum(axis=-1) / norms.clip(min=1)).T
        is_match = (pattern > _MIN_PATTERN_CORRELATION) & (texture > _MIN_TEXTURE_CORRELATION)
        pairs += [(row, int(column)) for column in np.flatnonzero(is_match)]
    return pairs


def _decode_signatures(signatures: Sequence[str]) -> Array:
    """Return a (signatures, 2, modalities, cells) array of pattern and texture, with zeros for an empty signature."""
    decoded = np.zeros((len(signatures), 2, len(MODALITIES), _COARSE_SIZE**3), np.float32)
    for row, text in zip(decoded, signatures, strict=True):
        if text:
            row[:] = np.frombuffer(bytes.fromhex(text), np.int8).reshape(row.shape)
    return decoded
