import shutil

import nibabel as nib
import numpy as np
import pytest

import fedseg
from fedseg import FedsegError, Inference
from fedseg.support.tables import read_table
from tests.helpers import FORMAT_1_RUN, MODALITIES, get_scan_path, read_nifti, write_partition

CASE = "FeTS21_Test_010"


def predict_one_case(model, data, output_directory, **options):
    (path,) = fedseg.predict(model, data, output_directory, **options)
    return read_nifti(path)


def test_predict_and_score_reproduce_the_scores_of_the_run(finished_run, cohort, tmp_path):
    fedseg.predict(finished_run.path, cohort, tmp_path)
    scored = fedseg.score(tmp_path, cohort, tmp_path / "scores.csv").cases
    for row in read_table(finished_run.cases):
        (score,) = (score for score in scored[row["case"]] if score.region == row["region"])
        assert score.dice == pytest.approx(float(row["dice"]), abs=1e-3)


def test_prediction_is_equivariant_to_reorientation(cohort, tmp_path):
    orientation = np.array([[2, -1], [0, 1], [1, -1]])
    for modality in MODALITIES:
        nib.save(
            nib.load(get_scan_path(cohort, CASE, modality)).as_reoriented(orientation), tmp_path / f"x_{modality}.nii"
        )
    expected = nib.Nifti1Image(*predict_one_case(FORMAT_1_RUN, cohort / CASE, tmp_path / "plain")).as_reoriented(
        orientation
    )
    voxels, affine = predict_one_case(FORMAT_1_RUN, tmp_path, tmp_path / "reoriented")
    assert voxels.any()
    assert np.array_equal(voxels, expected.dataobj)
    assert np.array_equal(affine, nib.load(tmp_path / "x_t1.nii").affine)


def test_brats_2023_input_gets_label_3_for_et(finished_run, real_data, tmp_path):
    case = real_data / "odd" / "BraTS-GLI-00001-000"
    voxels, affine = predict_one_case(finished_run.path, case, tmp_path)
    assert (voxels.shape, voxels.max()) == ((240, 240, 155), 3)
    assert np.array_equal(affine, nib.load(next(case.iterdir())).affine)


def test_volumes_probabilities_overlays_and_ensembles(cli, finished_run, cohort, tmp_path):
    def predict_probabilities(name, *arguments):
        result = cli("predict", *arguments, cohort / CASE, "--out", tmp_path / name, "--probabilities", "--overlays")
        assert result.exit_code == 0
        return read_nifti(tmp_path / name / "probabilities" / f"{CASE}_probabilities.nii.gz")[0]

    mean = (predict_probabilities("a", FORMAT_1_RUN) + predict_probabilities("b", finished_run.path)) / 2
    np.testing.assert_allclose(
        predict_probabilities("both", "--ensemble", finished_run.model(), FORMAT_1_RUN), mean, atol=1e-6
    )
    voxels, (row,) = read_nifti(tmp_path / "a" / f"{CASE}.nii.gz")[0], read_table(tmp_path / "a" / "volumes.csv")
    assert float(row["TC_ml"]) == pytest.approx(np.isin(voxels, (1, 4)).sum() * 0.064)
    assert (row["labels"], row["note"]) == ("fets", "synthetic")
    assert (tmp_path / "a" / "overlays" / f"{CASE}.png").read_bytes().startswith(b"\x89PNG")


def test_invalid_case_sets_the_exit_status_and_other_cases_are_written(cli, writable_cohort, tmp_path):
    get_scan_path(writable_cohort, CASE, "t2").unlink()
    result = cli("predict", FORMAT_1_RUN, writable_cohort, "--out", tmp_path / "out")
    assert (result.exit_code, len(list((tmp_path / "out").glob("*.nii.gz")))) == (1, 10)
    assert f"{CASE}: no t2 scan" in result.stderr


def test_volume_table_with_other_columns_is_never_overwritten(cohort, tmp_path):
    content = "case,WT_ml,TC_ml,ET_ml,labels,note\nother,1,1,1,fets,\n"
    (tmp_path / "volumes.csv").write_text(content)
    with pytest.raises(FedsegError, match="does not have this model's columns"):
        fedseg.predict(FORMAT_1_RUN, cohort / CASE, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_ground_truth_file_is_never_overwritten(cohort, tmp_path):
    shutil.copy(get_scan_path(cohort, CASE, "seg"), tmp_path / f"{CASE}.nii.gz")
    with pytest.raises(FedsegError, match="not a fedseg prediction"):
        fedseg.predict(FORMAT_1_RUN, cohort / CASE, tmp_path)


def test_missing_channel_requires_modality_dropout(train, writable_cohort, tmp_path):
    with pytest.raises(FedsegError, match="modality_dropout"):
        fedseg.predict(FORMAT_1_RUN, writable_cohort, tmp_path / "out", inference=Inference(without=["t1"]))
    model = train("run", "augmentation.modality_dropout=0.3").path
    all_channels = predict_one_case(model, writable_cohort / CASE, tmp_path / "all")[0]
    ignored = predict_one_case(
        model, writable_cohort / CASE, tmp_path / "ignored", inference=Inference(without=["t1"])
    )[0]
    get_scan_path(writable_cohort, CASE, "t1").unlink()
    assert np.array_equal(predict_one_case(model, writable_cohort / CASE, tmp_path / "absent")[0], ignored)
    assert not np.array_equal(all_channels, ignored)
    assert read_table(tmp_path / "absent" / "volumes.csv")[0]["note"] == "synthetic no-t1"

    rows = read_table(
        fedseg.evaluate(model, writable_cohort, tmp_path / "scored", inference=Inference(without=["t1", "t2"])).cases
    )
    assert rows[0]["cohort"].endswith("11 without t1, 11 without t2, excluding 6 training case(s)")


def test_volume_threshold_is_stored_in_the_model(train, cohort, tmp_path):
    run = train("run", "evaluation.least_et_mm3=1e9")
    assert 4 not in predict_one_case(run.path, cohort / CASE, tmp_path / "out")[0]
    postprocessed, raw = (
        {row["predicted_ml"] for row in read_table(path) if row["region"] == "ET"}
        for path in (run.cases, run.raw_cases_path)
    )
    assert postprocessed == {"0.0"} != raw
    fedseg.report([run.path], tmp_path / "report")
    assert len(read_table(tmp_path / "report/tables/unseen-postprocessing.csv")) == 2


def test_evaluate_recognizes_renamed_training_cases(finished_run, cohort, tmp_path):
    splits = {row["case"]: row["split"] for row in read_table(finished_run.path / "split.csv")}
    aliases = {f"Brats18_{index}": case for index, case in enumerate(splits)}
    (tmp_path / "other").mkdir()
    for alias, case in aliases.items():
        for role in (*MODALITIES, "seg"):
            shutil.copy(get_scan_path(cohort, case, role), tmp_path / "other" / f"{alias}_{role}.nii.gz")
    partition = write_partition(tmp_path / "sites.csv", [(alias, "North") for alias in aliases])
    output = fedseg.evaluate(finished_run.path, tmp_path / "other", tmp_path / "out", partition)
    assert {aliases[row["case"]]: row["split"] for row in read_table(output.cases)} == splits
    assert "excluding 6 training case(s)" in output.report.read_text()
    with pytest.raises(FedsegError, match="contains a run"):
        fedseg.evaluate(finished_run.path, cohort, finished_run.path)
