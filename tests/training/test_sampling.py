import multiprocessing

import numpy as np
import pytest
import torch

from fedseg.config import load_experiment
from fedseg.config.schema import AugmentationSettings
from fedseg.tasks.brats.task import GLIOMA
from fedseg.training import sampling
from fedseg.training.sampling import BatchLoader, ProcessBatchLoader, sample_batch, select_loader
from tests.helpers import TINY, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
PROBABILITIES = AugmentationSettings.model_fields.keys() - {
    "degrees",
    "scales",
    "channel_combinations",
    "combination_dropout",
}


@pytest.fixture
def cases(finished_run):
    manifest = finished_run.read_manifest()
    return [manifest.get_cached_case(case) for case in manifest.cases]


@pytest.fixture
def loader(finished_run):
    return BatchLoader(finished_run.read_manifest().task, load_experiment(TINY), torch.device("cpu"))


def test_first_patch_of_a_batch_is_centered_on_foreground(cases):
    overrides = {"training.patch": 4, "network.widths": [4, 4], "network.transformer_levels": []}
    experiment = load_experiment(TINY, overrides | {"augmentation": dict.fromkeys(PROBABILITIES, 0.0)})
    rngs = map(np.random.default_rng, range(20))
    batches = [sample_batch(cases, GLIOMA, experiment, rng, torch.device("cpu")) for rng in rngs]
    foreground_counts = np.sum([batch.masks.flatten(1).any(dim=1) for batch in batches], axis=0)
    assert foreground_counts[0] == 20
    assert foreground_counts[1] < 15


def test_batches_are_sampled_on_the_training_device(cases):
    """Like a GPU, the meta device rejects CPU operands. It also has no values to read back."""
    exceptions = {"mirror": 0.5, "modality_dropout": 0.3, "noise": 0.0, "scanner": 0.0}
    experiment = load_experiment(TINY, {"augmentation": dict.fromkeys(PROBABILITIES, 1.0) | exceptions})
    batch = sample_batch(cases, GLIOMA, experiment, np.random.default_rng(0), torch.device("meta"))
    assert (batch.scans.device.type, batch.masks.device.type) == ("meta", "meta")
    assert batch.scans.is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize("has_ignored", [False, True])
def test_processes_yield_the_same_batches_in_order_and_exit_with_the_loader(loader, cases, has_ignored):
    loader.task = loader.task.model_copy(update={"has_ignored": has_ignored})
    process_loader = ProcessBatchLoader(loader, cases, process_count=2)
    next(process_loader.load_batches(cases, range(100, 110)))  # a round that fails leaves batches in flight
    actual = list(process_loader.load_batches(cases[3:6], range(9)))
    torch.testing.assert_close(actual, list(loader.load_batches(cases[3:6], range(9))), atol=1e-5, rtol=0)
    del process_loader
    wait_until(lambda: not multiprocessing.active_children(), seconds=30)


@pytest.mark.parametrize(
    ("step_ms", "device_ms", "cpu_ms", "thread_count", "expected"),
    [
        (7, 13, 39, 16, ProcessBatchLoader),
        (7, 13, 39, 2, BatchLoader),
        (7, 13, 39, 1, BatchLoader),
        (52, 25, 470, 16, BatchLoader),
        (22, 25, 470, 16, BatchLoader),
    ],
)
def test_processes_are_selected_only_where_they_are_faster(
    loader, cases, monkeypatch, step_ms, device_ms, cpu_ms, thread_count, expected
):
    monkeypatch.setattr(sampling, "_time_sampling", lambda timed, _: (device_ms if timed is loader else cpu_ms) / 1000)
    monkeypatch.setattr(sampling, "use_thread_count", lambda _: torch.no_grad())
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    assert type(select_loader(loader, cases, step_ms / 1000)) is expected
