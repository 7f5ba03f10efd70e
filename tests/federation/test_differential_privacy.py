"""End-to-end runs under privacy.epsilon: step accounting and the privacy report."""

import json
import shutil

import pytest
from opacus.accountants import RDPAccountant

from fedseg import FedsegError
from fedseg.deployment.protocol import SerializedMessage
from fedseg.federation.client import Client
from fedseg.federation.ledger import PrivacyLedger
from fedseg.federation.messages import ErrorReply, TrainRequest
from fedseg.models.model_file import load_model
from fedseg.reporting.results import load_methods
from fedseg.reporting.sections import build_sections
from fedseg.runs.directory import RunDirectory
from fedseg.training.dp_sgd import DpSgdTraining, PrivacyBudget
from tests.deployment.fake_connection import FakeConnection
from tests.helpers import has_same_weights

# Two rounds of two steps.
DP_SETTINGS = ("privacy.epsilon=8", "privacy.sampling_rate=0.5")
CLIENTS = ("11", "13", "14")


def compute_opacus_epsilon(privacy_report, steps):
    accountant = RDPAccountant()
    for _ in range(steps):
        accountant.step(noise_multiplier=privacy_report.noise_multiplier, sample_rate=privacy_report.sampling_rate)
    return accountant.get_epsilon(1e-5)


@pytest.fixture
def connection(writable_cohort, tmp_path, without_reports):
    return FakeConnection(tmp_path / "federation", writable_cohort)


@pytest.fixture
def step_clients(monkeypatch):
    """Record the client of every DP-SGD step that is executed."""
    clients = []
    compute_gradients = DpSgdTraining.compute_gradients
    monkeypatch.setattr(
        DpSgdTraining,
        "compute_gradients",
        lambda self, *args: clients.append(self.client) or compute_gradients(self, *args),
    )
    return clients


def inject_fault(monkeypatch, client, round_number, fault):
    """Replace the reply of `client` in `round_number` by `fault()`, once and after it has trained."""
    handle = Client.handle
    faults = [fault]

    def handle_with_fault(self, request, heartbeat):
        reply = handle(self, request, heartbeat)
        is_due = isinstance(request, TrainRequest) and (request.client, request.round) == (client, round_number)
        return faults.pop()() if is_due and faults else reply

    monkeypatch.setattr(Client, "handle", handle_with_fault)


def raise_interrupt():
    raise KeyboardInterrupt


def test_record_model_and_report_state_the_epsilon_that_opacus_computes(train, step_clients):
    run = train(
        "run", *DP_SETTINGS, "algorithm.name=scaffold", "selection.method=fraction", "evaluation.keep_best=true"
    )
    privacy_report = run.read_record().privacy
    assert load_model(run.model()).metadata.privacy == privacy_report
    assert 7.99 < compute_opacus_epsilon(privacy_report, 4) <= 8
    for client in CLIENTS:
        assert privacy_report.spent[client].steps == step_clients.count(client)
        assert privacy_report.spent[client].epsilon == compute_opacus_epsilon(
            privacy_report, step_clients.count(client)
        )
    assert len(step_clients) == 4
    assert "best.safetensors" in " ".join(privacy_report.outside)
    assert [(record.loss, record.client_loss, record.scalars) for record in run.read_rounds()] == [(None, {}, {})] * 2

    (section,) = (section for section in build_sections(load_methods([run.path]), None) if section.title == "Privacy")
    spent, outside = section.contents
    assert [row[2].value for row in spent.rows] == [privacy_report.spent[client].epsilon for client in CLIENTS]
    assert [cell.text for (cell,) in outside.rows] == privacy_report.outside


def test_runs_with_the_same_seed_differ_in_weights_and_provenance_hash(train):
    first, second = (train(name, *DP_SETTINGS, "algorithm.name=flower:FedProx").model() for name in ("first", "second"))
    assert not has_same_weights(first, second)
    assert load_model(first).metadata.run_stamp != load_model(second).metadata.run_stamp


@pytest.mark.parametrize(("mode", "clients"), [("centralized", ["pooled"]), ("local", CLIENTS)])
def test_every_mode_trains_with_dp_sgd(train, step_clients, mode, clients):
    spent = train("run", *DP_SETTINGS, f"mode={mode}").read_record().privacy.spent
    assert {name: client_spent.steps for name, client_spent in spent.items()} == dict.fromkeys(clients, 4)
    assert len(step_clients) == 4 * len(clients)


def test_steps_of_a_lost_update_count_against_the_budget(train, step_clients, monkeypatch, caplog):
    inject_fault(monkeypatch, "13", 1, lambda: ErrorReply(cause="lost", reason="its worker was lost."))
    run = train("run", *DP_SETTINGS)
    assert step_clients == [*["11"] * 2, *["13"] * 2, *["14"] * 2, *["13"] * 2, *["11"] * 2, *["14"] * 2]
    assert run.read_record().privacy.spent["13"].epsilon <= 8
    assert "Client 13 takes fewer steps in round 2" in caplog.text


