"""The offline page on which a clinician reviews predictions in three planes.

The page lists the cases. The voxels of each case are in a script beside it, because a page that is opened from disk can
load scripts but cannot fetch data. No header field of a scan is copied into either.
"""

import base64
import json
import math
from collections.abc import Iterator, Sequence
from importlib import resources
from operator import itemgetter
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from isal import igzip

from fedseg.data.hounsfield import can_be_ct, sample_voxels
from fedseg.data.io import LoadedCase
from fedseg.errors import FedsegError
from fedseg.imaging.geometry import Array, get_origin
from fedseg.imaging.label_maps import count_labels, find_label_boxes
from fedseg.reporting.colors import get_label_colors
from fedseg.support.files import write_text
from fedseg.tasks.task import Channel, Task

MAX_VOXEL_COUNT = 2**25
"""The limit for the channels of one case together. A larger scan is subsampled."""

_Json = dict[str, Any]

_GENERATOR_TAG = b'<meta name="generator" content="fedseg">'
_SUMMARY_PREFIX = "// fedseg "
# By name, the array axes of a plane's slices, rows and columns.
_PLANE_AXES = {"Axial": (0, 1, 2), "Coronal": (1, 0, 2), "Sagittal": (2, 0, 1)}
# An oblique direction gets a further letter from 15 degrees on.
_MIN_MARK_COMPONENT = math.sin(math.radians(15))
_GRAY_LEVELS: Array = np.arange(256)
# A CT is stored in one byte per voxel, with steps of 2.5 HU in soft tissue and coarser ones in lung and bone.
_CT_KNOTS_HU = (-1024, -160, 240, 1500)
_CT_KNOT_LEVELS = (0, 56, 216, 255)
_CT_WINDOWS_HU = {"soft tissue": (-160, 240), "lung": (-1350, 150), "bone": (-500, 1300), "brain": (0, 80)}
_WINDOW_PERCENTILES = (0.5, 99.9)


def validate_page_path(path: Path) -> None:
    """Raise FedsegError if `path` is an existing file that is not a review page."""
    if path.exists() and not is_review_page(path):
        raise FedsegError(f"{path} exists and is not a fedseg review page. Choose another output directory.")


def is_review_page(path: Path) -> bool:
    return path.is_file() and _GENERATOR_TAG in path.read_bytes()[:200]


def write_page(path: Path) -> int:
    """Write the page for all case scripts beside `path`, or delete it if there are none. Return their number."""
    cases = sorted(_read_summaries(path.parent), key=itemgetter("confidence", "case"))
    if not cases:
        path.unlink(missing_ok=True)
        return 0
    package = resources.files(__package__)
    template, script = (package.joinpath(name).read_text("utf-8") for name in ("review.html", "review.js"))
    write_text(path, jinja2.Template(template, autoescape=True).render(cases=cases, script=script))
    return len(cases)


def _read_summaries(directory: Path) -> Iterator[_Json]:
    """Yield the summary in the first line of each case script in `directory`, with the script's file name."""
    for path in directory.glob("*.js"):
        with path.open(encoding="utf-8", errors="replace") as stream:
            line = stream.readline()
        if line.startswith(_SUMMARY_PREFIX):
            yield json.loads(line.removeprefix(_SUMMARY_PREFIX)) | {"file": path.name}


