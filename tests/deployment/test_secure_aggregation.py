"""What a coordinator that records every reply can learn, and which limits a site enforces."""

import json
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
import pytest
import torch
from safetensors.torch import load, load_file, save

import fedseg
from fedseg.deployment.protocol import SerializedMessage
from fedseg.deployment.site_policy import read_pinned_fingerprints, verify_peer_keys
from fedseg.errors import FedsegError
from fedseg.federation.keys import compute_key_fingerprint, verify_advertisement
from fedseg.federation.messages import MaskRequest, Participant
from fedseg.federation.secure_aggregation import TensorGroup, count_effective_participants
from fedseg.support.tables import read_table
from tests.deployment.fake_connection import run_until_interrupted
from tests.helpers import compute_max_difference

MASKED = ("privacy.secure_aggregation=true", "data.validation_share=0.0")
PAIRS = (*MASKED, "privacy.least_group=2")


@dataclass
class Attempt:
    """One secure aggregation, by site. `updates` is read from the sites' disks; the coordinator receives the rest."""

    round: int
    updates: dict = field(default_factory=dict)
    masked: dict = field(default_factory=dict)
    self_mask_keys: dict = field(default_factory=dict)

    def unmask_sum(self, sites):
        """Return the sum of `sites`, minus every mask whose key the coordinator knows."""
        total = sum(self.masked[site] for site in sites)
        keys = [self.self_mask_keys[site] for site in sites if site in self.self_mask_keys]
        TensorGroup("delta", 0, {}).apply_masks(total, added=[], subtracted=keys)
        return total


def record_attempts(connection, dropped=()):
    """Return a dict that collects peer Attempt by group digest. Each (site, kind, round) in `dropped` is lost once."""
    attempts = {}
    dropped = list(dropped)

    def record_reply(site, request, reply):
        if request["kind"] == "mask":
            mask_request = MaskRequest.model_validate(request)
            attempt = attempts.setdefault(mask_request.group_digest, Attempt(mask_request.round))
            attempt.masked[site] = load(reply.files[mask_request.update_entry])["delta"]
            (pending_path,) = connection.get_site_output(site).glob("*/checkpoints/held-*")
            tensors = sorted(load_file(pending_path).items())
            update = [tensor.flatten() for name, tensor in tensors if name.rpartition("/")[0] == "delta"]
            attempt.updates[site] = torch.cat(update)
        if request["kind"] == "reveal":
            attempts[request["group_digest"]].self_mask_keys[site] = bytes.fromhex(json.loads(reply.text)["key"])
        if (event := (site, request["kind"], request.get("round"))) in dropped:
            dropped.remove(event)
            return None
        return reply

    connection.intercept = record_reply
    return attempts


def compute_z_score(vector, update):
    """Return the absolute correlation, in standard deviations of that between independent vectors."""
    return abs(np.corrcoef(vector[: len(update)].double(), update.double())[0, 1]) * len(update) ** 0.5


def test_only_complete_sums_correlate_with_an_update_across_a_dropout_and_a_resume(connection):
    settings = (*PAIRS, "runtime.quorum=0.5")
    attempts = record_attempts(connection, dropped=[("13", "mask", 1)])
    run_until_interrupted(connection, *settings, at=("reveal", 2))
    run = connection.run(*settings)
    assert [list(metrics.missed) for metrics in run.read_rounds()] == [["13"], []]
    late, repeated, stopped, resumed = attempts.values()
    assert [sorted(attempt.masked) for attempt in (late, repeated)] == [["11", "13", "14"], ["11", "14"]]
    assert not late.self_mask_keys
    assert torch.equal(late.updates["11"], repeated.updates["11"])

    singles = [attempt.unmask_sum([site]) for attempt in attempts.values() for site in attempt.masked]
    views = singles + [first - second for first, second in combinations(singles, 2)]
    views += [late.unmask_sum(late.masked), late.unmask_sum(late.masked) - repeated.unmask_sum(repeated.masked)]
    views += [stopped.unmask_sum(stopped.masked), resumed.unmask_sum(["11", "13"])]
    updates = [update for attempt in attempts.values() for update in attempt.updates.values()]
    assert max(compute_z_score(view, update) for view in views for update in updates) < 6
    assert compute_z_score(repeated.unmask_sum(repeated.masked), repeated.updates["14"]) > 30
    stored = [path.name for path in run.path.rglob("*.safetensors")]
    assert stored == ["model.safetensors"]


