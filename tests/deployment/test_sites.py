"""Deployed runs with the coordinator and all sites in this process."""

import shutil
import stat

import pytest
from safetensors.torch import load, save

import fedseg
from fedseg.deployment.credentials import create_site_key
from fedseg.deployment.protocol import SerializedMessage, SiteRequest
from fedseg.deployment.registry import FederationDirectory
from fedseg.errors import FedsegError
from fedseg.federation.messages import INVALID_REPLY, PrepareRequest
from fedseg.models.model_file import load_model
from fedseg.support.tables import read_table
from tests.deployment.fake_connection import run_until_interrupted
from tests.helpers import ROOT, TINY, get_scan_path, has_same_weights, rewrite_nifti

CLIPPED = f"{ROOT / 'experiments/clipped_avg.py'}:ClippedAvg"


def read_score_rows(run):
    return [(row["client"], row["split"], row["region"], row["dice"], row["hd95"]) for row in read_table(run.cases)]


@pytest.mark.parametrize(
    "settings", [("algorithm.name=scaffold", "training.compression=int8"), ("algorithm.name=fedbn",)]
)
def test_interrupted_and_resumed_deployment_equals_the_simulation(connection, train, settings, monkeypatch):
    monkeypatch.setattr("fedseg.metrics.results.THRESHOLDS_MM3", (50.0, 100.0))
    settings = (*settings, "training.rounds=3", "evaluation.least_et_mm3=validation")
    run_until_interrupted(connection, *settings)
    deployed, simulated = connection.run(*settings), train("simulated", *settings)
    assert has_same_weights(deployed.model(), simulated.model())
    assert read_score_rows(deployed) == read_score_rows(simulated)
    assert deployed.read_record().bytes_up == simulated.read_record().bytes_up
    assert not [text for text in connection.reply_texts if "FeTS21" in text or "/" in text]
    personal_paths = connection.directory.get_kit_directory("13").glob("runs/*/models/personal-13.safetensors")
    expected = [load_model(deployed.model()).metadata.least_et_mm3] if "fedbn" in settings[0] else []
    assert [load_model(path).metadata.least_et_mm3 for path in personal_paths] == expected
    (site_model,) = connection.directory.get_kit_directory("1").glob("runs/*/model.safetensors")
    assert site_model.read_bytes() == deployed.model().read_bytes()
    aliases = {row["alias"]: row["case"] for row in read_table(site_model.with_name("aliases.csv"))}
    assert aliases == {"1-unseen-1": "FeTS21_Test_010", "1-unseen-2": "FeTS21_Test_011"}


def test_straggler_misses_rounds_and_times_out_once_under_a_quorum(connection):
    def intercept_reply(site, request, reply):
        if site == "11":
            connection.offline_sites = {1: {"13"}, 5: set()}.get(request.get("round"), connection.offline_sites)
        return reply

    connection.intercept = intercept_reply
    run = connection.run("runtime.quorum=0.5", "training.rounds=5", "evaluation.every=1")
    assert [list(metrics.missed) for metrics in run.read_rounds()] == [[], ["13"], ["13"], ["13"], []]
    assert "runtime.deadline" in run.read_rounds()[1].missed["13"]
    assert [number for site, kind, number in connection.request_log if (site, kind) == ("13", "train")] == [1, 5]
    assert [metrics.dice is not None for metrics in run.read_rounds()] == [False, False, False, False, True]


def test_straggler_stops_the_run_without_a_quorum(connection):
    connection.drop_replies("14", "train")
    with pytest.raises(FedsegError, match=r"Client 14 failed in round 1: .* runtime\.deadline"):
        connection.run()
    assert connection.request_log.count(("14", "train", 1)) == 1


