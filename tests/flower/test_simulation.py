"""Flower's simulation engine on Ray.

Each start of Ray takes about 15 CPU-seconds with its worker, so one resumed run covers all failure modes.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import httpx
import pytest

from fedseg.errors import FedsegError
from fedseg.federation.messages import ErrorReply, TrainReply, TrainRequest
from fedseg.flower import build_simulation_environment
from fedseg.flower.simulation import EngineJob, relay_worker_log
from fedseg.flower.simulation.supervisor import EngineTransport
from fedseg.runs.directory import RunDirectory
from tests.helpers import (
    MINIMAL,
    ROOT,
    build_command,
    build_marked_environment,
    build_set_options,
    find_marked_processes,
    has_same_weights,
    wait_until,
    wrap_in_loopback_namespace,
)

RAY_METHODS = (
    "NodeInfoGcsService/GetAllNodeInfo",
    "NodeManagerService/GetNodeStats",
    "CoreWorkerService/GetCoreWorkerStats",
    "ObjectManagerService/FreeObjects",
)
STRACE = ["strace", "--seccomp-bpf", "-f", "-qq", "-s", "0", "-e", "trace=connect,bind,sendto,sendmsg,sendmmsg"]
# The environment variable FAULTS maps a round to what client 13 does in it. "crash" hangs from the second attempt on.
FAULTY_ALGORITHM = """
import json, os, pathlib, signal, time
from fedseg.algorithms.scaffold import Scaffold

class Faulty(Scaffold):
    def finish(self, local):
        # Only client 13 takes three steps.
        fault = json.loads(os.environ["FAULTS"]).get(str(local.round)) if local.steps == 3 else None
        marker = pathlib.Path(os.environ["CRASH_MARKER"])
        if fault == "raise":
            raise ValueError("broken")
        if fault == "crash" and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if fault:
            time.sleep(600)
        return super().finish(local)
"""


def run_traced(arguments, environment, trace_path):
    """Run a command without a network route, and return its result and the IP addresses that it used."""
    traced = wrap_in_loopback_namespace([*STRACE, "-o", trace_path, *arguments])
    result = subprocess.run(traced, env=environment, stderr=subprocess.PIPE, text=True)
    return result, set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace_path.read_text()))


def assert_ports_require_token(processes):
    """Send a harmless request without the token to each port on which one of the test's `processes` listens."""
    listening = subprocess.check_output(["ss", "--listening", "--tcp", "--numeric", "--processes"], text=True)
    ports = [port for port, pid in re.findall(r":(\d+) .*pid=(\d+)", listening) if int(pid) in processes]
    assert len(ports) > 3
    for port in ports:
        status_codes = set()
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            for method in RAY_METHODS:
                with pytest.raises(grpc.RpcError) as rejection:
                    channel.unary_unary(f"/ray.rpc.{method}")(b"", timeout=20)
                status_codes.add(rejection.value.code())
        if grpc.StatusCode.UNAUTHENTICATED not in status_codes:
            assert httpx.post(f"http://127.0.0.1:{port}/get_runtime_envs_info", trust_env=False).status_code == 401


def test_run_stays_on_loopback_and_survives_client_worker_and_command_failures(train, cohort, tmp_path, monkeypatch):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    (tmp_path / "faulty.py").write_text(FAULTY_ALGORITHM)
    monkeypatch.setenv("CRASH_MARKER", str(tmp_path / "crashed"))
    settings = [f"algorithm.name={tmp_path / 'faulty.py'}:Faulty", "training.rounds=5", "evaluation.every=2"]
    settings += ["privacy.secure_aggregation=true", "privacy.least_group=2"]
    run = RunDirectory(tmp_path / "run")

    def build_run_command(*overrides):
        return build_command(
            "run", MINIMAL, "--data", cohort, "--out", run.path, *build_set_options(*settings, *overrides)
        )

    def build_environment(faults):
        return build_marked_environment(tmp_path) | {"FAULTS": json.dumps(faults)}

    def start_run(faults, *overrides):
        arguments = build_run_command("runtime.engine=flower", "runtime.workers=1", *overrides)
        return subprocess.Popen(arguments, env=build_environment(faults), stderr=subprocess.PIPE, text=True)

    # Two workers train two rounds. Without a quorum, a client's exception then fails the command.
    arguments = build_run_command("runtime.engine=flower", "runtime.workers=2")
    result, flower_addresses = run_traced(arguments, build_environment({3: "raise"}), tmp_path / "flower.trace")
    assert result.stderr.endswith("Error: Client 13 failed in round 3: ValueError: broken\n")
    assert result.returncode == 1
    assert "127.0.0.1" in flower_addresses

    # Under a quorum, a client whose worker dies and then hangs misses the round. SIGTERM interrupts round 5.
    with start_run({3: "crash", 5: "hang"}, "runtime.quorum=0.5", "runtime.timeout=5.0") as process:
        try:
            wait_until(lambda: len(run.read_rounds()) == 4 or process.poll() is not None, seconds=600)
        finally:
            process.terminate()
        errors = process.communicate(timeout=10)[1]
    assert re.search("Client 13 failed in round 3: its worker process died.* Restarting the workers", errors)
    assert "to resume" in errors
    assert (process.returncode, run.read_record().status) == (130, "interrupted")
    wait_until(lambda: not find_marked_processes(tmp_path), seconds=10)

    # SIGKILL leaves no process behind.
    with start_run({5: "hang"}) as process:
        try:
            wait_until(lambda: any("ClientAppActor" in title for title in find_marked_processes(tmp_path).values()))
            assert len(find_marked_processes(tmp_path)) > 4
            assert_ports_require_token(find_marked_processes(tmp_path))
        finally:
            process.kill()
    wait_until(lambda: not find_marked_processes(tmp_path), seconds=10)

    # The run finishes in process, and equals an uninterrupted one in which client 13 misses the same round.
    result, other_addresses = run_traced(build_run_command(), build_environment({}), tmp_path / "in-process.trace")
    assert result.returncode == 0, result.stderr
    assert flower_addresses | other_addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert [list(metrics.missed) for metrics in run.read_rounds()] == [[], [], ["13"], [], []]
    assert "5 s" in run.read_rounds()[2].missed["13"]
    monkeypatch.setenv("FAULTS", json.dumps({3: "raise"}))
    assert has_same_weights(run.model(), train("uninterrupted", *settings, "runtime.quorum=0.5").model())


