"""The GPU cache's logic, with the CPU standing in for the GPU. tests/gpu covers the transfers."""

import pytest
import torch
from filelock import FileLock

from fedseg.federation import store as store_module
from fedseg.federation.client import Client
from fedseg.federation.shared_memory_store import SharedMemoryTensorStore
from fedseg.federation.store import GpuCachingTensorStore, stage_copy
from fedseg.runs.resources import open_file_store
from fedseg.tensors import clone_tensors
from tests.helpers import has_same_weights

CPU = torch.device("cpu")


@pytest.fixture
def uploads(monkeypatch):
    uploaded = []
    monkeypatch.setattr(store_module, "_download_tensors", clone_tensors)
    monkeypatch.setattr(
        store_module, "_upload_tensors", lambda tensors, _: uploaded.append(tensors) or clone_tensors(tensors)
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (900, 1000))
    return uploaded


def create_worker_store(directory):
    return GpuCachingTensorStore(SharedMemoryTensorStore(directory), CPU)


def test_client_state_is_written_through_and_never_uploaded_again(uploads, tmp_path):
    store = create_worker_store(tmp_path)
    momentum = torch.ones(3)
    store.put("client-0-1", {"momentum": momentum})
    momentum.zero_()
    stage_copy(store, "client-0-1", "client-0-2", CPU)["momentum"].mul_(7)
    assert store.get_view("client-0-1")["momentum"].tolist() == [1, 1, 1]
    assert SharedMemoryTensorStore(tmp_path).get_view("client-0-1")["momentum"].tolist() == [1, 1, 1]
    assert uploads == []


def test_global_model_is_uploaded_once_per_round(uploads, tmp_path):
    store = create_worker_store(tmp_path)
    for round_number in (1, 2):
        SharedMemoryTensorStore(tmp_path).put(
            f"model-0-{round_number}", {"weight": torch.tensor([float(round_number)])}
        )
        assert [store.get_view(f"model-0-{round_number}", CPU)["weight"].item() for _ in range(3)] == [round_number] * 3
    assert len(uploads) == 2


def test_entry_that_another_worker_rewrote_is_not_served_from_the_cache(uploads, tmp_path):
    first, second = create_worker_store(tmp_path), create_worker_store(tmp_path)
    first.put("client-0-1", {"momentum": torch.tensor([torch.nan])})
    second.put("client-0-1", {"momentum": torch.tensor([2.0])})
    assert first.get_view("client-0-1")["momentum"].item() == 2


def test_entry_that_does_not_fit_stays_on_the_host(uploads, tmp_path):
    store = create_worker_store(tmp_path)
    store.put("client-0-1", {"momentum": torch.ones(200)})
    assert [store.get_view("client-0-1")["momentum"].sum() for _ in range(2)] == [200, 200]
    assert len(uploads) == 2


@pytest.mark.parametrize("override", ["algorithm.name=scaffold", "privacy.secure_aggregation=true"])
def test_run_through_the_cache_and_the_gpu_lock_has_the_same_weights(uploads, train, monkeypatch, tmp_path, override):
    expected = train("direct", override)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**40, 2**40))
    monkeypatch.setattr("fedseg.runs.lifecycle.open_store", open_file_store)
    monkeypatch.setattr(
        "fedseg.federation.transport.Client",
        lambda context, store: Client(context, GpuCachingTensorStore(store, CPU), FileLock(tmp_path / "gpu.lock")),
    )
    assert has_same_weights(train("cached", override).model(), expected.model())
    assert len(uploads) == 2  # each round's global model