def test_unmasked_round_is_resampled_even_in_another_run(connection, tmp_path):
    attempts = record_attempts(connection, dropped=[("13", "reveal", 1)])
    connection.run(*PAIRS, "runtime.quorum=0.5", "training.rounds=1").path.rename(tmp_path / "first")
    connection.run(*PAIRS, "training.rounds=1")
    assert len(attempts) == 3
    for first, second in combinations(attempts.values(), 2):
        assert not any(torch.allclose(first.updates[site], second.updates[site], atol=1e-5) for site in ("11", "14"))


def test_masked_sites_that_restart_and_resume_equal_the_plain_simulation(connection, train, monkeypatch):
    monkeypatch.setattr("fedseg.deployment.coordinator._MAX_MASKED_UPLOADS", 2)
    settings = ("data.validation_share=0.0", "algorithm.name=scaffold")
    run_until_interrupted(connection, *MASKED, *settings, at=("mask", 2))
    assert compute_max_difference(connection.run(*MASKED, *settings).model(), train("plain", *settings).model()) < 1e-4
    # The connection delivers peer batch in reverse order.
    masked_sites = [site for site, kind, number in connection.request_log if (kind, number) == ("mask", 1)]
    assert masked_sites == ["13", "11", "14"]


def test_site_rejects_or_remasks_repeated_and_modified_requests(connection):
    run_until_interrupted(connection, *MASKED, at=("mask", 1))
    site = connection.create_site("14")
    original = json.loads(connection.sent_messages[-1].text)
    participants = original["request"]["participants"]

    def resend_request(**changes):
        reply = site.handle_request(
            SerializedMessage(json.dumps(original | {"request": original["request"] | changes}))
        )
        return json.loads(reply.text), load(reply.files["update-2"])["delta"] if reply.files else None

    _, first = resend_request()
    assert torch.equal(resend_request()[1], first)
    reweighted = [peer | {"weights": [weight * 1.001 for weight in peer["weights"]]} for peer in participants]
    assert (resend_request(participants=reweighted)[1] - first).double().abs().median() > 1e8

    alone = [peer | {"weights": [float(peer["client"] == "14")] * 2} for peer in participants]
    forged = participants[0] | {"advertisement": participants[0]["advertisement"] | {"exchange_key": "9" * 64}}
    assert (
        resend_request(participants=participants[1:])[0]["cause"]
        == resend_request(participants=alone)[0]["cause"]
        == "group"
    )
    assert resend_request(participants=[participants[1], *participants[1:]])[0]["kind"] == "failed"
    assert resend_request(participants=[forged, *participants[1:]])[0]["kind"] == "failed"
    assert resend_request(round=2)[0]["kind"] == "failed"

    revealed, _ = resend_request(kind="reveal", group_digest="a" * 64)
    assert revealed["kind"] == "revealed"
    assert resend_request(kind="reveal", group_digest="a" * 64)[0] == revealed
    assert resend_request(kind="reveal", group_digest="b" * 64)[0]["kind"] == resend_request()[0]["kind"] == "failed"


def test_retried_round_spends_privacy_budget_again(connection):
    record_attempts(connection, dropped=[("13", "mask", 1)])
    run = connection.run(*PAIRS, "runtime.quorum=0.5", "privacy.epsilon=8", "training.rounds=2", "training.steps=1")
    assert [metrics.client_steps.keys() for metrics in run.read_rounds()] == [{"11", "14"}, {"11", "13", "14"}]
    assert [json.loads(text).get("out_of_budget") for text in connection.reply_texts].count(True) == 2


def test_sites_with_a_spent_budget_do_not_count_toward_the_group(connection, caplog):
    settings = (*MASKED, "privacy.epsilon=8", "training.rounds=3", "training.steps=1")
    # Site 14 trains round 2 before and after the interruption, which leaves it no step for round 3.
    run_until_interrupted(connection, *settings, at=("train", 2))
    run = connection.run(*settings)
    assert run.read_record().status == "finished"
    assert {number for _, kind, number in connection.request_log if kind == "mask"} == {1, 2}
    assert "Round 3 aggregates no update: 2 client(s) have privacy budget left" in caplog.text

    # Sites count the group from the same flag, which is signed.
    advertisements = [
        reply["advertisement"] for reply in map(json.loads, connection.reply_texts) if reply["kind"] == "trained"
    ][-3:]
    assert [advertisement["has_trained"] for advertisement in advertisements] == [False, True, True]
    participants = [
        Participant(client=site, advertisement=advertisement, weights=(1, 1))
        for site, advertisement in zip(("14", "13", "11"), advertisements, strict=True)
    ]
    assert count_effective_participants(participants) == 2
    altered = participants[0].advertisement.model_copy(update={"has_trained": True})
    assert verify_advertisement(participants[0].advertisement, run.read_manifest().deployment, "14", 3)
    assert not verify_advertisement(altered, run.read_manifest().deployment, "14", 3)


