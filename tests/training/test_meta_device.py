"""The step loop on the meta device, which rejects CPU operands as a GPU does, and has no values to read back."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedseg.algorithms import ALGORITHMS, ServerState
from fedseg.config import load_experiment
from fedseg.federation.context import build_model_metadata
from fedseg.models.registry import get_state_dict
from fedseg.support.devices import DeviceConfig
from fedseg.training.optimizer import Optimizer
from fedseg.training.trainer import LocalTraining, TrainingWorker
from tests.helpers import TINY

META = DeviceConfig(torch.device("meta"))
NETWORKS = {
    "instance norm": ["network.norm=instance", "training.optimiser=adamw"],
    "segresnet": ["network.name=segresnet"],
    "vtunet": ["network.name=vtunet", "network.widths=[6]", "training.patch=32"],
}


class SingleDeviceMode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor) and leaf.ndim]
        if "copy" not in str(operation):
            assert len({tensor.device for tensor in tensors}) <= 1, f"{operation} mixes devices"
        return operation(*arguments, **options or {})


def train_on_meta(run, overrides):
    # The meta device has no random generator for the noise.
    experiment, manifest = load_experiment(TINY, [*overrides, "augmentation.noise=0.0"]), run.read_manifest()
    cases = [manifest.get_cached_case(manifest.cases[0])]
    worker = TrainingWorker.build(build_model_metadata(experiment, manifest.task), experiment, META, cases, 1)
    weights = get_state_dict(worker.selection.step.network)
    received = experiment.algorithm.broadcast(ServerState(weights, {}, 1, 1))
    local = worker.create_local_training(cases, 1, start=weights, received=received, round=2)
    with SingleDeviceMode():
        experiment.algorithm.train(local)
    return local


def get_client_hooks(algorithm_class):
    return tuple(getattr(algorithm_class, hook) for hook in ("train", "batch", "loss", "adjust_gradients"))


# Algorithms that differ only on the server run the same steps.
OVERRIDES_BY_CLIENT_HOOKS = {
    get_client_hooks(algorithm_class): [f"algorithm.name={name}"]
    for name, algorithm_class in reversed(ALGORITHMS.items())
}


@pytest.mark.parametrize(
    "overrides", [*OVERRIDES_BY_CLIENT_HOOKS.values(), *NETWORKS.values()], ids=lambda overrides: overrides[0]
)
def test_step_stays_on_its_device_without_synchronizing(finished_run, overrides):
    assert train_on_meta(finished_run, overrides).logged_scalars["loss"][0].is_meta


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda loss: loss.item(), "meta"), (lambda loss: loss[None] + torch.ones(1), "mixes")]
)
def test_synchronization_and_mixed_devices_are_detected(finished_run, monkeypatch, fault, message):
    monkeypatch.setattr(LocalTraining, "log", lambda _, __, loss: fault(loss))
    with pytest.raises((RuntimeError, AssertionError), match=message):
        train_on_meta(finished_run, [])


@pytest.mark.parametrize(("fused", "device_type"), [(True, "meta"), (False, "cpu")])
def test_adam_step_count_is_restored_on_the_device_that_its_kernel_reads(fused, device_type):
    training = load_experiment(TINY, {"training.optimiser": "adamw", "training.fused": fused}).training
    network = torch.nn.Linear(1, 1, device="meta")
    optimizer = Optimizer(network, training, META, {"step": {"weight": torch.tensor(3.0)}})
    assert optimizer.get_state()["step"]["weight"].device.type == device_type