@pytest.mark.parametrize(
    ("kind", "corrupt_reply", "reason"),
    [
        ("train", lambda reply: SerializedMessage("{}", reply.files), INVALID_REPLY),
        ("train", lambda reply: SerializedMessage(reply.text), INVALID_REPLY),
        ("train", lambda reply: SerializedMessage(reply.text, {"update-1": b"junk"}), "missing or corrupt"),
        ("evaluate", lambda reply: SerializedMessage('{"kind": "evaluated", "cases": []}'), INVALID_REPLY),
        ("prepare", lambda reply: SerializedMessage(reply.text.replace("train", "unseen")), INVALID_REPLY),
    ],
)
def test_invalid_reply_stops_the_run(connection, kind, corrupt_reply, reason):
    connection.intercept = lambda site, request, reply: (
        corrupt_reply(reply) if (site, request["kind"]) == ("13", kind) else reply
    )
    with pytest.raises(FedsegError, match=f"13 .*{reason}"):
        connection.run()


def test_model_is_saved_if_a_site_misses_the_final_evaluation(connection, train):
    connection.drop_replies("1", "evaluate")
    with pytest.raises(FedsegError, match="Client 1 failed"):
        connection.run("runtime.device=cuda")  # which the coordinator ignores
    assert has_same_weights(connection.run_directory.model(), train("simulated").model())


def test_shapes_of_algorithm_specific_tensors_are_validated(connection):
    def intercept_reply(site, request, reply):
        if (site, request["kind"]) != ("13", "train"):
            return reply
        tensors = {
            name: tensor.sum() if "control/" in name else tensor
            for name, tensor in load(reply.files["update-1"]).items()
        }
        return SerializedMessage(reply.text, {"update-1": save(tensors)})

    connection.intercept = intercept_reply
    assert "shape" in connection.run("algorithm.name=scaffold", "runtime.quorum=0.5").read_rounds()[0].missed["13"]


def test_error_details_are_logged_at_the_site_and_not_sent(connection, caplog):
    get_scan_path(connection.data, "FeTS21_Test_140", "t2").write_bytes(b"")
    with pytest.raises(FedsegError, match=r"^Site 14 cannot take part: its data failed validation"):
        connection.run()
    assert "FeTS21_Test_140" in caplog.text
    assert "FeTS21" not in "".join(connection.reply_texts)


