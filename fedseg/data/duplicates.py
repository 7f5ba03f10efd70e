"""Duplicate detection: signatures that identify a scan under another name.

Releases and pipelines reorient, rescale, crop and resample scans, which changes a hash but not a signature.
A signature is a string of a few kB, from which the scan cannot be reconstructed.

It consists of texture spectra: one bit per spatial frequency, set if the amplitude exceeds that of its neighbors.
In a brain, the wavelengths are 1 to 3 cm. The pattern differs between any two patients, and is invariant to
translation. Cropping or thick slices change only part of it, and reorientation only permutes it.
"""

import base64
import functools
import itertools
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from fedseg.data.hounsfield import SOFT_TISSUE_HU, can_be_ct, sample_voxels
from fedseg.data.io import LoadedCase
from fedseg.imaging.geometry import Array
from fedseg.imaging.resampling import apply_separable, blur, resize_to_cube
from fedseg.migrations.signatures import compute_format_1_signature, match_format_1_signatures
from fedseg.support.seeding import derive_rng
from fedseg.tasks.task import Channel, Task

MIN_MATCH_SIMILARITY = 0.38
"""An altered copy of a scan reaches this similarity, and a later scan of the same patient may."""

# With their backgrounds, different patients reach 0.64. A match below this must exceed all others by _MIN_MARGIN.
_CERTAIN_SIMILARITY_WITH_BACKGROUND = 0.75
_MIN_MARGIN = 0.25
# Pairs are first screened on half of the frequencies, which rejects nearly all of them.
_SCREENING_SLICE = slice(None, None, 2)
_SCREENING_TOLERANCE = 0.12
_BLOCK_SIZE = 32  # keeps memory linear in the number of cases

_TEXTURE_SIZE = 32  # in cells per axis
_AXIS_FREQUENCIES = np.arange(-6.5, 7)  # in cycles per reference length
# Lower frequencies are anatomy that all patients have, and higher ones are lost with thick slices.
_MIN_FREQUENCY = 3.0
_MAX_FREQUENCY = 7.3
# A slice with less than this fraction of the largest slice's voxels contains only outliers.
_MIN_SLICE_FRACTION = 0.02
_MIN_SLICE_COUNT = 8
# The reference length is a fraction of the scan's width, or one of two lengths in mm. Those are scaled by powers of
# two to the scan's size, and a crop can change the power for only one of them.
_WIDTH_FRACTION = 0.8
_REFERENCE_LENGTHS_MM = {"short": 71.0, "long": 101.0}

_FREQUENCIES = np.stack(np.meshgrid(*[_AXIS_FREQUENCIES] * 3, indexing="ij"), axis=-1)
_NORMS = np.linalg.norm(_FREQUENCIES, axis=-1)
# The amplitude spectrum of a real image is symmetric, so one half suffices.
_BAND_MASK = (_FREQUENCIES[..., 0] > 0) & (_NORMS > _MIN_FREQUENCY) & (_NORMS < _MAX_FREQUENCY)
_FREQUENCY_COUNT = int(_BAND_MASK.sum())
_NO_TEXTURE = "exact"
"""The only scale of a volume without texture."""

# A background has between these fractions of the non-zero voxels, within this fraction of the intensity range.
_BACKGROUND_FRACTIONS = (0.2, 0.95)
_BACKGROUND_WIDTH = 0.15
# The next interval of that width has fewer voxels, by this ratio. Dark tissue has no such valley above it.
_MAX_VALLEY_RATIO = 0.15
_FAT_HU = -100
_FLOOR_MARGIN_HU = 15
_CLOSING_SIZE = 9

_Spectra = dict[str, dict[str, str]]
"""Base64-encoded spectra, by scale and channel name."""


class SignatureMatch(NamedTuple):
    query_index: int
    reference_index: int
    similarity: float