def test_resuming_does_not_roll_back_the_ledger(train, step_clients, monkeypatch, tmp_path):
    inject_fault(monkeypatch, "13", 1, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train("run", *DP_SETTINGS)
    spent = RunDirectory(tmp_path / "run").read_record().privacy.spent
    assert [spent[client].steps for client in CLIENTS] == [2, 2, 0]
    with pytest.raises(FedsegError, match=r"privacy\.epsilon was 8\.0 and is now 9"):
        train("run", *DP_SETTINGS, "privacy.epsilon=9")
    step_clients.clear()
    train("run", *DP_SETTINGS)
    assert [step_clients.count(client) for client in CLIENTS] == [2, 2, 4]


@pytest.mark.parametrize(("content", "state"), [(None, "missing"), ("{", "corrupt")])
def test_missing_or_corrupt_ledger_stops_training(tmp_path, content, state):
    budget = PrivacyBudget(epsilon=8, delta=1e-5, sampling_rate=0.5, noise_multiplier=1, steps=5)
    ledger = PrivacyLedger.from_run_directory(tmp_path, "a/b")
    assert [ledger.reserve_steps(budget, 2, has_trained=False) for _ in range(4)] == [2, 2, 1, 0]
    with pytest.raises(FedsegError, match=r"records 5 step\(s\) under other settings"):
        ledger.reserve_steps(budget.model_copy(update={"steps": 50}), 2, has_trained=True)
    ledger.path.write_text(content) if content else ledger.path.unlink()
    with pytest.raises(FedsegError, match=f"is {state}"):
        ledger.reserve_steps(budget, 2, has_trained=True)


def assign_patients(data_root, patients):
    path = data_root / "partitioning_2.csv"
    header, *rows = path.read_text().splitlines()
    rows = [f"{row},{patients.get(row.split(',')[0][-3:], row.split(',')[0])}" for row in rows]
    path.write_text("\n".join([f"{header},patient", *rows]))


def test_visits_of_one_patient_are_sampled_together(train, writable_cohort, monkeypatch):
    assign_patients(writable_cohort, dict.fromkeys(("130", "131", "132"), "Ann"))
    visits = {}
    monkeypatch.setattr(DpSgdTraining, "take_steps", lambda self: visits.update({self.client: self.patients}))
    train("run", *DP_SETTINGS, "data.validation_share=0.0", data=writable_cohort)
    assert list(map(len, visits["13"])) == [3, 1]


def test_patient_at_two_clients_is_rejected(train, writable_cohort):
    assign_patients(writable_cohort, {"130": "Ann", "140": "Ann"})
    with pytest.raises(FedsegError, match=r"train at several clients.*FeTS21_Test_130, FeTS21_Test_140"):
        train("run", *DP_SETTINGS, "data.validation_share=0.0", data=writable_cohort)


def test_site_epsilon_limits_the_composition_of_all_its_runs(connection, tmp_path):
    connection.site_settings = {"13": {"privacy.epsilon": 9}}
    expected_error = r"Site 13 cannot take part: .* its own privacy\.epsilon"
    for settings in ([], ["privacy.epsilon=10"]):
        with pytest.raises(FedsegError, match=expected_error):
            connection.run(*settings)
    run = connection.run(*DP_SETTINGS, "privacy.secure_aggregation=true")
    assert {client: spent.steps for client, spent in run.read_record().privacy.spent.items()} == dict.fromkeys(
        CLIENTS, 4
    )
    assert run.read_manifest().list_clients("validation") == ["14"]
    shutil.rmtree(run.path)
    with pytest.raises(FedsegError, match=expected_error):
        connection.run(*DP_SETTINGS)


def test_site_rejects_work_beyond_the_planned_budget(connection, step_clients):
    connection.run(*DP_SETTINGS)
    step_clients.clear()

    def replay_request(kind, **changes):
        requests = ((json.loads(message.text), message.files) for message in connection.sent_messages)
        site_request, files = next(
            (body, files)
            for body, files in requests
            if (body["request"].get("client"), body["request"]["kind"]) == ("13", kind)
        )
        site_request["request"] |= changes
        return json.loads(
            connection.create_site("13").handle_request(SerializedMessage(json.dumps(site_request), files)).text
        )

    reply = replay_request("train", step_count=100)
    assert (reply["ledger_steps"], reply["out_of_budget"], step_clients) == (4, True, [])
    assert replay_request("evaluate")["kind"] == "evaluated"
    assert replay_request("evaluate", splits=["train"])["kind"] == "failed"


def test_unresponsive_site_is_reported_at_its_full_budget(connection):
    connection.intercept = lambda site, request, message: (
        None if (site, request["kind"]) == ("11", "train") else message
    )
    privacy_report = connection.run(*DP_SETTINGS, "runtime.quorum=0.5").read_record().privacy
    assert privacy_report.spent["11"].epsilon == compute_opacus_epsilon(privacy_report, 4)
    assert [privacy_report.spent[client].at_most for client in CLIENTS] == [True, False, False]
