"""Sites that withdraw from a run, and `fedseg status`."""

import json

import pytest

import fedseg
from fedseg.errors import FedsegError
from fedseg.reporting.results import load_methods
from fedseg.runs.directory import RunDirectory
from fedseg.support.tables import read_table
from tests.deployment.fake_connection import TRAINING, UNSEEN, run_until_interrupted
from tests.helpers import FORMAT_1_RUN


def read_withdrawals(run):
    return [tuple(entry.values()) for entry in json.loads((run.path / "run.json").read_text())["absences"]]


def test_run_resumes_without_withdrawn_sites(connection):
    settings = ("privacy.secure_aggregation=true", "algorithm.name=fedbn", "data.unseen_institutions=['2']")
    run_until_interrupted(connection, *settings)
    connection.federate(["13", "14", "new"], ["1"])
    connection.request_log.clear()
    with pytest.raises(FedsegError, match=r"lower privacy\.least_group"):
        connection.run(*settings)
    run = connection.run(*settings, "privacy.least_group=2")
    assert {site for site, _, _ in connection.request_log} == {"13", "14", "1"}
    assert [metrics.client_steps for metrics in run.read_rounds()] == [{"11": 1, "13": 3, "14": 2}, {"13": 3, "14": 2}]
    assert run.read_rounds()[-1].dice is not None
    assert {row["client"] for row in read_table(run.cases)} == {"13", "14", "1"}
    assert read_withdrawals(run) == [("2", 2, None), ("11", 2, None)]
    assert "Site 11 has withdrawn, from round 2 on" in " ".join(load_methods([run.path])[0].warnings)
    assert ["11", "withdrawn", "1", "1", "0"] in [[cell.text for cell in row] for row in fedseg.status(run.path).rows]

    connection.federate(["13"], [])
    assert read_withdrawals(connection.run(*settings)) == [("2", 2, None), ("11", 2, None)]


def test_run_finishes_without_a_site_that_withdraws_after_the_last_round(connection):
    connection.drop_replies("1", "evaluate")
    with pytest.raises(FedsegError, match="rerun `fedseg federate` without it"):
        connection.run("training.rounds=1")
    connection.federate(TRAINING, ["2"])
    run = connection.run("training.rounds=1")
    assert read_withdrawals(run) == [("1", 2, None)]
    assert "Site 1 has withdrawn, after the last round" in fedseg.status(run.path).note


def test_withdrawn_site_can_rejoin_with_its_key(connection, tmp_path):
    settings = ("training.rounds=3", "data.validation_share=0.0")
    run_until_interrupted(connection, *settings)
    (tmp_path / "11.pub").write_text(connection.directory.read_registry().sites[0].public_key)
    private_key = connection.directory.get_kit_directory("11") / "site.key"
    secret = private_key.read_bytes()
    connection.federate(["13", "14"], UNSEEN)
    run_until_interrupted(connection, *settings, at=("train", 3))
    connection.federate([f"11={tmp_path / '11.pub'}", "13", "14"], UNSEEN)
    private_key.write_bytes(secret)
    run = connection.run(*settings)
    assert ["11" in metrics.client_steps for metrics in run.read_rounds()] == [True, False, True]
    assert read_withdrawals(run) == [("11", 2, 3)]


@pytest.mark.parametrize(
    ("training", "unseen", "message"), [(["other"], UNSEEN, "none of the run"), (["13"], ["11"], "11 trains in")]
)
def test_mismatched_federation_is_rejected_and_withdraws_no_site(connection, tmp_path, training, unseen, message):
    run_until_interrupted(connection)
    connection.federate(training, unseen)
    with pytest.raises(FedsegError, match=message):
        connection.run()
    assert read_withdrawals(RunDirectory(tmp_path / "deployed")) == []


def test_status_reports_the_progress_of_a_run(finished_run, connection, tmp_path, cli):
    assert fedseg.status(finished_run.path).note.startswith("Finished, 2 of 2 rounds done.")
    for record in FORMAT_1_RUN.rglob("run.json"):
        assert "rounds done" in fedseg.status(record.parent).note
    run_until_interrupted(connection)
    run = RunDirectory(tmp_path / "deployed")
    assert "Interrupted, 1 of 2 rounds done." in cli("status", run.path).output
    run.update_record(status="running")
    assert fedseg.status(run.path).note.startswith("Stopped")
    with run.acquire_lock():
        assert fedseg.status(run.path).note.startswith("Running")
    assert "neither a run nor" in cli("status", tmp_path).output
