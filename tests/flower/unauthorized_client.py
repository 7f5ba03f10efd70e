"""Requests from a client without a site's key. It is a script, because it runs in the test's network namespace."""

import http.client
import ssl
import sys
from pathlib import Path

import httpx
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_public_key
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.proto.control_pb2 import ListNodesRequest, ListRunsRequest, RegisterNodeRequest
from flwr.proto.fleet_pb2 import ActivateNodeRequest, RegisterNodeFleetRequest
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.fleet_http_connection import http_request_response
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor


def assert_requests_are_rejected(address, ca_certificate):
    key = ec.generate_private_key(ec.SECP384R1())
    public_key = public_key_to_bytes(key.public_key())
    interceptor = NodeAuthHttpInterceptor(key, key.public_key())
    with FleetHttpClient.from_server_address(address, False, ca_certificate.read_bytes(), [interceptor]) as fleet:
        with pytest.raises(httpx.HTTPStatusError) as rejection:
            fleet.ActivateNode(ActivateNodeRequest(public_key=public_key, heartbeat_interval=30))
        assert "activate" in rejection.value.response.text.lower()
        with pytest.raises(httpx.HTTPStatusError) as rejection:
            fleet.RegisterNode(RegisterNodeFleetRequest(public_key=public_key))
        assert "authentication is enabled" in rejection.value.response.text
    with (
        ControlHttpClient.from_server_address(address, False, ca_certificate.read_bytes(), []) as control,
        pytest.raises(httpx.HTTPStatusError, match="403"),
    ):
        control.ListNodes(ListNodesRequest())
    for path in (
        "/v1/control/start-run",
        "/v1/fleet/../control/start-run",
        "/v1/fleet/..%2fcontrol/start-run",
        "/docs",
    ):
        # This client sends a path without normalizing it.
        raw = http.client.HTTPSConnection(address, context=ssl.create_default_context(cafile=ca_certificate))
        raw.request("POST", path)
        assert raw.getresponse().status == 403
        raw.close()


def send_forged_requests(address, ca_certificate, site_key, request_text):
    """Register a node at the SuperLink's loopback `address`, and send the site a final model twice.

    The second message has a TTL of a minute, so it has expired for a site whose clock is further ahead.
    """
    key = ec.generate_private_key(ec.SECP384R1())
    with ControlHttpClient.from_server_address(address, False, ca_certificate.read_bytes(), []) as control:
        control.RegisterNode(RegisterNodeRequest(public_key=public_key_to_bytes(key.public_key())))
        (run_id,) = control.ListRuns(ListRunsRequest()).run_dict
        node_ids = {node.public_key: node.node_id for node in control.ListNodes(ListNodesRequest()).nodes_info}
    site_node_id = node_ids[public_key_to_bytes(load_ssh_public_key(site_key.encode()))]
    files = ArrayRecord({"finished-model": Array("uint8", (9,), "safetensors", b"arbitrary")})
    content = RecordDict({"text": ConfigRecord({"json": request_text}), "files": files})
    with http_request_response(address, False, ca_certificate.read_bytes(), (key, key.public_key())) as connection:
        node_id, _, announce, _, _, _, push, _ = connection
        TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run_id, node_id, 0
        for ttl in (86_400, 60):
            message = Message(content, site_node_id, "query", ttl=ttl)
            message.metadata.__dict__["_message_id"] = message.object_id
            object_ids, session = announce(message, get_object_tree(message), 0.0)
            objects = get_all_nested_objects(message)
            for object_id in object_ids:
                push(run_id, session, object_id, objects[object_id].deflate())


if __name__ == "__main__":
    function = {"remote": assert_requests_are_rejected, "local": send_forged_requests}[sys.argv[1]]
    function(sys.argv[2], Path(sys.argv[3]), *sys.argv[4:])
