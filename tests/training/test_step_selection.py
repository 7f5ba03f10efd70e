"""The run-time check of step implementations, with deliberately wrong and slow candidates."""

import functools
import itertools

import pytest
import torch

from fedseg.config import load_experiment
from fedseg.federation.context import build_model_metadata
from fedseg.models.model_file import load_model
from fedseg.support.devices import DeviceConfig
from fedseg.tasks.brats.task import GLIOMA
from fedseg.training import step_selection
from fedseg.training.step_implementations import CompiledStep, PlainStep
from fedseg.training.step_selection import build_synthetic_batch, select_step
from tests.helpers import TINY, compute_max_difference, has_same_weights

LONG_RUN = 10**6
SHALLOW = ("network.widths=[4,4]", "network.outputs=1", "network.transformer_levels=[]")
DROPOUT_NETWORK = """
from torch import nn

def build(in_channels, out_channels):
    return nn.Sequential(nn.Conv3d(in_channels, 4, 1), nn.BatchNorm3d(4), nn.Dropout(), nn.Conv3d(4, out_channels, 1))
"""


class Candidate(PlainStep):
    name = "candidate"
    seconds = 0.5

    def __init__(self, plain, _batch):
        super().__init__(plain.network, plain.experiment, plain.task, plain.device_config)


class SlowCandidate(Candidate):
    name = "slow"
    seconds = 2.0


class WrongLoss(Candidate):
    def compute_loss(self, batch):
        return super().compute_loss(batch) + 0.05


class WrongGradient(Candidate):
    def backpropagate(self, *arguments):
        loss = super().backpropagate(*arguments)
        self.network.decoder[1].upsample.weight.grad.mul_(0.5)
        return loss


class MissingGradient(Candidate):
    def backpropagate(self, *arguments):
        loss = super().backpropagate(*arguments)
        self.network.heads[0].weight.grad = None
        return loss


class NanGradient(Candidate):
    def backpropagate(self, *arguments):
        loss = super().backpropagate(*arguments)
        self.network.heads[0].weight.grad[0] = torch.nan
        return loss


class WrongStatistics(Candidate):
    def compute_loss(self, batch):
        super().compute_loss(batch)
        return super().compute_loss(batch)


class FailingCandidate(Candidate):
    def compute_loss(self, batch):
        raise RuntimeError("no C compiler\nand a long traceback")


@pytest.fixture
def set_candidates(monkeypatch):
    """Select as on a GPU. Each implementation takes its class's `seconds`, and the plain step 1."""
    time_step = step_selection._time_step

    def report_time(step, batch):
        time_step(step, batch)  # for its side effects, which must be undone
        return getattr(step, "seconds", 1.0)

    def patch_selection(*candidate_types):
        monkeypatch.setattr(step_selection, "_supports_automatic_compilation", lambda _: True)
        monkeypatch.setattr(step_selection, "_list_candidates", lambda _: candidate_types)
        monkeypatch.setattr(step_selection, "_time_step", report_time)
        monkeypatch.setattr(step_selection, "_TIMED_STEP_COUNT", 1)

    return patch_selection


@pytest.fixture
def traced_graphs(monkeypatch):
    """Trace with Dynamo, and run the graphs eagerly: Inductor takes half a minute for each."""
    graphs = []

    def compile_graph(graph, _inputs):
        graphs.append(graph)
        return graph

    compile_function = functools.partial(torch.compile, backend=compile_graph, fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_function(function, dynamic=False))
    yield graphs
    torch.compiler.reset()


def build_plain_step(*overrides, dtype=torch.float32):
    experiment = load_experiment(TINY, overrides)
    device_config = DeviceConfig(torch.device("cpu"), dtype)
    network = device_config.move_to_device(build_model_metadata(experiment, GLIOMA).build_network())
    return PlainStep(network, experiment, GLIOMA, device_config)


