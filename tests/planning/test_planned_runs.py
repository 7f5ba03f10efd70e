"""Planned runs of a synthetic CT task, in simulation and at sites."""

import json
import shutil

import numpy as np
import pytest

import fedseg
from fedseg.commands.study import Study
from fedseg.config import load_experiment
from fedseg.deployment.protocol import SerializedMessage
from fedseg.errors import FedsegError
from fedseg.models.model_file import load_model
from fedseg.reporting.results import load_methods
from tests.deployment.fake_connection import FakeConnection, run_until_interrupted
from tests.helpers import TINY, has_same_weights, read_nifti, skip_reports
from tests.planning.ct_scans import write_ct_case

SHORT = (
    *("training.rounds=2", "training.steps=1", "data.unseen_institutions=['c']", "data.validation_share=0.3"),
    *("runtime.engine=inprocess", "runtime.device=cpu", "runtime.threads=1"),
)
pytestmark = pytest.mark.usefixtures("without_reports")


@pytest.fixture(scope="module")
def planned_run(ct_cohort, tmp_path_factory):
    with skip_reports():
        return fedseg.run("quick", ct_cohort, tmp_path_factory.mktemp("runs") / "ct", SHORT)


@pytest.fixture
def connection(ct_cohort, tmp_path):
    return FakeConnection(tmp_path / "federation", ct_cohort, training=["a", "b"], unseen=["c"], experiment="quick")


def list_received_fingerprints(connection):
    replies = [json.loads(text) for text in connection.reply_texts]
    return [reply["fingerprint"] for reply in replies if reply.get("fingerprint")]


def test_ct_model_learns_and_predicts_without_its_run_directory(ct_cohort, tmp_path):
    run = fedseg.run("quick", ct_cohort, tmp_path / "run", [*SHORT, "training.rounds=4", "training.steps=6"])
    (window,) = load_model(run.model()).metadata.task.windows
    assert window.low < 100 < window.mean < 110 < window.high < 200
    fedseg.predict(run.model(), ct_cohort / "imagesTr", tmp_path / "out")
    predicted, _ = read_nifti(tmp_path / "out" / "c0.nii.gz")
    ground_truth, _ = read_nifti(ct_cohort / "labelsTr" / "c0.nii.gz")
    assert 2 * np.sum(predicted * ground_truth) / (predicted.sum() + ground_truth.sum()) > 0.7


def test_preset_without_a_plan_target_still_gets_a_ct_window(planned_run, ct_cohort, tmp_path):
    run = fedseg.run(TINY, ct_cohort, tmp_path / "run", SHORT)
    assert list(run.read_manifest().planned.settings) == ["evaluation.region_priors", "task.mirror_axes"]
    expected_priors = load_model(planned_run.model()).metadata.region_priors
    assert load_model(run.model()).metadata.region_priors == expected_priors != ()
    assert fedseg.run(TINY, ct_cohort, tmp_path / "run", SHORT).path == run.path
    assert run.read_manifest().task.windows == planned_run.read_manifest().task.windows != (None,)


def test_saved_config_reproduces_the_planned_run(planned_run, ct_cohort, tmp_path):
    assert not load_experiment(planned_run.config_path).plan.is_pending
    assert has_same_weights(
        fedseg.run(planned_run.config_path, ct_cohort, tmp_path / "again").model(), planned_run.model()
    )


def test_unseen_and_validation_cases_affect_neither_plan_nor_weights(planned_run, writable_ct_cohort, tmp_path):
    for case in planned_run.read_manifest().select_cases(None, "validation", "unseen"):
        write_ct_case(writable_ct_cohort, case.case, (0.5, 0.5, 0.5), (30, 19, 30), 900)
    run = fedseg.run("quick", writable_ct_cohort, tmp_path / "run", SHORT)
    assert run.read_manifest().planned == planned_run.read_manifest().planned
    assert has_same_weights(run.model(), planned_run.model())


def test_resumed_run_keeps_its_plan_and_rejects_changed_settings(planned_run, ct_cohort, monkeypatch):
    monkeypatch.setattr("fedseg.planning.targets._CPU_VALIDATION_COUNT", 1)
    assert fedseg.run("quick", ct_cohort, planned_run.path, SHORT).path == planned_run.path
    for overrides, message in (
        (SHORT[1:], r"set training\.rounds, which is now unset"),
        ((*SHORT, "plan.target=gpu"), r"not planned for plan\.target=gpu"),
        ((*SHORT, "data.spacing=9.0"), r"data\.spacing was"),
    ):
        with pytest.raises(FedsegError, match=message):
            fedseg.run("quick", ct_cohort, planned_run.path, overrides)


