"""Ditto, FedPer, MOON and fine-tuning, against analytic results and in end-to-end runs."""

import math
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file

import fedseg
from fedseg import FedsegError
from fedseg.algorithms import Batch, LocalRound
from fedseg.algorithms.context import NetworkOutput
from fedseg.algorithms.ditto import Ditto
from fedseg.algorithms.fedper import FedPer
from fedseg.algorithms.moon import Moon
from fedseg.config import load_experiment
from fedseg.federation.context import build_model_metadata
from fedseg.federation.store import MemoryTensorStore
from fedseg.models.model_file import load_model
from fedseg.support.tables import read_table
from fedseg.tasks.brats.task import GLIOMA
from tests.helpers import TINY, has_same_weights

CUSTOM_NETWORK = """
from torch import nn

class Backwards(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.last = nn.Conv3d(2, out_channels, 1)
        self.norm = nn.BatchNorm3d(2)
        self.middle = nn.Conv3d(2, 2, 1, bias=False)
        self.first = nn.Conv3d(in_channels, 2, 3, padding=1)

    def forward(self, scans):
        return self.last(self.norm(self.middle(self.first(scans))))
"""


@dataclass
class QuadraticRound(LocalRound):
    """A client that minimizes (w - 4)^2 / 2 with a learning rate of 0.5."""

    def weights(self):
        return {"w": self.parameters["w"].clone()}

    def load(self, weights):
        self.parameters["w"].copy_(weights["w"])

    def take_steps(self, name="", adjust_gradients=None):
        weight = self.parameters["w"]
        for _ in range(self.steps):
            weight.grad = weight - 4
            if adjust_gradients:
                adjust_gradients(self)
            weight -= 0.5 * weight.grad


def run_ditto_round(x, steps, memory):
    """Return y_k and v_k after one round from the global model `x`."""
    local = QuadraticRound({"w": torch.tensor(x)}, {"w": torch.tensor(x)}, {}, steps, memory)
    Ditto(pull=0.5).train(local)
    return local.parameters["w"].item(), Ditto().personal_model(memory)["w"].item()


def test_ditto_regularizes_the_personalized_model_and_sends_the_global_update():
    memory = {}
    assert run_ditto_round(0.0, 2, memory) == (3, 2.5)  # v: 0, 2, and then 2 - 0.5 (-2 + 0.5 * 2)
    assert run_ditto_round(1.0, 1, memory) == (2.5, 2.875)  # v continues from 2.5: 2.5 - 0.5 (-1.5 + 0.5 * 1.5)
    assert run_ditto_round(1.0, 30, memory) == pytest.approx((4, 3))  # the optimum is (4 + 0.5 x) / 1.5


class FeatureRound(LocalRound):
    """A client whose model weights are its features, at two voxels. The segmentation loss is 10."""

    def forward(self, scans, weights=None):
        return NetworkOutput([], (weights or self.parameters)["z"][None])

    def segmentation_loss(self, logits, batch):
        return torch.tensor(10.0)


def test_moon_contrastive_loss():
    local_model, global_model, previous = (
        {"z": torch.tensor(values)} for values in ([[2.0, 4], [4, 4]], [[1.0, 1], [1, -1]], [[0.0, 0], [5, 9]])
    )
    local = FeatureRound(local_model, global_model, {}, 1)
    moon = Moon(mu=3.0, temperature=0.5)
    assert moon.loss(Batch(None, None), local) == 10
    local.memory["previous"] = previous
    # The means are (3, 4), (1, 0) and (0, 7), so the cosines are 0.6 and 0.8.
    contrastive = -math.log(math.exp(1.2) / (math.exp(1.2) + math.exp(1.6)))
    assert moon.loss(Batch(None, None), local).item() == pytest.approx(10 + 3 * contrastive)


def get_personal_modules(*settings, layers):
    network = build_model_metadata(load_experiment(TINY, settings), GLIOMA).build_network()
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    names = FedPer(layers=layers).private(network)
    assert network.training
    assert all(torch.equal(tensor, before[name]) for name, tensor in network.state_dict().items())
    return {name.rpartition(".")[0] for name in names}


