"""What a site sends by default, and what a coordinator cannot make it send."""

import copy
import json
import re
import shutil
import stat
from types import SimpleNamespace

import pytest

import fedseg
from fedseg.data.cohort.loading import load_cohort
from fedseg.data.config import DataSettings
from fedseg.data.fingerprint import compute_fingerprint
from fedseg.data.manifest import DataManifest, ManifestCase
from fedseg.deployment.protocol import SerializedMessage
from fedseg.deployment.registry import FederationDirectory
from fedseg.errors import FedsegError
from fedseg.federation.evaluation import _average_scores
from fedseg.federation.messages import CaseScores, EvaluateRequest
from fedseg.metrics.results import MeanScore, coarsen_mean
from fedseg.metrics.scores import Score
from fedseg.planning.planner import with_measured_windows
from fedseg.reporting.results import RunResults
from fedseg.support.tables import read_table
from tests.data.test_hounsfield import to_mri, write_dataset
from tests.deployment.fake_connection import TRAINING, UNSEEN, FakeConnection, run_until_interrupted
from tests.helpers import (
    ROOT,
    TINY,
    compute_max_difference,
    get_scan_path,
    has_same_weights,
    rewrite_nifti,
    skip_reports,
)

ONE_ROUND = ("training.rounds=1", "training.steps=1")
# An unmasked run of synthetic data that the released code stopped in its last round. Its keys are 1, 2 and 3.
RELEASED = ROOT / "tests" / "stored" / "deployed-format-2"
RELEASED_SETTINGS = ("seed=3", "training.rounds=3", "network.widths=[2,2]", "network.transformer_levels=[]")


