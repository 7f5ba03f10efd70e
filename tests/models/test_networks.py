import csv
import io

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import fedseg
from fedseg.config import load_experiment
from fedseg.federation.context import build_model_metadata
from fedseg.inference.predictor import Predictor
from fedseg.inference.segmentation import segment_image
from fedseg.models.model_file import Model, load_model
from fedseg.models.registry import compute_logits
from fedseg.support.devices import DeviceConfig
from fedseg.tasks.brats.task import GLIOMA
from tests.helpers import TINY, has_same_weights

TABLE_1 = {
    "c-deeper": (83.36, 1661.11, 87_412_992),
    "d-weighted": (83.36, 1661.11, 87_412_992),
    "nnunetformer-4": (89.38, 1685.17, 95_294_336),
    "nnunetformer-5": (89.38, 1664.12, 93_918_080),
    "nnunetformer-6": (89.38, 1661.48, 93_746_048),
    "nnunetformer-4-6": (101.41, 1688.56, 108_132_480),
}
PLUGIN_SOURCE = """
import pathlib
from torch import nn
pathlib.Path(__file__).with_suffix(".imported").touch()

def build(in_channels, out_channels):
    return nn.Sequential(nn.Conv3d(in_channels, 4, 3, padding=1), nn.Dropout3d(0.3), nn.Conv3d(4, out_channels, 1))

def build_tied():
    network = nn.Sequential(nn.Conv3d(4, 3, 1), nn.Conv3d(3, 3, 1), nn.Conv3d(3, 3, 1))
    network[2].weight = network[1].weight
    return network.append(network[1])

def build_with_four_outputs():
    return nn.Conv3d(4, 4, 1)
"""


def test_network_sizes_match_the_paper(cli):
    rows = {row["name"]: row for row in csv.DictReader(io.StringIO(cli("models", "--csv").stdout))}
    sizes = {
        name: (float(row["params_m"]), float(row["flops_g"]), int(row["parameters"])) for name, row in rows.items()
    }
    for name, published in TABLE_1.items():
        assert tuple(round(value, 2) for value in sizes[name]) == published
    assert sizes["a-nnunet"][:2] == pytest.approx((29.75, 502.50), rel=2e-4)
    assert sizes["b-deep-supervision"][:2] == pytest.approx((29.75, 502.59), rel=2e-4)
    assert sizes["vtunet"][2] == pytest.approx(20.76e6, rel=1e-3)


def test_paper_presets_have_its_level_6_network_and_hyperparameters():
    for preset in ("fets-centralized", "fets-federated"):
        experiment = load_experiment(preset)
        training = experiment.training
        assert (
            sum(tensor.numel() for tensor in build_model_metadata(experiment, GLIOMA).build_meta_network().parameters())
            == 93_746_048
        )
        assert (training.patch, training.batch, experiment.data.validation_share) == ((128, 128, 128), 2, 0)
        assert (training.learning_rate, training.momentum, training.weight_decay) == (0.01, 0.99, 5e-5)
        assert training.rounds * training.steps * 11 == pytest.approx(200 * 250, rel=2e-3)


@pytest.mark.parametrize(
    "overrides",
    [
        ["network.norm=instance", "network.transformer_levels=[2,3]"],
        ["network.norm=group", "training.patch=[8,16,24]"],
        ["network.strides=[1,[1,2,2],[2,2,1]]", "network.kernels=[[1,3,3],3,5]", "training.patch=[6,12,10]"],
        ["network.strides=[[1,2,4],2,2]", "network.initial_logit=-3", "network.transformer_residual=true"],
        ["network.name=segresnet"],
        ["network.name=vtunet", "network.widths=[6]", "training.patch=[12,32,64]"],
    ],
)
def test_every_parameter_has_a_gradient_and_samples_are_independent(overrides):
    metadata = build_model_metadata(load_experiment(TINY, overrides), GLIOMA)
    network, images = (
        metadata.build_network(),
        torch.randn(2, 4, *metadata.patch, generator=torch.Generator().manual_seed(0)),
    )
    sum(logits.square().mean() for logits in compute_logits(network, images, GLIOMA)).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
    with torch.no_grad():
        batched, single = (compute_logits(network.eval(), batch, GLIOMA) for batch in (images, images[1:]))
    assert len(batched) == 1
    torch.testing.assert_close(batched[0][1:], single[0], atol=1e-4, rtol=1e-3)


