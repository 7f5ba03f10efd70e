"""The in-memory, file and shared-memory tensor stores."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from fedseg.config import load_experiment
from fedseg.federation.shared_memory_store import SharedMemoryTensorStore, get_available_bytes, open_shared_memory_store
from fedseg.federation.store import FileTensorStore, MemoryTensorStore, isolate_from_plugins, stage_copy
from fedseg.flower.simulation import EngineJob
from fedseg.flower.simulation.worker import load_client
from fedseg.runs import resources
from fedseg.runs.lifecycle import load_run_context
from fedseg.support.devices import to_channels_last
from fedseg.tasks.brats.task import GLIOMA
from fedseg.tensors import copy_into, load_tensors
from tests.federation.test_modes import SMALL_NETWORK
from tests.helpers import TINY, has_same_weights


def sample_tensors(seed):
    values = torch.randn(2, 3, 2, 2, 2, generator=torch.Generator().manual_seed(seed))
    return {
        "weight": to_channels_last(values),
        "half": values.bfloat16(),
        "count": torch.tensor(seed),
        "none": values[:0],
    }


@pytest.fixture(params=[MemoryTensorStore, FileTensorStore, SharedMemoryTensorStore])
def store(request, tmp_path):
    return request.param(torch.device("cpu") if request.param is MemoryTensorStore else tmp_path)


def test_stored_entry_is_independent_of_the_callers_tensors(store, tmp_path):
    for seed in range(4):
        tensors = sample_tensors(seed)
        store.put(str(seed), tensors)
        tensors["weight"].zero_()
        store.get(str(seed))["count"] += 1
        store.prune_entries([str(seed)])
        assert store.list_entries() == [str(seed)]
        torch.testing.assert_close(store.get(str(seed)), sample_tensors(seed), rtol=0, atol=0)
    store.export_entry("3", tmp_path / "exported")
    torch.testing.assert_close(load_tensors(tmp_path / "exported"), sample_tensors(3), rtol=0, atol=0)


def test_allocated_buffers_are_stored_without_a_copy(store):
    buffers = store.allocate_buffers("entry", sample_tensors(0))
    copy_into(buffers, sample_tensors(1))
    store.put("entry", buffers)
    torch.testing.assert_close(store.get_view("entry"), sample_tensors(1), rtol=0, atol=0)
    assert (store.get_view("entry")["weight"].data_ptr() == buffers["weight"].data_ptr()) == (
        type(store) is not FileTensorStore
    )


MODIFICATIONS = {
    "in place": lambda staged: staged | {"a": staged["a"].add_(1)},
    "swapped": lambda staged: {"a": staged["b"], "b": staged["a"]},
    "transposed": lambda staged: staged | {"a": staged["a"].T},
    "shifted": lambda staged: {"a": torch.ones(2, 2), "b": staged["a"]},
    "grown": lambda staged: staged | {"c": staged["a"]},
}


@pytest.mark.parametrize("modify", MODIFICATIONS.values(), ids=MODIFICATIONS)
def test_modifying_a_staged_copy_leaves_the_source_entry_intact(store, modify):
    def create_original():
        return {"a": torch.arange(4.0).view(2, 2), "b": -torch.arange(4.0).view(2, 2)}

    store.put("old", create_original())
    store.put("new", modify(stage_copy(store, "old", "new")))
    torch.testing.assert_close(store.get("new"), modify(create_original()), rtol=0, atol=0)
    torch.testing.assert_close(store.get("old"), create_original(), rtol=0, atol=0)


def test_shared_memory_files_are_reused_and_do_not_accumulate(tmp_path):
    store = SharedMemoryTensorStore(tmp_path)
    store.put("first", sample_tensors(0))
    inode = store.get_path("first").stat().st_ino
    store.delete_entry("first")
    store.put("second", sample_tensors(1))
    assert store.get_path("second").stat().st_ino == inode
    for size in range(1, 6):
        store.put(str(size), {"growing": torch.zeros(size)})
        store.allocate_buffers(f"abandoned-{size}", {"other": torch.zeros(size)})
        store.prune_entries([str(size)])
    assert len([path for path in tmp_path.iterdir() if path.stat().st_size]) == 2
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) <= 4


def test_server_reuses_files_that_a_flower_worker_wrote(finished_run, tmp_path):
    server = SharedMemoryTensorStore(tmp_path)
    client, _ = load_client(EngineJob.from_context(load_run_context(finished_run), server).model_dump_json())
    worker = client._store
    worker.put("update-0", sample_tensors(0))
    inode = server.get_path("update-0").stat().st_ino
    server.delete_entry("update-0")
    worker.put("update-1", sample_tensors(1))
    assert server.get_path("update-1").stat().st_ino == inode


def test_abandoned_store_is_deleted_but_a_live_one_is_not(tmp_path):
    killed = tmp_path / "fedseg-killed"
    killed.mkdir()
    (killed / ".lock").touch()
    with open_shared_memory_store(tmp_path) as live:
        for directory in (killed, live.directory):
            os.utime(directory / ".lock", (0, 0))
        with open_shared_memory_store(tmp_path) as new:
            assert set(tmp_path.iterdir()) == {live.directory, new.directory}
    assert not list(tmp_path.iterdir())


def test_available_bytes_exclude_shared_memory_reserved_by_other_runs(tmp_path):
    with open_shared_memory_store(tmp_path, 300) as store:
        with open_shared_memory_store(tmp_path, 800):
            assert get_available_bytes(store, max_total_bytes=1000) == 200
        assert get_available_bytes(store, max_total_bytes=1000) == 1000
        assert get_available_bytes(store, max_total_bytes=1e30) < shutil.disk_usage(tmp_path).total


def test_empty_entry_leaves_no_stale_mapping(tmp_path):
    store = SharedMemoryTensorStore(tmp_path)
    for _ in range(2):
        store.put("empty", {})
    store.put("full", {"weight": torch.ones(3)})
    assert store.get_view("full")["weight"].tolist() == [1, 1, 1]


def test_plugin_network_receives_an_independent_copy(tmp_path):
    shared = SharedMemoryTensorStore(tmp_path)
    experiment = load_experiment(TINY, ["algorithm.name=moon"])
    experiment = experiment.model_copy(
        update={"network": experiment.network.model_copy(update={"name": "own.py:build"})}
    )
    shared.put("old", {"weight": torch.ones(9999)})
    modified, retained = (isolate_from_plugins(experiment, shared).get_view("old")["weight"] for _ in range(2))
    modified.zero_()
    assert shared.get_view("old")["weight"].all()
    shared.delete_entry("old")
    shared.put("new", {"weight": torch.zeros(9999)})
    assert retained.all()


def use_shared_memory_store(monkeypatch, directory):
    directory.mkdir()
    monkeypatch.setattr("fedseg.runs.resources.MemoryTensorStore", lambda _: SharedMemoryTensorStore(directory))


@pytest.mark.parametrize("name", ["scaffold", "ditto", "moon", "fedyogi", "simagg", "fedbn"])
def test_zero_copy_store_gives_the_same_weights_as_copies(name, train, monkeypatch, tmp_path):
    settings = (f"algorithm.name={name}", "training.steps=1", "training.rounds=3", *SMALL_NETWORK)
    use_shared_memory_store(monkeypatch, tmp_path / "shared")
    direct = train("direct", *settings)
    monkeypatch.setattr(SharedMemoryTensorStore, "get_view", SharedMemoryTensorStore.get)
    monkeypatch.setattr(SharedMemoryTensorStore, "allocate_buffers", FileTensorStore.allocate_buffers)
    assert has_same_weights(train("copied", *settings).model(), direct.model())


MUTATING_PLUGIN = """
from fedseg.algorithms import Algorithm