@pytest.mark.parametrize(
    ("name", "last_two"),
    [
        ("nnunetformer", {"heads.0", "decoder.0.blocks.1.0", "decoder.0.blocks.1.1"}),
        ("segresnet", {"conv_final.2.conv", "conv_final.0", "up_layers.2.0.conv2.conv"}),
        ("vtunet", {"head.2", "head.1.spread", "head.1.norm"}),
    ],
)
def test_fedper_personalizes_the_last_executed_layers(name, last_two):
    assert get_personal_modules(f"network.name={name}", "training.patch=[8,32,32]", layers=2) == last_two


def test_fedper_orders_layers_by_execution_and_not_by_definition(tmp_path):
    (tmp_path / "net.py").write_text(CUSTOM_NETWORK)
    setting = f"network.name={tmp_path / 'net.py'}:Backwards"
    assert get_personal_modules(setting, layers=None) == {"last"}
    assert get_personal_modules(setting, layers=2) == {"last", "norm", "middle"}
    with pytest.raises(FedsegError, match="below the network's 3 layer"):
        get_personal_modules(setting, layers=3)


@pytest.mark.parametrize(
    ("settings", "is_equal"),
    [
        (["algorithm.name=ditto"], True),
        (["algorithm.name=fedper", "algorithm.layers=0"], True),
        (["algorithm.name=moon", "algorithm.mu=0.0"], True),
        (["algorithm.name=moon"], False),
    ],
)
def test_global_model_equals_fedavg_unless_the_hooks_affect_it(settings, is_equal, train, finished_run):
    model = train("run", *settings).model()
    assert has_same_weights(model, finished_run.model()) == is_equal
    assert not load_model(model).metadata.lacks_private_layers


def test_fedper_share_mean_changes_the_update_but_not_the_personalized_models(train, monkeypatch, caplog):
    sent, put = [], MemoryTensorStore.put

    def put_and_record(store, name, tensors):
        sent.extend([bool(tensors["delta/heads.0.weight"].any())] if name.startswith("update-") else [])
        put(store, name, tensors)

    monkeypatch.setattr(MemoryTensorStore, "put", put_and_record)
    private = train("private", "algorithm.name=fedper")
    shared = train("shared", "algorithm.name=fedper", "algorithm.share_mean=true")
    assert sent == [False] * 6 + [True] * 6
    assert has_same_weights(private.get_personal_model_path("13"), shared.get_personal_model_path("13"))
    assert not has_same_weights(private.get_personal_model_path("13"), private.get_personal_model_path("14"))

    models = (private.model(), private.get_personal_model_path("13"), shared.model())
    assert [load_model(path).metadata.lacks_private_layers for path in models] == [True, False, False]
    assert "untrained" in (private.path / "log.txt").read_text()
    caplog.clear()
    fedseg.load(private.path)
    assert "untrained" in caplog.text


def test_fine_tuning_personalizes_each_client_and_leaves_the_global_model(train, finished_run):
    tuned = train("tuned", "training.personal_steps=2")
    assert has_same_weights(tuned.model(), finished_run.model())
    assert not has_same_weights(tuned.get_personal_model_path("13"), tuned.get_personal_model_path("14"))
    scored = {(row["model"], row["client"]) for row in read_table(tuned.cases) if row["model"] != "federated"}
    assert scored == {("personal-13", "13"), ("personal-14", "14")}


def test_fine_tuning_starts_from_the_global_model_at_the_personal_learning_rate(train):
    """AdamW's first step moves every weight by the learning rate."""
    settings = ("training.optimiser=adamw", "training.weight_decay=0.0", "training.personal_steps=1")
    for name, extra, learning_rate in (
        ("default", (), 0.001),
        ("set", ("training.personal_learning_rate=0.05",), 0.05),
    ):
        run = train(name, *settings, *extra, "training.rounds=1")
        step = load_file(run.get_personal_model_path("11"))["heads.0.weight"] - load_file(run.model())["heads.0.weight"]
        torch.testing.assert_close(step.abs(), torch.full_like(step, learning_rate), rtol=0.01, atol=0)


@pytest.mark.parametrize("name", ["segresnet", "vtunet"])
def test_moon_finds_features_in_other_networks(name, train):
    settings = (f"network.name={name}", "training.patch=[8,32,32]", "training.steps=1", "training.batch=1")
    run = train("run", "algorithm.name=moon", *settings, "data.spacing=12.0")
    assert 0 < run.read_rounds()[-1].scalars["contrastive loss"] != pytest.approx(math.log(2), abs=1e-7)
