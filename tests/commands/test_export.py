"""An exported model produces the same mask as `predict`, where fedseg cannot be imported."""

import os
import subprocess
import sys
from importlib.metadata import version

import nibabel as nib
import numpy as np
import pytest
from packaging.requirements import Requirement

import fedseg
from fedseg import FedsegError
from fedseg.exporting.portable import ONNX_FILE, WEIGHTS_FILE, Segmentation, load_network
from fedseg.models.config import NetworkSettings
from fedseg.models.model_file import Model, ModelMetadata, load_model, save_model
from fedseg.models.registry import get_state_dict
from fedseg.tasks.scheme import LabelScheme
from fedseg.tasks.spec import build_task
from fedseg.tasks.task import Channel
from tests.helpers import FORMAT_1_RUN, MODALITIES, ROOT, get_scan_path, read_nifti, write_nifti

PLUGIN_SOURCE = """
import torch
from torch import nn

def plain(in_channels, out_channels):
    return nn.Conv3d(in_channels, out_channels, 3, padding=1, bias=False)

class Noisy(nn.Conv3d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 1)

    def forward(self, scans):
        return super().forward(scans + torch.rand_like(scans))
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return fedseg.export(FORMAT_1_RUN, tmp_path_factory.mktemp("bundle"))


@pytest.fixture(scope="module")
def reoriented_scans(cohort, tmp_path_factory):
    """Return paths of scans with permuted axes, one flipped axis and thick slices."""
    directory = tmp_path_factory.mktemp("turned")
    for channel in MODALITIES:
        image = nib.load(get_scan_path(cohort, "FeTS21_Test_010", channel)).slicer[:, :, ::2]
        nib.save(image.as_reoriented(np.array([[2, 1], [0, -1], [1, 1]])), directory / f"{channel}.nii.gz")
    return [str(directory / f"{channel}.nii.gz") for channel in MODALITIES]


def assert_same_mask(path, expected):
    mask, affine = read_nifti(path)
    np.testing.assert_allclose(affine, expected.affine)
    expected_mask = np.asarray(expected.dataobj)
    assert len(np.unique(expected_mask)) > 2
    for value in np.unique(expected_mask):
        overlap = np.count_nonzero((mask == value) & (expected_mask == value))
        assert 2 * overlap / (np.count_nonzero(mask == value) + np.count_nonzero(expected_mask == value)) >= 0.999


@pytest.mark.parametrize("runtime", ["onnxruntime", "monai"])
def test_bundle_reproduces_the_mask_without_fedseg(runtime, bundle, reoriented_scans, tmp_path):
    monai = ["-m", "monai.bundle", "run", "--config_file", bundle / "configs" / "inference.json"]
    arguments = {
        "onnxruntime": [bundle / "segment.py", *reoriented_scans, "--out", "mask.nii.gz"],
        "monai": [*monai, "--image", str(reoriented_scans), "--output", "mask.nii.gz"],
    }
    blocked_modules = ["fedseg", "flwr", "rich", "monai" if runtime == "onnxruntime" else "onnxruntime"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({blocked_modules}))")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run([sys.executable, *arguments[runtime]], cwd=tmp_path, env=environment, check=True)
    assert_same_mask(tmp_path / "mask.nii.gz", fedseg.load(FORMAT_1_RUN).predict(reoriented_scans))


def test_bundle_has_no_pickles_or_local_paths_and_few_requirements(bundle):
    files = [path for path in bundle.rglob("*") if path.is_file()]
    suffixes = {path.suffix or path.name for path in files}
    assert suffixes == {".py", ".json", ".md", ".txt", ".onnx", ".safetensors", "LICENSE"}
    assert (bundle / "scripts" / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    local_paths = [os.fsencode(local_path) for local_path in (f"{ROOT}/", sys.prefix + "/lib", bundle)]
    assert [path.name for path in files if any(local_path in path.read_bytes() for local_path in local_paths)] == []
    requirements = {
        requirement.name: requirement.specifier
        for requirement in map(Requirement, (bundle / "requirements.txt").read_text().split())
    }
    assert (version("torch") in requirements["torch"], "2.99" in requirements["torch"]) == (True, False)
    assert requirements.keys() == {
        *("numpy", "scipy", "nibabel", "isal", "pydantic", "safetensors"),
        *("torch", "monai", "fire", "onnxruntime"),
    }


def test_invalid_input_is_rejected_without_overwriting(bundle, reoriented_scans, tmp_path, cli):
    steps = Segmentation(load_network(bundle / WEIGHTS_FILE))
    with pytest.raises(FedsegError, match="takes t1, t1ce, t2, flair, in this order, but got 3"):
        steps.read(reoriented_scans[:3], tmp_path / "mask.nii.gz")
    with pytest.raises(FedsegError, match="exists"):
        steps.read(reoriented_scans, reoriented_scans[0])
    result = cli("export", FORMAT_1_RUN, "--out", bundle)
    assert (result.exit_code, "not an empty directory" in " ".join(result.output.split())) == (1, True)

    model = load_model(FORMAT_1_RUN / "model.safetensors")
    save_model(
        tmp_path / "shared", Model(model.metadata.model_copy(update={"lacks_private_layers": True}), model.weights)
    )
    with pytest.raises(FedsegError, match="--client"):
        fedseg.export(tmp_path / "shared", tmp_path / "out")


def save_plugin_model(tmp_path, factory):
    """Save an untrained plug-in model with two channels, a softmax and anisotropic spacing."""
    (tmp_path / "net.py").write_text(PLUGIN_SOURCE)
    network = f"{tmp_path / 'net.py'}:{factory}"
    metadata = ModelMetadata(
        task=build_task([Channel(name="T2"), Channel(name="ADC", normalisation="rescale")], ["outer", "inner"]),
        labels=LabelScheme(name="own", values={"outer": 7, "inner": 300}),
        network=NetworkSettings(name=network),
        patch=(8, 16, 12),
        spacing=(3.0, 1.0, 1.5),
    )
    save_model(tmp_path / "model.safetensors", Model(metadata, get_state_dict(metadata.build_network())))
    return tmp_path / "model.safetensors", network


def test_plugin_network_of_a_custom_task_predicts_from_a_4d_file(tmp_path):
    model, network = save_plugin_model(tmp_path, "plain")
    scans = np.random.default_rng(0).random((30, 20, 10, 2), np.float32)
    affine = np.diag([-0.8, 0.8, 4, 1])
    write_nifti(tmp_path / "case.nii.gz", scans, affine)
    out = fedseg.export(model, tmp_path / "out", network=network)
    assert ONNX_FILE in (out / "configs" / "inference.json").read_text()
    assert os.fsencode(tmp_path) not in (out / ONNX_FILE).read_bytes()
    assert "0 background, 7 outer, 300 inner" in (out / "docs" / "README.md").read_text()

    steps = Segmentation(load_network(out / ONNX_FILE))
    job = steps.read([f"{tmp_path / 'case.nii.gz'}:{index}" for index in (0, 1)], tmp_path / "mask.nii.gz")
    images = [nib.Nifti1Image(scans[..., index], affine) for index in (0, 1)]
    expected = fedseg.load(model, fedseg.Inference(network=network)).predict(images)
    assert_same_mask(steps.write(steps.predict(job)), expected)


def test_onnx_graph_that_differs_from_pytorch_is_rejected(tmp_path):
    model, network = save_plugin_model(tmp_path, "Noisy")
    with pytest.raises(FedsegError, match="logits differ"):
        fedseg.export(model, tmp_path / "out", network=network)
    assert list((tmp_path / "out").iterdir()) == []