class _Signature(NamedTuple):
    """A parsed signature. The field names are its stored JSON keys."""

    spectra: _Spectra
    """Of all non-zero voxels."""
    old: str
    """The format-1 signature, for comparison with runs of that format."""
    foreground: _Spectra | None = None
    """Of the tissue voxels; empty if they have no texture. None if the background is zero, and in format 2."""


def compute_signature(case: LoadedCase, task: Task) -> str:
    """Return the signature of `case` for `find_matches`. It excludes prompt channels and missing channels."""
    image = case.image
    masks = image != 0
    nonzero_mask = np.asarray(masks.any(axis=0))
    channel_indices = {
        channel.name.casefold(): index
        for index, channel in enumerate(task.channels)
        if masks[index].any() and not channel.may_be_blank
    }

    def encode_spectra(mask: Array) -> _Spectra:
        return {
            scale: {
                name: base64.b64encode(np.packbits(bits[index])).decode() for name, index in channel_indices.items()
            }
            for scale, bits in _compute_spectra(image, mask, case.grid.spacing).items()
        }

    fields = {
        "spectra": encode_spectra(nonzero_mask),
        "old": compute_format_1_signature(image, nonzero_mask, task.channel_names),
    }
    if not task.checks and (foreground := _find_foreground(image, task.channels)) is not None:
        spectra = encode_spectra(foreground) if foreground.any() else {}
        fields["foreground"] = {} if _NO_TEXTURE in spectra else spectra
    return json.dumps(fields, separators=(",", ":"))


def find_matches(queries: Sequence[str], references: Sequence[str]) -> list[SignatureMatch]:
    """Return the pairs of signatures in `queries` and `references` that show the same anatomy, sorted by index.

    Two scans are compared in the channels that both have, by name. An empty signature matches nothing.
    """
    left = list(map(_parse_signature, queries))
    right = left if references is queries else list(map(_parse_signature, references))
    similarities: dict[tuple[int, int], float] = {}
    for row, column, similarity in itertools.chain(_match_spectra(left, right), _match_format_1(left, right)):
        similarities[row, column] = max(similarity, similarities.get((row, column), 0))
    return [SignatureMatch(*indices, similarity) for indices, similarity in sorted(similarities.items())]


def _parse_signature(text: str) -> _Signature:
    return _Signature(**json.loads(text)) if text.startswith("{") else _Signature(spectra={}, old=text)


def _match_format_1(queries: list[_Signature], references: list[_Signature]) -> Iterator[SignatureMatch]:
    """Yield the matches of format-1 signatures, for pairs in which either has no spectra."""
    if all(signature.spectra or not signature.old for signature in queries + references):
        return
    pairs = match_format_1_signatures([query.old for query in queries], [reference.old for reference in references])
    for row, column in pairs:
        if not (queries[row].spectra and references[column].spectra):
            yield SignatureMatch(row, column, similarity=1.0)


def _match_spectra(queries: list[_Signature], references: list[_Signature]) -> Iterator[SignatureMatch]:
    """Yield the matches of tissue spectra. Where either of a pair lacks those, as in format 2, include backgrounds."""

    def get_tissue_spectra(signature: _Signature) -> _Spectra:
        return signature.spectra if signature.foreground is None else signature.foreground

    yield from _compare_spectra(list(map(get_tissue_spectra, queries)), list(map(get_tissue_spectra, references)))
    foregrounds = [signature.foreground for signature in queries + references]
    if all(foreground is None for foreground in foregrounds) or all(foregrounds):
        return
    best_matches: dict[int, SignatureMatch] = {}
    for match in _compare_spectra([query.spectra for query in queries], [other.spectra for other in references]):
        first, second = queries[match.query_index].foreground, references[match.reference_index].foreground
        if (first and second) or (first is None and second is None):
            continue
        if match.similarity > _CERTAIN_SIMILARITY_WITH_BACKGROUND:
            yield match
        elif match.similarity > best_matches.setdefault(match.query_index, match).similarity:
            best_matches[match.query_index] = match
    yield from (match for match in best_matches.values() if _is_unique(match, queries[match.query_index], references))