@pytest.fixture(autouse=True)
def interrupt_join_before_it_connects(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("fedseg.commands.join.run_site_client", raise_interrupt)


@pytest.fixture
def connection(cohort, tmp_path, without_reports):
    """A federation in which neither the coordinator nor a site has a privacy setting."""
    return FakeConnection(tmp_path / "federation", cohort, opts_out=False)


@pytest.fixture(scope="module")
def shared_finished_connection(cohort, tmp_path_factory):
    connection = FakeConnection(tmp_path_factory.mktemp("finished") / "federation", cohort, opts_out=False)
    connection.exchanged_with_13 = []

    def record_exchange(site, request, reply):
        if site == "13":
            connection.exchanged_with_13 += [connection.sent_messages[-1], reply]
        return reply

    connection.intercept = record_exchange
    with skip_reports():
        connection.run(*ONE_ROUND)
    return connection


@pytest.fixture
def finished_connection(shared_finished_connection, tmp_path):
    """A copy of a federation without privacy settings, after one round."""
    connection = copy.deepcopy(shared_finished_connection)
    connection.directory = FederationDirectory(
        shutil.copytree(connection.directory.path.parent, tmp_path / "finished") / "federation"
    )
    connection.intercept = lambda site, request, reply: reply
    return connection


@pytest.fixture
def released_connection(connection, tmp_path):
    connection.directory = FederationDirectory(shutil.copytree(RELEASED, tmp_path / "released") / "federation")
    connection.experiment = TINY
    connection.data = RELEASED.parent / "unfinished-format-1" / "scans"
    return connection


def resend_request(connection, site, kind, request=None, settings=None, **fields):
    """Send the last request of `kind` to `site` again, with changes, and return the parsed reply."""
    history = zip(connection.request_log, connection.sent_messages, strict=True)
    message = [message for entry, message in history if entry[:2] == (site, kind)][-1]
    site_request = json.loads(message.text) | fields
    site_request["request"] |= request or {}
    site_request["settings"] |= settings or {}
    return connection.send_request(site, site_request, message.files)


def read_validation_cases(connection, run, site):
    aliases = read_table(connection.get_site_output(site) / run.read_manifest().deployment / "aliases.csv")
    return {row["case"] for row in aliases if row["split"] == "validation"}


def test_default_run_is_masked_equals_the_masked_simulation_and_sends_no_volume(finished_connection, train):
    connection, run = finished_connection, finished_connection.run_directory
    assert run.read_settings()["privacy"]["secure_aggregation"] is True
    assert has_same_weights(run.model(), train("simulated", *ONE_ROUND, "privacy.secure_aggregation=true").model())
    assert {json.loads(text)["kind"] for text in connection.reply_texts} >= {"masked", "averaged"}
    assert not [text for text in connection.reply_texts if "_ml" in text or "evaluated" in text]
    assert read_table(run.cases) == []
    assert {row["client"] for row in read_table(run.means_path)} == {"1", "2", "13", "14"}
    assert {row["specificity"] for row in read_table(run.means_path)} == {""}


def test_read_scores_names_the_means_of_a_run_without_case_scores(finished_connection):
    with pytest.raises(FedsegError, match=r"sent means only\. Read .*means\.csv"):
        fedseg.read_scores(finished_connection.run_directory)


def test_default_run_on_ct_and_pet_gets_both_windows_and_counts_every_scored_case(tmp_path, without_reports, caplog):
    data = write_dataset(tmp_path / "data", ["CT", "CT"], lambda _, hu: [hu, to_mri(hu) / 1000], case_count=2)
    connection = FakeConnection(tmp_path / "federation", data, ["a", "b", "c"], ["d"], opts_out=False)
    run = connection.run(*ONE_ROUND, "data.validation_share=0.0")
    cohort = load_cohort(data, DataSettings(validation_share=0.0))
    exact_windows = with_measured_windows(cohort.task, compute_fingerprint(cohort, None)).windows
    for actual, expected, step_size in zip(run.read_manifest().task.windows, exact_windows, (10, 0.1), strict=True):
        assert actual.model_dump() == pytest.approx(expected.model_dump(), abs=step_size)
    assert "Scoring 2/2" in caplog.text


def test_mean_of_few_patients_does_not_determine_a_volume():
    def build_mean(true_voxels, case_count):
        ratio = (true_voxels - 1000) / true_voxels
        return MeanScore("organ", case_count, 2 * ratio / (1 + ratio), 286.4123, ratio, 1 - 1 / true_voxels)

    expected = MeanScore("organ", 1, dice=0.974, hd95=286.0, sensitivity=0.95)
    assert coarsen_mean(build_mean(20_011, 1), 1) == coarsen_mean(build_mean(20_101, 1), 1) == expected
    assert coarsen_mean(build_mean(20_011, 5), patient_count=1).specificity is None
    assert coarsen_mean(build_mean(20_011, 5), patient_count=5) == build_mean(20_011, 5)


@pytest.mark.parametrize(("other_dice", "is_exact"), [(0.0, False), (1.0, False), (0.5, True)])
def test_missed_or_absent_regions_do_not_count_toward_an_exact_mean(other_dice, is_exact):
    cases = [
        ManifestCase(case=name, client="A", institution="A", split="unseen", entry="", signature="") for name in "abcde"
    ]
    context = SimpleNamespace(manifest=DataManifest.model_construct(cases=cases))
    request = EvaluateRequest(
        client="A", group_index=0, round=1, client_index=None, state_round=None, splits=("unseen",)
    )
    scores = [Score("ET", dice, 1.0, dice, 0.9, False, 1.0, 1.0) for dice in [1234 / 5003, *[other_dice] * 4]]
    (mean,) = _average_scores(context, request, [CaseScores(scores=[score]) for score in scores]).splits["unseen"]
    assert (mean.dice * 5 - other_dice * 4 == pytest.approx(1234 / 5003)) == is_exact
    assert (mean.specificity is not None) == is_exact


def test_checksum_sent_by_a_site_does_not_depend_on_its_scans(finished_connection, writable_cohort):
    connection = finished_connection
    checksum = connection.run_directory.read_manifest().site_fingerprints["11"]
    connection.data = writable_cohort
    rewrite_nifti(
        get_scan_path(writable_cohort, "FeTS21_Test_110", "t2"), lambda voxels, affine: (voxels // 2 * 2, affine)
    )
    assert resend_request(connection, "11", "prepare", run="0" * 16)["checksum"] == checksum
    assert resend_request(connection, "11", "farewell")["cause"] == "changed"


def test_released_run_rejects_changed_data(released_connection, tmp_path):
    released_connection.data = shutil.copytree(released_connection.data, tmp_path / "scans")
    for path in released_connection.data.rglob("*t2.nii*"):
        rewrite_nifti(path, lambda voxels, affine: (voxels // 2 * 2, affine))
    with pytest.raises(FedsegError, match="its data or its key has changed"):
        released_connection.run(*RELEASED_SETTINGS)


def test_sites_select_validation_cases_by_the_split_seed_of_the_run(connection, train):
    settings = (*ONE_ROUND, "data.split_seed=1")
    run, simulated = connection.run(*settings), train("simulated", *settings)
    expected = {case.case for case in simulated.read_manifest().select_cases(None, "validation")}
    assert set().union(*(read_validation_cases(connection, run, site) for site in TRAINING)) == expected
    default_cohort = load_cohort(
        connection.data, DataSettings(validation_share=run.read_settings()["data"]["validation_share"])
    )
    assert {member.case.id for member in default_cohort.members if member.split == "validation"} != expected


def test_planned_run_equals_simulation_and_single_patient_site_sends_no_fingerprint(connection, cohort, tmp_path):
    settings = (*ONE_ROUND, "data.spacing=16.0", "network.widths=[4,4]", "runtime.engine=inprocess")
    settings += ("runtime.device=cpu", "runtime.threads=1")
    connection.experiment = "quick"
    replies = {}
    connection.intercept = lambda site, request, reply: replies.setdefault((site, request["kind"]), reply) and reply
    run = connection.run(*settings)
    simulated = fedseg.run("quick", cohort, tmp_path / "simulated", [*settings, "privacy.secure_aggregation=true"])
    assert run.read_manifest().planned == simulated.read_manifest().planned
    assert has_same_weights(run.model(), simulated.model())
    fingerprints = {site: json.loads(replies[site, "survey"].text)["fingerprint"] for site in TRAINING}
    assert fingerprints["11"] is None
    assert [len(bins) for bins in fingerprints["13"]["extent"]] == [1, 1, 1]
    assert [region["volume_bins"] for region in fingerprints["13"]["regions"].values()] == [{}] * 3
    assert (
        resend_request(connection, "11", "survey", settings={"privacy.coarse_fingerprint": False})["fingerprint"]
        is None
    )


@pytest.mark.parametrize(
    "setting",
    [
        "privacy.secure_aggregation=false",
        "algorithm.name=simagg",
        "training.compression=int8",
        "selection.method=fraction",
        "data.training_institutions=['13','14']",
    ],
)
def test_coordinator_cannot_opt_out_of_masks_for_a_site(connection, setting):
    with pytest.raises(FedsegError, match=r"Only the site can opt out"):
        connection.run(setting)
    assert {kind for _, kind, _ in connection.request_log} == {"survey"}


def test_two_sites_train_unmasked_once_each_has_opted_out(connection, caplog):
    connection.federate(["13", "14"], [])
    connection.site_settings["14"] = {"privacy.secure_aggregation": False}
    with pytest.raises(FedsegError, match="Site 13 cannot take part: it requires secure aggregation"):
        connection.run(*ONE_ROUND)
    connection.site_settings["13"] = connection.site_settings["14"]
    assert connection.run(*ONE_ROUND).read_settings()["privacy"]["secure_aggregation"] is False
    assert "Secure aggregation is off: 2 site(s) train in a round" in caplog.text
    assert not [text for text in connection.reply_texts if "_ml" in text]


def test_small_group_is_rejected_before_training_and_both_logs_name_the_option(connection, caplog):
    connection.federate(["13", "14"], [])
    assert "2 training site(s) are too few" in caplog.text
    with pytest.raises(FedsegError, match=r"`fedseg join --set privacy\.least_group=N`"):
        connection.run(*ONE_ROUND, "privacy.least_group=2")
    assert {kind for _, kind, _ in connection.request_log} == {"survey"}
    assert "To accept it, join with --set privacy.least_group=2." in caplog.text
    connection.site_settings = {site: {"privacy.least_group": 2} for site in ("13", "14")}
    assert connection.run(*ONE_ROUND, "privacy.least_group=2").read_settings()["privacy"]["secure_aggregation"] is True


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], None),
        (["privacy.secure_aggregation=false"], "joins with --set privacy.secure_aggregation=false."),
        (["evaluation.least_et_mm3=validation"], "Each site rejects this run unless it joins with --set privacy.mean_"),
        (["privacy.least_group=2"], None),
        (["training.compression=int8", "data.validation_share=0.4"], "=false --set data.validation_share=0.4."),
        (["runtime.quorum=0.6"], "a round with under 3 sites"),
        (["runtime.quorum=0.7"], None),
    ],
)
def test_serve_warns_of_site_limits_before_a_site_connects(connection, caplog, settings, expected):
    connection.offline_sites = set(TRAINING + UNSEEN)
    with pytest.raises(FedsegError, match="did not reply"):
        connection.run(*settings)
    warnings = " ".join(record.message for record in caplog.records if record.levelname == "WARNING")
    assert expected in warnings if expected else not warnings


