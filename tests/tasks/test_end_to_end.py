"""Train, predict, score and evaluate tasks other than the default, on tiny synthetic scans."""

import json
import shutil

import numpy as np
import pytest

import fedseg
from fedseg.support.tables import read_table
from tests.helpers import MODALITIES, TINY, has_same_weights, read_nifti, rewrite_nifti, skip_reports, write_nifti

AFFINE = np.diag([8.0, 8, 8, 1])
SIZE = 16
CASES = ("a1", "a2", "a3", "a4")
SETTINGS = ("mode=centralized", "training.rounds=1", "training.steps=3")


def make_phantom(case, channel_count, values):
    """Return the scans and the label of a sphere that contains one block per entry of `values`."""
    rng = np.random.default_rng(list(case.encode()))
    sphere = np.linalg.norm(np.indices((SIZE,) * 3) - 7.5, axis=0) < 7.5
    label = np.zeros(sphere.shape, np.uint8)
    for index, value in enumerate(values):
        label[4 + 2 * index : 6 + 2 * index, 5:10, 5:11] = value
    return [(sphere * rng.uniform(1, 2, sphere.shape) + label).astype(np.float32) for _ in range(channel_count)], label


def write_suffix_dataset(root, cases, names, values):
    for case in cases:
        scans, label = make_phantom(case, len(names), values)
        for name, voxels in zip((*names, "seg"), (*scans, label), strict=True):
            write_nifti(root / case / f"{case}_{name}.nii.gz", voxels, AFFINE)
    return root


def write_nnunet_dataset(root, labels, values, channel="MRI"):
    for case in CASES:
        (scan,), label = make_phantom(case, 1, values)
        write_nifti(root / f"imagesTr/{case}_0000.nii.gz", scan, AFFINE)
        write_nifti(root / f"labelsTr/{case}.nii.gz", label, AFFINE)
    (root / "dataset.json").write_text(json.dumps({"channel_names": {"0": channel}, "labels": labels}))
    return root


def read_dice(table):
    return {(row["case"], row["region"]): pytest.approx(float(row["dice"]), abs=1e-3) for row in read_table(table)}


def assert_commands_agree(run, data, output_directory):
    """Assert that the run, `score` and `evaluate` agree on the Dice, and return it by case and region."""
    fedseg.predict(run.path, data, output_directory / "predicted")
    sheet = fedseg.score(output_directory / "predicted", data, output_directory / "scores.csv")
    scored = {(case, score.region): score.dice for case, scores in sheet.cases.items() for score in scores}
    assert scored == read_dice(fedseg.evaluate(run.path, data, output_directory / "evaluated").cases)
    run_dice = read_dice(run.cases)
    assert run_dice == {key: scored[key] for key in run_dice} != {}
    assert any(scored.values())
    return scored


@pytest.fixture(autouse=True)
def without_any_report(without_reports, monkeypatch):
    monkeypatch.setattr("fedseg.commands.evaluate.write_report", lambda *_: None)


def test_two_channels_and_a_binary_mask_give_a_foreground_task(train, tmp_path):
    data = write_suffix_dataset(tmp_path / "data", CASES, ("t1ce", "flair"), [1, 1, 1])
    run = train("run", *SETTINGS, data=data)
    assert str(run.read_manifest().task) == "foreground from t1ce, flair"
    assert {region for _, region in assert_commands_agree(run, data, tmp_path)} == {"foreground"}


def test_brats_2024_learns_and_scores_its_cavity(train, tmp_path):
    cases = [f"BraTS-GLI-0000{number}-100" for number in range(4)]
    data = write_suffix_dataset(tmp_path / "data", cases, MODALITIES, [2, 1, 3, 4])
    run = train("run", *SETTINGS, data=data)
    assert_commands_agree(run, data, tmp_path)
    block_ml = 2 * 5 * 6 * 0.512
    volumes = {row["region"]: float(row["truth_ml"]) / block_ml for row in read_table(run.cases)}
    assert volumes == pytest.approx({"WT": 3, "TC": 2, "ET": 1, "RC": 1})


