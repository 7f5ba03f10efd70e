"""A real SuperLink behind Caddy and real SuperNodes, each in a separate network namespace."""

import re
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

import fedseg
from benchmarks.soak.network import Network, SkewedClock
from fedseg.config import load_experiment
from fedseg.deployment.protocol import SiteRequest, select_public_settings
from fedseg.deployment.registry import FederationDirectory
from fedseg.federation.client import Client
from fedseg.federation.keys import compute_key_fingerprint
from fedseg.federation.messages import ErrorReply, ShutdownMessage
from fedseg.runs.directory import RunDirectory, get_last_committed_round
from tests.helpers import (
    MINIMAL,
    ROOT,
    build_command,
    build_marked_environment,
    build_set_options,
    find_marked_processes,
    has_same_weights,
    wait_until,
)

ADDRESS = f"{Network.HUB_ADDRESS}:8443"
SITES = {"11": "110", "13": "13?", "14": "14?", "1": "01?"}
SKEW_SECONDS = {"11": 3, "13": -7200, "14": 0, "1": 7200}
UNAUTHORIZED_CLIENT = [sys.executable, ROOT / "tests/flower/unauthorized_client.py"]
SETTINGS = ("algorithm.name=scaffold", "training.rounds=3", "data.validation_share=0.0", "privacy.least_group=2")
# The `fedseg` command, but a site notices a network outage within 2 s instead of 15 s.
FAST_PROBE_MAIN = (
    "import fedseg.cli, fedseg.flower.supernode as node; node._PROBE_INTERVAL_SECONDS = 2; fedseg.cli.main()"
)


@pytest.fixture
def simulated(train, monkeypatch):
    """A simulation of the same experiment, in which client 11 misses the last round."""
    handle_request = Client.handle

    def fail_last_round(client, request, *arguments):
        if (request.client, request.kind, request.round) == ("11", "train", 3):
            return ErrorReply(reason="it has withdrawn.")
        return handle_request(client, request, *arguments)

    monkeypatch.setattr(Client, "handle", fail_last_round)
    return train("simulated", *SETTINGS, "privacy.secure_aggregation=true", "runtime.quorum=0.5")


def create_network(stack):
    try:
        return Network(stack, SITES)
    except OSError, subprocess.CalledProcessError:
        pytest.skip("needs network namespaces with bridges and veth pairs: unshare, nsenter and ip")


def build_forgery_command(federation, run, site):
    """Return a command that sends `site` a well-formed but unsigned shutdown request for `run`."""
    manifest = run.read_manifest()
    settings = select_public_settings(load_experiment(run.path / "config.toml").model_dump(mode="json"))
    request = SiteRequest(
        run=manifest.deployment,
        settings=settings,
        windows=manifest.task.windows,
        trains=False,
        checksum=None,
        request=ShutdownMessage(),
    )
    proxy_config = (federation.server_directory / "caddy.json").read_text()
    superlink_address = re.search(r'"dial": "(.+)"', proxy_config)[1]
    (site_key,) = (entry.public_key for entry in federation.read_registry().sites if entry.name == site)
    return [
        *UNAUTHORIZED_CLIENT,
        "local",
        superlink_address,
        federation.ca_certificate,
        site_key,
        request.model_dump_json(),
    ]


