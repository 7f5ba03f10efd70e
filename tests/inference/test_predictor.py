"""Sliding-window and one-pass inference."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.inferers import sliding_window_inference
from scipy.special import logit

from fedseg.inference.predictor import Predictor
from fedseg.inference.segmentation import segment_image
from fedseg.inference.sliding_window import compute_gaussian_weights, list_sliding_windows
from fedseg.models.model_file import Model, load_model
from fedseg.models.registry import get_state_dict
from fedseg.support.devices import DeviceConfig

CPU = DeviceConfig(torch.device("cpu"))


@pytest.fixture(scope="module")
def model(finished_run):
    return load_model(finished_run.model())


def make_image(*shape):
    return np.random.default_rng(0).standard_normal((4, *shape)).astype(np.float16)


def predict_probabilities(predictor, image):
    return segment_image(predictor, image, with_probabilities=True).probabilities


@pytest.mark.parametrize("shape", [(16, 24, 24), (10, 16, 24)])
def test_sliding_window_inference_matches_monai(model, shape):
    # MONAI's Gaussian weights are clamped at 0.001, so both sides use fedseg's.
    weights = compute_gaussian_weights(model.metadata.patch)
    scans = make_image(*shape)
    network = model.build_network().eval()
    with torch.no_grad():
        batch = torch.from_numpy(scans).float()[None]
        expected = sliding_window_inference(
            batch, 16, 1, lambda x: network(x)[0], overlap=0.5, roi_weight_map=weights[None, None]
        )
    np.testing.assert_allclose(predict_probabilities(Predictor(model, CPU), scans), expected[0].sigmoid(), atol=1e-4)
    assert weights[7, 7, 9] / weights[7, 7, 7] == pytest.approx(np.exp(-(1.5**2 - 0.5**2) / (2 * 2**2)))


def test_window_count_matches_nnunet():
    windows = list_sliding_windows((138, 169, 140), (128, 128, 128))
    assert len(windows) == 8
    assert [span.stop for span in windows[-1]] == [138, 169, 140]


def test_mirroring_makes_predictions_flip_equivariant(model):
    scans = make_image(16, 16, 16)
    for mirror in (False, True):
        predictor = Predictor(model, CPU, mirror)
        flipped_back = predict_probabilities(predictor, scans[:, :, ::-1])[:, :, ::-1]
        assert np.allclose(predict_probabilities(predictor, scans), flipped_back, atol=1e-5) == mirror


def test_one_pass_equals_one_window_and_accepts_any_shape(model):
    windows, single_pass = (Predictor(model, CPU, one_pass=choice) for choice in (False, True))
    np.testing.assert_allclose(
        predict_probabilities(single_pass, make_image(16, 16, 16)),
        predict_probabilities(windows, make_image(16, 16, 16)),
        atol=1e-5,
    )
    scans = make_image(13, 30, 21)
    assert predict_probabilities(single_pass, scans).shape == (3, 13, 30, 21)
    assert (
        np.corrcoef(predict_probabilities(single_pass, scans).ravel(), predict_probabilities(windows, scans).ravel())[
            0, 1
        ]
        > 0.9
    )


def test_strided_input_is_averaged_over_both_offsets(model):
    network_config = model.metadata.network.model_copy(update={"strides": ((2, 2, 2),) * 3})
    metadata = model.metadata.model_copy(update={"network": network_config})
    model = Model(metadata, get_state_dict(metadata.build_network()))
    scans = make_image(14, 14, 14)
    in_one_pass = Predictor(model, CPU, one_pass=True)
    odd = predict_probabilities(in_one_pass, scans)
    averaged = predict_probabilities(Predictor(model, CPU), scans)
    even = predict_probabilities(in_one_pass, np.pad(scans, ((0, 0), (2, 0), (2, 0), (2, 0))))[:, 2:, 2:, 2:]
    assert abs(logit(odd) - logit(even)).mean() > 0.01
    assert abs(logit(averaged) - (logit(odd) + logit(even)) / 2).mean() < abs(logit(averaged) - logit(odd)).mean()


def test_bfloat16_is_close_to_float32(model):
    expected, actual = (
        predict_probabilities(Predictor(model, DeviceConfig.select("cpu", precision)), make_image(16, 24, 24))
        for precision in ("float32", "bfloat16")
    )
    assert 0 < abs(expected - actual).mean() < 0.005


class IdentityNetwork(torch.nn.Module):
    """Returns its first three input channels as logits, and records the batch sizes and `cudnn.benchmark`."""

    def __init__(self):
        super().__init__()
        self.batch_sizes = []
        self.benchmark_flags = set()

    def forward(self, scans):
        self.batch_sizes.append(len(scans))
        self.benchmark_flags.add(torch.backends.cudnn.benchmark)
        return scans[:, :3]


@pytest.fixture
def make_identity_predictor(model, monkeypatch):
    def make_predictor(device_config=CPU, one_pass=False, **changes):
        network = IdentityNetwork()
        monkeypatch.setattr(Model, "build_network", lambda _: network)
        updated = replace(model, metadata=model.metadata.model_copy(update=changes))
        return Predictor(updated, device_config, one_pass=one_pass), network

    return make_predictor


@pytest.mark.parametrize("min_component_fraction", [0.0, 0.2])
def test_no_window_is_skipped(make_identity_predictor, min_component_fraction):
    predictor, network = make_identity_predictor(min_component_fraction=min_component_fraction)
    scans = np.full((4, 48, 48, 48), -5, np.float16)
    scans[0, 13:19, 13:19, 13:19] = 5
    np.testing.assert_allclose(logit(predict_probabilities(predictor, scans)), scans[:3], atol=1e-3)
    assert sum(network.batch_sizes) == 125


@pytest.mark.parametrize(
    ("one_pass", "patch", "is_benchmarking"),
    [(True, (64, 64, 64), False), (False, (16, 16, 16), False), (False, (64,) * 3, True)],
)
def test_cudnn_benchmark_is_disabled_for_variable_batch_shapes(
    make_identity_predictor, monkeypatch, one_pass, patch, is_benchmarking
):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    predictor, network = make_identity_predictor(one_pass=one_pass, patch=patch)
    predict_probabilities(predictor, make_image(20, 20, 20))
    assert network.benchmark_flags == {is_benchmarking}
    assert torch.backends.cudnn.benchmark


def test_small_windows_are_batched_on_a_gpu(make_identity_predictor):
    predictor, network = make_identity_predictor(DeviceConfig(torch.device("meta")))
    read_probabilities = predictor.create_reader(make_image(40, 40, 40), slice(0, 40), max_read_depth=40)
    assert read_probabilities((slice(0, 40),) * 3).is_meta
    assert network.batch_sizes == [64]
