"""DICOM, NRRD, MetaImage and directories of masks, from discovery to the loaded case."""

import copy
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.encaps import encapsulate
from pydicom.uid import JPEGLosslessSV1, JPEGLSLossless, RLELossless

import fedseg
from fedseg.data.cache import compute_content_key
from fedseg.data.cohort.loading import load_cohort
from fedseg.data.config import DataSettings
from fedseg.data.discovery import discover_cases
from fedseg.data.io import load_case
from fedseg.errors import FedsegError
from fedseg.imaging.alignment import resample_scan
from fedseg.imaging.readers import read_volume
from fedseg.support.tables import read_table
from tests.dicom_files import save_dataset, trace_box, write_rtstruct, write_seg, write_series
from tests.helpers import MINIMAL, has_same_weights

# These arrays have the axis order that volumes have in memory.
SHAPE = (12, 20, 24)
LIVER = np.s_[2:10, 4:16, 5:19]
TUMOR = np.s_[4:7, 8:12, 9:14]
TASK = 'channels = ["CT"]\nlabels = { liver = 1, tumor = 2 }\n'


def make_mask(box):
    mask = np.zeros(SHAPE, bool)
    mask[box] = True
    return mask


MASKS = {"Tumor": make_mask(TUMOR), "liver": make_mask(LIVER)}
LABEL_MAP = (make_mask(LIVER) * 1 + make_mask(TUMOR)).astype(np.uint8)


def make_ct(seed=0):
    voxels = np.full(SHAPE, -1000)
    voxels[:, 2:-2, 2:-2] = np.random.default_rng(seed).integers(-100, 100, (12, 16, 20))
    return (voxels + 80 * LABEL_MAP).astype(np.int16)


