"""GridSiteConnection on a fake Grid that replies immediately. test_superlink.py uses a real SuperLink."""

import time
from contextlib import closing

import pytest
from flwr.app import Error, Message

from fedseg.deployment.protocol import SerializedMessage
from fedseg.flower.connection import GridSiteConnection, SiteNode, decode_message, encode_message
from fedseg.flower.internals import as_server
from tests.deployment.sessions import create_coordinator_session, create_site_session
from tests.helpers import wait_until

TASK = SerializedMessage("task")
NODE_IDS = {"A": 2, "B": 3}


class EchoGrid:
    """Its sites reply with the request. `tamper` maps the reply to a TASK to the list of messages that arrive."""

    def __init__(self):
        self.sessions = {node_id: create_site_session(site) for site, node_id in NODE_IDS.items()}
        self.tamper = lambda request, reply: [reply]
        self.replies = []
        self.requests = []
        self.discarded = []

    def get_node_ids(self):
        return NODE_IDS.values()

    def push_messages(self, messages):
        (request,) = messages
        request.metadata.__dict__["_message_id"] = str(len(self.requests))
        self.requests.append(request)
        signed_reply = self.sessions[request.metadata.dst_node_id].handle_request(decode_message(request.content))
        reply = Message(encode_message(signed_reply, {}), reply_to=request)
        self.replies += self.tamper(request, reply) if signed_reply.body == TASK else [reply]
        return [request.metadata.message_id]

    def pull_messages(self, message_ids):
        return [reply for reply in self.replies if reply.metadata.reply_to_message_id in message_ids]

    def list_request_texts(self):
        return [decode_message(request.content).body.text or "ping" for request in self.requests]


@pytest.fixture
def grid(monkeypatch):
    monkeypatch.setattr(
        "fedseg.flower.connection.discard_message", lambda grid, message_id: grid.discarded.append(message_id)
    )
    monkeypatch.setattr("fedseg.flower.connection.discard_replies", lambda *_: None)
    monkeypatch.setattr("fedseg.flower.internals._MIN_POLL_SECONDS", 0.01)
    return EchoGrid()


@pytest.fixture
def connection(grid):
    nodes = {site: SiteNode(node_id, create_coordinator_session(site)) for site, node_id in NODE_IDS.items()}
    with as_server(), closing(GridSiteConnection(grid, nodes, [], lambda _: None)) as connection:
        yield connection


def test_lost_request_is_discarded_and_resent(grid, connection, monkeypatch):
    monkeypatch.setattr("fedseg.flower.connection._PING_SECONDS", 0.05)
    grid.tamper = lambda request, reply: [] if request is grid.requests[1] else [reply]
    assert dict(connection.exchange({"A": TASK}, 30)) == {"A": TASK}
    assert grid.list_request_texts() == ["ping", "task", "ping", "task"]
    assert "1" in grid.discarded
    assert min(request.metadata.ttl for request in grid.requests) > 365 * 86_400


def test_only_a_site_restart_costs_an_extra_message(grid, connection):
    for index in range(3):
        if index == 2:
            grid.sessions[NODE_IDS["A"]] = create_site_session("A")
        assert dict(connection.exchange({"A": TASK}, 30)) == {"A": TASK}
    assert grid.list_request_texts() == ["ping", "task", "task", "task", "task"]


def test_forged_replies_are_ignored_and_do_not_repeat_the_task(grid, connection, caplog):
    def add_forgeries(request, reply):
        forged = encode_message(decode_message(reply.content)._replace(body=SerializedMessage("forged")), {})
        forgeries = [Message(content, reply_to=request) for content in (forged, grid.replies[0].content, Error(0))]
        return [*forgeries, reply, *forgeries]

    grid.tamper = add_forgeries
    assert dict(connection.exchange({"A": TASK}, 30)) == {"A": TASK}
    assert grid.list_request_texts() == ["ping", "task"]
    assert caplog.text.count("Ignored a reply without a valid signature of site A") == 6


def test_reply_that_arrives_while_the_caller_is_busy_does_not_time_out(grid, connection, monkeypatch):
    assert len(list(connection.exchange(dict.fromkeys("AB", TASK), 30))) == 2

    delayed_replies = []

    def delay_site_b(request, reply):
        if request.metadata.dst_node_id != NODE_IDS["B"]:
            return [reply]
        delayed_replies.append(reply)
        return []

    grid.tamper = delay_site_b
    replies = connection.exchange(dict.fromkeys("AB", TASK), 30)
    assert next(replies)[0] == "A"
    grid.replies += delayed_replies
    wait_until(lambda: "B" in connection.list_idle_sites(), seconds=30)
    later = time.monotonic() + 60
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert [site for site, _ in replies] == ["B"]
