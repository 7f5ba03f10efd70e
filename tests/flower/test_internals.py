"""Assumptions about Flower's private API. On a failure, read the new Flower and update flower/internals.py."""

import ast
import inspect
import re
from importlib import import_module

import httpx
import pytest
from flwr.supercore.error import ApiErrorCode, FlowerError

from fedseg.flower import internals
from tests.helpers import ROOT

PUBLIC = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"}
PUBLIC |= {"flwr.common", "flwr.server"}  # for strategies that are written in the older API
SIGNATURES = {
    "build_fab_from_files": ["files"],
    "run_from_proto": ["run_proto"],
    "pull_task_input": ["client"],
    "push_message": ["client", "message", "context"],
    "push_task_output": ["client", "context", "sub_status", "details"],
    "HeartbeatSender": ["heartbeat_fn"],
    "RuntimeTokenHttpInterceptor": ["token"],
    "SuperExecAuthHttpInterceptor": ["master_secret", "protected_methods"],
}


def list_flower_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("flwr"):
            yield from ((node.module, alias.name) for alias in node.names)


def test_only_internals_imports_the_private_api():
    files = [path for package in ("fedseg", "server", "clients") for path in (ROOT / package).rglob("*.py")]
    importers = {
        path.name
        for path in files
        for module, name in list_flower_imports(path)
        if module not in PUBLIC or name not in import_module(module).__all__
    }
    assert importers == {"internals.py"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_unchanged(name):
    assert list(inspect.signature(getattr(internals, name)).parameters) == SIGNATURES[name]


def test_patched_attributes_are_still_read():
    assert "self._retry_invoker =" in inspect.getsource(internals.HttpGrid)
    assert "self._runtime_client.ConfirmMessageReceived(" in inspect.getsource(internals.HttpGrid)
    message_source = inspect.getsource(internals.Message)
    assert all(f"TaskIdentity.{name}" in message_source for name in ("run_id", "node_id", "task_id"))


def test_supernode_reads_the_clock_and_sleeps_through_the_patched_names():
    from flwr.supernode import node_auth_http_interceptor, start_client_internal

    assert "timestamp = now().isoformat()" in inspect.getsource(node_auth_http_interceptor)
    uses = set(re.findall(r"\btime\.\w+\(.*\)", inspect.getsource(start_client_internal)))
    assert uses == {"time.sleep(0.5)", f"time.sleep({internals._SUPERNODE_IDLE_SECONDS})"}


def test_expired_task_token_is_a_transfer_error():
    response = httpx.Response(401, json=FlowerError(ApiErrorCode.RUNTIME_AUTHENTICATION_FAILED, "").to_json("expired"))
    with internals.RuntimeApi("127.0.0.1:1", b"")._create_client(
        internals.RuntimeTokenHttpInterceptor("token")
    ) as client:
        client._client = httpx.Client(transport=httpx.MockTransport(lambda _: response))
        with pytest.raises(internals.TRANSFER_ERRORS, match="expired"):
            client.SendTaskHeartbeat(internals.SendTaskHeartbeatRequest())


def test_engine_dispatches_messages_in_node_order():
    from flwr.server.superlink.fleet.vce.vce_api import add_messages_to_queue

    assert "for node_id in nodes_mapping.keys():" in inspect.getsource(add_messages_to_queue)


def test_patched_functions_are_still_called():
    from flwr.server.superlink.fleet.vce import vce_api
    from flwr.simulation.ray_transport.ray_actor import BasicActorPool

    assert "target=add_messages_to_queue" in inspect.getsource(vce_api.run_api)
    assert set(re.findall(r"f_stop\.(\w+)", inspect.getsource(vce_api.add_messages_to_queue))) == {"is_set", "wait"}
    assert "= pool_size_from_resources(" in inspect.getsource(BasicActorPool)


def test_actor_pool_reuses_its_most_recent_actor():
    from flwr.simulation.ray_transport.ray_actor import BasicActorPool

    assert "self.pool.pop()" in inspect.getsource(BasicActorPool.submit)
    assert "self.pool.append(actor)" in inspect.getsource(BasicActorPool.add_actor_back_to_pool)


def test_run_simulation_still_exists():
    from flwr.simulation import run_simulation

    assert {"server_app", "client_app", "num_supernodes", "backend_config"} <= set(
        inspect.signature(run_simulation).parameters
    )
