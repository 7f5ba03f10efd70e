"""Migrate model metadata and tasks. Format 1 supported only the BraTS glioma task, and so stored no task."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fedseg.imaging.geometry import Array
from fedseg.tasks.brats.task import CORE, ET, GLIOMA
from fedseg.tasks.registry import BUILTIN_SCHEMES
from fedseg.tasks.scheme import LabelScheme

FORMAT_1_TASK = GLIOMA
# Earlier planners set this `island_share` without a request from the user.
_PLANNED_ISLAND_SHARE = 0.2


def add_format_1_task(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the `fields` of a format-1 model or manifest, with the current "task" and "labels" entries."""
    stored = fields["labels"]
    values = {label: stored[label] for label in FORMAT_1_TASK.labels}
    values |= {f"unused {value}": value for value in stored["ignored"]}
    scheme = BUILTIN_SCHEMES.get(stored["name"]) or LabelScheme(name=stored["name"], values=values)
    return fields | {"task": FORMAT_1_TASK, "labels": scheme}


def postprocess_format_1_slice(predicted: Array, labels: Sequence[str], empty_regions: Collection[str]) -> Array:
    """Relabel ET as core in the slice `predicted` if ET is in `empty_regions`, those scored as empty.

    Format 1 saved its slices before small-region suppression. `labels` are those of the slice.
    """
    if ET.name in empty_regions and tuple(labels) == FORMAT_1_TASK.labels:
        return np.asarray(np.minimum(predicted, FORMAT_1_TASK.get_label_index(CORE)))
    return predicted


def migrate_model_metadata(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the stored `fields` in the current format. Only an `island_share` that the user chose is retained."""
    if fields.get("format") == 1:
        fields = add_format_1_task(fields) | {"format": 2}
    if fields.get("island_share", _PLANNED_ISLAND_SHARE) != _PLANNED_ISLAND_SHARE:
        fields = {"min_component_fraction": fields["island_share"], **fields}
    return fields