@pytest.mark.parametrize(
    ("setting", "batch_count", "candidate_type", "expected"),
    [
        ("auto", LONG_RUN, Candidate, "candidate"),
        ("auto", LONG_RUN, SlowCandidate, "plain"),
        ("auto", 100, Candidate, "plain"),
        ("true", 1, SlowCandidate, "slow"),
        ("true", 1, WrongLoss, "plain"),
        ("false", LONG_RUN, Candidate, "plain"),
    ],
)
def test_selection_follows_setting_run_length_and_time(set_candidates, setting, batch_count, candidate_type, expected):
    set_candidates(candidate_type)
    assert select_step(build_plain_step(f"runtime.compile={setting}"), batch_count).step.name == expected


def test_cpu_run_does_not_compile_by_default():
    assert select_step(build_plain_step(), 10**12).seconds == {}


@pytest.mark.parametrize(
    ("candidate_type", "dtype", "reason"),
    [
        (WrongLoss, torch.float32, "the loss differs"),
        (WrongGradient, torch.float32, "'decoder.1.upsample.weight' in the gradients"),
        (MissingGradient, torch.float32, "'heads.0.weight' in the gradients"),
        (MissingGradient, torch.bfloat16, "'heads.0.weight' in the gradients"),
        (NanGradient, torch.float32, "by nan"),
        (WrongStatistics, torch.float32, "in the buffers"),
        (FailingCandidate, torch.float32, "RuntimeError: no C compiler"),
    ],
)
def test_wrong_candidate_is_rejected_although_it_is_faster(set_candidates, caplog, candidate_type, dtype, reason):
    set_candidates(candidate_type)
    assert select_step(build_plain_step(dtype=dtype), LONG_RUN).step.name == "plain"
    assert reason in caplog.text


def test_every_correct_candidate_is_timed_and_logged(set_candidates, caplog):
    set_candidates(SlowCandidate, Candidate)
    select_step(build_plain_step(), LONG_RUN)
    assert "plain 1000.0 ms, slow 2000.0 ms, candidate 500.0 ms. Training step: candidate." in caplog.text


def test_check_changes_no_weight_statistic_or_random_stream(set_candidates, train, tmp_path):
    (tmp_path / "dropout.py").write_text(DROPOUT_NETWORK)
    network = f"network.name={tmp_path / 'dropout.py'}:build"
    unchecked = train("unchecked", network, "runtime.compile=false")
    set_candidates(WrongStatistics, Candidate)
    checked = train("checked", network, "runtime.compile=true")
    assert "Training step: candidate." in (checked.path / "log.txt").read_text()
    assert has_same_weights(checked.model(), unchecked.model())


def test_check_reads_no_patient_and_spends_no_privacy_budget(set_candidates, train, monkeypatch):
    monkeypatch.setattr("fedseg.training.sampling.sample_batch", None)
    unchecked = train("unchecked", "privacy.epsilon=8", "runtime.compile=false")
    set_candidates(Candidate)
    checked = train("checked", "privacy.epsilon=8", "runtime.compile=true")
    assert "Training step: candidate." in (checked.path / "log.txt").read_text()
    assert load_model(checked.model()).metadata.privacy == load_model(unchecked.model()).metadata.privacy


@pytest.mark.parametrize("algorithm", ["fedprox", "moon"])
def test_compiled_run_traces_one_graph_and_keeps_hooks_working(traced_graphs, train, algorithm):
    settings = (*SHALLOW, f"algorithm.name={algorithm}", "algorithm.mu=5.0")
    plain = train("plain", *settings)
    compiled = train("compiled", *settings, "runtime.compile=true")
    assert len(traced_graphs) == 1
    assert "Training step: compiled." in (compiled.path / "log.txt").read_text()
    assert compute_max_difference(compiled.model(), plain.model()) < 1e-5


def test_unverified_configuration_runs_eagerly(traced_graphs):
    plain = build_plain_step(*SHALLOW)
    batch = build_synthetic_batch(plain)
    compiled = CompiledStep(plain, batch)
    compiled.compute_loss(batch)
    calls = itertools.count()
    with plain.network.heads[0].register_forward_hook(lambda *_: [next(calls)].clear()):
        compiled.compute_loss(batch)
    compiled.compute_loss(batch._replace(scans=batch.scans[:1], masks=batch.masks[:1]))
    plain.network.heads.requires_grad_(False)
    compiled.backpropagate(batch)
    assert (len(traced_graphs), next(calls), plain.network.heads[0].weight.grad) == (1, 1, None)
