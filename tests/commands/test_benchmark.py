import pytest
import torch

import fedseg
from fedseg.commands import benchmark
from tests.helpers import build_set_options

SMALL_SETTINGS = (
    "data.spacing=8.0",
    "training.patch=16",
    "training.batch=2",
    "network.widths=[4,4]",
    "network.outputs=1",
    "network.transformer_levels=[]",
    "runtime.threads=1",
)


def test_benchmark_needs_no_data_and_times_both_presets(cli, monkeypatch):
    monkeypatch.setattr("fedseg.commands.benchmark._MAX_CPU_STEP_COUNT", 2)
    result = cli("benchmark", "--device", "cpu", *build_set_options(*SMALL_SETTINGS))
    assert result.exit_code == 0, result.output
    assert "Verified CPU, float32" in result.output
    assert [line.split()[0] for line in result.output.splitlines() if " plain " in line] == ["fets-centralized", "auto"]


def test_benchmark_rejects_a_device_with_wrong_gradients(monkeypatch):
    run_step = benchmark.run_step
    results = []

    def run_step_and_negate_gradient(step, batch):
        results.append(run_step(step, batch))
        if len(results) == 2:
            results[-1].gradients["heads.0.weight"].neg_()
        return results[-1]

    monkeypatch.setattr(benchmark, "run_step", run_step_and_negate_gradient)
    with pytest.raises(fedseg.FedsegError, match=r"CPU, float32 is not reliable.*cosine"):
        fedseg.benchmark("cpu", SMALL_SETTINGS)


def test_benchmark_without_a_gpu_names_the_cause(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(fedseg.FedsegError, match="built for CPUs only"):
        fedseg.benchmark()
