"""Tiled processing of many labels: its results equal the dense computation's, and its memory follows the label map."""

import tracemalloc

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.overrides import TorchFunctionMode

from fedseg.data.cache import cache_case
from fedseg.data.case import Case, Source
from fedseg.data.preprocessing import CropResampleInfo, preprocess_label
from fedseg.errors import FedsegError
from fedseg.imaging import label_maps
from fedseg.imaging.geometry import make_bounding_box
from fedseg.imaging.resampling import apply_separable, resample
from fedseg.inference import predictor, segmentation
from fedseg.inference.postprocessing import compute_confidence, remove_small_components
from fedseg.inference.predictor import Predictor
from fedseg.inference.segmentation import ModelInput, segment_case
from fedseg.inference.sliding_window import compute_gaussian_weights, list_sliding_windows
from fedseg.metrics.scores import score_case
from fedseg.metrics.slices import extract_slice
from fedseg.models.config import NetworkSettings
from fedseg.models.model_file import Model, ModelMetadata
from fedseg.models.registry import get_state_dict
from fedseg.support.devices import DeviceConfig
from fedseg.tasks.config import ExtraMetrics
from fedseg.tasks.spec import build_model_spec, build_task
from fedseg.tasks.task import IGNORED, Channel, Region
from fedseg.training.augmentation import SpatialTransform, extract_patch
from tests.helpers import write_nifti

CPU = DeviceConfig(torch.device("cpu"))
PATCH = (8, 12, 12)


def make_task(label_count, overlapping=False):
    labels = [f"organ{index}" for index in range(label_count)]
    regions = [Region(name=label, labels=(label,)) for label in reversed(labels)]
    unions = [Region(name="union", labels=tuple(labels[:3]))] if overlapping else []
    return build_task([Channel(name="scan")], labels, regions + unions)


