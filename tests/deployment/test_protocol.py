"""Signed requests and replies, with the keys of a stored federation."""

import pytest

import fedseg
from fedseg.deployment.credentials import parse_private_key, parse_public_key, read_ca_public_key
from fedseg.deployment.protocol import EMPTY_MESSAGE, CoordinatorSession, SerializedMessage, SiteSession
from fedseg.errors import FedsegError
from tests.deployment.sessions import STORED_FEDERATION, create_coordinator_session, create_site_session

MESSAGE = SerializedMessage('{"run": "1"}', {"model": b"weights", "broadcast": b"variates"})
MODIFICATIONS = {
    "run": {"body": MESSAGE._replace(text='{"run": "2"}')},
    "file content": {"body": MESSAGE._replace(files={"model": b"arbitrary", "broadcast": b"variates"})},
    "file names": {"body": MESSAGE._replace(files={"broadcast": b"weights", "model": b"variates"})},
    "missing file": {"body": MESSAGE._replace(files={"model": b"weights"})},
    "nonce": {"nonce": "0" * 32},
    "request id": {"request_id": "0" * 32},
    "no signature": {"signature": ""},
    "malformed signature": {"signature": "not hexadecimal \ud800"},
}


def start_site(name, executed):
    return create_site_session(name, lambda message: executed.append(message) or message)


def sign_next_request(coordinator, site):
    ping = coordinator.sign_ping()
    assert coordinator.verify_reply(site.handle_request(ping), ping.request_id)
    return coordinator.sign_request(MESSAGE)


def test_reply_provides_the_nonce_for_the_next_request():
    coordinator, site = create_coordinator_session("A"), create_site_session("A")
    request = sign_next_request(coordinator, site)
    for _ in range(3):
        reply = site.handle_request(request)
        assert reply.body == MESSAGE
        assert coordinator.verify_reply(reply, request.request_id)
        request = coordinator.sign_request(MESSAGE)


@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_modified_request_or_reply_is_rejected(modification):
    executed = []
    coordinator, site = create_coordinator_session("A"), start_site("A", executed)
    request = sign_next_request(coordinator, site)
    assert site.handle_request(request._replace(**MODIFICATIONS[modification])) is None
    assert executed == []
    reply = site.handle_request(request)
    modified = reply._replace(**MODIFICATIONS[modification])
    assert not coordinator.verify_reply(modified, modified.request_id)
    assert coordinator.nonce == ""
    assert coordinator.verify_reply(reply, request.request_id)


def test_replayed_request_is_not_executed_even_after_a_restart():
    executed = []
    site = start_site("A", executed)
    request = sign_next_request(create_coordinator_session("A"), site)
    replies = [session.handle_request(request) for session in (site, site, start_site("A", executed))]
    assert [reply.body for reply in replies] == [MESSAGE, EMPTY_MESSAGE, EMPTY_MESSAGE]
    assert executed == [MESSAGE]


def test_replayed_reply_is_rejected_for_an_identical_later_request():
    coordinator, site = create_coordinator_session("A"), create_site_session("A")
    reply = site.handle_request(sign_next_request(coordinator, site))
    assert not coordinator.verify_reply(reply, sign_next_request(coordinator, site).request_id)


def test_message_is_valid_only_between_the_coordinator_and_one_site():
    site_a, site_b = create_site_session("A"), create_site_session("B")
    coordinator_a, coordinator_b = create_coordinator_session("A"), create_coordinator_session("B")
    request = sign_next_request(coordinator_a, site_a)

    coordinator_b.nonce = request.nonce
    assert site_a.handle_request(coordinator_b.sign_request(MESSAGE)) is None

    key_b = parse_private_key((STORED_FEDERATION.get_kit_directory("B") / "site.key").read_bytes())
    impostor = CoordinatorSession(key_b, parse_public_key(STORED_FEDERATION.read_registry().sites[0].public_key))
    impostor.nonce = request.nonce
    assert site_a.handle_request(impostor.sign_request(MESSAGE)) is None

    ping = coordinator_b.sign_ping()
    assert not coordinator_a.verify_reply(site_b.handle_request(ping), ping.request_id)


def test_site_with_one_key_in_two_federations_rejects_the_other_coordinator(tmp_path):
    other_kit = fedseg.federate(tmp_path, "127.0.0.1:8443", ["A"])["A"]
    key = parse_private_key((STORED_FEDERATION.get_kit_directory("A") / "site.key").read_bytes())
    site = SiteSession(key, read_ca_public_key(other_kit / "authority.crt"), lambda message: message)
    assert site.handle_request(create_coordinator_session("A").sign_ping()) is None


def test_corrupt_ca_certificate_is_reported_with_its_path(tmp_path):
    (tmp_path / "authority.crt").write_text("-----BEGIN CERTIFICATE-----\n")
    with pytest.raises(FedsegError, match=r"authority\.crt is not a valid CA certificate"):
        read_ca_public_key(tmp_path / "authority.crt")