def test_final_scoring_needs_no_opt_out_after_withdrawals_below_the_group_size(connection):
    connection.drop_replies("1", "evaluate")
    with pytest.raises(FedsegError, match="Client 1 failed"):
        connection.run(*ONE_ROUND)
    connection.federate(["13", "14"], [])
    assert connection.run(*ONE_ROUND).read_record().status == "finished"
    assert list(connection.directory.get_kit_directory("13").glob("runs/*/model.safetensors"))


def test_masked_run_does_not_resume_unmasked_after_a_withdrawal(connection):
    run_until_interrupted(connection, "training.steps=1")
    connection.federate(["13", "14"], UNSEEN)
    with pytest.raises(FedsegError, match="Secure aggregation requires at least 3 clients"):
        connection.run("training.steps=1")


def test_training_kit_in_the_unseen_role_is_rejected_before_a_run_starts_or_resumes(connection):
    with pytest.raises(FedsegError, match="Rerun `fedseg federate` with --unseen 13"):
        connection.run("data.unseen_institutions=['13']")
    assert connection.request_log == []
    run_until_interrupted(connection, "training.steps=1")
    connection.federate([*TRAINING, "2"], ["1"])
    connection.request_log.clear()
    with pytest.raises(FedsegError, match="Rerun `fedseg federate` with --unseen 2"):
        connection.run("training.steps=1")
    assert connection.request_log == []