def test_explicit_default_strides_and_kernels_give_the_same_weights():
    explicit = ["network.strides=[1,2,[2,2,2]]", "network.kernels=[3,3,3]"]
    first, second = (
        build_model_metadata(load_experiment(TINY, overrides), GLIOMA).build_network().state_dict()
        for overrides in ([], explicit)
    )
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_strided_head_starts_constant_per_block_at_the_initial_logit():
    metadata = build_model_metadata(
        load_experiment(TINY, ["network.strides=[[1,2,4],2,2]", "network.initial_logit=-3"]), GLIOMA
    )
    head = metadata.build_network().heads[0]
    features = torch.randn(1, 2, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    logits = head(features)
    torch.testing.assert_close(logits, logits[..., ::2, ::4].repeat_interleave(2, dim=3).repeat_interleave(4, dim=4))
    assert head(0 * features).unique().tolist() == [-3]


def test_one_pass_pads_each_axis_to_its_total_stride():
    metadata = build_model_metadata(
        load_experiment(TINY, ["network.strides=[1,[1,2,3],[1,2,2]]", "training.patch=[3,8,12]"]), GLIOMA
    )
    predictor = Predictor(
        Model(metadata, metadata.build_network().state_dict()), DeviceConfig.select("cpu"), one_pass=True
    )
    assert segment_image(predictor, np.ones((4, 5, 9, 13), np.float16)).label_map.shape == (5, 9, 13)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("network.strides=[1,2]", "strides must list 3 levels, as widths does, got 2"),
        ("network.kernels=[3,3]", "kernels must list 3 levels"),
        ("network.kernels=[3,[2,3,3],3]", "must be odd"),
        ("network.strides=[1,[1,3,2],2]", r"multiple of \[2, 6, 4\]"),
    ],
)
def test_invalid_topology_is_rejected(override, message):
    with pytest.raises(fedseg.FedsegError, match=message):
        load_experiment(TINY, [override])


def test_plugin_network_is_deterministic_and_never_imported_by_its_model_file(train, cohort, tmp_path):
    plugin_path = tmp_path / "user.py"
    plugin_path.write_text(PLUGIN_SOURCE)
    first, second = (train(name, f"network.name={plugin_path}:build") for name in "ab")
    assert has_same_weights(first.model(), second.model())
    assert str(tmp_path).encode() not in first.model().read_bytes()

    copy = tmp_path / "copy.py"
    copy.write_text(PLUGIN_SOURCE)
    first.model().write_bytes(first.model().read_bytes().replace(b"user.py", b"copy.py"))
    with pytest.raises(fedseg.FedsegError, match="--network"):
        fedseg.predict(first.path, cohort, tmp_path / "out")
    assert not copy.with_suffix(".imported").exists()
    inference = fedseg.Inference(network=f"{copy}:build")
    assert len(fedseg.predict(first.path, cohort / "FeTS21_Test_010", tmp_path / "out", inference=inference)) == 1
    with pytest.raises(fedseg.FedsegError, match=r"returned logits of shape \(2, 4, "):
        train("c", f"network.name={plugin_path}:build_with_four_outputs")


def test_plugin_network_may_tie_weights(train, tmp_path):
    (tmp_path / "tied.py").write_text(PLUGIN_SOURCE)
    name = f"{tmp_path / 'tied.py'}:build_tied"
    model = load_model(train("run", f"network.name={name}", "algorithm.name=scaffold").model(), trusted_network=name)
    assert torch.equal(model.build_network()[2].weight, model.weights["1.weight"])


def test_model_file_contains_no_path_or_case_id(finished_run, cohort):
    content = finished_run.model().read_bytes()
    assert not any(identifier.encode() in content for identifier in ("FeTS21_Test", str(cohort.parent)))


def test_newer_foreign_and_corrupt_model_files_are_rejected(finished_run, tmp_path):
    content, path = finished_run.model().read_bytes(), tmp_path / "model.safetensors"
    for invalid_content, message in (
        (content.replace(b'format\\":2', b'format\\":9'), "Upgrade fedseg"),
        (content[:-9], "corrupt"),
    ):
        path.write_bytes(invalid_content)
        with pytest.raises(fedseg.FedsegError, match=message):
            load_model(path)
    save_file(load_file(finished_run.model()), path)
    with pytest.raises(fedseg.FedsegError, match="not a fedseg model"):
        load_model(path)