def test_fine_tuning_inherits_window_spacing_and_network(planned_run, writable_ct_cohort, tmp_path):
    for case in planned_run.read_manifest().cases:
        write_ct_case(writable_ct_cohort, case.case, (3, 3, 3), (16, 16, 16), 60)
    run = fedseg.run(
        "quick", writable_ct_cohort, tmp_path / "run", [*SHORT, f"training.initial_model={planned_run.path}"]
    )
    fields = {"task", "spacing", "patch", "network"}
    fine_tuned, initial = (load_model(path).metadata for path in (run.model(), planned_run.model()))
    assert fine_tuned.model_dump(include=fields) == initial.model_dump(include=fields)


def test_seeds_with_different_plans_are_one_method_and_one_ensemble(planned_run, ct_cohort, tmp_path):
    other = fedseg.run("quick", ct_cohort, tmp_path / "other", [*SHORT, "seed=4"])
    assert other.read_manifest().planned != planned_run.read_manifest().planned
    assert other.read_manifest().task.windows != planned_run.read_manifest().task.windows
    (method,) = load_methods([planned_run.path, other.path])
    assert len(method.runs) == 2
    assert len(fedseg.predict([planned_run.path, other.path], ct_cohort / "imagesTr", tmp_path / "out")) == 9


def test_study_preview_counts_the_planned_steps(ct_cohort, tmp_path):
    (tmp_path / "study.toml").write_text('extends = "auto"\nstudy.experiments = [{ name = "a", training.steps = 5 }]')
    (row,) = Study.load(tmp_path / "study.toml", ct_cohort, tmp_path / "out").build_preview_table().rows
    assert float(row[3].text.replace(",", "")) == pytest.approx(250_000, abs=15)


def test_deployment_matches_simulation_and_requests_each_fingerprint_once(planned_run, connection):
    run_until_interrupted(connection, *SHORT)
    deployed = connection.run(*SHORT)
    assert deployed.read_manifest().planned == planned_run.read_manifest().planned
    assert deployed.read_manifest().task == planned_run.read_manifest().task
    assert has_same_weights(deployed.model(), planned_run.model())
    case_counts = [sum(fingerprint["spacing"][0].values()) for fingerprint in list_received_fingerprints(connection)]
    assert sorted(case_counts) == sorted(len(planned_run.read_manifest().select_cases(site, "train")) for site in "ab")


def test_sites_send_no_fingerprint_when_nothing_is_planned(planned_run, connection, tmp_path):
    connection.experiment = shutil.copy(planned_run.config_path, tmp_path)
    connection.run("training.rounds=1", f"training.initial_model={planned_run.path}")
    assert list_received_fingerprints(connection) == []


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"fingerprint": {"spacing": [{1: 1}] * 3, "extent": [{9: 1}] * 3, "intensities": {}}},
        {"fingerprint": {"spacing": []}},
    ],
)
def test_invalid_fingerprint_reply_stops_the_run(connection, invalid_fields):
    connection.intercept = lambda site, _, reply: (
        SerializedMessage(json.dumps(json.loads(reply.text) | invalid_fields)) if site == "b" else reply
    )
    with pytest.raises(FedsegError, match="Site b cannot take part: the reply is malformed"):
        connection.run(*SHORT)


def test_dp_model_has_a_fixed_window_and_reports_the_planner_inputs(connection):
    run = connection.run(*SHORT, "privacy.epsilon=8", "privacy.ct_window=[0, 400]")
    assert [fingerprint["intensities"] for fingerprint in list_received_fingerprints(connection)] == [{"CT": {}}] * 2
    metadata = load_model(run.model()).metadata
    (window,) = metadata.task.windows
    assert (window.low, window.high, window.mean, window.deviation) == (0, 400, 200, 100)
    assert metadata.region_priors == ()
    assert [fingerprint["regions"] for fingerprint in list_received_fingerprints(connection)] == [{}] * 2
    assert "voxel sizes and extents" in " ".join(metadata.privacy.outside)