def test_deployment_equals_simulation_despite_clock_skew_forgery_restarts_an_outage_and_a_withdrawal(
    simulated, cohort, tmp_path
):
    if not (shutil.which("caddy") and shutil.which("cc")):
        pytest.skip("needs caddy and a C compiler")
    coordinator = tmp_path / "coordinator"
    federation = FederationDirectory(coordinator / "federation")
    run = RunDirectory(coordinator / "run")
    kits = {name: tmp_path / f"hospital-{name}" for name in SITES}
    for name, kit in fedseg.federate(federation.path, ADDRESS, ["11", "13", "14"], ["1"]).items():
        shutil.move(kit, kits[name])
        for case in cohort.glob(f"FeTS21_Test_{SITES[name]}"):
            shutil.copytree(case, kits[name] / "scans" / case.name)
    peers_path = tmp_path / "peers.txt"
    peers_path.write_text(
        "\n".join(compute_key_fingerprint(site.public_key) for site in federation.read_registry().sites)
    )
    environment = {
        name: value for name, value in build_marked_environment(tmp_path).items() if not name.lower().endswith("_proxy")
    }

    with ExitStack() as stack:
        network = create_network(stack)
        clocks = {name: SkewedClock(tmp_path / f"clock-{name}", skew) for name, skew in SKEW_SECONDS.items()}

        def start_process(machine, arguments, clock=None):
            variables = environment | (clock.environment if clock else {})
            process = subprocess.Popen(
                machine.wrap_command(arguments), env=variables, stderr=subprocess.PIPE, text=True
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def start_site(name):
            program = [sys.executable, "-c", FAST_PROBE_MAIN] if name == "14" else build_command()
            settings = build_set_options("runtime.threads=1", "runtime.device=cpu", "privacy.least_group=2")
            arguments = ["join", kits[name], "--data", kits[name] / "scans", "--peer", peers_path, *settings]
            return start_process(network.machines[name], program + arguments, clocks[name])

        def start_server():
            arguments = build_command(
                "serve", MINIMAL, "--federation", federation.path, "--out", run.path, *build_set_options(*SETTINGS)
            )
            return start_process(network.hub, arguments)

        server = start_server()
        sites = {name: start_site(name) for name in SITES}
        wait_until(run.read_rounds)
        sites["13"].kill()
        network.disconnect_machine("14")
        status = fedseg.status(federation.path)
        assert [row[2].text for row in status.rows if row[0].text != "13"] == ["yes"] * 3
        assert "running, 1 of 3 rounds done" in status.note
        for client in (
            start_process(network.machines["1"], [*UNAUTHORIZED_CLIENT, "remote", ADDRESS, federation.ca_certificate]),
            start_process(network.hub, build_forgery_command(federation, run, "1")),
        ):
            errors = client.communicate(timeout=120)[1]
            assert client.returncode == 0, errors
        log_of_1 = kits["1"] / "runs" / "log.txt"
        wait_until(lambda: "No messages received" in log_of_1.read_text() or sites["1"].poll() is not None)
        assert sites["1"].poll() is None
        assert "Ignored a request without a valid signature" in log_of_1.read_text()

        sites["13"] = start_site("13")
        log_of_14 = kits["14"] / "runs" / "log.txt"
        wait_until(lambda: "Retrying" in log_of_14.read_text().partition("Round 1")[2])
        assert len(run.read_rounds()) == 1
        network.reconnect_machine("14")
        wait_until(lambda: get_last_committed_round(run.checkpoint_root) == 2)
        server.kill()
        sites.pop("11").kill()
        assert "Site 13 disconnected" in server.communicate()[1]
        wait_until(lambda: not any("caddy" in line for line in find_marked_processes(tmp_path).values()), seconds=20)

        fedseg.federate(federation.path, ADDRESS, ["13", "14"], ["1"])
        server = start_server()
        assert "Resuming after round 2" in server.communicate(timeout=300)[1]
        assert [process.wait(60) for process in (server, *sites.values())] == [0] * 4
    wait_until(lambda: not find_marked_processes(tmp_path), seconds=10)

    assert has_same_weights(run.model(), simulated.model())
    assert (
        kits["1"] / "runs" / run.read_manifest().deployment / "model.safetensors"
    ).read_bytes() == run.model().read_bytes()
    assert run.read_settings()["privacy"]["secure_aggregation"]
    assert "1,unseen,2" in run.means_path.read_text()
    assert "_ml" not in run.means_path.read_text()
    assert "10 cases at 4 sites" in run.report.read_text()
    assert "Site 11 has withdrawn, from round 3 on" in run.report.read_text()
    stored = b"".join(path.read_bytes() for path in coordinator.rglob("*") if path.is_file())
    assert b"FeTS21_Test" not in stored
    assert b"hospital-" not in stored
