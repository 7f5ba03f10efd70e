"""Which of a run's models `predict` and `evaluate` use."""

import pytest

import fedseg
from fedseg import FedsegError, Inference
from fedseg.commands import load as load_module
from fedseg.support.tables import read_table
from tests.helpers import read_nifti

CASE = "FeTS21_Test_130"
COLUMNS = ("dice", "predicted_ml", "lesion_dice", "lesion_hd95", "nsd")


@pytest.fixture(autouse=True)
def without_evaluation_reports(monkeypatch):
    monkeypatch.setattr("fedseg.commands.evaluate.write_report", lambda *_: None)


@pytest.fixture
def cohort(downsampled_cohort):
    return downsampled_cohort


def index_scores(rows):
    return {(row["case"], row["region"], column): float(row[column]) for row in rows for column in COLUMNS}


def test_clients_are_evaluated_with_their_personalized_models(cli, train, cohort, tmp_path):
    run = train("run", "algorithm.name=fedbn", "evaluation.metrics=['lesion', 'nsd']")
    rows = read_table(run.cases)
    global_scores = index_scores(row for row in rows if row["model"] == "federated")
    personal_scores = index_scores(row for row in rows if row["model"].startswith("personal-"))
    assert personal_scores.items() - global_scores.items()
    for model, expected in [(run.path, global_scores | personal_scores), (run.model(), global_scores)]:
        scores = index_scores(
            read_table(fedseg.evaluate(model, cohort, tmp_path / "out", metrics=["lesion", "nsd"]).cases)
        )
        assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-3)

    def predict_probabilities(name, *arguments):
        assert cli("predict", *arguments, cohort / CASE, "--out", tmp_path / name, "--probabilities").exit_code == 0
        return read_nifti(tmp_path / name / "probabilities" / f"{CASE}_probabilities.nii.gz")[0].tobytes()

    by_client = predict_probabilities("by-client", run.path, "--client", "13")
    assert (
        by_client
        == predict_probabilities("by-path", run.get_personal_model_path("13"))
        != predict_probabilities("global", run.path)
    )
    with pytest.raises(FedsegError, match=r"no model for client '1'\. Set --client to one of 11, 13, 14"):
        fedseg.load(run.path, Inference(client="1"))


def test_client_option_never_falls_back_to_the_global_model(finished_run):
    with pytest.raises(FedsegError, match="no per-client models"):
        fedseg.load(finished_run.path, Inference(client="13"))
    with pytest.raises(FedsegError, match="is not a directory"):
        fedseg.load(finished_run.model(), Inference(client="13"))


def test_unfinished_run_uses_its_latest_checkpoint_and_warns(cli, train, cohort, tmp_path, monkeypatch):
    def raise_interrupt(progress):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("fedseg.runs.execution.report_progress", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train("run", "training.rounds=2")
    arguments = ("predict", tmp_path / "run", cohort / CASE, "--out", tmp_path / "out")
    assert "round 1 of 2" in " ".join(cli(*arguments).output.split())
    assert read_table(tmp_path / "out" / "volumes.csv")[0]["note"] == "synthetic unfinished"
    rows = read_table(fedseg.evaluate(tmp_path / "run", cohort, tmp_path / "scored").cases)
    assert {row["split"] for row in rows} == {"train", "validation", "unseen"}
    assert "unfinished model, round 1 of 2" in rows[0]["cohort"]

    # The run finishes, and deletes the checkpoint, between the lookup and the load.
    def finish_run_and_load(path, trusted_network, load=load_module.load_model):
        train("run", "training.rounds=2")
        return load(path, trusted_network)

    monkeypatch.setattr(load_module, "load_model", finish_run_and_load)
    assert cli(*arguments).exit_code == 0
    assert read_table(tmp_path / "out" / "volumes.csv")[0]["note"] == "synthetic"
