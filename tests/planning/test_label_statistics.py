"""Mirror axes and region priors from synthetic labels whose names do not indicate laterality."""

from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import ValidationError

from fedseg.config import load_experiment
from fedseg.data.fingerprint import Fingerprint, RegionCounts
from fedseg.models.model_file import load_model
from fedseg.planning.planner import needs_fingerprint, plan_experiment, plan_mirror_axes, plan_region_priors
from fedseg.tasks.spec import build_task
from fedseg.tasks.supervision import Supervision
from fedseg.tasks.task import AXES, Channel, RegionPrior
from tests.helpers import TINY

SHAPE = (32, 32, 32)
TASK = build_task([Channel(name="MR")], ["rkid", "lkid"])
SI, AP, LR = AXES


def measure_cases(cases, size=4):
    """Each case maps a label index to the origin of a cube of `size` voxels of 2 mm."""
    fingerprints = []
    for origins in cases:
        label_map = np.zeros(SHAPE, np.uint8)
        for index, origin in origins.items():
            label_map[tuple(slice(start, start + size) for start in origin)] = index
        scans = SimpleNamespace(
            image=np.ones((1, *SHAPE)),
            bounding_box=(slice(0, 32),) * 3,
            grid=SimpleNamespace(spacing=(2.0, 2.0, 2.0)),
            label_map=label_map,
            supervision=Supervision(),
        )
        fingerprints.append(Fingerprint.from_case(scans, TASK))
    return Fingerprint.sum(fingerprints)


LEFT, CENTER, RIGHT = (14, 14, 4), (14, 14, 14), (14, 14, 24)
PAIR = {1: LEFT, 2: RIGHT}


@pytest.mark.parametrize(
    ("cases", "expected"),
    [
        pytest.param([PAIR] * 4, (SI, AP), id="pair"),
        pytest.param([PAIR], (SI, AP), id="pair in the only case"),
        pytest.param([PAIR] * 9 + [{1: RIGHT, 2: LEFT}], (SI, AP), id="pair with one mislabeled case"),
        pytest.param([{1: (14, 14, x), 2: (14, 14, x + 6)} for x in (0, 2, 18, 20)], (SI, AP), id="off-centre pair"),
        pytest.param([{1: LEFT}, {2: RIGHT}] * 2, (SI, AP), id="pair that never co-occurs"),
        pytest.param([{1: LEFT}] * 4, (SI, AP), id="unlabeled counterpart"),
        pytest.param([{1: (4, 14, 14), 2: (24, 14, 14)}] * 4, (AP, LR), id="upper and lower"),
        pytest.param([{1: (4, 4, 14)}] * 4, AXES, id="midline organ"),
        pytest.param([PAIR, {1: RIGHT, 2: LEFT}] * 3, AXES, id="lesions on either side"),
        pytest.param([{1: CENTER}] * 19 + [{1: CENTER, 2: LEFT}], AXES, id="rare lesion"),
    ],
)
@pytest.mark.parametrize("preset", ["auto", TINY], ids=["planned", "without a target"])
def test_lateralized_axes_are_not_mirrored(cases, expected, preset):
    experiment = load_experiment(preset)
    assert needs_fingerprint(experiment, TASK)
    output = plan_experiment(experiment, TASK, measure_cases(cases), client_count=1)
    assert output.task.mirror_axes == output.experiment.task.mirror_axes == expected


def test_quick_mirrors_a_midline_organ_but_not_a_pair_unless_requested():
    def plan_axes(case, *overrides):
        return plan_experiment(load_experiment("quick", overrides), TASK, measure_cases([case] * 4), 1).task.mirror_axes

    assert plan_axes({1: CENTER}) == (LR,)
    assert plan_axes(PAIR) == ()
    assert plan_axes(PAIR, 'task.mirror_axes=["left-right"]') == (LR,)


def test_left_right_is_not_mirrored_under_differential_privacy():
    experiment = load_experiment(TINY, ["privacy.epsilon=8", "network.norm=instance"])
    assert not needs_fingerprint(experiment, TASK)
    assert plan_experiment(experiment, TASK, None, client_count=1).task.mirror_axes == (SI, AP)


def test_region_priors_contain_presence_and_volume_bin_edges():
    fingerprint = measure_cases([PAIR, {1: LEFT}, {1: LEFT}, {1: LEFT}, {1: LEFT}])  # 512 mm³ each
    assert plan_experiment(load_experiment("quick"), TASK, fingerprint, 1).experiment.evaluation.region_priors == (
        RegionPrior(region="rkid", presence=1.0, min_ml=0.256, max_ml=1.024),
        RegionPrior(region="lkid", presence=0.2, min_ml=0.256, max_ml=1.024),
    )


def test_fine_tuning_keeps_the_initial_mirror_restrictions_and_widens_volume_ranges():
    priors = (RegionPrior(region="rkid", presence=0.5, min_ml=16.0, max_ml=64.0),)
    task = TASK.model_copy(update={"mirror_axes": (SI,)})
    initial_metadata = SimpleNamespace(task=task, region_priors=priors)
    counts = measure_cases([{1: CENTER}] * 4).regions
    assert plan_mirror_axes(TASK, counts, initial_metadata) == (SI,)
    volume_bins = {name: region.volume_bins for name, region in counts.items()}
    assert plan_region_priors(TASK, volume_bins, initial_metadata) == [priors[0].model_copy(update={"min_ml": 0.256})]
    assert plan_region_priors(TASK, {}, initial_metadata) == list(priors)


def test_run_without_a_fingerprint_reads_its_priors_from_the_cache(finished_run):
    manifest = finished_run.read_manifest()
    assert manifest.planned is None
    volumes_ml = [
        manifest.get_cached_case(case).record.summary.volumes_ml["WT"] for case in manifest.select_cases(None, "train")
    ]
    prior = load_model(finished_run.model()).metadata.region_priors[0]
    assert (prior.region, prior.presence) == ("WT", 1)
    assert min(volumes_ml) / 4 < prior.min_ml <= np.median(volumes_ml) < prior.max_ml <= 4 * max(volumes_ml)


@pytest.mark.parametrize("invalid", [{"volume_bins": {3.5: 1}}, {"midline_sides": {2: 1}}])
def test_counts_outside_the_fixed_bins_are_rejected(invalid):
    with pytest.raises(ValidationError):
        RegionCounts(**{"volume_bins": {}, "relative_sides": [{}] * 3, "midline_sides": {}} | invalid)
