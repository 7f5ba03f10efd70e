"""A case: the paths of one visit's images and label."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from fedseg.tasks.scheme import LabelScheme
from fedseg.tasks.supervision import FULL_SUPERVISION, Supervision
from fedseg.tasks.task import Task
from fedseg.tasks.union import match_names, translate_scheme, translate_supervision


class Source(NamedTuple):
    """Where one channel of a case is stored."""

    path: Path
    channel: int | None = None
    """The index along the fourth axis, for a 4-D file."""


class LabelNoise(NamedTuple):
    """A simulated annotation error: a smooth random deformation of the label."""

    displacement_mm: float
    """The root mean square length of the displacement."""
    seed: int


@dataclass(frozen=True)
class Case:
    """One visit of a patient. It refers to files, and contains no voxel data."""

    id: str
    images: dict[str, Source] = field(default_factory=dict)
    """By channel name."""
    label: Path | None = None
    scheme: LabelScheme | None = None
    patient: str = ""
    """An id that is the same for all visits of the patient. `load_cohort` sets it."""
    stated_patient: str = ""
    """The patient id in the partition file or the directory name, if any."""
    supervision: Supervision = FULL_SUPERVISION
    """`load_cohort` sets it. It takes precedence over the files: an absent channel's image is not read."""
    has_partial_scheme: bool = False
    """Whether `scheme` is that of a site with its own labels, and so need not have every label of the task."""
    label_noise: LabelNoise | None = None

    def translate(self, source: Task, target: Task) -> Self:
        """Convert this case of `source` to a case of `target`, by name. It lacks whatever only `target` has."""
        names = match_names(self.images, target.channel_names)
        images = {names.get(name, name): image for name, image in self.images.items()}
        supervision = translate_supervision(self.supervision, source, target)
        # A manifest may list images that the descriptor of the label does not know of.
        undescribed = images.keys() - match_names(source.channel_names, target.channel_names).values()
        absent_channels = tuple(name for name in supervision.absent_channels if name not in undescribed)
        return replace(
            self,
            images=images,
            scheme=self.scheme and translate_scheme(self.scheme, source, target),
            supervision=replace(supervision, absent_channels=absent_channels),
            has_partial_scheme=True,
        )

    def get_sources(self, task: Task) -> dict[str, Source]:
        """Return the images that `task` uses, in its channel order."""
        return {name: self.images[name] for name in self.supervision.list_present_channels(task) if name in self.images}

    def list_missing_channels(self, task: Task) -> list[str]:
        """Return the channels of `task` that have no image, whether or not they are declared absent."""
        sources = self.get_sources(task)
        return [name for name in task.channel_names if name not in sources]