def _is_unique(match: SignatureMatch, query: _Signature, references: list[_Signature]) -> bool:
    """Return whether `match` exceeds all other similarities of `query` by _MIN_MARGIN.

    A common outline or padding makes a scan similar to many `references`, whereas a copy is similar to one.
    """
    others = [
        other.spectra for index, other in enumerate(references) if index != match.reference_index and other is not query
    ]
    return not any(_compare_spectra([query.spectra], others, threshold=match.similarity - _MIN_MARGIN))


def _compare_spectra(
    queries: list[_Spectra], references: list[_Spectra], threshold: float = MIN_MATCH_SIMILARITY
) -> Iterator[SignatureMatch]:
    """Yield a match for each scale at which a query and a reference correlate above `threshold`."""
    groups = itertools.product(_group_by_channels(queries), _group_by_channels(references))
    for (scale, channels, rows), (reference_scale, reference_channels, columns) in groups:
        if scale == reference_scale and (common := channels & reference_channels):
            first = _decode_unit_vectors([queries[index][scale] for index in rows], common)
            second = _decode_unit_vectors([references[index][scale] for index in columns], common)
            for row, column, similarity in _find_correlated_rows(first, second, threshold):
                yield SignatureMatch(rows[row], columns[column], similarity)


def _group_by_channels(spectra: list[_Spectra]) -> list[tuple[str, frozenset[str], list[int]]]:
    """Return each (scale, channel names) that occurs in `spectra`, with the indices at which it does."""
    groups = defaultdict(list)
    for index, scales in enumerate(spectra):
        for scale, channels in scales.items():
            groups[scale, frozenset(channels)].append(index)
    return [(scale, channels, indices) for (scale, channels), indices in groups.items()]


def _decode_unit_vectors(cases: list[dict[str, str]], channels: frozenset[str]) -> Array:
    """Return (cases, _FREQUENCY_COUNT) zero-mean unit vectors: the sum of each case's spectra over `channels`."""
    content = b"".join(base64.b64decode(case[name]) for case in cases for name in channels)
    packed = np.frombuffer(content, np.uint8).reshape(len(cases), len(channels), -1)
    vectors = np.unpackbits(packed, axis=2, count=_FREQUENCY_COUNT).sum(axis=1, dtype=np.float32)
    vectors -= vectors.mean(axis=1, keepdims=True)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1)


def _find_correlated_rows(first: Array, second: Array, threshold: float) -> Iterator[SignatureMatch]:
    """Yield the pairs of rows of `first` and `second` whose correlation exceeds `threshold` in any orientation."""
    permutations = _get_orientation_permutations()
    sample = np.ascontiguousarray(second[:, _SCREENING_SLICE].T)
    for start in range(0, len(first), _BLOCK_SIZE):
        block = first[start : start + _BLOCK_SIZE][:, permutations[:, _SCREENING_SLICE]]
        estimates = (block.reshape(-1, len(sample)) @ sample).reshape(len(block), len(permutations), -1).max(axis=1)
        for row, column in np.argwhere(estimates * _SCREENING_SLICE.step > threshold - _SCREENING_TOLERANCE):
            similarity = float((first[start + row][permutations] @ second[column]).max())
            if similarity > threshold:
                yield SignatureMatch(start + int(row), int(column), similarity)


@dataclass(frozen=True, eq=False)
class _Texture:
    """A high-pass filtered, downsampled image."""

    cells: Array
    """(channels, _TEXTURE_SIZE, _TEXTURE_SIZE, _TEXTURE_SIZE), over the bounding box of the mask."""
    cell_mm: Array
    width_cells: Array
    """The width of the mask, per axis."""
    size_mm: float
    """The cube root of the mask's volume."""


