import json

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import fedseg
from fedseg.data.cohort.loading import load_cohort
from fedseg.data.config import DataSettings
from fedseg.data.hounsfield import can_be_ct, convert_to_hounsfield, is_certainly_ct, sample_voxels
from fedseg.imaging.nifti import read_volume
from fedseg.tasks.config import TaskSettings
from fedseg.tasks.task import Channel, IntensityWindow
from tests.deployment.fake_connection import FakeConnection
from tests.helpers import TINY, read_nifti, rewrite_nifti, write_nifti
from tests.planning.ct_scans import write_ct_case

CT = Channel(name="CT", normalisation="ct")
# A conversion from Hounsfield units, and the cause that the error message must contain.
OTHER_UNITS = {
    "soft-tissue window": (lambda hu: np.rint((hu.clip(-160, 240) + 160) * 255 / 400), "windowed to 0-255"),
    "full-range window": (lambda hu: np.rint((hu.clip(-1024, 3071) + 1024) * 255 / 4095), "windowed to 0-255"),
    "unit range": (lambda hu: (hu.clip(-1000, 1000) + 1000) / 2000, "normalized"),
    "z-scores": (lambda hu: (hu - hu.mean()) / hu.std(), "normalized"),
    "offset of 1000": (lambda hu: hu.clip(min=-1000) + 1000, "offset of about 1000"),
    "intercept applied twice": (lambda hu: hu.clip(min=-1024) - 1024, "applied twice"),
}


def convert_scan(voxels, channel=CT):
    return convert_to_hounsfield(voxels, channel, "the scan", [])


def write_dataset(root, channel_names, build_channels=lambda index, hu: [hu], case_count=4):
    """`build_channels` returns a case's scans from its index and a synthetic CT."""
    for index in range(case_count):
        write_ct_case(root, f"p{index}")
        hu, affine = read_nifti(root / f"imagesTr/p{index}_0000.nii.gz")
        for number, scan in enumerate(build_channels(index, hu.astype(np.float32))):
            write_nifti(root / f"imagesTr/p{index}_{number:04d}.nii.gz", scan, affine)
    fields = {"channel_names": dict(enumerate(channel_names)), "labels": {"background": 0, "organ": 1}}
    (root / "dataset.json").write_text(json.dumps(fields))
    return root


def to_mri(hu):
    return (hu + 100).clip(min=0) * 9


@pytest.fixture(scope="module")
def real_cts(real_data):
    names = ["dicom/totalsegmentator/example_ct_sm.nii.gz", "nrrd/CTChest4.nrrd"]
    names += [f"dicom/ibsi-sts/nifti/{patient}/CT_image.nii.gz" for patient in ("STS_008", "STS_002")]
    return [sitk.GetArrayFromImage(sitk.ReadImage(real_data / "formats" / name)).astype(np.float32) for name in names]


