"""A run's diagnostics: divergence detection, resource estimates, the log, the best model and MLflow."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fedseg
from fedseg.errors import FedsegError
from fedseg.models.model_file import load_model
from fedseg.runs.directory import RunDirectory
from fedseg.runs.execution import has_diverged
from tests.helpers import TINY

NOISE = np.random.default_rng(0).lognormal(0, 0.15, 100)
FALLING_LOSSES = np.geomspace(1.8, 0.3, 100)
DIVERGING_PLUGIN = """
from fedseg.algorithms import Algorithm

class Diverging(Algorithm):
    def loss(self, batch, local):
        return super().loss(batch, local) * 2**local.round
"""


def find_divergence_round(losses):
    return next((count for count in range(len(losses) + 1) if has_diverged(list(losses[:count]), len(losses))), None)


@pytest.mark.parametrize(
    "losses",
    [
        FALLING_LOSSES * NOISE,
        np.full(100, 1.5) * np.sqrt(NOISE),
        np.r_[[0.15] * 5, np.linspace(0.7, 0.3, 95)] * NOISE,
        np.tile([0.3] * 4 + [1.0] * 16, 5) * NOISE,
        np.r_[FALLING_LOSSES[:50], [9, 8, 6, 4], FALLING_LOSSES[54:]],
        np.r_[FALLING_LOSSES[:50], np.geomspace(5, 0.5, 50)],
    ],
    ids=["noisy", "plateau", "fine-tuning", "difficult clients", "spike", "recovering"],
)
def test_noisy_or_recovering_loss_is_not_divergence(losses):
    assert find_divergence_round(losses) is None


@pytest.mark.parametrize("level", [1.6, 4.9, 1e6])
def test_sustained_high_loss_is_detected_within_15_rounds(level):
    assert 20 < find_divergence_round(np.r_[np.linspace(1.5, 0.9, 20), np.full(80, level)] * NOISE) <= 35


def test_divergence_error_suggests_fixes_and_can_be_disabled(train, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("fedseg.runs.execution._MIN_PATIENCE_ROUNDS", 2)
    monkeypatch.setattr("fedseg.runs.execution._MEDIAN_WINDOW_ROUNDS", 1)
    (tmp_path / "diverging.py").write_text(DIVERGING_PLUGIN)
    overrides = (f"algorithm.name={tmp_path}/diverging.py:Diverging", "training.steps=1", "training.rounds=5")
    with pytest.raises(FedsegError, match=r"Training diverged.* or lower training\.learning_rate"):
        train("run", *overrides)
    assert len(RunDirectory(tmp_path / "run").read_rounds()) < 5
    assert len(train("run", *overrides, "runtime.stop_diverged=false").read_rounds()) == 5


def test_gpu_sized_run_without_a_gpu_is_rejected(train, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    large = ("network.widths=[64,64,64]", "training.patch=128", "training.rounds=5000")
    with pytest.raises(fedseg.FedsegError, match=r"sized for a GPU.* built for CPUs only.*runtime\.device=cpu"):
        train("run", "runtime.device=auto", *large)
    assert not (tmp_path / "run" / "run.json").exists()


def test_log_has_device_and_remaining_time_and_best_model_is_saved(train):
    run = train("run", "training.rounds=3", "evaluation.every=1", "evaluation.keep_best=true", "runtime.device=auto")
    log = (run.path / "log.txt").read_text()
    assert f"on {run.read_record().device};" in log
    assert "Estimated training time left" in log
    best = max(run.read_rounds(), key=lambda record: record.dice).round
    assert load_model(run.best_model_path).metadata.unfinished == f"round {best} of 3"
    final_weights, best_weights = load_file(run.model()), load_file(run.best_model_path)
    assert all(torch.equal(final_weights[name], best_weights[name]) for name in final_weights) == (best == 3)


def test_dry_run_step_count_matches_the_run(cohort, finished_run):
    estimates = {name.text: estimate.value for name, estimate in fedseg.dry_run(TINY, cohort).rows}
    assert estimates["Steps"] == finished_run.read_record().gradient_steps
    assert estimates["Training time"] == pytest.approx(estimates["Steps"] * estimates["Time per step"])
    assert estimates["Disk"] > finished_run.model().stat().st_size


def test_mlflow_receives_metrics_and_settings(train, tmp_path):
    tracking_uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    run = train("run", f"runtime.mlflow={tracking_uri}")
    from mlflow import MlflowClient

    client, run_id = MlflowClient(tracking_uri), (run.path / "mlflow-run.txt").read_text()
    assert [point.value for point in client.get_metric_history(run_id, "loss/all")] == [
        point.loss for point in run.read_rounds()
    ]
    assert client.get_run(run_id).data.params["training.rounds"] == "2"
