"""Read NRRD and MetaImage files through SimpleITK, including 3D Slicer's segmentations."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from nibabel.affines import from_matvec

from fedseg.errors import FedsegError
from fedseg.imaging.alignment import Segment, Segmentation
from fedseg.imaging.geometry import LPS_TO_RAS, Grid
from fedseg.imaging.nifti import Volume, build_grid, build_volume

DESCRIPTION_KEY = "description"
_SEGMENT_NAME_KEY = re.compile(r"Segment(\d+)_Name")


class ImageFile:
    """The header of the NRRD or MetaImage file at `path`, and its voxels on demand."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reader: Any = sitk.ImageFileReader()
        self._reader.SetImageIO("NrrdImageIO" if path.suffix.lower() in (".nrrd", ".nhdr") else "MetaImageIO")
        self._reader.SetFileName(str(path))
        with self._translate_errors():
            self._reader.ReadImageInformation()
        self._fields = {key: self._reader.GetMetaData(key) for key in self._reader.GetMetaDataKeys()}
        self.description: str = self._fields.get(DESCRIPTION_KEY, "")
        self.shape: tuple[int, ...] = (*self._reader.GetSize(), self._reader.GetNumberOfComponents())
        matches = filter(None, map(_SEGMENT_NAME_KEY.fullmatch, self._fields))
        self._segment_numbers = sorted(int(match[1]) for match in matches)
        self.has_segments = bool(self._segment_numbers)

    def read_grid(self) -> Grid:
        """Return the grid. The file's other axes become channels."""
        dimension = self._reader.GetDimension()
        if dimension < 3:
            raise FedsegError(f"{self._path} is not a 3-D volume: its shape is {self.shape[:-1]}.")
        axes = np.reshape(self._reader.GetDirection(), (dimension, dimension)) * self._reader.GetSpacing()
        affine = LPS_TO_RAS @ from_matvec(axes[:3, :3], self._reader.GetOrigin()[:3])
        # The layers of a segmentation are not subject to the limit on channels.
        return build_grid(self.shape[:3] if self.has_segments else self.shape, affine, self._path)

    def read_volume(self) -> Volume:
        grid = self.read_grid()
        with self._translate_errors():
            voxels = sitk.GetArrayFromImage(self._reader.Execute())
        voxels = np.moveaxis(voxels.reshape(*self.shape[-2::-1], -1).T, 0, -1)
        return build_volume(voxels, grid, self._path, self.description)

    def read_segmentation(self) -> Segmentation:
        """Return the segments that the header names. Label values repeat between layers."""
        read_layers = functools.cache(self.read_volume)

        def load_mask(number: int) -> Volume:
            volume = read_layers()
            layers = volume.voxels if volume.voxels.ndim > 3 else volume.voxels[..., None]
            # Before Slicer 4.11, each segment had its own layer and neither field.
            layer = self._fields.get(f"Segment{number}_Layer", str(number))
            value = self._fields.get(f"Segment{number}_LabelValue", "1")
            if not (layer.isdecimal() and value.isdecimal() and int(layer) < layers.shape[3]):
                raise FedsegError(f"{self._path} has no layer {layer} with the label value {value}. Save it again.")
            return Volume(layers[..., int(layer)] == int(value), volume.grid, "")

        segments = [
            Segment(self._fields[f"Segment{number}_Name"], functools.partial(load_mask, number))
            for number in self._segment_numbers
        ]
        return Segmentation(segments, self.read_grid(), self.description, "segment")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]
            raise FedsegError(f"{self._path} is truncated or corrupt ({reason}). Export it again.") from error
