"""Component filtering: off unless requested, per region, and listed."""

import json

import numpy as np
import pytest
import torch

import fedseg
from fedseg.data.manifest import PlannedSettings
from fedseg.errors import FedsegError
from fedseg.imaging.geometry import make_bounding_box
from fedseg.inference.postprocessing import remove_small_components
from fedseg.inference.predictor import Predictor
from fedseg.models.model_file import METADATA_KEY, ModelMetadata, load_model
from fedseg.runs.lifecycle import load_run_context
from fedseg.support.tables import read_table
from fedseg.tasks.brats.task import GLIOMA
from fedseg.tasks.spec import build_task
from fedseg.tensors import save_tensors
from tests.helpers import FORMAT_1_RUN, read_nifti

CASE = "FeTS21_Test_130"
ORGANS = build_task([], ["liver", "adrenal"])
SPACING = (10.0, 10.0, 10.0)


def make_label_map(*cubes, shape=(20, 20, 20)):
    """Each cube is (label index, origin along the diagonal, size)."""
    label_map = np.zeros(shape, np.uint8)
    for index, origin, size in cubes:
        label_map[make_bounding_box((origin,) * 3, (size,) * 3)] = index
    return label_map


def predict_label_map(monkeypatch, create_label_map):
    """Make every network predict `create_label_map(shape)` with certainty."""

    def create_reader(_, image, *__):
        probabilities = torch.from_numpy(GLIOMA.labels_to_regions(create_label_map(image.shape[1:]))).float()
        return lambda box: probabilities[:, *box]

    monkeypatch.setattr(Predictor, "create_reader", create_reader)


@pytest.fixture
def two_lesions(monkeypatch):
    predict_label_map(monkeypatch, lambda shape: make_label_map((1, 0, 4), (1, 6, 2), shape=shape))


def test_size_threshold_is_relative_to_the_largest_component_of_each_region():
    large_cubes = [(1, 0, 8), (2, 10, 2)]
    filtered, removed_ml = remove_small_components(
        make_label_map(*large_cubes, (1, 14, 3), (2, 19, 1)), ORGANS, SPACING, 0.2
    )
    assert np.array_equal(filtered, make_label_map(*large_cubes))
    assert removed_ml == {"liver": [27.0], "adrenal": [1.0]}


def test_component_removed_from_a_nested_region_stays_in_the_outer_regions():
    label_map = make_label_map((2, 0, 10), (3, 1, 4), (3, 7, 1))
    filtered, removed_ml = remove_small_components(label_map, GLIOMA, SPACING, 0.2)
    assert np.array_equal(filtered, make_label_map((2, 0, 10), (3, 1, 4)))
    assert removed_ml == {"ET": [1.0]}


@pytest.mark.parametrize(("island_share", "expected"), [(0.0, 0.0), (0.2, 0.0), (0.3, 0.3)])
def test_stored_model_drops_the_planner_default_of_island_share(island_share, expected, tmp_path):
    model = load_model(FORMAT_1_RUN / "model.safetensors")
    fields = model.metadata.model_dump(mode="json", exclude={"min_component_fraction", "region_priors"})
    metadata = json.dumps(fields | {"island_share": island_share})
    save_tensors(tmp_path / "model.safetensors", model.weights, {METADATA_KEY: metadata})
    assert load_model(tmp_path / "model.safetensors").metadata.min_component_fraction == expected
    assert ModelMetadata.model_validate_json(metadata).min_component_fraction == expected  # as an ONNX file is read


@pytest.mark.usefixtures("two_lesions")
def test_predict_filters_components_only_on_request_and_lists_them(cohort, tmp_path):
    (default,) = fedseg.predict(FORMAT_1_RUN, cohort / CASE, tmp_path / "default")
    (filtered,) = fedseg.predict(
        FORMAT_1_RUN, cohort / CASE, tmp_path / "out", inference=fedseg.Inference(island_share=0.2)
    )
    assert np.count_nonzero(read_nifti(filtered)[0]) < np.count_nonzero(read_nifti(default)[0])
    before, after = (read_table(path.parent / "volumes.csv")[0] for path in (default, filtered))
    assert "removed" not in before["note"]
    assert f"removed WT {float(before['WT_ml']) - float(after['WT_ml']):.3g} mL" in after["note"]
    with pytest.raises(FedsegError, match="island_share must be a fraction from 0 to 1, got 20"):
        fedseg.Inference(island_share=20)


@pytest.mark.usefixtures("two_lesions", "without_reports")
def test_run_and_evaluate_write_the_scores_before_filtering(train, cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("fedseg.commands.evaluate.write_report", lambda *_: None)
    run = train("run", "evaluation.island_share=0.2", "training.rounds=1")
    evaluation = fedseg.evaluate(run.path, cohort / read_table(run.cases)[0]["case"], tmp_path / "evaluation")
    for directory in (run, evaluation):
        filtered, raw = (read_table(path)[0] for path in (directory.cases, directory.raw_cases_path))
        removed_ml = float(raw["predicted_ml"]) - float(filtered["predicted_ml"])
        assert float(raw["removed_ml"]) == pytest.approx(removed_ml, rel=0.01)
        assert removed_ml > 0

    planned = PlannedSettings(target="cpu", settings={"evaluation.island_share": 0.2}, around=[])
    run.write_manifest(run.read_manifest().model_copy(update={"planned": planned}))
    assert load_run_context(run).model_metadata.min_component_fraction == 0, (
        "a resumed run drops what an older planner set"
    )


def test_personalized_models_use_the_volume_threshold_of_the_global_model(train, monkeypatch):
    monkeypatch.setattr("fedseg.runs.execution.choose_volume_threshold", lambda _: 1e9)
    predict_label_map(monkeypatch, lambda shape: np.full(shape, GLIOMA.get_label_index(GLIOMA.regions[-1].labels[0])))
    run = train("run", "evaluation.least_et_mm3=validation", "algorithm.name=fedbn", "training.rounds=1")
    assert {load_model(path).metadata.least_et_mm3 for path in run.path.glob("models/personal-*")} == {1e9}
    query = "region == 'ET' and model.str.startswith('personal-')"
    assert set(fedseg.read_scores(run).query(query)["predicted_ml"]) == {0}
    assert fedseg.read_scores(run.raw_cases_path).query(query)["predicted_ml"].min() > 0
