"""The coordinator's connection through a real SuperLink and Caddy, to nodes that the test controls."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import pytest
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree, iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents, pull_objects
from flwr.supernode.fleet_http_connection import http_request_response

import fedseg
from fedseg.deployment.protocol import SerializedMessage, SignedMessage
from fedseg.deployment.registry import FederationDirectory
from fedseg.flower.connection import decode_message, encode_message
from fedseg.flower.internals import ObjectPullError, ObjectPushError, PullAppMessagesRequest
from fedseg.flower.superlink import _build_upstream_tls, open_superlink
from fedseg.support.processes import find_free_port
from tests.deployment.sessions import create_site_session
from tests.helpers import wait_until

TASKS = dict.fromkeys("AB", SerializedMessage("task", {"model": b"weights"}))


class ScriptedNode:
    def __init__(self, stack, federation, name):
        key = load_ssh_private_key((federation.get_kit_directory(name) / "site.key").read_bytes(), None)
        fleet_api = http_request_response(
            federation.read_registry().address, False, federation.ca_certificate.read_bytes(), (key, key.public_key())
        )
        self.session = create_site_session(name, lambda _: SerializedMessage(self.reply_text), federation)
        _, self.receive, self.announce, _, _, self.pull, self.push, self.confirm = stack.enter_context(fleet_api)

    def receive_task(self):
        """Return the next request that is not a ping, and reply to the pings before it."""
        while True:
            message, tree = wait_until(self.receive, seconds=30)
            # The connection may withdraw a ping, or discard its reply, during the transfer. A SuperNode continues too.
            with suppress(ObjectPullError, ObjectPushError):
                objects = [item.object_id for item in iterate_object_tree(tree)]
                contents = pull_objects(objects, partial(self.pull, message.metadata.run_id))
                self.confirm(message.metadata.run_id, message.metadata.message_id)
                message.content = inflate_object_from_contents(tree.object_id, contents).content
                if decode_message(message.content).nonce:
                    return message
                self.announce_reply(message, "")()

    def announce_message(self, message):
        """Announce `message`, and return a function that uploads it."""
        message.metadata.__dict__["_message_id"] = message.object_id
        missing_ids, session = self.announce(message, get_object_tree(message), 0.0)
        objects = {name: item for name, item in get_all_nested_objects(message).items() if name in missing_ids}
        return lambda: [self.push(message.metadata.run_id, session, name, objects[name].deflate()) for name in objects]

    def announce_reply(self, task, text):
        self.reply_text = text
        reply = self.session.handle_request(decode_message(task.content))
        return self.announce_message(Message(encode_message(reply, {}), reply_to=task))


def test_connection_handles_unsolicited_messages_slow_uploads_and_lost_requests(tmp_path, monkeypatch):
    monkeypatch.setattr("fedseg.flower.connection._PING_SECONDS", 2)
    if not shutil.which("caddy"):
        pytest.skip("needs caddy")
    port, federation = find_free_port(), FederationDirectory(tmp_path / "federation")
    fedseg.federate(federation.path, f"127.0.0.1:{port}", ["A", "B"])
    # Flower's connection swallows exceptions, so the assertions come after it is closed.
    observations = []
    with open_superlink(federation, ("127.0.0.1", port), lambda _: None) as connection, ThreadPoolExecutor() as pool:

        def start_exchange(seconds):
            return pool.submit(lambda: {site: message.text for site, message in connection.exchange(TASKS, seconds)})

        with ExitStack() as first, ExitStack() as second:
            node_a, node_b = ScriptedNode(first, federation, "A"), ScriptedNode(second, federation, "B")
            replies = start_exchange(6)
            finish_upload = node_a.announce_reply(node_a.receive_task(), "late")
            task = node_b.receive_task()
            content = encode_message(SignedMessage(SerializedMessage("unsolicited"), "", ""), {})
            unsolicited = Message(content, SUPERLINK_NODE_ID, "query")
            unsolicited.metadata.__dict__["_src_node_id"] = task.metadata.dst_node_id
            node_b.announce_message(unsolicited)()
            node_b.announce_reply(task, "punctual")()
            observations += [replies.result(), connection.list_idle_sites()]
            finish_upload()
            observations.append(
                wait_until(lambda: len(connection.list_idle_sites()) == 2 and connection.list_idle_sites(), seconds=30)
            )

            replies = start_exchange(60)
            node_a.announce_reply(node_a.receive_task(), "fresh")()
            node_b.receive_task()
            second.close()
            node_b = ScriptedNode(second, federation, "B")
            node_b.announce_reply(node_b.receive_task(), "again")()
            observations.append(replies.result())

            replies = start_exchange(60)
            node_a.receive_task()  # the node loses the request without disconnecting
            node_b.announce_reply(node_b.receive_task(), "first")()
            node_a.announce_reply(node_a.receive_task(), "second")()
            observations.append(replies.result())
            # Neither the unsolicited message nor a reply to a ping stays in the SuperLink's memory.
            queued_messages = connection._grid._runtime_client.PullMessages(PullAppMessagesRequest()).messages_list
    assert not queued_messages
    assert "root_ca_pem_files" not in (federation.server_directory / "caddy.log").read_text()
    assert observations == [
        {"B": "punctual"},
        ["B"],
        ["A", "B"],
        {"A": "fresh", "B": "again"},
        {"A": "second", "B": "first"},
    ]


@pytest.mark.parametrize(
    ("modules", "expected_key"), [("tls", "root_ca_pem_files"), ("tls tls.ca_pool.source.file", "ca")]
)
def test_deprecated_caddy_option_is_used_only_without_its_replacement(modules, expected_key, tmp_path):
    (tmp_path / "caddy").write_text(f"#!/bin/sh\n[ $1 = list-modules ] && printf '%s\\n' {modules}\n")
    (tmp_path / "caddy").chmod(0o700)
    assert list(_build_upstream_tls(tmp_path / "authority.crt", {"PATH": str(tmp_path)})) == [expected_key]
