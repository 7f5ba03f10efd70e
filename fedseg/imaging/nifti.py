"""Reading and writing of NIfTI files, and conversion of nibabel images and arrays.

A header defines its geometry three times: by the sform, the qform and the voxel sizes. Programs disagree on their
precedence, so an output copies all three from its input.
"""

import functools
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.affines import voxel_sizes
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError, SpatialImage
from nibabel.volumeutils import apply_read_scaling

from fedseg.errors import FedsegError
from fedseg.imaging.geometry import Array, Grid
from fedseg.support.files import write_atomically
from fedseg.support.memory import reserve_memory

ImageLike = SpatialImage | Array | str | Path

MAX_VOXELS = 1024 * 1024 * 4096
MAX_CHANNELS = 8
# A voxel volume outside this range means that the header has the wrong unit or no spacing.
MIN_VOXEL_MM3 = 0.01**3
MAX_VOXEL_MM3 = 100.0**3
SYNTHETIC_DESCRIPTION = "synthetic"

_READ_ERRORS: Any = (OSError, EOFError, ValueError, OverflowError, zlib.error, isal_zlib.error, HeaderDataError)
# About the peak of checking and preprocessing a case, per voxel of one of its scans.
_WORKING_BYTES_PER_VOXEL = 16
_BLOCK_BYTES = 1 << 18
_GZIP_MAGIC = b"\x1f\x8b"
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
    "xyzt_units",
)
_SPACE_UNIT_BITS = 0b111
_SCANNER_CODE = 1
_SIZE_TOLERANCE = 0.01
# By NIfTI unit code. A file without a unit is in mm.
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}


@dataclass(frozen=True, eq=False)
class Volume:
    """An image in the axis order in memory, with its geometry."""

    voxels: Array
    """(D, H, W), or (D, H, W, C) for a multi-channel file."""
    grid: Grid
    description: str
    """The header's `descrip` field."""


def get_nifti_stem(name: str) -> str | None:
    """Return the file `name` without .nii or .nii.gz, or None if it has neither extension."""
    return next((name[: -len(suffix)] for suffix in (".nii.gz", ".nii") if name.lower().endswith(suffix)), None)


def read_volume(path: Path) -> Volume:
    """Read and validate the NIfTI file at `path`. Raise FedsegError if it is missing, corrupt or not a 3-D image."""
    try:
        with _open_nifti(path) as stream:
            header = _read_header(stream)
            grid = _build_grid(path, header)
            voxels = _apply_scaling(_read_voxels(stream, header), header)
            # gzip verifies its checksum at the end of the stream, which corruption can move past the last voxel.
            while stream.read(_BLOCK_BYTES):
                pass
    except FileNotFoundError as error:
        raise FedsegError(f"{path} does not exist. Restore the file, or fix the link to it.") from error
    except (PermissionError, IsADirectoryError) as error:
        raise FedsegError(f"{path} cannot be read: {error.strerror}.") from error
    except ImageFileError as error:
        raise FedsegError(f"{path} is not a NIfTI file. Download or export it again.") from error
    except _READ_ERRORS as error:
        reason = " ".join(str(error).split())
        raise FedsegError(f"{path} is truncated or corrupt ({reason}). Download or export it again.") from error
    return build_volume(voxels, grid, path, _get_description(header))


def read_description(path: Path) -> str:
    """Return the description in the header at `path`, or "" if the file is not readable NIfTI."""
    with suppress(ImageFileError, *_READ_ERRORS), _open_nifti(path) as stream:
        return _get_description(_read_header(stream))
    return ""


def read_shape(path: Path) -> tuple[int, ...]:
    """Return the shape in the header at `path`, or () if the file is not readable NIfTI."""
    with suppress(ImageFileError, *_READ_ERRORS), _open_nifti(path) as stream:
        return tuple(_read_header(stream).get_data_shape())
    return ()


def is_array(image: object) -> bool:
    """Return whether `image` has no geometry, unlike a nibabel image or a path."""
    return not isinstance(image, SpatialImage | str | Path)