def test_ignored_voxels_affect_neither_weights_nor_scores(train, tmp_path, monkeypatch):
    data = write_nnunet_dataset(tmp_path / "data", {"background": 0, "gland": 1, "ignore": 2}, [1, 1, 2, 2])
    run = train("run", *SETTINGS, data=data)
    scored = assert_commands_agree(run, data, tmp_path)

    # An ignored voxel has no label to change, so the logits at those voxels are changed instead.
    from fedseg.training.loss import SegmentationLoss

    def with_other_logits(self, logits, batch, original=SegmentationLoss.__call__):
        assert not batch.annotated.all()
        return original(self, [logits[0].where(batch.annotated > 0, -3 * logits[0]), *logits[1:]], batch)

    monkeypatch.setattr(SegmentationLoss, "__call__", with_other_logits)
    assert has_same_weights(run.model(), train("other", *SETTINGS, data=data).model())

    for case in CASES:
        ignored = read_nifti(data / f"labelsTr/{case}.nii.gz")[0] == 2
        rewrite_nifti(
            tmp_path / f"predicted/{case}.nii.gz", lambda voxels, affine, ignored=ignored: (voxels ^ ignored, affine)
        )
    rescored = fedseg.score(tmp_path / "predicted", data, tmp_path / "rescored.csv").cases
    assert {(case, "gland"): scores[0].dice for case, scores in rescored.items()} == scored


@pytest.fixture(scope="module")
def softmax_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("softmax")
    data = write_nnunet_dataset(root / "data", {"background": 0, "head": 3, "tail": 7}, [3, 3, 7, 7])
    with skip_reports():
        return fedseg.run(TINY, data, root / "run", SETTINGS), data


def test_softmax_prediction_uses_the_label_values_of_the_data(softmax_run, tmp_path):
    run, data = softmax_run
    assert not run.read_manifest().task.overlapping
    assert_commands_agree(run, data, tmp_path)
    assert {0} < set(np.unique(read_nifti(tmp_path / "predicted/a1.nii.gz")[0])) <= {0, 3, 7}


def test_prediction_is_identical_for_all_input_layouts(softmax_run, tmp_path):
    run, data = softmax_run
    scan = data / "imagesTr/a1_0000.nii.gz"
    for name in ("plain/a1.nii.gz", "numbered/a1_0000.nii.gz"):
        write_nifti(tmp_path / name, *read_nifti(scan))
    (tmp_path / "cases.csv").write_text(f"case,mri\na1,{scan}\n")
    (expected,) = fedseg.predict(run.path, scan, tmp_path / "expected")
    for index, name in enumerate(("plain", "numbered", "plain/a1.nii.gz", "cases.csv")):
        (path,) = fedseg.predict(run.path, tmp_path / name, tmp_path / f"out{index}")
        assert path.name == "a1.nii.gz"
        assert np.array_equal(read_nifti(path)[0], read_nifti(expected)[0])


def test_evaluation_accepts_renumbered_labels_and_a_missing_descriptor(softmax_run, tmp_path):
    run, data = softmax_run
    expected = read_dice(fedseg.evaluate(run.path, data, tmp_path / "original").cases)
    other = shutil.copytree(data, tmp_path / "other")
    for path in other.glob("labelsTr/*"):
        rewrite_nifti(path, lambda voxels, affine: (np.uint8([0, 0, 0, 2, 0, 0, 0, 1])[voxels], affine))
    (other / "dataset.json").write_text(json.dumps({"modality": {"0": "mri"}, "labels": {"1": "Tail", "2": "HEAD"}}))
    bare = shutil.copytree(data, tmp_path / "bare", ignore=shutil.ignore_patterns("*.json"))
    for root in (other, bare):
        rows = read_table(fedseg.evaluate(run.path, root, tmp_path / f"{root.name} evaluated").cases)
        assert {(row["case"], row["region"]): float(row["dice"]) for row in rows} == expected

    (other / "dataset.json").unlink()
    with pytest.raises(fedseg.FedsegError, match="cannot be inferred from its file name or from the values 1, 2"):
        fedseg.evaluate(run.path, other, tmp_path / "rejected")
