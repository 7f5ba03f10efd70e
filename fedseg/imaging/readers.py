"""Read an image or a segmentation in any format. The DICOM and ITK libraries are imported only for their files."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fedseg.errors import FedsegError
from fedseg.imaging import nifti
from fedseg.imaging.alignment import Segment, Segmentation
from fedseg.imaging.geometry import Array, Grid
from fedseg.imaging.nifti import ImageLike, Volume

if TYPE_CHECKING:
    from fedseg.imaging.itk import ImageFile

OPTIONAL_PACKAGES = ("pydicom", "SimpleITK")
"""The packages without which NIfTI can still be read."""
_SLICER_SUFFIXES = (".seg.nrrd", ".seg.nhdr")
_ITK_SUFFIXES = (*_SLICER_SUFFIXES, ".nrrd", ".nhdr", ".mha", ".mhd")
_DICOM_SUFFIXES = (".dcm", ".ima", ".dicom")
_DATA_FILE_FIELD = re.compile(r"^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", re.MULTILINE)


class PseudonymousPath(Path):
    """Stands for the `files` of a DICOM series or a label, whose real paths may contain a patient's name or id.

    Its text is only a name for messages, so no message can reveal those paths.
    """

    files: tuple[Path, ...]

    @classmethod
    def from_files(cls, name: str, files: Sequence[Path]) -> Self:
        path = cls(name)
        path.files = tuple(files)
        return path

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_files, (str(self), self.files)

    def with_segments(self, *segments: str | os.PathLike[str]) -> Path:  # type: ignore[override]
        return Path(*segments)


def get_real_path(path: Path) -> Path:
    """Return the first file of a pseudonymous `path`, and otherwise `path`."""
    return path.files[0] if isinstance(path, PseudonymousPath) else path


def get_image_stem(name: str) -> str | None:
    """Return the file `name` without its NIfTI, NRRD or MetaImage extension, or None if it has none."""
    stems = (name[: -len(suffix)] for suffix in _ITK_SUFFIXES if name.lower().endswith(suffix))
    return nifti.get_nifti_stem(name) or next(stems, None)


def is_slicer_segmentation(path: Path) -> bool:
    return path.name.lower().endswith(_SLICER_SUFFIXES)


def is_dicom_file(path: Path) -> bool:
    """Return whether `path` is a DICOM instance, by its extension or, as scanners often omit that, its content."""
    if get_image_stem(path.name) or path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    if path.suffix.lower() in _DICOM_SUFFIXES:
        return True
    with suppress(OSError), path.open("rb") as stream:
        return stream.read(132)[128:] == b"DICM"
    return False


def list_dicom_files(path: Path) -> list[Path]:
    """Return the DICOM files that `path` stands for: itself, or those at any depth of a directory."""
    if isinstance(path, PseudonymousPath):
        return list(path.files) if is_dicom_file(path.files[0]) else []
    paths = sorted(path.rglob("[!.]*", recurse_symlinks=True)) if path.is_dir() else [path]
    return list(filter(is_dicom_file, paths))


def list_mask_files(path: Path) -> list[Path]:
    """Return the image files in the directory `path`, or [] if it is not a directory."""
    return sorted(file for file in path.glob("[!.]*") if get_image_stem(file.name)) if path.is_dir() else []


def read_volume(path: Path) -> Volume:
    """Read and validate an image file, or the DICOM series in a directory. Raise FedsegError if it is invalid."""
    if files := list_dicom_files(path):
        from fedseg.imaging import dicom

        return dicom.read_series(files if isinstance(path, PseudonymousPath) else _select_series(files, path), path)
    with _resolve_pseudonym(path) as real_path:
        file = _open_itk_file(real_path)
        return file.read_volume() if file else nifti.read_volume(real_path)


def _select_series(files: Sequence[Path], path: Path) -> list[Path]:
    """Return the `files` of the only image series. A single slice stands for its series in the same directory."""
    from fedseg.imaging import dicom

    series = dicom.index_series(files)
    if path.is_file() and len(series) == 1 and not (series[0].is_volume or series[0].is_segmentation):
        siblings = dicom.index_series(filter(is_dicom_file, sorted(path.parent.glob("[!.]*"))))
        series = [sibling for sibling in siblings if series[0].files.keys() <= sibling.files.keys()]
    return list(dicom.select_only_volume(series, path).files.values())


def as_volume(image: ImageLike, name: str, affine: Array | None = None) -> Volume:
    """Convert a path in any format, a nibabel image or an array to a Volume. See `nifti.as_volume`."""
    if isinstance(image, str | Path):
        return read_volume(Path(image).expanduser())
    return nifti.as_volume(image, name, affine)


def read_segmentation(path: Path, scan_grids: Sequence[Grid] = ()) -> Segmentation | None:
    """Return the named segments at `path`, or None for a plain label map. `scan_grids` are those of its case."""
    if masks := list_mask_files(get_real_path(path)):
        paths = [PseudonymousPath.from_files(str(path / mask.name), [mask]) for mask in masks]
        segments = [Segment(get_image_stem(mask.name) or "", partial(_read_mask_file, mask)) for mask in paths]
        return Segmentation(segments, None, content="label")
    if files := list_dicom_files(path):
        from fedseg.imaging import dicom_segments

        return dicom_segments.read_segmentations(files, path, scan_grids)
    with _resolve_pseudonym(path) as real_path:
        file = _open_itk_file(real_path)
        segmentation = file.read_segmentation() if file and file.has_segments else None
    if segmentation is None:
        return None
    # The voxels are read later, and may then turn out to be corrupt.
    segments = [Segment(name, _resolve_pseudonym(path)(load_mask)) for name, load_mask in segmentation.segments]
    return segmentation._replace(segments=segments)


def _read_mask_file(path: Path) -> Volume:
    volume = read_volume(path)
    values = volume.voxels[volume.voxels != 0]
    if volume.voxels.ndim > 3 or (values.size and values.min() != values.max()):
        raise FedsegError(f"{path} is in a directory of one mask per structure, but is not a binary 3-D mask.")
    return volume


def has_segments(path: Path) -> bool:
    """Return whether the label at `path` identifies its structures by name. It reads at most a header."""
    with suppress(FedsegError):
        if file := _open_itk_file(get_real_path(path)):
            return file.has_segments
    real_path = get_real_path(path)
    return is_slicer_segmentation(real_path) or bool(list_mask_files(real_path) or list_dicom_files(path))


def read_description(path: Path) -> str:
    """Return the description in the header at `path`, or "" if it has none or cannot be read."""
    path = get_real_path(path)
    with suppress(FedsegError):
        if file := _open_itk_file(path):
            return file.description
    if is_dicom_file(path):
        from fedseg.imaging import dicom

        return "".join(series.get_text("ContentDescription") for series in dicom.index_series([path]))
    return nifti.read_description(path)


def read_shape(path: Path) -> tuple[int, ...]:
    """Return the shape in the header of the image file at `path`, or () if it cannot be read."""
    with suppress(FedsegError):
        if file := _open_itk_file(path):
            return file.shape
    return nifti.read_shape(path)


def hash_image(path: Path) -> bytes:
    """Return the SHA-256 digest of everything that is read for `path`, or b"" if it does not exist."""
    real_path = get_real_path(path)
    masks = list_mask_files(real_path)
    files = masks or list_dicom_files(path) or [real_path]
    data_files = [data_file for file in files for data_file in _list_data_files(file)]
    digests = []
    for file in files + data_files:
        if file.is_file():
            with file.open("rb") as stream:
                digests.append(hashlib.file_digest(stream, "sha256").digest())
    # A mask's file name is its segment's name. The names of slices do not matter.
    parts = [*digests, *(os.fsencode(mask.name) for mask in masks)] if masks else sorted(digests)
    return hashlib.sha256(b"".join(parts)).digest() if len(parts) > 1 else b"".join(parts)


def _list_data_files(path: Path) -> list[Path]:
    """Return the files that contain the voxels of `path`, if it is a detached header."""
    if path.suffix.lower() not in (".mhd", ".nhdr") or not path.is_file():
        return []
    header = os.fsdecode(path.read_bytes())
    if not (field := _DATA_FILE_FIELD.search(header)):
        return []
    if "%" in field[1]:  # one file per slice
        return sorted(path.parent.glob(re.sub(r"%\d*d", "*", field[1].split()[0])))
    names = header[field.end() :].split("\n") if field[1].startswith("LIST") else [field[1]]
    return [path.parent / name.strip() for name in names]


def _open_itk_file(path: Path) -> ImageFile | None:
    """Return None unless `path` is an NRRD or MetaImage file. The NIfTI reader reports a missing file."""
    if not path.name.lower().endswith(_ITK_SUFFIXES) or not path.is_file():
        return None
    from fedseg.imaging.itk import ImageFile

    return ImageFile(path)


@contextmanager
def _resolve_pseudonym(path: Path) -> Iterator[Path]:
    """Yield the real path of `path`, and replace it by `path` in the message of a FedsegError."""
    real_path = get_real_path(path)
    try:
        yield real_path
    except FedsegError as error:
        if real_path is path:
            raise
        raise FedsegError(str(error).replace(str(real_path), str(path)).replace(str(real_path.parent), "")) from None
