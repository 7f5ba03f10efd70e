"""A task as a data set specifies it: the channel names, the label values and the role of each file."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from fedseg.tasks.scheme import LabelScheme
from fedseg.tasks.task import AXES, Axis, Channel, Normalization, Region, Task

BACKGROUND = "background"
IGNORE = "ignore"
PLACEHOLDER_LABEL = "(no label)"
"""The only label of a descriptor that declares its site unlabeled, since a task needs one."""
LABEL_ROLE = "seg"
"""The role of a case's label file. The role of a scan is its channel name."""
# As in nnU-Net, the channel name selects the normalization.
_NORMALIZATIONS: dict[str, Normalization] = {"ct": "ct", "nonorm": "none", "rescale_to_0_1": "rescale"}
# A flip along the axis would invalidate a label whose name contains one of these terms.
_DIRECTION_TERMS: dict[Axis, set[str]] = {
    "superior-inferior": {"superior", "inferior", "upper", "lower"},
    "anterior-posterior": {"anterior", "posterior"},
    "left-right": {"left", "right", "l", "r", "lt", "rt", "lh", "rh", "lv", "rv", "la", "ra"},
}


class ParsedFileName(NamedTuple):
    """The information in the name of an image file."""

    case_id: str | None
    """None if only the directory identifies the case."""
    role: str | None
    """A channel name or LABEL_ROLE. None for a file that is known to be neither."""
    rank: int = 0
    """Of a case's files with the same role, the one with the lowest rank is used."""
    scheme: LabelScheme | None = None


@dataclass(frozen=True, eq=False)
class TaskSpec:
    """A task, and the encoding of its labels and channels in files."""

    task: Task
    scheme: LabelScheme
    channels_by_index: Mapping[int, str] = field(default_factory=dict)
    """The channel name by file name suffix (_0000) or index on the fourth axis. Empty if unknown."""

    def with_spelling(self, other: Task) -> Self:
        """Return a copy whose channel and label names have the letter case that they have in `other`."""
        task = self.task
        channel_names = match_spelling(task.channel_names, other.channel_names)
        label_names = match_spelling([*self.scheme.values, *task.labels], other.labels)
        channels = tuple(channel.model_copy(update={"name": channel_names[channel.name]}) for channel in task.channels)
        labels = tuple(label_names[label] for label in task.labels)
        regions = tuple(
            region.model_copy(update={"labels": tuple(label_names[label] for label in region.labels)})
            for region in task.regions
        )
        values = {label_names[label]: value for label, value in self.scheme.values.items()}
        return replace(
            self,
            task=task.model_copy(update={"channels": channels, "labels": labels, "regions": regions}),
            scheme=self.scheme.model_copy(update={"values": values}),
            channels_by_index={index: channel_names[name] for index, name in self.channels_by_index.items()},
        )


def build_model_spec(task: Task, scheme: LabelScheme | None) -> TaskSpec:
    """Return the spec that a model with `task` and `scheme` assumes for data without a descriptor."""
    label_indices = {label: task.get_label_index(label) for label in task.labels}
    # A built-in task has a fixed channel order, which need not be the order of its training files.
    is_order_known = task.checks is None or len(task.channels) == 1
    channels_by_index = dict(enumerate(task.channel_names)) if is_order_known else {}
    return TaskSpec(task, scheme or LabelScheme(name="the model's", values=label_indices), channels_by_index)


def make_channel(name: str) -> Channel:
    """Return a channel with the normalization that nnU-Net selects for `name`."""
    return Channel(name=name, normalisation=_NORMALIZATIONS.get(name.lower(), "zscore"))


def build_task(channels: Sequence[Channel], labels: Sequence[str], regions: Sequence[Region] = ()) -> Task:
    """Return a task with `regions`, by default one per label. It uses sigmoids if regions share a label."""
    regions = regions or [Region(name=label, labels=(label,)) for label in labels]
    region_labels = [label for region in regions for label in region.labels]
    return Task(
        # Scoring needs labels only, so a descriptor may omit the channels.
        channels=tuple(channels) or (Channel(name="image"),),
        labels=tuple(label for label in labels if label in region_labels),
        regions=tuple(regions),
        overlapping=len(set(region_labels)) < len(region_labels),
        mirror_axes=_infer_mirror_axes([*region_labels, *(region.name for region in regions)]),
    )


def _infer_mirror_axes(names: Sequence[str]) -> tuple[Axis, ...]:
    """Return the axes along which none of the label or region `names` specifies a direction."""
    terms = {term.lower() for name in names for term in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    return tuple(axis for axis in AXES if not terms & _DIRECTION_TERMS[axis])


def match_spelling(names: Iterable[str], references: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to its case-insensitive match in `references`, or else to itself."""
    spellings = {reference.casefold(): reference for reference in references}
    return {name: spellings.get(name.casefold(), name) for name in names}