def test_flwr_run_equals_the_in_process_engine(checkout, cohort, tmp_path, train):
    algorithm = f"algorithm.name={ROOT / 'experiments/clipped_avg.py'}:ClippedAvg"
    config = f"experiment='{MINIMAL}' data='{cohort}' out='{tmp_path / 'run'}' set='runtime.threads=1 {algorithm}'"
    # Flower's SuperLink outlives the command, unless both are in a separate PID namespace.
    launcher = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    arguments = wrap_in_loopback_namespace([*launcher, "flwr", "run", checkout, "--stream", "--run-config", config])
    with tempfile.TemporaryDirectory(prefix="fs", dir="/tmp") as home:
        environment = build_simulation_environment(Path(home))
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        result = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=600)
    assert "unseen cases by client" in result.stdout, result.stdout + result.stderr
    actual, expected = RunDirectory(tmp_path / "run"), train("plain", algorithm)
    assert actual.model().read_bytes() == expected.model().read_bytes()
    assert actual.cases.read_text() == expected.cases.read_text()


@pytest.fixture
def exchange_with_failures(monkeypatch):
    """Return a function that sends a request through an EngineTransport, whose engine first fails with `causes`."""

    def exchange_request(*causes):
        replies = iter([*(ErrorReply(cause=cause, reason="lost.") for cause in causes), TrainReply(loss=1, device="")])
        monkeypatch.setattr(EngineTransport, "_start_engine", lambda _: None)
        monkeypatch.setattr(EngineTransport, "_send_requests", lambda _, requests: [next(replies) for _ in requests])
        request = TrainRequest(client="A", group_index=0, round=1, client_index=0, state_round=None, step_count=1)
        (reply,) = EngineTransport(EngineJob.model_construct(run_directory=Path())).exchange([request])
        return reply

    return exchange_request


def test_request_is_retried_until_it_has_lost_two_workers(exchange_with_failures):
    assert exchange_with_failures("lost").loss == exchange_with_failures("interrupted", "lost").loss == 1
    assert exchange_with_failures("lost", "lost") == ErrorReply(reason="lost.")
    with pytest.raises(FedsegError, match="A worker failed in round 1"):
        exchange_with_failures("interrupted", "interrupted")


# What `ray.init` computes first, with Ray's default and then with the environment's value. No cluster starts.
PRINT_RUNTIME_ENVIRONMENTS = """
import json
from ray._private import ray_constants, worker

actual = worker._maybe_modify_runtime_env({}, False)
ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = True
print(json.dumps([worker._maybe_modify_runtime_env({}, False), actual]))
"""


def test_ray_does_not_upload_the_working_directory_under_uv_run(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV")
    # Ray detects uv by an ancestor process whose command line starts with `uv run`.
    (tmp_path / "uv").symlink_to("/bin/sh")
    (tmp_path / "run").write_text('"$@"\nexit\n')
    command = wrap_in_loopback_namespace([tmp_path / "uv", "run", sys.executable, "-c", PRINT_RUNTIME_ENVIRONMENTS])
    output = subprocess.check_output(command, cwd=tmp_path, env=build_simulation_environment(tmp_path))
    default, actual = json.loads(output)
    assert tmp_path.samefile(default["working_dir"])
    assert actual == {}


WORKER = """
import pathlib, sys
from fedseg.flower.simulation import forward_worker_log, log
forward_worker_log(pathlib.Path(sys.argv[1]))
log.info("Compiling.")
log.warning("Worker %s is 100%% wrong.", sys.argv[2])
"""


def test_distinct_worker_records_reach_the_command_with_their_level(tmp_path, caplog):
    with relay_worker_log(tmp_path):
        for name in "ab":
            subprocess.run([sys.executable, "-c", WORKER, tmp_path, name], check=True)
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("INFO", "Compiling."),
        ("WARNING", "Worker a is 100% wrong."),
        ("WARNING", "Worker b is 100% wrong."),
    ]