def test_only_the_site_can_raise_its_validation_limit(finished_connection):
    new_run = {"settings": {"data.validation_share": 0.5}, "run": "0" * 16}
    assert resend_request(finished_connection, "13", "prepare", **new_run)["cause"] == "split"
    finished_connection.site_settings["13"] = {"data.validation_share": 0.5}
    assert resend_request(finished_connection, "13", "prepare", **new_run)["case_counts"] == {
        "train": 2,
        "validation": 2,
    }


def test_site_scores_no_training_case_under_any_name_seed_or_fraction(finished_connection):
    connection, run = finished_connection, finished_connection.run_directory
    validation_cases = read_validation_cases(connection, run, "13")
    scores = resend_request(connection, "13", "evaluate")
    assert scores["kind"] == "averaged"
    assert resend_request(connection, "13", "evaluate", {"splits": ["train"]})["cause"] == "split"
    assert resend_request(connection, "13", "evaluate", {"splits": ["unseen"]}, trains=False)["cause"] == "role"
    assert resend_request(connection, "13", "evaluate", settings={"data.validation_share": 0.2})["cause"] == "split"
    for seed in (1, 2, 3):
        for run_id in (run.read_manifest().deployment, f"{seed:016x}"):
            assert (
                resend_request(connection, "13", "evaluate", settings={"seed": seed}, checksum=None, run=run_id)
                == scores
            )
    assert read_validation_cases(connection, run, "13") == validation_cases