def make_label_map(label_count, shape):
    """Return a checkerboard of background and blocks, in which each label has one block."""
    cells = np.zeros(6**3, np.uint8)
    cells[np.random.default_rng(0).permutation(len(cells))[:label_count]] = np.arange(1, label_count + 1)
    return cells.reshape(6, 6, 6)[np.ix_(*(np.arange(size) * 6 // size for size in shape))]


def make_model_input(task, box_shape, steps, seed=0, patch=PATCH):
    network = NetworkSettings(widths=(4, 4), halve_decoder=False, outputs=1, transformer_levels=(), initial_logit=-0.5)
    metadata = ModelMetadata(task=task, network=network, patch=patch, spacing=1.0)
    model = Model(metadata, get_state_dict(metadata.build_network(seed)))
    crop_info = CropResampleInfo(tuple(size + 3 for size in box_shape), (1.0, 1.0, 1.0), (1, 2, 3), box_shape, steps)
    noise = np.random.default_rng(0).standard_normal(tuple(map(len, crop_info.build_matrices())))
    image = (40 * ndimage.gaussian_filter(noise, 2)).astype(np.float16)[None]
    return model, ModelInput(Predictor(model, CPU), image, crop_info)


@torch.no_grad()
def predict_densely(model, image):
    network, task = model.build_network().eval(), model.metadata.task
    weights = compute_gaussian_weights(PATCH)
    logits, weight_sum = torch.zeros(task.output_channel_count, *image.shape[1:]), torch.zeros(image.shape[1:])
    for window in list_sliding_windows(image.shape[1:], PATCH):
        logits[:, *window] += weights * network(torch.from_numpy(image[None, :, *window]).float())[0][0]
        weight_sum[window] += weights
    logits /= weight_sum
    return (logits.sigmoid() if task.overlapping else logits.softmax(dim=0)[1:]).numpy()


@pytest.mark.parametrize(
    ("label_count", "overlapping", "member_steps"),
    [
        (20, False, [(1.9, 1.5, 1.5)]),
        (6, True, [(0.8, 1.0, 2.0)]),
        (2, False, [(2.0, 1.5, 1.5), (1.0, 1.9, 0.9), (2.0, 1.5, 1.5)]),
    ],
)
def test_tiles_and_strips_equal_the_dense_prediction(label_count, overlapping, member_steps, monkeypatch):
    monkeypatch.setattr(segmentation, "_TILE_DEPTH", 5)
    monkeypatch.setattr(segmentation, "_CPU_TILE_ELEMENTS", 2**13)
    monkeypatch.setattr(predictor, "_CPU_BUFFER_BYTES", 2**14)
    task = make_task(label_count, overlapping)
    members = [make_model_input(task, (31, 29, 25), steps, seed) for seed, steps in enumerate(member_steps)]
    inputs = [model_input for _, model_input in members]
    assert inputs[0].predictor.count_strips(inputs[0].image.shape[1:], 4) > 1
    prediction = segment_case(inputs, members[0][0].metadata, with_probabilities=True)

    reference = inputs[0].crop_info
    on_scan_grid, on_reference_grid = [], []
    for model, (_, image, crop_info) in members:
        probabilities = predict_densely(model, image)
        on_scan_grid.append(apply_separable(probabilities, crop_info.build_inverse_matrices()))
        on_reference_grid.append(
            probabilities if crop_info == reference else resample(on_scan_grid[-1], reference.steps)
        )
    box = make_bounding_box(reference.box_corner, reference.box_shape)
    np.testing.assert_allclose(prediction.probabilities[:, *box], np.mean(on_scan_grid, axis=0), atol=1e-5)
    expected = task.probabilities_to_labels(np.mean(on_scan_grid, axis=0))
    assert len(np.unique(expected)) > 2
    assert np.count_nonzero(prediction.label_map[box] != expected) <= 1  # rounding can decide a tie
    counts = np.stack([(np.mean(on_reference_grid, axis=0) > limit).sum((1, 2, 3)) for limit in (0.1, 0.9)], axis=1)
    volumes_ml = task.compute_volumes_ml(expected, reference.grid_spacing)
    confidence = compute_confidence(counts, volumes_ml, np.mean(expected > 0), ())
    assert prediction.confidence == pytest.approx(confidence, abs=2e-4)


def test_probabilities_that_do_not_fit_in_memory_are_rejected_before_inference(monkeypatch):
    monkeypatch.setattr(segmentation, "get_memory_limit", lambda: 10**6)
    model, model_input = make_model_input(make_task(20), (27, 27, 27), (2.0, 2.0, 2.0))
    with pytest.raises(FedsegError, match=r"20 regions on a scan of shape \(30, 30, 30\) take 0.00216 GB"):
        segment_case([model_input], model.metadata, with_probabilities=True)


@pytest.mark.parametrize("overlapping", [False, True])
@pytest.mark.parametrize("steps", [(1.0, 1.0, 1.0), (2.0, 2.0, 2.0), (0.5, 1.25, 4.0)])
def test_tiled_label_resampling_equals_the_dense_computation(overlapping, steps):
    task = make_task(20, overlapping).model_copy(update={"has_ignored": True})
    label_map = make_label_map(21, (41, 70, 23))
    label_map[label_map == 21] = IGNORED
    fractions = resample(task.labels_to_targets(label_map).astype(np.float32), steps)
    regions = fractions[:-1]
    expected = task.regions_to_labels(regions >= 0.5) if overlapping else task.probabilities_to_labels(regions)
    expected[fractions[-1] >= 0.5] = IGNORED
    crop_info = CropResampleInfo(label_map.shape, (1.0, 1.0, 1.0), (0, 0, 0), label_map.shape, steps)
    assert np.array_equal(preprocess_label(label_map, task, crop_info), expected)


def test_label_boxes_and_counts_equal_scipy_across_slabs(monkeypatch):
    monkeypatch.setattr(label_maps, "_SLAB_VOXELS", 500)
    label_map = np.pad(make_label_map(60, (13, 17, 11)), 2)[::-1].T
    label_map[label_map > 40] -= 40
    boxes = dict(enumerate(ndimage.find_objects(label_map), start=1))
    assert label_maps.find_label_boxes(label_map) == boxes
    assert np.array_equal(label_maps.count_labels(label_map), np.bincount(label_map.ravel(), minlength=256))
    assert np.array_equal(label_maps.convert_values(label_map, lambda values: 2 * values), 2 * label_map)


class LargestTensor(TorchFunctionMode):
    """Records the size of the largest tensor that an operator returns. tracemalloc does not see tensors."""

    byte_count = 0

    def __torch_function__(self, operator, _, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if isinstance(result, torch.Tensor):
            self.byte_count = max(self.byte_count, result.untyped_storage().nbytes())
        return result


def test_memory_grows_by_less_than_a_quarter_byte_per_label_and_voxel(tmp_path, monkeypatch):
    monkeypatch.setattr(segmentation, "_CPU_TILE_ELEMENTS", 2**20)
    shape, spacing = (96, 96, 72), (1.0, 1.0, 1.0)

    def measure_peak_bytes(label_count):
        task = make_task(label_count)
        paths = [tmp_path / f"{name}{label_count}.nii" for name in ("scan", "label")]
        ground_truth = make_label_map(label_count, shape)
        write_nifti(paths[0], np.random.default_rng(0).random(shape, np.float32) + 1, np.eye(4))
        write_nifti(paths[1], ground_truth, np.eye(4))
        case = Case("case", {"scan": Source(paths[0])}, paths[1], build_model_spec(task, None).scheme)
        model, model_input = make_model_input(task, shape, (2.0, 2.0, 2.0), patch=(32, 48, 36))
        transform = SpatialTransform(np.full(3, 30), matrix=1.2 * np.eye(3))
        tracemalloc.start()
        try:
            cached_case = cache_case(case, task, 2.0, tmp_path)
            with LargestTensor() as largest_tensor:
                extract_patch(ground_truth[None], ground_truth, task, transform, PATCH, CPU.device)
                segment_case([model_input], model.metadata)
            predicted, _ = remove_small_components(np.roll(ground_truth, 1, axis=0), task, spacing, 0.2)
            score_case(predicted, ground_truth, task, spacing, ExtraMetrics(None, nsd=True))
            extract_slice(
                cached_case.load_image(), cached_case.record.placement, task, *[cached_case.load_ground_truth()] * 2
            )
            return tracemalloc.get_traced_memory()[1] + largest_tensor.byte_count
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(117) - measure_peak_bytes(2) < 0.25 * 115 * np.prod(shape)