def write_image(path, voxels, spacing=(3, 2, 2), origin=(0, 0, 0), **fields):
    """Write any format with SimpleITK. `spacing` is in array order, and `origin` is LPS."""
    image = sitk.GetImageFromArray(voxels.astype(np.uint8) if voxels.dtype == bool else voxels, voxels.ndim == 4)
    image.SetSpacing(spacing[::-1])
    image.SetOrigin(origin)
    for key, value in fields.items():
        image.SetMetaData(key, str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def write_slicer_file(path):
    """Write MASKS in two layers that use the same value, cropped to the liver."""
    fields = {
        f"Segment{index}_{key}": value
        for index, name in enumerate(MASKS)
        for key, value in {"Name": name, "Layer": index, "LabelValue": 1}.items()
    }
    layers = np.stack([mask[LIVER] for mask in MASKS.values()], axis=-1).astype(np.uint8)
    write_image(path, layers, origin=(10, 8, 6), **fields)


def write_masks(directory):
    for name, mask in MASKS.items():
        write_image(directory / f"{name}.nii.gz", mask)


def write_contours(path, series):
    return write_rtstruct(path, series, {"Tumor": trace_box(TUMOR), "liver": trace_box(LIVER)})


def load_cases(root):
    cohort = load_cohort(root, DataSettings(validation_share=0.0))
    assert not cohort.problems
    return cohort.task, [member.case for member in cohort.members]


def load_only_case(root):
    task, (case,) = load_cases(root)
    return load_case(case, task, with_label=bool(case.label))


def write_task(root, text=TASK):
    (root / "task.toml").write_text(text)


DICOM_LABELS = {
    "binary": lambda root, series: write_seg(root / "seg" / "1", series, MASKS),
    "fractional": lambda root, series: write_seg(
        root / "1.dcm", series, {name: np.where(mask, 0.6, 0.4) for name, mask in MASKS.items()}, "FRACTIONAL"
    ),
    "labelmap": lambda root, series: write_seg(
        root / "1.dcm", series, {"tumor": LABEL_MAP == 2, "liver": LABEL_MAP == 1}, "LABELMAP"
    ),
    "one file per segment": lambda root, series: [
        write_seg(root / f"{name}.dcm", series, {name.lower(): mask}) for name, mask in MASKS.items()
    ],
    "rtstruct": lambda root, series: write_contours(root / "RS", series),
    "slicer": lambda root, _: write_slicer_file(root / "Segmentation.seg.nrrd"),
}


@pytest.mark.parametrize("has_task", [True, False])
@pytest.mark.parametrize("kind", DICOM_LABELS)
def test_series_and_its_segments_are_read_exactly(kind, has_task, tmp_path):
    DICOM_LABELS[kind](tmp_path / "p1", write_series(tmp_path / "p1/series", make_ct()))
    if has_task:
        write_task(tmp_path)
    task, (case,) = load_cases(tmp_path)
    assert [label.lower() for label in task.labels] == ["liver", "tumor"]
    assert (task.channel_names, task.channels[0].normalisation) == (("CT",), "ct")
    loaded = load_case(case, task, with_label=True)
    assert np.array_equal(loaded.label_map, LABEL_MAP)
    assert np.array_equal(loaded.image[0], make_ct()[loaded.bounding_box])
    assert loaded.grid.spacing == (3, 2, 2)


FILE_LAYOUTS = {
    "ct.nii.gz": lambda root: write_masks(root / "segmentations"),
    "ct.mha": lambda root: write_masks(root / "masks"),
    "5 Abdomen.nrrd": lambda root: write_slicer_file(root / "Segmentation_1.seg.nrrd"),
    "p1.mhd": lambda root: write_slicer_file(root / "p1.seg.nrrd"),
}


@pytest.mark.parametrize("has_task", [True, False])
@pytest.mark.parametrize("name", FILE_LAYOUTS)
def test_file_and_its_segments_are_read_exactly(name, has_task, tmp_path, caplog):
    write_image(tmp_path / "p1" / name, make_ct())
    FILE_LAYOUTS[name](tmp_path / "p1")
    if has_task:
        write_task(tmp_path)
    task, (case,) = load_cases(tmp_path)
    assert (case.id, task.channels[0].normalisation) == ("p1", "ct")
    assert np.array_equal(load_case(case, task, with_label=True).label_map, LABEL_MAP)
    assert "skipped" not in caplog.text


def test_nifti_takes_precedence_over_the_files_that_it_was_converted_from(tmp_path, caplog):
    write_task(tmp_path)
    write_contours(tmp_path / "raw/RS", write_series(tmp_path / "raw", make_ct()))
    for name in ("p1_ct.nii.gz", "p1_ct.mha", "p2_ct.mha"):
        write_image(tmp_path / name, make_ct())
    write_image(tmp_path / "p1_seg.nii.gz", LABEL_MAP)
    _, (case,) = load_cases(tmp_path)
    assert case.images["CT"].path.name == "p1_ct.nii.gz"
    assert "13 DICOM file(s) are skipped" in caplog.text


def test_segments_may_be_named_after_nested_regions(tmp_path):
    write_task(tmp_path, TASK + 'regions = { organ = ["liver", "tumor"], mass = ["tumor"] }')
    write_image(tmp_path / "p1/ct.nrrd", make_ct())
    for name in ("organ", "mass"):
        write_image(tmp_path / f"p1/{name}.nrrd", make_mask(TUMOR))
    assert np.array_equal(load_only_case(tmp_path).label_map, 2 * make_mask(TUMOR))


def test_inner_contour_is_a_hole_and_unknown_structures_are_reported(tmp_path):
    write_task(tmp_path)
    series = write_series(tmp_path, make_ct())
    write_rtstruct(tmp_path / "RS", series, {"LIVER": trace_box(LIVER) + trace_box(TUMOR), "Tumour": trace_box(TUMOR)})
    loaded = load_only_case(tmp_path)
    assert np.array_equal(loaded.label_map, LABEL_MAP == 1)
    assert "no segment named tumor" in loaded.warnings[0]
    assert "Tumour match no label" in loaded.warnings[0]


@pytest.mark.parametrize("write_label", [write_contours, lambda path, series: write_seg(path, series, MASKS)])
def test_label_of_a_coarser_series_fills_the_slices_between_its_own(write_label, tmp_path):
    write_task(tmp_path)
    write_series(tmp_path, make_ct().repeat(3, axis=0), spacing=(1, 2, 2), origin=(0, 0, -1))
    write_label(tmp_path / "label", write_series(tmp_path, make_ct(), number=3, Modality="PT"))
    assert np.array_equal(load_only_case(tmp_path).label_map, LABEL_MAP.repeat(3, axis=0))


def test_contours_follow_a_gantry_tilt(tmp_path):
    series = write_series(tmp_path, make_ct())
    shear = np.array([[1, 0, 0], [0, 1, 0.4], [0, 0, 1]])
    for path in tmp_path.iterdir():
        dataset = pydicom.dcmread(path)
        dataset.ImagePositionPatient = (shear @ dataset.ImagePositionPatient).round(4).tolist()
        save_dataset(path, dataset)
    write_rtstruct(tmp_path / "RS", series, {"liver": [polygon @ shear.T for polygon in trace_box(LIVER)]})
    assert np.array_equal(load_only_case(tmp_path).label_map, make_mask(LIVER))


@pytest.mark.parametrize("syntax", [JPEGLSLossless, RLELossless])
def test_compressed_slices_are_rescaled_separately(syntax, tmp_path):
    stored = make_ct() + 1000
    for index, dataset in enumerate(write_series(tmp_path / "raw", stored)):
        dataset.update({"RescaleSlope": 0.25 if index else 1, "RescaleIntercept": -5})
        dataset.compress(syntax)
        save_dataset(tmp_path / "compressed" / str(index), dataset)
    assert np.array_equal(read_volume(tmp_path / "compressed").voxels, np.concatenate([stored[:1], stored[1:] / 4]) - 5)


def use_lossless_jpeg(directory, series):
    series[0].file_meta.TransferSyntaxUID = JPEGLosslessSV1
    series[0].PixelData = encapsulate([bytes(10)])
    save_dataset(directory / "IM2-0-0", series[0])


FAULTS = {
    "1 missing slice": lambda directory, _: next(directory.glob("*-5")).unlink(),
    "truncated or corrupt": lambda directory, _: (path := next(directory.glob("*-11"))).write_bytes(
        path.read_bytes()[:140]
    ),
    "pip install pylibjpeg": use_lossless_jpeg,
    "has the segments body, but the labels are liver, tumor": lambda directory, series: write_rtstruct(
        directory / "RS", series, {"body": trace_box(LIVER)}
    ),
    "several segmentations that each have": lambda directory, series: write_contours(directory / "RS2", series),
    "outside the scan's field of view": lambda directory, series: write_rtstruct(
        directory / "RS", series, {"liver": trace_box(np.s_[8:16, 4:9, 4:9])}
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_error_names_the_cause_but_not_the_patient(message, tmp_path, caplog):
    write_task(tmp_path)
    directory = tmp_path / "Doe_Jane_MRN4711"
    series = write_series(directory, make_ct())
    write_contours(directory / "RS", series)
    write_image(directory / "Doe.hdr", LABEL_MAP)
    FAULTS[message](directory, series)
    (problem,) = fedseg.check(tmp_path).problems
    assert message in problem
    for identifier in ("Doe", "4711", series[0].SeriesInstanceUID):
        assert identifier not in problem + caplog.text


def test_manifest_rejects_a_segmentation_of_another_study(tmp_path):
    write_series(tmp_path / "a", make_ct())
    write_contours(tmp_path / "RS", write_series(tmp_path / "b", make_ct(1), study=2))
    (tmp_path / "cases.csv").write_text("case,CT,seg\np1,a,RS\np2,b,RS\np3,.,RS\n")
    problems = sorted(fedseg.check(tmp_path / "cases.csv").problems)
    assert [problem[:2] for problem in problems] == ["p1", "p3"]
    assert "another DICOM frame of reference" in problems[0]
    assert "several DICOM series" in problems[1]


def test_export_is_grouped_by_patient_and_its_source_table_is_a_manifest(tmp_path, caplog):
    root = tmp_path / "export"
    for seed, (patient, study, directory) in enumerate([("A", 1, "x"), ("A", 2, "x"), ("B", 1, "x"), ("C", 1, "test")]):
        directory = root / directory / str(seed)
        write_contours(directory / "RS", write_series(directory, make_ct(seed), patient, study))
        write_series(directory, make_ct()[:2], patient, study, number=1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
        write_series(directory, make_ct(9)[:3], patient, study, number=3)
    shutil.copytree(root / "x/0", root / "copy")
    (root / "DICOMDIR").write_bytes(bytes(128) + b"DICM")
    members = load_cohort(root, DataSettings(validation_share=0.0)).members
    assert len(members) == 4
    assert len({member.case.patient for member in members}) == 3
    assert [member.split for member in members].count("unseen") == 1
    assert "4 DICOM case(s) have no segmentation" in caplog.text

    assert not fedseg.check(root, sources=tmp_path / "cases.csv").problems
    task, cases = load_cases(tmp_path / "cases.csv")
    keys = {member.case.id: compute_content_key(member.case, task, "") for member in members}
    assert {case.id: compute_content_key(case, task, "") for case in cases} == keys
    assert len({case.patient for case in cases}) == 3


def test_channels_are_matched_by_description_and_resampled_by_geometry(tmp_path):
    write_task(tmp_path, 'channels = { T2 = "none", ADC = "none" }\nlabels = { liver = 1, tumor = 2 }')
    series = write_series(tmp_path, make_ct(), Modality="MR", SeriesDescription="t2_tse_tra")
    write_series(tmp_path, make_ct(1), number=3, Modality="MR", SeriesDescription="t2_flair_tra")
    write_contours(tmp_path / "RS", series)
    # Each voxel has its x coordinate, which linear interpolation preserves.
    ramp = np.broadcast_to(-4 + 4 * np.arange(14), (6, 10, 14))
    adc_tags = {
        "number": 4,
        "spacing": (6, 4, 4),
        "origin": (-4, 1, 1),
        "Modality": "MR",
        "ImageType": ["DERIVED", "ADC"],
    }
    write_series(tmp_path, ramp, **adc_tags)
    loaded = load_only_case(tmp_path)
    assert not loaded.warnings
    np.testing.assert_allclose(loaded.image[1], np.broadcast_to(2 * np.arange(24), SHAPE), atol=1e-4)

    write_series(tmp_path, ramp, **adc_tags, FrameOfReferenceUID="1.2.3")
    assert "frames of reference differ" in fedseg.check(tmp_path).problems[0]
    write_series(tmp_path, ramp, **adc_tags | {"origin": (0, 0, 30)})
    assert "overlap by only" in fedseg.check(tmp_path).problems[0]


@pytest.mark.parametrize(
    ("role", "voxels", "geometry", "message"),
    [
        ("seg", LABEL_MAP[LIVER], {"origin": (10, 8, 6)}, None),
        ("seg", LABEL_MAP.repeat(2, axis=2), {"origin": (-0.5, 0, 0), "spacing": (3, 2, 1)}, None),
        ("seg", LABEL_MAP[LIVER], {}, "not co-registered"),  # cropped without updating the origin
        ("seg", LABEL_MAP, {"origin": (4, 0, 0)}, "not co-registered"),
        ("seg", LABEL_MAP, {"spacing": (3, 1, 1)}, "not co-registered"),
        ("PET", make_ct(1), {"origin": (4, 0, 0)}, "not co-registered"),
        ("PET", make_ct(1)[:, ::2, ::2], {"origin": (40, 0, 0), "spacing": (3, 4, 4)}, "overlap by only"),
        ("PET", make_ct(1)[:, ::2, ::2], {"origin": (1, 1, 0), "spacing": (3, 4, 4)}, "Suspicious"),
    ],
)
def test_nifti_grids_are_resampled_only_if_plausible(role, voxels, geometry, message, tmp_path, caplog):
    write_task(tmp_path, TASK.replace('"CT"', '"CT", "PET"'))
    for name, default in {"CT": make_ct(), "PET": make_ct(1), "seg": LABEL_MAP}.items():
        write_image(tmp_path / f"p1_{name}.nii.gz", default)
    write_image(tmp_path / f"p1_{role}.nii.gz", voxels, **geometry)
    if message:
        assert message in " ".join([*fedseg.check(tmp_path).problems, caplog.text])
    else:
        assert np.array_equal(load_only_case(tmp_path).label_map, LABEL_MAP)


def test_real_channel_is_rejected_if_its_anatomy_is_displaced(real_data, tmp_path):
    write_task(tmp_path, 'channels = ["T2", "ADC"]\nlabels = { lesion = 1 }')
    shutil.copy(real_data / "formats/mha/ProstateX-0000_t2w.mha", tmp_path / "p1_t2.mha")
    image = sitk.ReadImage(real_data / "formats/mha/ProstateX-0000_adc.mha")
    sitk.WriteImage(image, tmp_path / "p1_adc.mha")
    assert not fedseg.check(tmp_path).problems
    image.SetOrigin(np.add(image.GetOrigin(), (0, 20, 0)))
    sitk.WriteImage(image, tmp_path / "p1_adc.mha")
    assert "matches much better after a shift" in fedseg.check(tmp_path).problems[0]


def test_oblique_and_parallel_channels_are_interpolated_like_simpleitk(tmp_path):
    write_image(tmp_path / "ct.mha", make_ct())
    reference = sitk.ReadImage(tmp_path / "ct.mha")
    for angle in (0, 0.3):
        image = sitk.GetImageFromArray(make_ct(1)[:9].astype(np.float32))
        image.SetSpacing((1.7, 2.9, 3.3))
        image.SetOrigin((3.1, -4.2, 2.3))
        image.SetDirection(sitk.Euler3DTransform((0, 0, 0), angle, 0, angle).GetMatrix())
        sitk.WriteImage(image, tmp_path / "pet.nrrd")
        actual = resample_scan(read_volume(tmp_path / "pet.nrrd"), read_volume(tmp_path / "ct.mha").grid, -7)
        expected = sitk.Resample(image, reference, defaultPixelValue=-7)
        np.testing.assert_allclose(actual, sitk.GetArrayFromImage(expected), atol=0.01)


def test_two_slicer_segmentations_are_ambiguous(tmp_path):
    write_image(tmp_path / "p1/scan.nrrd", make_ct())
    for name in ("Segmentation", "reader2"):
        write_slicer_file(tmp_path / f"p1/{name}.seg.nrrd")
    with pytest.raises(FedsegError, match="two seg files"):
        fedseg.check(tmp_path)


def test_scan_named_after_a_label_is_not_a_mask(tmp_path):
    write_task(tmp_path)
    write_image(tmp_path / "liver.nii.gz", make_ct())
    assert load_only_case(tmp_path).label_map is None


def test_content_key_changes_with_a_slice_a_mask_name_or_detached_voxels(tmp_path):
    write_task(tmp_path)
    write_series(tmp_path / "dicom", make_ct())
    write_image(tmp_path / "ct.mhd", make_ct())
    write_masks(tmp_path / "masks")
    (tmp_path / "cases.csv").write_text("case,CT,seg\np1,dicom,masks\np2,ct.mhd,masks\n")

    def compute_keys():
        task, cases = load_cases(tmp_path / "cases.csv")
        return {compute_content_key(case, task, "") for case in cases}

    original = compute_keys()
    changed = make_ct()
    changed[5, 5, 5] += 1
    write_series(tmp_path / "dicom", changed)
    write_image(tmp_path / "ct.mhd", changed)
    edited = compute_keys()
    (tmp_path / "masks/Tumor.nii.gz").rename(tmp_path / "masks/vessel.nii.gz")
    assert len(original | edited | compute_keys()) == 6


def test_nifti_needs_neither_pydicom_nor_simpleitk(ct_cohort):
    script = (
        f"import fedseg, sys; fedseg.check({str(ct_cohort)!r}); print({{'pydicom', 'SimpleITK'}} & {{*sys.modules}})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_dicom_and_nifti_give_the_same_model_and_scores(tmp_path, without_reports, caplog):
    for seed in range(4):
        directory = tmp_path / "dicom" / f"Doe_MRN471{seed}"
        write_contours(directory / "RS", write_series(directory, make_ct(seed), f"MRN471{seed}"))
    write_task(tmp_path / "dicom")
    for case in load_cases(tmp_path / "dicom")[1]:
        seed = int(case.label.files[0].parent.name[-1])
        write_image(tmp_path / f"nifti/{case.id}_ct.nii.gz", make_ct(seed))
        write_image(tmp_path / f"nifti/{case.id}_seg.nii.gz", LABEL_MAP)
    write_task(tmp_path / "nifti")

    runs, scores = [], []
    for name in ("dicom", "nifti"):
        output = tmp_path / f"{name}-output"
        runs.append(fedseg.run(MINIMAL, tmp_path / name, output / "run", ["data.spacing=4.0", "data.clients=2"]))
        paths = fedseg.predict(output / "run", tmp_path / name, output / "masks")
        scores.append(fedseg.score(output / "masks", tmp_path / name, output / "scores.csv").to_frame())
    assert has_same_weights(*(run.model() for run in runs))
    assert scores[0].equals(scores[1])

    row = read_table(tmp_path / "dicom-output/masks/sources.csv")[0]
    mask = fedseg.load(output / "run").predict(row["CT"])
    assert np.array_equal(mask.dataobj, nib.load(paths[0].with_name(f"{row['case']}.nii.gz")).dataobj)
    files = [path for path in (tmp_path / "dicom-output").rglob("*") if path.is_file() and path.name != "sources.csv"]
    assert not [path for path in files if b"MRN471" in path.read_bytes()]
    assert "MRN471" not in caplog.text


def test_score_matches_predicted_segments_by_name(tmp_path):
    write_task(tmp_path)
    write_image(tmp_path / "truth/p1_seg.nii.gz", LABEL_MAP)
    write_slicer_file(tmp_path / "slicer/p1.seg.nrrd")
    write_masks(tmp_path / "structures/p1")
    write_seg(tmp_path / "dicom/p1.dcm", write_series(tmp_path / "series", make_ct()), MASKS)
    for name in ("slicer", "structures", "dicom"):
        sheet = fedseg.score(tmp_path / name, tmp_path / "truth", tmp_path / f"{name}.csv")
        assert sheet.to_frame()["dice"].tolist() == [1, 1]
    scores = fedseg.score_masks(tmp_path / "truth/p1_seg.nii.gz", tmp_path / "dicom/p1.dcm", {"liver": 1, "tumor": 2})
    assert scores["dice"].tolist() == [1, 1]


def test_multi_label_file_among_masks_is_rejected(tmp_path):
    write_image(tmp_path / "p1/ct.nii.gz", make_ct())
    write_image(tmp_path / "p1/segmentations/organs.nii.gz", LABEL_MAP)
    with pytest.raises(FedsegError, match="not a binary 3-D mask"):
        load_only_case(tmp_path)


def test_separate_lesions_keep_their_thickness_on_a_converted_scan(tmp_path):
    boxes = [np.s_[index : index + 1, 4:8, 4:8] for index in (3, 7)]
    write_rtstruct(tmp_path / "RS", write_series(tmp_path, make_ct()), {"node": [trace_box(box)[0] for box in boxes]})
    write_image(tmp_path / "ct.nii.gz", make_ct())
    (tmp_path / "cases.csv").write_text("case,CT,seg\np1,ct.nii.gz,RS\n")
    assert np.array_equal(load_only_case(tmp_path / "cases.csv").label_map, sum(map(make_mask, boxes)))


def test_label_of_another_phase_and_a_prediction_are_not_ground_truth(tmp_path):
    write_task(tmp_path, TASK.replace("CT", "CT venous"))
    series = write_series(tmp_path, make_ct(), SeriesDescription="venous")
    write_contours(tmp_path / "RS", write_series(tmp_path, make_ct(1), number=3, SeriesDescription="arterial"))
    prediction = pydicom.dcmread(write_seg(tmp_path / "1.dcm", series, MASKS))
    prediction.ContentDescription = "fedseg prediction"
    save_dataset(tmp_path / "1.dcm", prediction)
    assert load_only_case(tmp_path).label_map is None


def test_covered_segment_is_reported(tmp_path):
    write_rtstruct(tmp_path / "RS", write_series(tmp_path, make_ct()), dict.fromkeys(["CTV", "GTV"], trace_box(TUMOR)))
    assert "most of CTV is covered" in load_only_case(tmp_path).warnings[0]


def test_sequence_names_give_the_builtin_channels(tmp_path):
    expected = {"AX T1 W/O CONTRAST": "t1", "t1_mprage ohne KM": "t1", "T1 POSTGAD": "t1ce", "T1 non-fs post": "t1ce"}
    expected |= {"t2_tirm_tra_dark-fluid": "flair", "t2_tse_tra": "t2", "t2_swi_tra": None, "T2 STIR tirm": None}
    for study, description in enumerate(expected):
        write_series(tmp_path / str(study), make_ct()[:2], study=study, Modality="MR", SeriesDescription=description)
    write_task(tmp_path, TASK.replace('"CT"', '"t1", "t1ce", "t2", "flair"'))
    cases = copy.deepcopy(discover_cases(tmp_path).cases)
    actual = {int(source.path.files[0].parent.name): name for case in cases for name, source in case.images.items()}
    assert actual == {study: name for study, name in enumerate(expected.values()) if name}