def test_changed_data_and_missing_client_state_are_rejected(connection):
    run_until_interrupted(connection)
    path = get_scan_path(connection.data, "FeTS21_Test_140", "t2")
    original = path.read_bytes()
    rewrite_nifti(path, lambda voxels, affine: (voxels // 2 * 2, affine))
    with pytest.raises(FedsegError, match=r"14 .* its data or its key has changed"):
        connection.run()
    path.write_bytes(original)
    shutil.rmtree(connection.directory.get_kit_directory("13") / "runs")
    with pytest.raises(FedsegError, match=r"13 .* same --out"):
        connection.run()


def test_site_runs_only_trusted_plugins(connection, train):
    with pytest.raises(FedsegError, match="--trust"):
        connection.run(f"algorithm.name={CLIPPED}")
    connection.trusted_plugins = [CLIPPED]
    assert has_same_weights(
        connection.run(f"algorithm.name={CLIPPED}").model(), train("simulated", f"algorithm.name={CLIPPED}").model()
    )


def send_prepare_request(connection, site, settings):
    request = SiteRequest(run="0" * 16, settings=settings, trains=True, checksum=None, request=PrepareRequest())
    return connection.send_request(site, request.model_dump(mode="json"))


def test_plugin_strategy_requires_trust_but_builtin_strategy_does_not(connection, tmp_path):
    def get_rejection_cause(name):
        settings = {"data": {"spacing": 8.0}, "algorithm": {"name": name}}
        return send_prepare_request(connection, "11", settings).get("cause")

    (tmp_path / "custom.py").write_text("from flwr.serverapp.strategy import FedAvg as Custom")
    assert get_rejection_cause("flower:FedMedian") is None
    assert get_rejection_cause("flower:custom.py:Custom") == "code"
    connection.trusted_plugins = [f"flower:{tmp_path / 'custom.py'}:Custom"]
    assert get_rejection_cause("flower:custom.py:Custom") is None


def test_site_accepts_no_path_code_or_role_from_the_coordinator(connection, tmp_path):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    paths = {"data": {"spacing": 8.0, "cache": str(tmp_path / "cache"), "partition": "absent.csv"}}
    plugin = {"algorithm": {"name": f"{tmp_path / 'code.py'}:Rule"}}
    assert send_prepare_request(connection, "11", paths)["case_counts"] == {"train": 1}
    assert send_prepare_request(connection, "11", plugin)["cause"] == "code"
    assert send_prepare_request(connection, "1", paths)["cause"] == "role"
    assert not (tmp_path / "cache").exists()
    assert not (tmp_path / "ran").exists()


def test_version_is_checked_before_the_fields_of_a_request(connection):
    assert connection.send_request("11", {"version": "0.1.0"})["cause"] == "version"


def test_site_can_generate_its_key_and_federation_can_add_sites(tmp_path, cli, cohort):
    directory, public_key = FederationDirectory(tmp_path / "federation"), tmp_path / "b.pub"
    public_key.write_text(create_site_key(tmp_path / "b") + " someone@hospital\r\n")
    kits = fedseg.federate(directory.path, "fl.example.org:443", ["Zürich", f"B={public_key}"])
    assert sorted(path.name for path in kits["B"].iterdir()) == ["authority.crt", "site.toml"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in directory.path.rglob("*.key")} == {0o600}
    sites, certificate = directory.read_registry().sites, directory.ca_certificate.read_bytes()
    fedseg.federate(directory.path, "fl.example.org:443", ["Zürich", "B"], ["C"])
    assert (directory.read_registry().sites[:2], directory.ca_certificate.read_bytes()) == (sites, certificate)
    assert "--key" in cli("join", kits["B"], "--data", cohort).output
    assert "does not match" in cli("join", kits["B"], "--data", cohort, "--key", kits["Zürich"] / "site.key").output
    assert "no case to a client named B" in cli("join", kits["B"], "--data", cohort, "--key", tmp_path / "b").output
    assert "Not being served" in cli("status", directory.path).output


def test_join_checks_the_data_before_it_connects(connection, cli):
    get_scan_path(connection.data, "FeTS21_Test_110", "seg").unlink()
    result = cli("join", connection.directory.get_kit_directory("11"), "--data", connection.data)
    assert (result.exit_code, "FeTS21_Test_110" in result.output) == (1, True)
    assert not (connection.directory.get_kit_directory("11") / "runs").exists()


@pytest.mark.parametrize(
    ("address", "sites", "message"),
    [
        ("example.org", ["A"], "HOST:PORT"),
        ("https://example.org:443", ["A"], "HOST:PORT"),
        ("example.org:443", ["../A"], "Invalid site name"),
        ("example.org:443", ["A", "a"], "listed twice"),
        ("example.org:443", [f"A={TINY}"], "not a public ECDSA key"),
    ],
)
def test_invalid_federation_is_rejected_before_anything_is_written(tmp_path, address, sites, message):
    with pytest.raises(FedsegError, match=message):
        fedseg.federate(tmp_path / "federation", address, sites)
    assert not (tmp_path / "federation").exists()


def test_test_cases_of_a_training_site_are_only_evaluated(connection):
    partition = connection.data / "partitioning_2.csv"
    partition.write_text(
        partition.read_text().replace("Partition_ID", "Partition_ID,split").replace("0,13", "0,13,test")
    )
    run = connection.run("training.rounds=1")
    assert {row["case"] for row in read_table(run.cases) if row["client"] == "13"} == {"13-unseen-1", "13-validation-1"}
    assert run.read_record().cohort.endswith("1 unseen case(s) from sites that train")


def test_simulated_clients_are_rejected(connection):
    with pytest.raises(FedsegError, match=r"Unset data\.clients"):
        connection.run("data.clients=2")