class Mutating(Algorithm):
    def outgoing(self, delta, local):
        for tensor in local.start.values():
            tensor.zero_()
        local.memory["raw"] = {name: tensor.mul_(2) for name, tensor in delta.items()}
        return {name: tensor // 2 if tensor.ndim == 0 else tensor / 2 for name, tensor in delta.items()}

    def weights(self, updates):
        for tensor in updates[0].read()["delta"].values():
            tensor.zero_()
        return super().weights(updates)
"""


def test_plugin_may_modify_or_retain_its_arguments(train, finished_run, monkeypatch, tmp_path):
    (tmp_path / "mutating.py").write_text(MUTATING_PLUGIN)
    use_shared_memory_store(monkeypatch, tmp_path / "shared")
    run = train("run", f"algorithm.name={tmp_path / 'mutating.py'}:Mutating")
    assert has_same_weights(run.model(), finished_run.model())


def test_only_entries_beyond_the_capacity_spill(tmp_path):
    def create_tensors(value):
        return {"weight": torch.full((2500,), float(value))}

    for name in ("memory", "disk"):
        (tmp_path / name).mkdir()
    server = SharedMemoryTensorStore(tmp_path / "memory")
    server.limit_capacity(total_bytes=45_000, client_state_bytes=35_000, spill_directory=tmp_path / "disk")
    worker = SharedMemoryTensorStore(tmp_path / "memory")
    for client in range(5):
        worker.put(f"client-{client}-0", create_tensors(client))
    assert sorted(FileTensorStore(tmp_path / "disk").list_entries()) == ["client-3-0", "client-4-0"]

    for client in range(5):
        staged = stage_copy(worker, f"client-{client}-0", f"client-{client}-1")
        staged["weight"] += 10
        worker.put(f"client-{client}-1", staged)
        worker.put(f"update-{client}", {"delta": torch.ones(2500)})
        assert server.get_path(f"update-{client}").parent == server.directory
        server.delete_entry(f"update-{client}")
        server.delete_entry(f"client-{client}-0")
    assert sorted(server.list_entries()) == [f"client-{client}-1" for client in range(5)]
    assert len(list((tmp_path / "disk").iterdir())) == 2
    assert sum(path.lstat().st_size for path in server.directory.iterdir()) <= 45_000
    for client in range(5):
        server.export_entry(f"client-{client}-1", tmp_path / "exported")
        for tensors in (server.get_view(f"client-{client}-1"), load_tensors(tmp_path / "exported")):
            torch.testing.assert_close(tensors, create_tensors(client + 10), rtol=0, atol=0)


def test_fets_federated_fits_a_24_gib_workstation():
    experiment = load_experiment("fets-federated", {"runtime.engine": "flower", "runtime.workers": 2})
    size = resources.estimate_state_size(experiment, GLIOMA, training_client_count=11)
    assert size.client_states == pytest.approx(4.1e9, rel=0.02)
    assert size.live < resources._STATE_MEMORY_FRACTION * 23 * 2**30