def as_volume(image: ImageLike, name: str, affine: Array | None = None) -> Volume:
    """Convert a path, a nibabel image or an array to a Volume. `name` identifies `image` in error messages.

    An array is in nibabel's axis order, and requires the 4 x 4 `affine`.
    """
    if isinstance(image, str | Path):
        return read_volume(Path(image).expanduser())
    source: Any = image
    voxels = np.asarray(source if is_array(image) else source.dataobj)
    if voxels.dtype.kind not in "biuf" or voxels.ndim < 3:
        raise FedsegError(
            f"{name} is not a nibabel image or a numeric 3-D array: its shape is {voxels.shape} and its dtype "
            f"{voxels.dtype}."
        )
    if voxels.dtype in (bool, np.float16):  # NIfTI has neither
        voxels = voxels.astype(np.uint8 if voxels.dtype == bool else np.float32)
    affine = affine if is_array(image) else source.affine
    is_matrix = affine is not None and np.shape(affine) == (4, 4) and np.isfinite(affine).all()
    # nibabel's affine is the sform, even if that is singular and the qform is valid.
    has_qform = isinstance(image, nib.Nifti1Pair) and source.header["qform_code"]
    if affine is None or not is_matrix or not (has_qform or np.linalg.det(affine)):
        raise FedsegError(f"{name} needs a 4 x 4 affine, finite and invertible, with its spacing and orientation.")
    if isinstance(image, nib.Nifti1Pair):
        # nibabel synchronizes the header with the affine only when it constructs an image.
        header = type(image)(voxels, affine, image.header, dtype=voxels.dtype).header
    else:
        header = nib.Nifti1Image(voxels, None, dtype=voxels.dtype).header
        _set_geometry(header, np.asarray(affine, np.float64))
    return build_volume(voxels, _build_grid(Path(name), header), Path(name), _get_description(header))


def build_grid(shape: tuple[int, ...], affine: Array, path: Path) -> Grid:
    """Return the validated grid that a NIfTI file of `shape` and the RAS `affine` has. `path` is for error messages."""
    header = nib.Nifti1Header()
    try:
        header.set_data_shape(shape)
        with np.errstate(all="ignore"):
            _set_geometry(header, affine)
    except (HeaderDataError, ValueError) as error:
        raise FedsegError(f"{path} has no usable shape, spacing or orientation. Export it again.") from error
    return _build_grid(path, header)


def to_nifti_image(voxels: Array, grid: Grid, description: str = "") -> nib.Nifti1Image:
    """Return `voxels` as a nibabel image on `grid`, with the geometry fields of the grid's header if it has one."""
    image = nib.Nifti1Image(grid.to_file_order(voxels), affine=None)
    if grid.header is None:
        _set_geometry(image.header, grid.file_affine)
    else:
        for field in _GEOMETRY_FIELDS:
            image.header[field] = grid.header[field]
        image.header["pixdim"][:4] = grid.header["pixdim"][:4]  # the qform's handedness, and the voxel sizes
    image.header["descrip"] = description
    return image


def to_nibabel_image(voxels: Array, grid: Grid, description: str = "") -> nib.Nifti1Image:
    """Return the image of `to_nifti_image` with its `affine` attribute set, as if it had been loaded from a file."""
    image = to_nifti_image(voxels, grid, description)
    return nib.Nifti1Image(image.dataobj, image.header.get_best_affine(), image.header)


def write_volume(path: Path, voxels: Array, grid: Grid, description: str = "") -> None:
    """Atomically write `voxels` on `grid` to `path` as gzipped NIfTI."""
    content = to_nifti_image(voxels, grid, description).to_bytes()
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(igzip.compress(content, compresslevel=1, mtime=0))


@contextmanager
def _open_nifti(path: Path) -> Iterator[Any]:
    with path.open("rb") as stream:
        yield igzip.IGzipFile(fileobj=stream) if stream.peek(2).startswith(_GZIP_MAGIC) else stream


def _read_header(stream: Any) -> nib.Nifti1Header:
    block = b""
    for header_class in (nib.Nifti1Header, nib.Nifti2Header):
        block += stream.read(header_class.sizeof_hdr - len(block))
        if (header := _parse_header(header_class, block)) is not None:
            return header
    raise ImageFileError


@functools.lru_cache  # a release's files share a few headers, and parsing one takes as long as reading a small file
def _parse_header(header_class: type[nib.Nifti1Header], block: bytes) -> nib.Nifti1Header | None:
    return header_class(block) if header_class.may_contain_header(block) else None


def _read_voxels(stream: Any, header: nib.Nifti1Header) -> Array:
    """Read `stream` in blocks into one array. nibabel would keep two copies of a compressed file's voxels."""
    shape = header.get_data_shape()
    voxels = np.empty(math.prod(shape), header.get_data_dtype())
    content = voxels.view(np.uint8)
    stream.seek(header.get_data_offset() or header.single_vox_offset)
    for start in range(0, len(content), _BLOCK_BYTES):
        block = content[start : start + _BLOCK_BYTES]
        if stream.readinto(block) < len(block):
            raise EOFError("the file ends before its last voxel")
    return voxels.reshape(shape, order="F")


