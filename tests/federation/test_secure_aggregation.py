"""Secure aggregation in a simulation, and its arithmetic."""

import secrets
import shutil
import subprocess

import pytest
import torch

from fedseg.algorithms import Algorithm
from fedseg.algorithms.aggregation import BUFFERS
from fedseg.config import load_experiment
from fedseg.errors import FedsegError
from fedseg.federation.keys import Signer, compute_key_fingerprint, encode_public_key, verify_advertisement
from fedseg.federation.messages import Participant
from fedseg.federation.secure_aggregation import TensorGroup, compute_exponent_bound, count_effective_participants
from fedseg.federation.store import MemoryTensorStore
from tests.helpers import TINY, compute_max_difference

SECURE_AGGREGATION = "privacy.secure_aggregation=true"


class ByNorm(Algorithm):
    def weights(self, updates):
        return [float(sum(tensor.norm() for tensor in update.read()["delta"].values())) for update in updates]


def build_participant(name, weight, exponent=0):
    return Participant(
        client=name,
        advertisement=Signer.create_simulated(name).sign_advertisement(name, 1, "0" * 64, (exponent,)),
        weights=(weight,),
    )


@pytest.mark.parametrize("algorithm", ["scaffold", "fedpidavg"])
def test_secure_aggregation_matches_plain_aggregation_up_to_quantization(train, algorithm):
    settings = (f"algorithm.name={algorithm}", "data.validation_share=0.0")
    plain = train("plain", *settings)
    masked = train("masked", SECURE_AGGREGATION, *settings)
    assert 0 < compute_max_difference(masked.model(), plain.model()) < 1e-4
    assert masked.read_record().bytes_up == pytest.approx(plain.read_record().bytes_up, rel=0.02)


def test_server_stores_one_masked_update_at_a_time(train, monkeypatch):
    put = MemoryTensorStore.put
    update_counts = []

    def put_and_count(store, name, tensors):
        put(store, name, tensors)
        update_counts.append(sum(entry.startswith("update-") for entry in store.list_entries()))

    monkeypatch.setattr(MemoryTensorStore, "put", put_and_count)
    train("masked", SECURE_AGGREGATION, "training.rounds=1")
    assert max(update_counts) == 1


@pytest.mark.parametrize(("name", "tolerance"), [("delta", 1e-6), (BUFFERS, 1e-12)])
@pytest.mark.parametrize("magnitude", [0.0, 1e-9, 1.0, 1e30])
def test_quantized_sum_is_accurate_at_any_magnitude(name, tolerance, magnitude):
    # Every client at its extreme, with the same sign, is the worst case for an overflow.
    updates = [{"w": magnitude * torch.tensor([[-0.999999, 0.999999], [0.3, 1e-3 * k]]).double()} for k in range(22)]
    participants = [
        build_participant(str(k), 0.5 + k, compute_exponent_bound(update)) for k, update in enumerate(updates)
    ]
    group = TensorGroup(name, 0, updates[0])
    scale = group.compute_scale(participants)
    keys = [secrets.token_bytes(32) for _ in updates]
    total = group.allocate_vector()
    for index, update in enumerate(updates):
        vector = group.allocate_vector() + 1
        group.encode(update, participants[index].weights[0] * scale, out=vector)
        group.apply_masks(vector, added=[keys[index]], subtracted=[keys[index - 1]])
        assert not group.is_unmasked(vector)
        total += vector
    result = {"w": torch.empty(2, 2, dtype=torch.float64)}
    group.decode(total, scale, out=result)
    expected = sum(peer.weights[0] * update["w"] for peer, update in zip(participants, updates, strict=True))
    assert group.is_unmasked(total)
    assert (result["w"] - expected).abs().max() <= tolerance * expected.abs().max()


def test_mask_key_stream_does_not_repeat():
    template = {"w": torch.empty(200_000)}
    masks = []
    for name in ("delta", "control"):
        group = TensorGroup(name, 0, template)
        vector = group.allocate_vector()
        group.apply_masks(vector, added=[bytes(32)], subtracted=[])
        masks.append(vector.view(torch.int64))
    assert len(torch.cat(masks).unique()) == sum(map(len, masks))


def test_participant_with_negligible_weight_is_not_counted():
    assert (
        count_effective_participants(
            [
                build_participant("a", 511),
                build_participant("b", 4),
                build_participant("c", 1e-9),
                build_participant("d", 0),
            ]
        )
        == 2
    )
    assert count_effective_participants([build_participant("a", 0), build_participant("b", 0)]) == 0


def test_advertisement_is_valid_only_for_its_run_client_and_round():
    advertisement = build_participant("a", 1).advertisement
    assert verify_advertisement(advertisement, "", "a", 1)
    assert not any(
        verify_advertisement(advertisement, *other) for other in [("other", "a", 1), ("", "b", 1), ("", "a", 2)]
    )
    changes = {
        "exchange_key": "1" * 64,
        "exponents": (1,),
        "site_key": build_participant("b", 1).advertisement.site_key,
        "signature": "x",
    }
    assert not any(
        verify_advertisement(advertisement.model_copy(update={key: changes[key]}), "", "a", 1) for key in changes
    )


def test_key_fingerprint_matches_openssh(tmp_path):
    if not shutil.which("ssh-keygen"):
        pytest.skip("needs ssh-keygen")
    key = encode_public_key(Signer.create_simulated("a").private_key.public_key())
    (tmp_path / "a.pub").write_text(key)
    assert (
        compute_key_fingerprint(key)
        in subprocess.check_output(["ssh-keygen", "-lf", tmp_path / "a.pub"], text=True).split()
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("algorithm.name=simagg", "simagg needs each client's update"),
        ("algorithm.name=regagg", "regagg needs each client's update"),
        ("algorithm.name=flower:FedMedian", "flower:FedMedian needs each client's update"),
        (f"algorithm.name={__name__}:ByNorm", "ByNorm needs each client's update"),
        ("training.compression=int8", "training.compression=int8"),
        ("selection.method=time_limit", "selection.method"),
        ("privacy.least_group=1", "privacy.least_group"),
    ],
)
def test_incompatible_settings_are_rejected_on_loading(setting, message):
    with pytest.raises(FedsegError, match=message):
        load_experiment(TINY, [SECURE_AGGREGATION, setting])


@pytest.mark.parametrize("setting", ["privacy.least_group=4", "selection.method=fraction"])
def test_group_below_the_minimum_size_is_rejected_before_training(train, setting, monkeypatch):
    monkeypatch.delattr("fedseg.federation.client.Client.handle")
    with pytest.raises(FedsegError, match=r"requires at least [34] clients, and round 1 has [13]\."):
        train("small", SECURE_AGGREGATION, setting)