def _compute_spectra(image: Array, mask: Array, spacing: tuple[float, ...]) -> dict[str, Array]:
    """Return (channels, _FREQUENCY_COUNT) booleans by scale, for the (channels, D, H, W) `image` inside `mask`.

    The scale "own" is independent of `spacing`, which may be wrong. The other scales tolerate cropping.
    """
    texture = _extract_texture(image, mask, spacing)
    if texture is None:
        return {_NO_TEXTURE: np.stack([_hash_to_spectrum(channel) for channel in image])}
    lengths = {"own": _WIDTH_FRACTION * texture.width_cells}
    for scale, length_mm in _REFERENCE_LENGTHS_MM.items():
        octaves = math.floor(math.log2(texture.size_mm / length_mm) + 0.25)
        lengths[scale] = length_mm * 2**octaves / texture.cell_mm
    return {scale: _compute_binary_spectrum(texture.cells, length) for scale, length in lengths.items()}


@functools.cache
def _get_orientation_permutations() -> Array:
    """Return (24, _FREQUENCY_COUNT) indices that permute a spectrum as each transposition and flip of a scan does."""
    indices = np.zeros(_BAND_MASK.shape, int)
    indices[_BAND_MASK] = np.arange(_FREQUENCY_COUNT)
    indices += np.flip(indices)
    orientations = itertools.product(itertools.permutations(range(3)), [(), (0,), (1,), (2,)])
    return np.stack([np.flip(indices.transpose(order), flip_axes)[_BAND_MASK] for order, flip_axes in orientations])


def _extract_texture(image: Array, mask: Array, spacing: tuple[float, ...]) -> _Texture | None:
    """Return the texture of `image` inside `mask`, or None if it is too thin or piecewise constant like a phantom."""
    box = tuple(_find_occupied_slices(profile) for profile in _compute_profiles(mask))
    mask = mask[box]
    if min(mask.shape) < _MIN_SLICE_COUNT:
        return None

    voxels_per_cell = np.divide(mask.shape, _TEXTURE_SIZE)
    coverage = resize_to_cube(mask[None].astype(np.float32), _TEXTURE_SIZE)
    interior = (coverage > 0.99).astype(np.float32)
    coarse = resize_to_cube(image, _TEXTURE_SIZE, box) * interior
    local_coverage = blur(interior, sigma=1.2)
    detail = coarse - blur(coarse, sigma=1.2) / local_coverage.clip(min=1e-3)
    detail *= interior * (2 * local_coverage - 1).clip(min=0)  # tapers towards the outline, which a crop would move

    magnitude = abs(detail)
    if np.count_nonzero(magnitude > 1e-4 * abs(coarse)) <= 0.5 * np.count_nonzero(coarse):
        return None
    # Clipping prevents a lesion or a ventricle from dominating the spectrum.
    limit = 0.4 * magnitude.sum(axis=(1, 2, 3), keepdims=True) / interior.sum()
    return _Texture(
        cells=np.minimum(np.maximum(detail, -limit), limit),
        cell_mm=voxels_per_cell * spacing,
        width_cells=np.array([_estimate_width(profile) for profile in _compute_profiles(mask)]) / voxels_per_cell,
        size_mm=math.cbrt(np.count_nonzero(mask) * math.prod(spacing)),
    )


def _compute_profiles(mask: Array) -> list[Array]:
    """Return, per axis, the voxel count of each slice of `mask`."""
    rows = mask.sum(axis=2, dtype=np.int32)
    return [rows.sum(axis=1), rows.sum(axis=0), mask.sum(axis=(0, 1), dtype=np.int32)]


def _find_occupied_slices(profile: Array) -> slice:
    indices = np.flatnonzero(profile > _MIN_SLICE_FRACTION * profile.max())
    return slice(indices[0], indices[-1] + 1)


