"""Domain generalization: robust normalization, how it is planned, and how a model stores it."""

from dataclasses import replace

import numpy as np
import pytest

import fedseg
from fedseg.config import load_experiment
from fedseg.data.discovery import discover_cases
from fedseg.data.fingerprint import Fingerprint
from fedseg.data.io import load_case
from fedseg.data.preprocessing import preprocess_image
from fedseg.errors import FedsegError
from fedseg.imaging.geometry import make_bounding_box
from fedseg.models.model_file import load_model
from fedseg.planning.planner import plan_experiment
from fedseg.tasks.brats.task import GLIOMA
from tests.deployment.fake_connection import FakeConnection
from tests.helpers import has_same_weights

ROBUST = GLIOMA.with_standardization("robust")
SHORT = (
    *("training.rounds=1", "training.steps=1", "data.spacing=16.0", "network.widths=[4,4]"),
    *("data.definition=none", "data.unseen_institutions=[]", "data.training_institutions=[11,14]"),
    *("runtime.engine=inprocess", "runtime.device=cpu", "runtime.threads=1"),
)


@pytest.fixture
def case(cohort):
    return discover_cases(cohort / "FeTS21_Test_130").cases[0]


@pytest.fixture
def loaded_case(case):
    return load_case(case, GLIOMA, with_label=True)


def test_robust_normalization_resists_truncation_and_outliers(loaded_case):
    corrupted = replace(loaded_case, image=loaded_case.image.copy())
    corrupted.image[3, :, :, :12] = 0
    corrupted.image[0, 14:16, 18:22, 14:18] *= 1000
    intact = (corrupted.image == loaded_case.image) & (loaded_case.image != 0)

    def measure_change(task, channel):
        before, after = (
            preprocess_image(variant, task, 4.0)[0][channel][intact[channel]] for variant in (loaded_case, corrupted)
        )
        return abs(after.astype(float) - before).mean()

    for channel in (0, 3):
        assert measure_change(ROBUST, channel) < measure_change(GLIOMA, channel) / 2
    image, _ = preprocess_image(corrupted, ROBUST, 4.0)
    assert not image[3, :, :, :12].any()
    assert image[intact].all()


def test_robust_normalization_preserves_a_mask_channel_and_a_missing_channel(loaded_case):
    loaded_case.image[0] = loaded_case.label_map[loaded_case.bounding_box] > 0
    loaded_case.image[1] = 0
    image, _ = preprocess_image(loaded_case, ROBUST, 4.0)
    assert image[0][loaded_case.image[0] > 0].min() > 0.9
    assert not image[1].any()


def test_component_filtering_is_never_planned(loaded_case):
    label_map = np.zeros_like(loaded_case.label_map)
    label_map[make_bounding_box((1, 1, 1), (8, 8, 8))] = 1
    labeled = replace(loaded_case, label_map=label_map)
    planned = plan_experiment(load_experiment("quick"), GLIOMA, Fingerprint.from_case(labeled, GLIOMA), client_count=1)
    assert planned.experiment.evaluation.island_share == 0


@pytest.mark.usefixtures("without_reports")
def test_sites_and_model_use_the_planned_normalization_and_mirror_axes(cohort, tmp_path):
    run = fedseg.run("quick", cohort, tmp_path / "run", SHORT)
    task = load_model(run.model()).metadata.task
    assert task.standardization == "robust"
    assert task.mirror_axes == ("left-right",)
    connection = FakeConnection(tmp_path / "federation", cohort, training=["11", "14"], unseen=[], experiment="quick")
    assert has_same_weights(connection.run(*SHORT).model(), run.model())


def test_fine_tuning_rejects_a_different_normalization(loaded_case, finished_run, train):
    initial_metadata = load_model(finished_run.model()).metadata
    planned = plan_experiment(
        load_experiment("quick"), GLIOMA, Fingerprint.from_case(loaded_case, GLIOMA), 1, initial_metadata
    )
    assert planned.task.standardization == "zscore"
    with pytest.raises(FedsegError, match=r"Set task\.normalisation=zscore"):
        train("run", f"training.initial_model={finished_run.path}", "task.normalisation=robust")
