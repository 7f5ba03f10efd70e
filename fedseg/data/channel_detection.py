"""Detect from a few training scans whether a channel is a CT or a prompt, such as a mask or a click heatmap."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedseg.data.case import Case
from fedseg.data.hounsfield import can_be_ct, is_certainly_ct, sample_voxels
from fedseg.data.io import read_channel
from fedseg.errors import FedsegError
from fedseg.imaging.geometry import Array
from fedseg.imaging.readers import read_volume
from fedseg.support.logging import log
from fedseg.support.seeding import derive_seed
from fedseg.tasks.task import Channel, Task

_SAMPLE_CASE_COUNT = 3
# CT, CECT, CTA, CT_venous, ...
_CT_NAME = re.compile(r"(?<![a-z])(cb|ce|ld|nc)?ct[ap]?(?![a-z])", re.IGNORECASE)
_PROMPT_NAME = re.compile(
    r"(?<![a-z])(prompt|click|scribble|point|b?box|mask|prior|guidance|heatmap|fg|bg)s?(?![a-z])", re.IGNORECASE
)
# A prompt is a mask, or covers less than this fraction of the voxels.
_MAX_PROMPT_FRACTION = 0.1
_MAX_MASK_VALUE_COUNT = 8


class _ScanProperties(NamedTuple):
    is_certainly_ct: bool
    can_be_ct: bool
    is_prompt: bool
    is_in_unit_range: bool


def detect_channels(task: Task, cases: Sequence[Case], undeclared: Collection[str]) -> Task:
    """Return `task` with its channels completed from the scans of `cases`.

    `undeclared` contains the names of the channels for which the data set specifies no normalization.
    """
    if task.checks:
        return task
    shuffled = sorted(cases, key=lambda case: derive_seed(0, "channels", case.id))
    measure_case = functools.cache(lambda index: _measure_case(shuffled[index], task))
    samples = {name: list(_sample_channel(name, measure_case, len(cases))) for name in task.channel_names}
    ct_count = sum(channel.normalisation == "ct" and _is_ct(samples[channel.name]) for channel in task.channels)

    def complete_channel(channel: Channel) -> Channel:
        scans = samples[channel.name]
        if _is_prompt_channel(channel, scans, task):
            channel = channel.model_copy(update={"may_be_blank": True})
        if not scans:
            return channel
        is_named_ct = bool(_CT_NAME.search(channel.name))
        if (
            channel.normalisation == "ct"
            and not any(scan.can_be_ct for scan in scans)
            and (ct_count or not is_named_ct)
        ):
            # nnU-Net's autoPET names its PET channel CT too, for the normalisation alone.
            return channel.model_copy(update={"has_other_units": True})
        is_undeclared = channel.name in undeclared and channel.is_standardized and not channel.may_be_blank
        if is_undeclared and _is_ct(scans) and (is_named_ct or any(scan.is_certainly_ct for scan in scans)):
            log.info("The channel %s is in Hounsfield units, so it is normalised as CT.", channel.name)
            return channel.model_copy(update={"normalisation": "ct", "fallback": channel.normalisation})
        return channel

    return task.model_copy(update={"channels": tuple(map(complete_channel, task.channels))})


def _is_prompt_channel(channel: Channel, scans: list[_ScanProperties], task: Task) -> bool:
    """Return whether `channel` is a prompt, by its non-blank `scans` or, except for the first channel, its name."""
    if scans and all(scan.is_prompt for scan in scans):
        return True
    is_probability_map = channel.normalisation == "none" and all(scan.is_in_unit_range for scan in scans)
    is_named_prompt = _PROMPT_NAME.search(channel.name)
    return channel != task.channels[0] and bool(is_probability_map or is_named_prompt)


def _is_ct(scans: list[_ScanProperties]) -> bool:
    """Return whether the majority of `scans` may be CT."""
    return 2 * sum(scan.can_be_ct for scan in scans) > len(scans)


def _sample_channel(
    name: str, measure_case: Callable[[int], dict[str, _ScanProperties]], case_count: int
) -> Iterator[_ScanProperties]:
    """Yield the properties of the first _SAMPLE_CASE_COUNT non-blank scans of the channel `name`."""
    scans = (case[name] for case in map(measure_case, range(case_count)) if name in case)
    return itertools.islice(scans, _SAMPLE_CASE_COUNT)


def _is_mask_or_heatmap(sample: Array) -> bool:
    peak = sample.max()
    is_heatmap = sample.min() >= 0 and peak <= 1 and np.mean(sample > 0.1 * peak) < _MAX_PROMPT_FRACTION
    return bool(is_heatmap or len(np.unique(sample)) <= _MAX_MASK_VALUE_COUNT)


def _measure_case(case: Case, task: Task) -> dict[str, _ScanProperties]:
    """Return the properties of the non-blank scans of `case` by channel name, or {} if it cannot be read."""
    reader = functools.lru_cache(maxsize=1)(read_volume)
    samples, voxel_counts = {}, {}
    try:
        for name, source in case.get_sources(task).items():
            voxels = read_channel(source, reader).voxels
            samples[name], voxel_counts[name] = sample_voxels(voxels), np.count_nonzero(voxels)
    except FedsegError, MemoryError:
        return {}  # `load_case` reports it later, with the case's other errors
    image_counts = {name: count for name, count in voxel_counts.items() if not _is_mask_or_heatmap(samples[name])}

    def is_prompt(name: str) -> bool:
        """Return whether the channel `name` is a mask, or is sparse, next to a channel that is an image."""
        return bool(image_counts and image_counts.get(name, 0) < _MAX_PROMPT_FRACTION * max(image_counts.values()))

    return {
        name: _ScanProperties(is_certainly_ct(sample), can_be_ct(sample), is_prompt(name), bool(abs(sample).max() <= 1))
        for name, sample in samples.items()
        if voxel_counts[name]
    }