def test_real_ct_is_accepted_unchanged_also_when_cropped_clipped_or_masked(real_cts):
    for hu in real_cts:
        center = hu[tuple(slice(3 * size // 8, 5 * size // 8) for size in hu.shape)]
        assert is_certainly_ct(sample_voxels(hu))
        clipped = [hu.clip(*window) for window in ((-175, 250), (-17, 201), (0, 80), (0, 200))]
        for scan in (hu, center, *clipped, np.where(hu > -150, hu, 0)):
            assert convert_scan(scan) is scan


def test_soft_organs_of_a_real_ct_are_accepted_when_masked_with_zero(real_cts, real_data):
    path = real_data / "formats/dicom/totalsegmentator/example_seg_fast.nii.gz"
    organs = sitk.GetArrayFromImage(sitk.ReadImage(path))
    for value in (1, 2, 5, 10, 11):  # spleen, kidney, liver and two lung lobes
        assert can_be_ct(sample_voxels(np.where(organs == value, real_cts[0], 0))), value


def test_mri_that_interpolation_or_noise_made_negative_is_rejected(real_data):
    for pattern in ("acdc/imagesTr/*", "fets2021-2mm/*/*_t1.*"):
        mri = read_volume(min(real_data.glob(pattern))).voxels.astype(np.float32)
        mri *= 800 / np.percentile(mri, 99.5)
        for scan in (ndimage.shift(mri, 0.5), mri + np.random.default_rng(0).normal(0, 15, mri.shape)):
            assert scan.min() < -20
            with pytest.raises(fedseg.FedsegError, match="probably an MRI"):
                convert_scan(scan)


@pytest.mark.parametrize("offset", [1024, 32768])
def test_offset_is_subtracted_only_if_the_air_peak_determines_it(offset, real_cts):
    *with_air, without_air = real_cts
    for hu in (*with_air, with_air[1].clip(min=-2048)):
        assert np.array_equal(convert_scan(hu + offset), hu)
    with pytest.raises(fedseg.FedsegError, match="not in Hounsfield units"):
        convert_scan(without_air + offset)


@pytest.mark.parametrize("units", OTHER_UNITS)
def test_real_ct_in_other_units_is_rejected_with_the_cause(units, real_cts):
    transform, cause = OTHER_UNITS[units]
    for hu in real_cts:
        with pytest.raises(fedseg.FedsegError, match=cause):
            convert_scan(transform(hu))


def test_real_mri_and_pet_are_not_classified_as_ct(real_data):
    patterns = ["*/imagesTr/*0*", "fets2021-2mm/*7/*_t[12]*", "formats/dicom/ibsi-sts/nifti/*/[MP]*_image*"]
    paths = [path for pattern in patterns for path in sorted(real_data.glob(pattern))]
    assert len(paths) > 100
    for path in paths:
        sample = sample_voxels(read_volume(path).voxels)
        assert not can_be_ct(sample), path
        at_the_offset = sample * 1024 / np.median(sample[sample > sample.mean()])
        assert not is_certainly_ct(at_the_offset), path


@pytest.mark.parametrize(
    ("low", "high", "expected_shift"), [(-17, 201, -1024), (20, 90, -1024), (1007, 1225, 0), (30, 1100, 0)]
)
def test_model_of_format_2_gets_the_units_that_its_window_implies(low, high, expected_shift, real_cts):
    channel = CT.with_window(IntensityWindow(low=low, high=high, mean=(low + high) / 2, deviation=30))
    scan = real_cts[0] + 1024
    assert np.array_equal(convert_scan(scan, channel), scan + expected_shift)


def test_check_rejects_mri_among_ct_and_converts_an_offset(tmp_path, caplog):
    transforms = {1: to_mri, 2: lambda hu: hu + 1024}
    data = write_dataset(tmp_path, ["CT"], lambda index, hu: [transforms.get(index, np.copy)(hu)])
    caplog.set_level("INFO", "fedseg")
    (problem,) = fedseg.check(data).problems
    assert problem.startswith("p1: the CT scan")
    assert "MRI" in problem
    assert "converted to Hounsfield units: p2" in caplog.text


@pytest.mark.parametrize(
    ("name", "transform", "expected"),
    [
        ("arterial", np.copy, "ct"),
        ("arterial", lambda hu: hu + 1024, "ct"),
        ("CECT", lambda hu: hu.clip(-175, 250), "ct"),
        ("arterial", to_mri, "zscore"),
        ("zscore", np.copy, "zscore"),
    ],
)
def test_ct_is_detected_unless_a_normalisation_is_declared(name, transform, expected, tmp_path):
    data = write_dataset(tmp_path, [name], lambda _, hu: [transform(hu)])
    assert load_cohort(data, DataSettings()).task.channels[0].normalisation == expected


def test_detected_ct_keeps_the_normalisation_of_an_earlier_run(tmp_path):
    task = load_cohort(write_dataset(tmp_path, ["arterial"]), DataSettings()).task
    resumed = TaskSettings(normalisation="robust").apply(task).with_windows([None])
    assert resumed.channels == (Channel(name="arterial", normalisation="robust"),)


def test_single_ct_among_mri_gets_a_warning(tmp_path):
    data = write_dataset(tmp_path, ["T2"], lambda index, hu: [hu if index == 2 else to_mri(hu)])
    (warning,) = fedseg.check(data).suspicions
    assert warning.startswith("1 of 4 cases have a CT in the channel t2")


@pytest.mark.parametrize("sigma", [0, 1.5])
def test_blank_scan_is_rejected_unless_its_channel_is_a_prompt(sigma, tmp_path):
    def build_channels(index, hu):
        clicks = ndimage.gaussian_filter((hu == hu.max()).astype(np.float32), (sigma, sigma, sigma / 2), truncate=9)
        return [hu, to_mri(hu) * (index != 3), clicks * (index != 0)]

    (problem,) = fedseg.check(write_dataset(tmp_path, ["CT", "PET", "clicks"], build_channels)).problems
    assert problem.startswith("p3: the PET scan")
    assert "is blank" in problem


@pytest.mark.parametrize(
    ("name", "build_prompt"),
    [
        ("distance_prompt", lambda hu: ndimage.distance_transform_edt(hu < 50).astype(np.float32)),
        ("noNorm", lambda hu: ndimage.gaussian_filter((hu > 50).astype(np.float32), 4)),
        ("BG", np.zeros_like),
    ],
)
def test_dense_or_always_blank_prompt_is_accepted_by_its_name_or_range(name, build_prompt, tmp_path):
    data = write_dataset(tmp_path, ["CT", name], lambda index, hu: [hu, build_prompt(hu) * index], case_count=2)
    assert not fedseg.check(data).problems


def test_bright_brain_on_a_background_of_air_is_not_detected_as_ct(real_data):
    mri = sample_voxels(read_volume(min(real_data.glob("fets2021-2mm/*/*_flair.*"))).voxels)
    assert not is_certainly_ct(np.where(mri > 0, mri * 150 / np.median(mri[mri > 0]), -1000))


@pytest.mark.parametrize("scale", [80, 1e-9])
def test_unnormalised_channel_outside_float16_is_rejected(scale, tmp_path):
    data = write_dataset(tmp_path, ["CT", "noNorm"], lambda index, hu: [hu, to_mri(hu) * (scale if index else 1)], 2)
    (problem,) = fedseg.check(data).problems
    assert "p1_0001.nii.gz" in problem
    assert "65,504" in problem


def test_prediction_checks_each_channel_as_training_did(tmp_path, without_reports):
    def build_channels(index, hu):
        return [hu, to_mri(hu) / 600, (hu > 140).astype(np.float32) * (index != 0)]

    data = write_dataset(tmp_path / "data", ["CT", "CT", "clicks"], build_channels)
    settings = ["mode=centralized", "data.spacing=4", "training.rounds=1", "training.steps=1"]
    model = fedseg.load(fedseg.run(TINY, data, tmp_path / "run", settings).path)
    (hu, affine), (pet, _), (clicks, _) = (read_nifti(data / f"imagesTr/p0_000{index}.nii.gz") for index in range(3))
    expected = model.probabilities([hu, pet, clicks], affine)
    assert np.array_equal(model.probabilities([hu + 1024, pet, clicks], affine), expected)
    with pytest.raises(fedseg.FedsegError, match=r"CT_0 scan .* is not in Hounsfield units"):
        model.predict([to_mri(hu), pet, clicks], affine)
    with pytest.raises(fedseg.FedsegError, match=r"CT_1 scan .* is in Hounsfield units, but the training scans"):
        model.predict([hu, hu + 1, clicks], affine)


def test_remote_sites_detect_convert_and_reject_ct_like_a_simulation(tmp_path, caplog):
    data = write_dataset(tmp_path / "data", ["arterial"], lambda index, hu: [hu + 1024 * (index % 2)])
    (data / "partition.csv").write_text("case,client\np0,a\np2,a\np1,b\np3,b\n")
    settings = ["data.spacing=4", "training.rounds=1", "training.steps=1"]
    run = FakeConnection(tmp_path / "first/federation", data, ["a", "b"], []).run(*settings)
    (window,) = run.read_manifest().task.windows
    assert window.is_hounsfield
    assert window.mean == pytest.approx(100, abs=3)

    rewrite_nifti(data / "imagesTr/p2_0000.nii.gz", lambda hu, affine: (to_mri(hu), affine))
    with pytest.raises(fedseg.FedsegError, match="Site a cannot take part"):
        FakeConnection(tmp_path / "second/federation", data, ["a", "b"], []).run(*settings)
    assert "p2_0000.nii.gz is not in Hounsfield units" in caplog.text
