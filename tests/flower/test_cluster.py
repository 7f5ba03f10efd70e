"""A simulation on a Ray cluster of two nodes, and the allocation of workers and GPUs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedseg.config import load_experiment
from fedseg.errors import FedsegError
from fedseg.flower import build_simulation_environment
from fedseg.flower.simulation import EngineJob, engine, worker
from fedseg.runs import resources
from fedseg.runs.directory import RunDirectory
from fedseg.tasks.brats.task import GLIOMA
from tests.helpers import MINIMAL, build_command, build_set_options, wrap_in_loopback_namespace

# The head node offers no cores, so all work goes to the other node, which has separate shared memory and
# sees an empty, read-only directory instead of the run's checkpoints. A placement group occupies one of its two cores.
CLUSTER = """
set -e
ray start --head --node-ip-address 127.0.0.1 --port 6379 --num-cpus 0 --object-store-memory 90000000 \
    --include-dashboard false --disable-usage-stats
unshare --mount sh -ec '
    mount -t tmpfs none /dev/shm
    ray start --address 127.0.0.1:6379 --node-ip-address 127.0.0.2 --num-cpus 2 --object-store-memory 90000000
    (
        until [ -e "$RUN/run.json" ]; do sleep 0.05; done
        mkdir -p "$RUN/checkpoints" && mount -t tmpfs -o ro none "$RUN/checkpoints" && echo "No shared disk"
    ) &'
python -c 'import ray; ray.init("127.0.0.1:6379"); ray.util.placement_group([{"CPU": 1}], lifetime="detached").wait(99)'
exec "$@"
"""
MASKED = "privacy.secure_aggregation=true"  # so that clients use all of the store's methods


def test_cluster_without_a_shared_disk_equals_the_in_process_engine(train, cohort, tmp_path):
    settings = build_set_options("runtime.ray_address=127.0.0.1:6379", MASKED)
    with tempfile.TemporaryDirectory(prefix="fs", dir="/tmp") as home:
        environment = build_simulation_environment(Path(home))
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment["RUN"] = str(tmp_path / "cluster")
        del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        # In a separate PID namespace, the cluster exits with the command.
        launcher = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", CLUSTER, "--"]
        run = build_command("run", MINIMAL, "--data", cohort, "--out", tmp_path / "cluster", *settings)
        result = subprocess.run(
            wrap_in_loopback_namespace(launcher + run), env=environment, capture_output=True, text=True, timeout=600
        )
    assert "The Ray cluster has 2 node(s) and can run 1 worker(s)" in result.stderr, result.stdout + result.stderr
    assert "No shared disk" in result.stdout
    actual, expected = RunDirectory(tmp_path / "cluster"), train("plain", MASKED)
    assert actual.model().read_bytes() == expected.model().read_bytes()
    assert actual.cases.read_text() == expected.cases.read_text()


def test_invalid_ray_address_is_rejected(train):
    with pytest.raises(FedsegError, match=r"Cannot attach.*HOST:PORT"):
        train("run", "runtime.ray_address=nonsense")


@pytest.mark.parametrize(
    ("overrides", "free_gib", "expected"),
    [
        ({}, 80, 6),
        ({}, 24, 3),
        ({}, 0, 3),
        ({"runtime.precision": "float32"}, 40, 3),
        ({"runtime.workers": 2}, 80, 2),
        ({"runtime.workers": 9}, 80, 6),
        ({"runtime.workers": 9}, 24, 3),
        ({"network.name": "segresnet"}, 80, 3),
    ],
)
def test_gpu_has_a_second_worker_only_if_both_fit(monkeypatch, overrides, free_gib, expected):
    monkeypatch.setattr(resources, "count_usable_gpus", lambda _: 3)
    monkeypatch.setattr(resources, "count_usable_cores", lambda: 24)
    monkeypatch.setattr(resources, "read_free_gpu_bytes", lambda _: free_gib * resources.GIB)
    assert resources.resolve_runtime(load_experiment("fets-federated", overrides), GLIOMA, 11).workers == expected


def create_job(store=Path(), **fields):
    defaults = {"node_count": 11, "timeout": 60, "workers": None, "threads": 4, "device": "auto", "ray_address": None}
    return EngineJob(run_directory=Path(), store_directory=store, **defaults | fields)


@pytest.fixture
def attach_cluster(monkeypatch):
    """Attach to a mock cluster of two nodes with 8 cores each, and return the worker count."""

    def attach_cluster(available_cores, **fields):
        connection = SimpleNamespace(close=lambda: None)
        monkeypatch.setattr(engine.socket, "create_connection", lambda *_: connection)
        monkeypatch.setattr(engine.ray, "init", lambda **_: None)
        monkeypatch.setattr(engine.ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 8}}] * 2)
        available = {index: {"CPU": cores} for index, cores in enumerate(available_cores)}
        monkeypatch.setattr(engine, "available_resources_per_node", lambda: available)
        monkeypatch.setattr(engine, "_RESOURCE_TIMEOUT_SECONDS", 0)
        job = create_job(ray_address="127.0.0.1:6379", **fields)
        engine.connect_ray(job)
        return job.workers

    return attach_cluster


@pytest.mark.parametrize(
    ("available_cores", "fields", "expected"),
    [
        ([8, 8], {}, 4),
        ([7, 7], {}, 2),
        ([8, 8], {"workers": 1}, 1),
        ([7, 8], {"workers": 9}, 3),
        ([8, 8], {"node_count": 2}, 2),
    ],
)
def test_worker_count_respects_available_cores_and_runtime_workers(attach_cluster, available_cores, fields, expected):
    assert attach_cluster(available_cores, **fields) == expected


def test_busy_cluster_is_reported(attach_cluster):
    with pytest.raises(FedsegError, match=r"busy: no node has 4 core\(s\) available"):
        attach_cluster([3, 3])


@pytest.mark.parametrize(("assigned_by_ray", "expected"), [([], ["2", "5", "2"]), ([5], ["2,5"] * 3)])
def test_workers_without_a_gpu_from_ray_take_distinct_gpus(assigned_by_ray, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(worker.ray, "get_gpu_ids", lambda: assigned_by_ray)
    actual = []
    for _ in range(3):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
        worker.select_worker_gpu(create_job(tmp_path, gpu_ids=["2", "5"]))
        actual.append(os.environ["CUDA_VISIBLE_DEVICES"])
    assert actual == expected
