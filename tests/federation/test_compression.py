"""Update compression with error feedback."""

import pytest
import torch

from fedseg.federation.updates import compress_update, decompress_update
from fedseg.tensors import is_all_finite, join_groups, load_tensors, save_tensors

PARAMETER_NAMES = ["weight", "bias"]


def sample_delta(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"weight": (300, 700), "bias": (9,), "variance": (9,)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()} | {
        "count": torch.tensor(3)
    }


def transmit_update(delta, residual, method, path):
    groups, residual = compress_update(delta, PARAMETER_NAMES, residual, method)
    save_tensors(path, join_groups(groups))
    return decompress_update(load_tensors(path), delta)["delta"], residual


@pytest.mark.parametrize(("method", "min_ratio", "relative_error"), [("bfloat16", 1.98, 2**-8), ("int8", 3.9, 1 / 254)])
def test_error_feedback_bounds_the_cumulative_error_and_buffers_stay_exact(tmp_path, method, min_ratio, relative_error):
    received_sum, true_sum, residual = 0, 0, {}
    for seed in range(30):
        delta = sample_delta(seed)
        received, residual = transmit_update(delta, residual, method, tmp_path / f"{seed}")
        received_sum, true_sum = received_sum + received["weight"], true_sum + delta["weight"]
        assert torch.equal(received["variance"], delta["variance"])
        assert torch.equal(received["count"], delta["count"])
    # After 30 rounds the sum's error is at most the last round's rounding error.
    assert 0 < (received_sum - true_sum).abs().max() < 1.05 * relative_error * delta["weight"].abs().max()
    transmit_update(delta, {}, "none", tmp_path / "plain")
    assert (tmp_path / "plain").stat().st_size > min_ratio * (tmp_path / "0").stat().st_size


@pytest.mark.parametrize("method", ["bfloat16", "int8"])
def test_compression_preserves_zero_and_nan(tmp_path, method):
    delta = {name: torch.zeros_like(tensor) for name, tensor in sample_delta(0).items()}
    assert not transmit_update(delta, {}, method, tmp_path / "zero")[0]["weight"].any()
    delta["bias"][0] = torch.nan
    assert not is_all_finite(transmit_update(delta, {}, method, tmp_path / "nan")[0])


def test_compressed_update_for_another_model_is_rejected(tmp_path):
    transmit_update(sample_delta(0), {}, "int8", tmp_path / "update")
    with pytest.raises(ValueError, match="but the model requires"):
        decompress_update(load_tensors(tmp_path / "update"), sample_delta(0) | {"weight": torch.zeros(10)})