@pytest.mark.parametrize("fixture_name", ["finished_connection", "released_connection"])
def test_site_epsilon_rejects_a_directory_with_an_earlier_run_without_noise(fixture_name, request, caplog):
    connection = request.getfixturevalue(fixture_name)
    earlier_run = connection.run_directory
    earlier_run_id = earlier_run.read_manifest().deployment
    shutil.rmtree(earlier_run.path)
    connection.site_settings["13"] = {"privacy.epsilon": 8}
    with pytest.raises(FedsegError, match=r"Site 13 cannot take part: .* its own privacy\.epsilon"):
        connection.run("privacy.epsilon=2")
    assert re.search(f"Run {earlier_run_id} in .* without noise", caplog.text)
    with pytest.raises(FedsegError, match=f"Run {earlier_run_id} in .* without noise"):
        fedseg.join(
            connection.directory.get_kit_directory("13"), connection.data, overrides=connection.site_settings["13"]
        )


def test_unseen_site_with_an_epsilon_fails_before_it_connects(connection):
    with pytest.raises(FedsegError, match=r"Unset privacy\.epsilon"):
        fedseg.join(connection.directory.get_kit_directory("1"), connection.data, overrides=["privacy.epsilon=8"])


def test_join_restricts_the_run_directories_of_the_released_code(released_connection):
    (run_directory,) = released_connection.directory.get_kit_directory("13").glob("runs/*/")
    run_directory.chmod(0o755)
    with pytest.raises(KeyboardInterrupt):
        fedseg.join(released_connection.directory.get_kit_directory("13"), released_connection.data)
    assert stat.S_IMODE(run_directory.stat().st_mode) == 0o700


def test_released_run_resumes_masked_with_its_kits_and_its_split(released_connection):
    run = released_connection.run(*RELEASED_SETTINGS)
    assert compute_max_difference(run.model(), RELEASED / "finished.safetensors") < 1e-5
    assert {number for _, kind, number in released_connection.request_log if kind in ("train", "mask")} == {3}
    assert run.read_settings()["privacy"]["secure_aggregation"] is True
    assert "The first 2 round(s) ran without secure aggregation." in RunResults.read(run.path).warnings
    assert not [text for text in released_connection.reply_texts if "_ml" in text]


def test_released_run_resumes_unmasked_once_each_site_has_opted_out(released_connection):
    released_connection.experiment = released_connection.run_directory.config_path
    with pytest.raises(FedsegError, match="Only the site can opt out"):
        released_connection.run()
    released_connection.opts_out = True
    assert compute_max_difference(released_connection.run().model(), RELEASED / "finished.safetensors") < 1e-5


def test_audit_log_has_the_kind_size_and_time_of_every_message(finished_connection):
    connection, exchanged = finished_connection, finished_connection.exchanged_with_13
    connection.create_site("13").handle_request(SerializedMessage("{"))
    audit_log = connection.get_site_output("13") / "audit.jsonl"
    entries = [json.loads(line) for line in audit_log.read_text().splitlines()]
    assert [entry["direction"] for entry in entries] == ["received", "sent"] * (len(exchanged) // 2 + 1)
    kinds = " ".join(entry["kind"] for entry in entries)
    assert kinds.startswith("survey surveyed prepare prepared train trained mask masked reveal revealed evaluate")
    assert kinds.endswith("evaluate averaged farewell farewell invalid failed")
    sizes = [len(message.text) + sum(map(len, message.files.values())) for message in exchanged]
    assert [entry["bytes"] for entry in entries[:-2]] == sizes
    times = [entry["time"] for entry in entries]
    assert times == sorted(times)
    assert times[0] < times[-1]


@pytest.mark.parametrize(
    ("settings", "expected_phrases"),
    [
        ([], ["masked with", "sums of 3+ sites", "up to 30% of its patients", "mean scores", "rounded summaries"]),
        (
            ["privacy.secure_aggregation=false", "privacy.mean_scores=false", "privacy.coarse_fingerprint=false"],
            ["UNMASKED", "scores and volumes", "FINE-GRAINED"],
        ),
    ],
)
def test_join_prints_its_disclosures_before_it_connects(connection, caplog, settings, expected_phrases):
    with pytest.raises(KeyboardInterrupt):
        fedseg.join(connection.directory.get_kit_directory("11"), connection.data, overrides=settings)
    assert "This site will send to localhost:8443" in caplog.text
    assert [phrase for phrase in expected_phrases if phrase not in caplog.text] == []