def _estimate_width(profile: Array) -> float:
    """Return the width in slices of a uniform distribution with the variance of `profile`."""
    weights = profile / profile.sum()
    positions = np.arange(len(profile))
    variance = weights @ (positions - weights @ positions) ** 2
    return math.sqrt(12 * variance + 1)


def _compute_binary_spectrum(cells: Array, length_cells: Array) -> Array:
    """Return where the Fourier amplitude of `cells` exceeds its local mean. `length_cells` is the reference length."""
    phases = 2 * np.pi * _AXIS_FREQUENCIES[:, None] * np.arange(_TEXTURE_SIZE) / length_cells[:, None, None]
    depth, height, width = np.exp(1j * phases).astype(np.complex64)
    half = abs(apply_separable(cells, [depth[_AXIS_FREQUENCIES > 0], height, width]))
    amplitudes = np.concatenate([np.flip(half, axis=(1, 2, 3)), half], axis=1)
    local_mean = blur(amplitudes, sigma=1.0) / blur(np.ones_like(amplitudes[:1]), sigma=1.0)
    return np.asarray(amplitudes > local_mean)[:, _BAND_MASK]


def _hash_to_spectrum(channel: Array) -> Array:
    """Return a pseudorandom spectrum seeded by the voxels of `channel`, which matches exact copies only."""
    return derive_rng("spectrum", zlib.crc32(channel.tobytes())).random(_FREQUENCY_COUNT) < 0.5


def _find_foreground(image: Array, channels: Sequence[Channel]) -> Array | None:
    """Return the (D, H, W) tissue mask of `image`, or None if all its non-zero voxels are tissue.

    The edges of a body outline, a skull and a scanner's padding are similar in all patients, and far stronger than
    the texture inside, so a spectrum must exclude them.
    """
    masks = []
    for scan, channel in zip(image, channels, strict=True):
        sample = sample_voxels(scan)
        if channel.normalisation == "ct" and can_be_ct(sample):
            return _find_soft_tissue(scan, sample)
        if not channel.may_be_blank and (threshold := _find_background_threshold(sample)) is not None:
            masks.append((scan > threshold) & (scan != 0))
    return np.logical_or.reduce(masks) if masks else None


def _find_soft_tissue(scan: Array, sample: Array) -> Array:
    """Return the soft-tissue mask of the CT `scan`, with thresholds from its `sample` of voxels."""
    low = max(SOFT_TISSUE_HU[0], sample.min())  # a clipped CT has its air at the minimum, and bone at the maximum
    body = sample[sample > low]
    high = min(SOFT_TISSUE_HU[1] + 2 * max(np.median(body), 0), body.max()) if body.size else low
    mask = (scan > low) & (scan < high)
    if low >= _FAT_HU:
        # A narrow window saturates fat and bone, which would leave no texture cell entirely inside the mask.
        above_floor = scan > np.percentile(sample, 10) + _FLOOR_MARGIN_HU
        mask = ndimage.minimum_filter(ndimage.maximum_filter(above_floor, _CLOSING_SIZE), _CLOSING_SIZE)
    is_masked_with_zero = np.mean(sample == 0) > 0.1
    return mask & (scan != 0) if is_masked_with_zero else mask


def _find_background_threshold(sample: Array) -> float | None:
    """Return the upper limit of a narrow peak (air or noise) at the low end of the histogram of `sample`, if any."""
    values = sample[sample != 0]
    if not values.size:
        return None
    # The interpolated edge of a padding is darker than the background.
    low, high = np.percentile(values, [15, 99])
    threshold = float(low + _BACKGROUND_WIDTH * (high - low))
    background = np.mean(values <= threshold)
    valley = np.mean(values <= 2 * threshold - low) - background
    is_background = _BACKGROUND_FRACTIONS[0] < background < _BACKGROUND_FRACTIONS[1]
    return threshold if is_background and valley < _MAX_VALLEY_RATIO * background else None