def _apply_scaling(stored: Array, header: nib.Nifti1Header) -> Array:
    """Apply the slope and intercept of `header` to the `stored` voxels."""
    slope, intercept = header.get_slope_inter()
    voxels: Array = apply_read_scaling(stored, slope, intercept)
    if stored.dtype.kind == "f" or slope is None or abs(slope) > 0.1:
        return voxels
    # Integers, such as labels, that were stored with a small slope have an error of up to half the slope.
    rounded = np.rint(voxels)
    return rounded if abs(voxels - rounded).max() < 0.51 * abs(slope) else voxels


def build_volume(voxels: Array, grid: Grid, path: Path, description: str = "") -> Volume:
    """Validate and reorient `voxels`, which are in the file's axis order. `path` is for error messages."""
    if voxels.dtype.kind == "f" and not np.isfinite(voxels).all():
        count = np.count_nonzero(~np.isfinite(voxels))
        raise FedsegError(f"{path} has NaN or infinite values in {count} voxel(s). Replace them with 0.")
    voxels = voxels.squeeze(tuple(axis for axis in range(3, voxels.ndim) if voxels.shape[axis] == 1))
    return Volume(grid.from_file_order(voxels), grid, description)


def _get_description(header: nib.Nifti1Header) -> str:
    return str(header["descrip"].item().decode("latin-1"))


def _build_grid(path: Path, header: nib.Nifti1Header) -> Grid:
    """Validate the shape, dtype and affine of `header` and return its grid. `path` is for error messages.

    In `map_in_threads`, this waits until there is memory for a scan of that shape.
    """
    shape = tuple(int(size) for size in header.get_data_shape())
    dtype = header.get_data_dtype()
    if len(shape) < 3 or min(shape) < 1 or dtype.kind not in "iuf":
        raise FedsegError(f"{path} is not a 3-D volume of real numbers: its shape is {shape} and its dtype {dtype}.")
    if math.prod(shape[:3]) > MAX_VOXELS or math.prod(shape[3:]) > MAX_CHANNELS:
        raise FedsegError(
            f"{path} has the shape {shape} in its header; the limit is {MAX_VOXELS:,} voxels in {MAX_CHANNELS} "
            "channels. If the header is correct, crop or downsample the scan."
        )
    affine = _get_affine_mm(header)
    if not np.isfinite(affine).all() or not MIN_VOXEL_MM3 <= abs(np.linalg.det(affine[:3, :3])) <= MAX_VOXEL_MM3:
        spacing = " x ".join(f"{size:g}" for size in voxel_sizes(affine))
        raise FedsegError(
            f"{path} has no usable affine: by its header and unit, a voxel measures {spacing} mm. "
            "Export it again with its orientation and spacing in mm."
        )
    reserve_memory(_WORKING_BYTES_PER_VOXEL * math.prod(shape))
    return Grid(shape[:3], affine, header)


def _get_affine_mm(header: nib.Nifti1Header) -> Array:
    """Return the sform, or else the qform, or else the voxel sizes. As in ITK, an invalid sform is skipped."""
    affine = np.array(header.get_best_affine(), np.float64)
    if header["sform_code"] and header["qform_code"] and not _has_valid_sform(header):
        affine = np.array(header.get_qform(), np.float64)
    elif header["sform_code"] and np.array_equal(affine, np.eye(4)):
        affine = np.diag([*header["pixdim"][1:4], 1]).astype(np.float64)
    affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) & _SPACE_UNIT_BITS, 1.0)
    return affine


def _has_valid_sform(header: nib.Nifti1Header) -> bool:
    """Return False for an sform that is a writer's default, or whose voxel size contradicts `pixdim`."""
    sform = header.get_sform()
    sizes = header["pixdim"][1:4]
    if not np.isfinite(sform).all() or np.array_equal(sform, np.eye(4)):
        return False
    if header["sform_code"] != _SCANNER_CODE and np.array_equal(sform, np.diag([*sizes, 1])):
        return False
    # For a sheared grid, writers store either the lengths of the axes or the perpendicular slice distance in pixdim.
    volume = abs(np.linalg.det(sform))
    has_same_sizes = np.allclose(voxel_sizes(sform), sizes, rtol=_SIZE_TOLERANCE)
    return bool(volume and (has_same_sizes or np.isclose(volume, np.prod(sizes), rtol=_SIZE_TOLERANCE)))


def _set_geometry(header: nib.Nifti1Header, affine: Array) -> None:
    header.set_qform(affine, code="scanner")
    header.set_sform(affine, code="scanner")
    header.set_xyzt_units("mm")