def test_wrong_mask_stops_the_run(connection):
    def intercept_reply(site, request, reply):
        if (site, request["kind"]) != ("13", "mask"):
            return reply
        negated = {name: -tensor for name, tensor in load(reply.files["update-1"]).items()}
        return reply._replace(files={"update-1": save(negated)})

    connection.intercept = intercept_reply
    with pytest.raises(FedsegError, match="masks of round 1 do not cancel"):
        connection.run(*MASKED)


@pytest.mark.parametrize(
    ("site_settings", "settings", "reason"),
    [
        ({"privacy.secure_aggregation": True}, (), "requires secure aggregation"),
        ({"privacy.least_group": 2}, (), "requires secure aggregation"),
        ({"privacy.least_group": 4}, MASKED, "fewer sites than the site's privacy.least_group"),
        (
            {"privacy.secure_aggregation": True},
            (*PAIRS, "selection.method=fraction", "selection.fraction=0.7"),
            "fewer",
        ),
        ({"privacy.mean_scores": True}, ("evaluation.least_et_mm3=validation",), "mean scores only"),
    ],
)
def test_site_enforces_its_privacy_limits(connection, site_settings, settings, reason):
    connection.site_settings = dict.fromkeys(["11", "13", "14"], site_settings)
    with pytest.raises(FedsegError, match=reason):
        connection.run(*settings)
    assert not [text for text in connection.reply_texts if "masked" in text]


def test_site_accepts_only_pinned_peer_keys(connection, caplog):
    sites = connection.directory.read_registry().sites
    keys = {site.name: compute_key_fingerprint(site.public_key) for site in sites}
    connection.pinned_fingerprints["13"] = {keys["11"], keys["1"]}
    connection.site_settings["13"] = {"privacy.secure_aggregation": False}
    with pytest.raises(FedsegError, match=r"Client 13 .* rejects the public key of another site"):
        connection.run(*MASKED, "training.rounds=1")
    assert keys["14"] in caplog.text
    (peers_of_11,) = connection.directory.get_kit_directory("11").glob("runs/*/peers.txt")
    assert read_pinned_fingerprints([str(peers_of_11)]) == {keys["13"], keys["14"]}
    connection.pinned_fingerprints["13"] = read_pinned_fingerprints([str(peers_of_11), keys["11"]])
    assert connection.run(*MASKED, "training.rounds=1").read_record().status == "finished"


def test_unpinned_peer_key_is_trusted_on_first_use(tmp_path):
    verify_peer_keys({"North Hospital": "SHA256:a"}, (), tmp_path / "peers.txt")
    verify_peer_keys({"North Hospital": "SHA256:a", "b": "SHA256:b"}, (), tmp_path / "peers.txt")
    with pytest.raises(FedsegError, match="changed from SHA256:a"):
        verify_peer_keys({"North Hospital": "SHA256:c"}, (), tmp_path / "peers.txt")


@pytest.mark.parametrize("source", ["", "absent.txt", "SHA256:short", f"SHA256:{'a' * 44}", __file__])
def test_invalid_fingerprint_is_rejected(source):
    with pytest.raises(FedsegError, match="must be a key fingerprint"):
        read_pinned_fingerprints([source])


def test_mean_scores_equal_the_means_of_case_scores_and_add_no_cases(connection, train):
    settings = ("training.rounds=1", "evaluation.least_et_mm3=1e9")
    connection.site_settings = {site: {"privacy.mean_scores": True} for site in ("1", "13")}
    run = connection.run(*settings)
    plain = train("plain", *settings)
    assert {row["client"] for row in read_table(run.cases)} == {"2", "14"}
    assert not [text for text in connection.reply_texts if "averaged" in text and "_ml" in text]
    # Means of so few patients are rounded to three digits.
    assert run.read_rounds()[0].dice == pytest.approx(plain.read_rounds()[0].dice, abs=5e-4)
    table = fedseg.report_tables(run.path)["deployed-means"].set_index("Client")
    unseen = fedseg.read_scores(plain).query("split == 'unseen'")
    for name, rows in [("1, unseen", unseen.query("client == '1'")), ("All, unseen", unseen)]:
        expected = rows.groupby("region", sort=False)[["dice", "hd95"]].mean().T.to_numpy().flatten()
        assert list(table.loc[name]) == pytest.approx([rows["case"].nunique(), *expected], rel=5e-3, abs=5e-4)