def write_case(path: Path, summary: _Json, scans: LoadedCase, label_map: Array, task: Task) -> None:
    """Write what the page shows of one case.

    `summary` has its "case", "confidence", "doubtful" and "note". `label_map` is on the grid of `scans`.
    """
    images = {channel: image for channel, image in zip(task.channels, scans.image, strict=True) if image.any()}
    strides = _choose_strides(scans.image.shape[1:], scans.grid.spacing, MAX_VOXEL_COUNT // len(images))
    subgrid = tuple(slice(stride // 2, None, stride) for stride in strides)
    labels = label_map[scans.bounding_box][subgrid]
    axes = scans.grid.affine[:3, :3] * strides
    spacing = " x ".join(f"{size:.2g}" for size in np.linalg.norm(axes, axis=0)[::-1])
    content = {
        "case": summary["case"],
        "shape": labels.shape,
        "resolution": f"Subsampled to {spacing} mm for display." if max(strides) > 1 else "",
        "planes": [_describe_plane(name, axes, scans.grid.is_oriented) for name in _PLANE_AXES],
        "channels": [_encode_channel(image[subgrid], channel) for channel, image in images.items()],
        "labels": _encode_bytes(labels),
        **_build_legend(label_map, labels, scans.grid.spacing, task),
    }
    path.write_text(f"{_SUMMARY_PREFIX}{json.dumps(summary)}\nreceiveCase({json.dumps(content)});\n", encoding="utf-8")


def _choose_strides(shape: Sequence[int], spacing: Sequence[float], max_voxel_count: int) -> list[int]:
    """Return the stride per axis that reduces `shape` to `max_voxel_count`, coarsening the finest `spacing` first."""
    strides = [1, 1, 1]
    while np.ceil(np.divide(shape, strides)).prod() > max_voxel_count:
        candidates = [axis for axis in range(3) if strides[axis] < shape[axis]]
        strides[min(candidates, key=lambda axis: spacing[axis] * strides[axis])] += 1
    return strides


def _describe_plane(name: str, axes: Array, is_oriented: bool) -> _Json:
    """Return the geometry of the plane `name`. The columns of `axes` are one step along each array axis, in RAS mm."""
    _, row_axis, column_axis = _PLANE_AXES[name]
    row_step, column_step = axes[:, row_axis], axes[:, column_axis]
    # The first array axis points superior, which is up. With gantry tilt, a step between columns also goes down.
    down = row_step / np.linalg.norm(row_step) * (-1 if row_axis == 0 else 1)
    right = column_step - (column_step @ down) * down
    right /= np.linalg.norm(right)
    directions = {"left": -right, "right": right, "top": -down, "bottom": down}
    return {
        "axes": _PLANE_AXES[name],
        "matrix": [float(step @ direction) for step in (column_step, row_step) for direction in (right, down)],
        "marks": {edge: _format_direction(vector) if is_oriented else "?" for edge, vector in directions.items()},
    }


def _format_direction(direction: Array) -> str:
    """Return the anatomical letters of the RAS unit vector `direction`, by decreasing component, such as "AS"."""
    axes = [axis for axis in np.argsort(-abs(direction)) if abs(direction[axis]) >= _MIN_MARK_COMPONENT]
    return "".join(("RAS" if direction[axis] > 0 else "LPI")[axis] for axis in axes)


def _encode_channel(image: Array, channel: Channel) -> _Json:
    """Return `image` with one byte per voxel, and the gray level of each byte in each of its display windows."""
    sample = sample_voxels(image)
    if channel.window and channel.window.is_hounsfield is not False and can_be_ct(sample):
        knots, levels = _CT_KNOTS_HU, _CT_KNOT_LEVELS
        hounsfield = np.interp(_GRAY_LEVELS, levels, knots)
        windows = {
            f"{channel.name}, {name}": np.interp(hounsfield, limits, (0, 255))
            for name, limits in _CT_WINDOWS_HU.items()
        }
        voxels = np.stack([np.interp(plane, knots, levels).round().astype(np.uint8) for plane in image])
    else:
        low, high = np.percentile(sample[sample != 0] if sample.any() else image, _WINDOW_PERCENTILES)
        limits = (low if low < high else high - 1, high)  # a mask channel has one non-zero value
        windows = {channel.name: _GRAY_LEVELS}
        voxels = np.stack([(np.interp(plane, limits, (0, 255)) * (plane != 0)).astype(np.uint8) for plane in image])
    return {
        "voxels": _encode_bytes(voxels),
        "windows": [{"name": name, "grays": grays.round().astype(int).tolist()} for name, grays in windows.items()],
    }


def _encode_bytes(voxels: Array) -> str:
    return base64.b64encode(igzip.compress(voxels.tobytes(), compresslevel=2, mtime=0)).decode()


def _build_legend(label_map: Array, displayed: Array, spacing: tuple[float, ...], task: Task) -> _Json:
    """Return the labels and the composite regions with their volumes in `label_map`, which `displayed` subsamples."""
    volumes_ml = dict(zip(task.labels, count_labels(label_map)[1:] * math.prod(spacing) / 1000, strict=False))
    boxes = find_label_boxes(displayed)
    styles = dict(zip(task.labels, get_label_colors(task.labels).items(), strict=True))
    legend = []
    for labels in task.group_predictable_labels().values():
        value = task.get_label_index(labels[0])
        box = boxes.get(value)
        legend.append(
            {
                "name": " or ".join(styles[label][0] for label in labels),
                "color": styles[labels[0]][1],
                "value": value,
                "ml": volumes_ml[labels[0]],
                "center": box and _find_inner_voxel(displayed[box] == value, get_origin(box)),
            }
        )
    composites = [region for region in task.regions if len(region.labels) > 1]
    regions = [{"name": region.name, "ml": sum(map(volumes_ml.__getitem__, region.labels))} for region in composites]
    return {"legend": legend, "regions": regions}


def _find_inner_voxel(mask: Array, origin: tuple[int, ...]) -> list[int]:
    """Return `origin` plus the index of the voxel of `mask` that is nearest to the centroid of its largest slice."""
    plane = int(np.count_nonzero(mask, axis=(1, 2)).argmax())
    pixels = np.argwhere(mask[plane])
    nearest = pixels[np.linalg.norm(pixels - pixels.mean(axis=0), axis=1).argmin()]
    return list(map(int, np.add(origin, [plane, *nearest])))
