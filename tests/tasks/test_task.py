"""Conversions between probabilities, region masks and label maps, on one row of voxels."""

import numpy as np
import pytest

from fedseg.tasks.brats.task import BRATS2024, GLIOMA, PEDS2024
from fedseg.tasks.config import TaskSettings
from fedseg.tasks.registry import build_builtin_task, get_small_region_rule
from fedseg.tasks.spec import build_task, make_channel
from fedseg.tasks.task import AXES, IGNORED, Region


def make_task(labels, **regions):
    region_list = [Region(name=name, labels=tuple(members)) for name, members in regions.items()]
    return build_task([make_channel("CT")], labels, region_list)


def predict_labels(task, *probabilities):
    """Return the label name of each voxel, from one row of `probabilities` per region."""
    label_map = task.probabilities_to_labels(np.array(probabilities, float)[:, None, None])
    return [(None, *task.labels)[index] for index in label_map.ravel()]


def test_inner_region_takes_precedence():
    tumor = [0, 1, 1, 1, 0, 0]
    core = [0, 0, 1, 1, 1, 0]
    enhancing = [0, 0, 0, 1, 0, 1]
    assert predict_labels(GLIOMA, tumor, core, enhancing) == [None, "oedema", "core", "enhancing", "core", "enhancing"]


def test_label_in_two_regions_requires_both():
    task = make_task("abc", first="ab", second="bc")
    assert task.overlapping
    assert predict_labels(task, [0, 1, 1, 0], [0, 0, 1, 1]) == [None, "a", "b", "c"]


@pytest.mark.parametrize("task", [GLIOMA, make_task("abc", first="ab", second="bc"), make_task("abc")], ids=str)
def test_regions_to_labels_inverts_labels_to_regions(task):
    label_map = np.arange(4, dtype=np.uint8).reshape(1, 1, 4)
    assert np.array_equal(task.regions_to_labels(task.labels_to_regions(label_map)), label_map)


def test_softmax_task_takes_argmax_even_below_one_half():
    task = make_task("ab")
    assert (task.overlapping, task.output_channel_count) == (False, 3)
    assert predict_labels(task, [0.4, 0.3, 0.3, 0.9], [0.3, 0.4, 0.3, 0.1]) == ["a", "b", None, "a"]


def test_ignored_voxel_is_in_no_region_and_has_a_separate_target():
    task = make_task("a").model_copy(update={"has_ignored": True})
    targets = task.labels_to_targets(np.array([0, 1, IGNORED], np.uint8).reshape(1, 1, 3))
    assert targets.reshape(2, 3).tolist() == [[False, True, False], [False, False, True]]


@pytest.mark.parametrize(
    ("labels", "excluded_axis"),
    [
        (["liver", "cleft", "brightness"], None),
        (["left kidney", "right kidney"], "left-right"),
        (["Parotid_L", "Parotid_R"], "left-right"),
        (["LeftLung", "RightLung"], "left-right"),
        (["LV", "RV"], "left-right"),
        (["Anterior", "Posterior"], "anterior-posterior"),
        (["upper lobe", "lower lobe"], "superior-inferior"),
    ],
)
def test_direction_in_label_name_disables_mirroring_on_that_axis(labels, excluded_axis):
    assert make_task(labels).mirror_axes == tuple(axis for axis in AXES if axis != excluded_axis)


def test_label_outside_selected_regions_becomes_background():
    task = TaskSettings(channels="flair", regions="TC").apply(GLIOMA)
    assert (task.channel_names, task.labels, task.region_names) == (("flair",), ("core", "enhancing"), ("TC",))


@pytest.mark.parametrize(
    ("task", "has_rule"),
    [
        (GLIOMA, True),
        (build_builtin_task(BRATS2024), True),
        (TaskSettings(regions="ET").apply(GLIOMA), False),
        (TaskSettings(regions="WT").apply(GLIOMA), False),
        (build_builtin_task(PEDS2024), False),
        (GLIOMA.model_copy(update={"regions": (*GLIOMA.regions, Region(name="NCR", labels=("core",)))}), False),
    ],
    ids=str,
)
def test_small_region_rule_exists_only_if_relabeling_changes_no_other_region(task, has_rule):
    assert (get_small_region_rule(task) is not None) == has_rule
